"""Converting an in-memory batch to the network's input format, and checking its values."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.preprocessing import Conform, Preprocessing, conform
from acclimate.support.errors import InputError
from acclimate.support.readings import ambiguous

Array = TypeVar("Array", Tensor, np.ndarray)
WHERE = "The data"
# Limit on values, as a multiple of max(1, the example's magnitude). Standardised images pass; 0 to 255 ones do not.
MOST_RATIO = 32
# Under Gaussian noise of σ = 0.5, the mean of each 8×8 block stays within this margin of the range 0 to 1.
BLOCK, BLOCK_MARGIN = 8, 0.5
# The same noise leaves that range by a root mean square of at most 0.5/√2, on a black image.
MOST_EXCESS = 0.38


def as_inputs(batch: Tensor | np.ndarray, wanted: Preprocessing | None, conformed: Conform = conform) -> Tensor:
    """Return the batch as uint8 or float32, with images `conformed`. Arrays are copied; tensors keep their device."""
    if not isinstance(batch, Tensor) or batch.is_complex():
        array = as_array(batch)
        if array.dtype.kind not in "buif":
            raise InputError(f"{WHERE} must hold numbers, not {array.dtype}.")
        batch = torch.from_numpy(array.astype(np.uint8 if array.dtype == np.uint8 else np.float32, order="C"))
    batch = batch.detach() if batch.dtype == torch.uint8 else batch.detach().float()
    if wanted is None:
        return batch
    images, _ = channels_first(batch, WHERE)
    images = images[:, :3].contiguous()  # without alpha
    # A batch that already has the model's input size is not cropped, just as in an exported graph.
    return conformed(images, wanted, images.shape[2:] != wanted.size)


def beyond_unit_range(images: Tensor) -> Tensor:
    """Return whether N×C×H×W floats are too far outside 0 to 1 for noise. It is a tensor, to avoid a GPU sync."""
    excess = (images - images.clamp(0, 1)).square().mean().sqrt()
    means = F.avg_pool2d(images, [min(BLOCK, side) for side in images.shape[2:]])
    return (excess > MOST_EXCESS) | (means.min() < -BLOCK_MARGIN) | (means.max() > 1 + BLOCK_MARGIN)


def check_range(images: Tensor, wanted: Preprocessing | None, example: Sequence[float] | None, name: str) -> None:
    """Refuse images on another scale than the model's. `example` is the (min, max) of the model's example batch."""
    if wanted is None or not images.numel():
        return
    example = (0, 1) if example is None or wanted.normalises else example
    reach = max(1, *map(abs, example))
    if images.dtype == torch.uint8:
        if reach > MOST_RATIO:
            raise InputError(
                f"{name} holds bytes, which are read as 0 to 1, but the model's example runs from {example[0]:g} to "
                f"{example[1]:g}. Give floats like the example's, or a Preprocessing whose mean and std make them."
            )
        return
    low, high = map(float, images.aminmax())
    if not math.isfinite(high - low) or 0 <= low <= high <= 1:
        return
    if high > MOST_RATIO * reach:
        usual = "from 0 to 1" if reach == 1 else "like the example's"
        raise InputError(f"{name} has values up to {high:.0f}. Give uint8, or floats {usual}.")
    if wanted.normalises and beyond_unit_range(images):
        raise ambiguous(
            f"{name}, with values from {low:.2g} to {high:.2g},",
            "normalised already, which the model would do again",
            "on another scale than from 0 to 1",
            "Give images from 0 to 1, or wrap the network with example=batch in place of its preprocessing.",
        )


def channels_first(images: Array, where: str) -> tuple[Array, str]:
    """Return a view of the images as N×C×H×W with 1, 3 or 4 channels, and the name of the layout that they had."""
    shape = tuple(images.shape)
    layout = "N×C×H×W"
    if len(shape) == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        layout = f"N rows of {side}×{side}"
        images = images.reshape(len(images), 1, side, side)
    elif len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] > 4:
        raise InputError(f"{where}: an array of shape {shape} is one image. Make it a batch, as image[None].")
    elif len(shape) == 3:
        layout = "N×H×W"
        images = images[:, None]
    elif len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3, 4):
        layout = "N×H×W×C"
        images = images.swapaxes(2, 3).swapaxes(1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3, 4) or 0 in shape[1:]:
        raise InputError(f"{where}: an array of shape {shape} is not a set of images. Use N×H×W, N×H×W×C or N×C×H×W.")
    return images, layout


def check_finite(batch: Tensor, name: str, items: Sequence[object]) -> None:
    # The sum is the quickest test, but it can overflow.
    if batch.is_floating_point() and not batch.sum().isfinite() and not batch.isfinite().all():
        item = items[int((~batch.isfinite()).reshape(len(batch), -1).any(1).nonzero()[0])]
        raise InputError(f"{name}: image {item} has NaN or infinite pixels. Repair or remove it.")


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)
