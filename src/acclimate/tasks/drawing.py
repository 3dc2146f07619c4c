"""Masks and boxes, drawn over their image in a colour for each class."""

import colorsys
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, CROWD, SCORE, areas, scale_of
from acclimate.data.preprocessing import Preprocessing, conform, displayable

SIDE = 320
OPACITY = 0.55
LINE = 2  # the width of a box's outline
SHADES = ((0.85, 1.0), (0.5, 0.95), (1.0, 0.6))  # saturation and value


def rgb_of(position: int) -> tuple[int, ...]:
    """Return a class's RGB colour. Hues lie a golden angle apart, so the first few classes are easy to tell apart."""
    shares = colorsys.hsv_to_rgb((0.56 + 0.382 * position) % 1, *SHADES[position % 3])
    return tuple(round(255 * share) for share in shares)


PALETTE = np.array([*map(rgb_of, range(255)), (0, 0, 0)], np.uint8)  # of a mask, in which void is black


def colour_of(position: int) -> str:
    return f"#{bytes(rgb_of(position)).hex()}"


def as_bytes(image: Tensor) -> Tensor:
    """Return one image as uint8 RGB on the CPU."""
    pixels = image if image.dtype == torch.uint8 else (255 * displayable(image)).round().byte()
    return pixels.cpu().expand(3, -1, -1)


def overlays(
    image: Tensor, layers: Mapping[str, Tensor], paint: Callable[[Tensor, Tensor], Tensor]
) -> dict[str, Tensor]:
    """Return small pictures by caption: the plain image, then the image with each layer painted over it."""
    high, wide = (max(1, round(side * SIDE / max(image.shape[1:]))) for side in image.shape[1:])
    small = displayable(conform(image[None], Preprocessing(size=(high, wide)))[0]).cpu()
    return {"Image": as_bytes(small)} | {caption: as_bytes(paint(small, layer)) for caption, layer in layers.items()}


def with_mask(picture: Tensor, mask: Tensor) -> Tensor:
    classes = F.interpolate(mask[None, None], picture.shape[1:], mode="nearest-exact")[0, 0]
    return picture.lerp(torch.from_numpy(PALETTE)[classes.long()].permute(2, 0, 1) / 255, OPACITY)


def with_boxes(picture: Tensor, boxes: Tensor) -> Tensor:
    canvas = picture.clone()
    scale = scale_of(boxes, picture.shape[1] - 1, picture.shape[2] - 1)
    for box in boxes[(boxes[:, SCORE] != CROWD) | (areas(boxes) < 1)]:
        left, top, right, bottom = (box[CORNERS].clamp(0, 1) * scale).int().tolist()
        inside = canvas[:, top : bottom + 1, left : right + 1]
        for edge in (inside[:, :LINE], inside[:, -LINE:], inside[:, :, :LINE], inside[:, :, -LINE:]):
            edge[:] = torch.tensor(rgb_of(int(box[CLASS]))).view(3, 1, 1) / 255
    return canvas
