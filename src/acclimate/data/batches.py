"""A batch in memory, as the network takes it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate.data.preprocessing import Conform, Preprocessing, conform
from acclimate.support.errors import InputError

WHERE = "The data"
# Standardised images stay far below this, and images from 0 to 255 pass it.
BYTE_RANGE_HINT = 32


def as_inputs(batch: Tensor | np.ndarray, wanted: Preprocessing | None, conformed: Conform = conform) -> Tensor:
    """As uint8 or float32, `conformed` if it holds images."""
    array = as_array(batch)
    if array.dtype.kind not in "buif":
        raise InputError(f"{WHERE} must hold numbers, not {array.dtype}.")
    if array.dtype != np.uint8:
        array = array.astype(np.float32, copy=False)
    if wanted is None:
        return torch.from_numpy(array.copy())
    if array.dtype != np.uint8 and array.size and BYTE_RANGE_HINT < array.max() < np.inf:
        raise InputError(f"{WHERE} has values up to {array.max():.0f}. Give uint8, or floats from 0 to 1.")
    images = torch.from_numpy(channels_first(array, WHERE).copy())
    # Under the order "crop", a batch of the right size is taken to have been cropped already.
    return conformed(images, wanted, images.shape[2:] != wanted.size)


def channels_first(images: np.ndarray, where: str) -> np.ndarray:
    """N×C×H×W with one or three channels, from any usual layout. An alpha channel is dropped."""
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(len(images), side, side)
    elif images.ndim == 3 and images.shape[2] in (1, 3, 4) and images.shape[1] > 4:
        raise InputError(f"{where}: an array of shape {images.shape} is one image. Make it a batch, as image[None].")
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[1] not in (1, 3) and images.shape[3] in (1, 3, 4):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3, 4) or 0 in images.shape[1:]:
        raise InputError(
            f"{where}: an array of shape {images.shape} is not a set of images. Use N×H×W, N×H×W×C or N×C×H×W."
        )
    return images[:, :3]


def check_finite(batch: Tensor, name: str, items: Sequence[object]) -> None:
    if batch.is_floating_point() and not batch.isfinite().all():
        item = items[int((~batch.isfinite()).reshape(len(batch), -1).any(1).nonzero()[0])]
        raise InputError(f"{name}: image {item} has NaN or infinite pixels. Repair or remove it.")


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)
