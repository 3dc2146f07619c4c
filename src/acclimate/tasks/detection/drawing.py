"""Boxes, drawn over their photo."""

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CORNERS, scale_of, to_centres
from acclimate.data.preprocessing import displayable
from acclimate.tasks.palette import colour_of

SIDE = 320
CLOSE_UP = 520  # pixels on the longer side
SURROUNDINGS = 3.0  # the sides of a close-up, as multiples of its box's
LEAST_VIEW = 0.3  # and as shares of the photo's
ASKED, SETTLED = "#ffe600", "#ffffff"


def overlays(image: Tensor, boxes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The bare photo, and then one under each set of boxes, by their captions."""
    small = _scaled(as_picture(image), SIDE)
    pictures = {"Image": _as_tensor(small)}
    for caption, own in boxes.items():
        canvas = small.copy()
        for box in own:
            _outline(canvas, box[CORNERS], colour_of(int(box[CLASS])), 2)
        pictures[caption] = _as_tensor(canvas)
    return pictures


def close_up(photo: Image.Image, box: Tensor, settled: Tensor) -> Tensor:
    """One box in its surroundings, with thin ones around the objects of its class that are not in question."""
    centre, sides = to_centres(box[CORNERS]).chunk(2)
    sides = (SURROUNDINGS * sides).clamp(LEAST_VIEW, 1)
    start = (centre - sides / 2).clamp(min=0).minimum(1 - sides)
    scale = scale_of(box, photo.height, photo.width)
    left, top, right, bottom = (torch.cat([start, start + sides]) * scale).tolist()
    region = (int(left), int(top), max(int(left) + 1, round(right)), max(int(top) + 1, round(bottom)))
    canvas = _scaled(photo.crop(region), CLOSE_UP)

    def within(corners: Tensor) -> Tensor:
        return (corners * scale - scale_of(box, region[1], region[0])) / scale_of(
            box, region[3] - region[1], region[2] - region[0]
        )

    for other in settled[settled[:, CLASS] == box[CLASS]]:
        _outline(canvas, within(other[CORNERS]), SETTLED, 1, halo=True)
    _outline(canvas, within(box[CORNERS]), ASKED, 3, halo=True)
    return _as_tensor(canvas)


def as_picture(image: Tensor) -> Image.Image:
    pixels = image if image.dtype == torch.uint8 else (255 * displayable(image)).round().byte()
    return Image.fromarray(pixels.cpu().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def _scaled(picture: Image.Image, side: int) -> Image.Image:
    wide, high = (max(1, round(own * side / max(picture.size))) for own in picture.size)
    return picture.resize((wide, high), Image.Resampling.BICUBIC, reducing_gap=2.0)


def _outline(canvas: Image.Image, corners: Tensor, colour: str, width: int, halo: bool = False) -> None:
    left, top, right, bottom = (corners * scale_of(corners, canvas.height - 1, canvas.width - 1)).tolist()
    right = max(left, right)
    bottom = max(top, bottom)
    pen = ImageDraw.Draw(canvas)
    if halo:  # so that it shows on any background
        pen.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline="black", width=width + 2)
    pen.rectangle((left, top, right, bottom), outline=colour, width=width)


def _as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
