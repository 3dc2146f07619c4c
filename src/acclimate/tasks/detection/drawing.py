"""Boxes, drawn over their photo."""

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, CROWD, SCORE, areas, scale_of
from acclimate.data.preprocessing import displayable
from acclimate.tasks.palette import colour_of

SIDE = 320


def overlays(image: Tensor, boxes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return pictures by caption: the plain photo, then the photo with each set of boxes drawn on it."""
    small = _scaled(as_picture(image), SIDE)
    pictures = {"Image": _as_tensor(small)}
    for caption, own in boxes.items():
        canvas = small.copy()
        for box in own[(own[:, SCORE] != CROWD) | (areas(own) < 1)]:
            _outline(canvas, box[CORNERS], colour_of(int(box[CLASS])))
        pictures[caption] = _as_tensor(canvas)
    return pictures


def as_picture(image: Tensor) -> Image.Image:
    pixels = image if image.dtype == torch.uint8 else (255 * displayable(image)).round().byte()
    return Image.fromarray(pixels.cpu().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def _scaled(picture: Image.Image, side: int) -> Image.Image:
    wide, high = (max(1, round(own * side / max(picture.size))) for own in picture.size)
    return picture.resize((wide, high), Image.Resampling.BICUBIC, reducing_gap=2.0)


def _outline(canvas: Image.Image, corners: Tensor, colour: str) -> None:
    left, top, right, bottom = (corners * scale_of(corners, canvas.height - 1, canvas.width - 1)).tolist()
    ImageDraw.Draw(canvas).rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=2)


def _as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
