"""Data as a model takes it."""

from typing import Any

import torch

from acclimate.data import signature
from acclimate.data.images import Images
from acclimate.data.loading import load_images
from acclimate.data.signature import Signature
from acclimate.model import Adaptable
from acclimate.support.errors import InputError


def load_inputs(model: Adaptable, data: Any, *, labelled: bool | None, seed: int, split: str = "train") -> Images:
    model.check_trained()
    options: dict[str, Any] = {"labelled": labelled, "seed": seed, "usual_split": split, "coding": model.task.coding}
    images = load_images(data, model.preprocessing, model.classes, **options)
    if model.preprocessing is None and images.pixels.ndim - 1 != len(model.inputs.shape):
        shape = tuple(images.pixels.shape[1:])
        raise InputError(f"The model takes inputs of shape {model.inputs.shape}, but the data has {shape}.")
    return images


def signature_of(model: Adaptable, images: Images) -> Signature | None:
    """What the images look like, for routing. Inputs that are not images have none."""
    if not model.preprocessing or min(model.preprocessing.size) < signature.MIN_SIDE or len(images) < 2:
        return None
    batches = images.shuffled("signature")[: signature.SAMPLE].batches(32)
    return Signature.of(torch.cat([signature.traits(batch) for batch in batches]))
