"""The input that a model takes. It is saved with the model."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator
from torch import Tensor

from acclimate.support.devices import sent
from acclimate.support.schema import Schema

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
MAX_ASPECT = 50


class Preprocessing(Schema):
    """Resize to `size` (height, width), convert to `channels`, then map 0..1 values x to (x − mean) / std.

    With `crop`, the image keeps its proportions: the largest centred window of that shape is found, and this share
    of its sides is taken. `order` says how. "crop" cuts the window out and resizes it. The others resize the whole
    image and then cut, as publishers do: "resize" rounds the margin down, "resize-round" to the nearest pixel, and
    "squash" gives up the proportions. Under those, a `crop` above 1 adds a black border.
    With `bgr`, the channels are reversed before `mean` and `std` apply.

    For segmentation, nothing is cropped. Images keep their scale, and `size` is the window that is trained on.
    Without `tile`, each is resized whole to `size`, and its prediction is resized back. With `keep_aspect`,
    its shorter side gets that of `size`, and it keeps its proportions.

    A detector's photos are stretched to `size`. With `keep_aspect` they are fitted into it, under a grey border. For
    torchvision's and Hugging Face's, their shorter side gets `size` instead, and their longer one at most `longest`
    times that.
    """

    size: tuple[PositiveInt, PositiveInt]
    channels: Literal[1, 3] = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    crop: float | None = Field(default=None, gt=0, le=2)
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    order: Literal["crop", "resize", "resize-round", "squash"] = "crop"
    bgr: bool = False
    tile: bool = True
    keep_aspect: bool = False
    longest: float | None = Field(default=None, ge=1, le=MAX_ASPECT)

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: object) -> object:
        return (size, size) if isinstance(size, int) else size

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            raise ValueError("mean and std take one value, or one per channel")
        if self.order == "crop" and (self.crop or 1) > 1:
            raise ValueError("crop is at most 1")
        return self

    @property
    def normalises(self) -> bool:
        return any(self.mean) or any(value != 1 for value in self.std)


Conform = Callable[[Tensor, Preprocessing, bool], Tensor]


def conform(images: Tensor, wanted: Preprocessing, crop: bool = True) -> Tensor:
    """N×C×H×W images at the wanted size and channel count, in their own dtype. Without `crop`, none is cut."""
    x = images
    if wanted.crop and crop and wanted.order != "crop":
        x = _resized_then_cropped(x, wanted, wanted.crop)
    elif wanted.crop and crop:
        scale = wanted.crop * min(have / want for have, want in zip(x.shape[2:], wanted.size, strict=True))
        for axis, want in zip((2, 3), wanted.size, strict=True):
            length = max(1, round(want * scale))
            x = x.narrow(axis, (x.shape[axis] - length) // 2, length)
    x = _resized(x, wanted.size, wanted.interpolation)
    if x.shape[1] == 3 and wanted.channels == 1:
        x = (x.float() * sent(torch.tensor(LUMA), x.device).view(3, 1, 1)).sum(1, keepdim=True)
    if x.dtype != images.dtype and images.dtype == torch.uint8:
        x = x.round().clamp(0, 255).to(torch.uint8)
    return x.expand(-1, wanted.channels, -1, -1)


def at_own_size(images: Tensor, wanted: Preprocessing, crop: bool = False) -> Tensor:
    """Convert the images to the wanted number of channels, without resizing or cropping."""
    return conform(images, Preprocessing(size=(images.shape[2], images.shape[3]), channels=wanted.channels))


def _resized_then_cropped(x: Tensor, wanted: Preprocessing, crop: float) -> Tensor:
    (height, width), size = x.shape[2:], [round(side / crop) for side in wanted.size]
    if wanted.order != "squash":
        if max(height / width, width / height) > MAX_ASPECT:  # or a thin strip would grow to gigabytes
            return conform(x, wanted.model_copy(update={"order": "crop"}))
        tall = height * size[1] > width * size[0]
        size = [int(size[1] * height / width), size[1]] if tall else [size[0], int(size[0] * width / height)]
    x = _resized(x, (size[0], size[1]), wanted.interpolation)
    if crop > 1:
        rows, columns = (max(0, want - have) for want, have in zip(wanted.size, size, strict=True))
        x = F.pad(x, ((columns + 1) // 2, columns // 2, (rows + 1) // 2, rows // 2))
    for axis, want in zip((2, 3), wanted.size, strict=True):
        margin = (x.shape[axis] - want) / 2
        x = x.narrow(axis, round(margin) if wanted.order == "resize-round" else int(margin), want)
    return x


def _resized(x: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
    if x.shape[2:] == size:
        return x
    if interpolation == "nearest":
        return F.interpolate(x, size, mode="nearest-exact")
    if interpolation == "lanczos":
        from PIL import Image

        planes = (Image.fromarray(plane) for plane in x.flatten(0, 1).float().numpy(force=True))
        resized = [torch.from_numpy(np.array(plane.resize(size[::-1], Image.Resampling.LANCZOS))) for plane in planes]
        return torch.stack(resized).view(*x.shape[:2], *size).to(x.device)
    # Photos are resized as bytes, which is many times faster and needs a quarter of the memory.
    large = x.dtype == torch.uint8 and x.is_cpu and max(x.shape[2:]) > 128
    return F.interpolate(x if large else x.float(), size, mode=interpolation, antialias=True)


def in_graph(images: Tensor, size: Sequence[int], wanted: Preprocessing) -> Tensor:
    """Resize float images in a single operation, so that an exported graph can take any input size."""
    if wanted.interpolation == "nearest":
        return F.interpolate(images, size, mode="nearest-exact")
    return F.interpolate(images, size, mode=wanted.interpolation, antialias=True)


def to_unit(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images.float()


def displayable(image: Tensor) -> Tensor:
    """One image as 3×H×W from 0 to 1."""
    image = to_unit(image)
    if image.min() < -0.5 or image.max() > 1.5:  # normalised by the user's loader
        image = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    return image.clamp(0, 1).expand(3, -1, -1)


def normalise(images: Tensor, wanted: Preprocessing | None) -> Tensor:
    if wanted is not None and wanted.bgr:
        images = images.flip(1)
    if wanted is None or not wanted.normalises:
        return images
    mean, std = (
        sent(torch.tensor(values).to(images.dtype), images.device).view(-1, 1, 1)
        for values in (wanted.mean, wanted.std)
    )
    return (images - mean) / std
