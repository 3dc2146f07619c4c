"""From a photo to the network's input and back.

Predictions go through the publisher's own resizing, with any border. Statistics and training see a window inside the
resized photo instead, so that no padding ever counts in them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.backbones.detectors.boxes import CORNERS, CROWD, SCORE, areas, scale_of, with_corners
from acclimate.backbones.detectors.family import Family, is_traced
from acclimate.data.preprocessing import Preprocessing, to_unit
from acclimate.support.seeds import derive
from acclimate.tasks.parts import Net

GREY = 114 / 255  # the padding colour, as in YOLO's letterbox
SMALLER = 0.2  # the share of photos that may have to be enlarged to fill the window
VISIBLE = 0.25  # the share of a box that must remain after a cut

Size = tuple[int, int]


@dataclass(frozen=True)
class Framing:
    family: Family
    wanted: Preprocessing

    def size_for(self, size: Sequence[int]) -> Size:
        return self.family.size_for(size[0], size[1], self.wanted)

    def resized(self, images: Tensor) -> Tensor:
        if not is_traced():
            return self.family.resized(images, self.size_for(images.shape[2:]), self.wanted)
        height, width = images.shape[2:]
        size = self.family.graph_size_for(height, width, self.wanted) if self.wanted.keep_aspect else self.wanted.size
        return self.family.graph_resized(images, size, self.wanted)

    def detect(self, net: Net, images: Tensor) -> Tensor:
        """The boxes of whole photos, as fractions of their sides."""
        inputs = self.resized(images)
        height, width = inputs.shape[2:]
        border = self.family.border(height, width, self.wanted)
        if all(isinstance(side, int) and not side for side in border):
            return net(inputs)
        inputs = F.pad(to_unit(inputs), border, value=GREY)
        boxes = net(inputs)
        pixels = boxes[..., CORNERS] * scale_of(boxes, *inputs.shape[2:]) - scale_of(boxes, border.top, border.left)
        return with_corners(boxes, pixels / scale_of(boxes, height, width))

    def window_for(self, sizes: Sequence[Size]) -> Size:
        """Return a window size that most of these photos fill once resized. With one camera, it is about a photo."""
        step = self.family.multiple
        if not self.wanted.keep_aspect or step is None:
            return self.wanted.size
        sides = torch.tensor([self.size_for(size) for size in sizes]).float()
        high, wide = (max(step, int(side) // step * step) for side in sides.quantile(SMALLER, 0, interpolation="lower"))
        return high, wide

    def cut(self, image: Tensor, window: Size, row: int) -> Tensor:
        size, (top, left) = self._place((image.shape[1], image.shape[2]), window, row)
        cut = self.family.resized(image[None], size, self.wanted)[0, :, top : top + window[0], left : left + window[1]]
        # Windows are kept on disk, where floats would take four times the room.
        return (255 * cut).round().byte() if image.dtype == torch.uint8 and cut.is_floating_point() else cut

    def cut_labels(self, labels: Tensor, size: Size, window: Size, row: int) -> Tensor:
        resized, corner = self._place(size, window, row)
        pixels = labels[:, CORNERS] * scale_of(labels, *resized) - scale_of(labels, *corner)
        return visible(labels, pixels / scale_of(labels, *window))

    def _place(self, size: Size, window: Size, row: int) -> tuple[Size, Size]:
        """Return the size that a photo is resized to, and the top left corner of its window."""
        resized = self.size_for(size)
        growth = max(1.0, *(side / own for side, own in zip(window, resized, strict=True)))
        high, wide = (math.ceil(growth * side) for side in resized)
        top = derive("window", row, "top") % (high - window[0] + 1)
        left = derive("window", row, "left") % (wide - window[1] + 1)
        return (high, wide), (top, left)


def visible(labels: Tensor, corners: Tensor) -> Tensor:
    """Return the labels at their new `corners`, clipped to the frame. Boxes that are mostly outside become zeros."""
    inside = corners.clamp(0, 1)
    kept = areas(inside) > VISIBLE * areas(corners) * (labels[..., SCORE] != CROWD)
    return with_corners(labels * kept[..., None], inside)


def moved(labels: Tensor, move: Tensor) -> Tensor:
    """Move labels N×M×6 with images warped by N×2×3 affine matrices, which map new to old positions in −1 to 1."""
    move = move.to(labels)
    left, top, right, bottom = labels[..., CORNERS].unbind(-1)
    points = 2 * torch.stack([left, top, right, top, left, bottom, right, bottom], -1).view(len(labels), -1, 2) - 1
    points = (points - move[:, None, :, 2]) @ torch.linalg.inv_ex(move[..., :2]).inverse.mT
    points = (points.view(len(labels), -1, 4, 2) + 1) / 2
    return visible(labels, torch.cat([points.amin(2), points.amax(2)], dim=-1))


def mirrored(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes[..., CORNERS].unbind(-1)
    return with_corners(boxes, torch.stack([1 - right, top, 1 - left, bottom], dim=-1))
