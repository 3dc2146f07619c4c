"""Loading data with a model's preprocessing, and building the records that a domain keeps of it."""

from collections.abc import Sequence
from typing import Any

import torch

from acclimate.data.batches import beyond_unit_range
from acclimate.data.images import Images
from acclimate.data.labels import UnknownClassError
from acclimate.data.loading import load_images
from acclimate.data.preprocessing import to_unit
from acclimate.model import Adaptable
from acclimate.model.stamp import Meaning, Stamp
from acclimate.summaries import signature
from acclimate.summaries.memory import Memory
from acclimate.summaries.signature import Signature
from acclimate.summaries.traits import traits
from acclimate.support.errors import InputError
from acclimate.tasks.classification import OR_REGRESSION


def load_inputs(model: Adaptable, data: Any, *, labelled: bool | None, seed: int, split: str = "train") -> Images:
    model.check_trained()
    try:
        images = load_under(model, data, model.classes, labelled=labelled, seed=seed, split=split)
    except UnknownClassError as error:
        if model.backbone.width == 1 and model.readings["task"].origin == "default":
            error.args = (f"{error} {OR_REGRESSION}",)
        raise
    if model.preprocessing is None:
        shape = tuple(images.stored(slice(1)).shape[1:])
        if len(shape) != len(model.inputs.shape):
            raise InputError(f"The model takes inputs of shape {model.inputs.shape}, but the data has {shape}.")
    return images


def load_under(
    model: Adaptable,
    data: Any,
    classes: Sequence[str] | None,
    *,
    labelled: bool | None,
    seed: int,
    split: str = "train",
) -> Images:
    """Load images with the model's preprocessing, labelled with `classes`, or with the data's own if that is None."""
    images = load_images(
        data,
        model.preprocessing,
        classes,
        labelled=labelled,
        seed=seed,
        usual_split=split,
        lister=model.task.annotations.list_data,
        remembered=model.readings,
    )
    if not isinstance(data, Images):
        check_range(model, images)
    return images


def check_range(model: Adaptable, images: Images) -> None:
    if model.preprocessing is not None:
        model.check_range(images.sample(images.range_sample), images.name)


def stamp_of(model: Adaptable, images: Images) -> Stamp:
    """Return the stamp of the network, classes and preprocessing that an adapter was fitted with.

    Preprocessing is left out if the user's loader normalised the images, since a later model may do that itself.
    """
    wanted = model.preprocessing
    unchanged = wanted is not None and not wanted.normalises
    normalised = unchanged and beyond_unit_range(to_unit(images.sample(images.range_sample)))
    return Stamp.of(model.net, Meaning.of(model.classes, None if normalised else wanted))


def memory_of(model: Adaptable, domain: str, images: Images) -> Memory:
    """Return hashes of the labelled images that shaped the domain's adapter, or fewer if it has a size budget."""
    if model.adapter(domain).options().get("budget"):
        return Memory.in_budget(images)
    return Memory.of(images, model.preprocessing is not None)


def signature_of(model: Adaptable, images: Images) -> Signature | None:
    """What the images look like, for routing. Inputs that are not images have none."""
    if not model.has_traits or len(images) < 2:
        return None
    batches = images.shuffled("signature").take_windows(signature.SAMPLE).batches(32)
    return Signature.of(torch.cat([traits(batch) for batch in batches]))
