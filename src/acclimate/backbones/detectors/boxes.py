"""An image's boxes as one tensor M×6: the corners x1, y1, x2, y2 as fractions of its sides, a score and a class.

Predictions come best first. Rows of zeros fill a batch up to one length. Labels have the same form, with the score
OBJECT, CROWD or DIFFICULT.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.support.devices import sent

CORNERS, SCORE, CLASS = slice(0, 4), 4, 5
OBJECT = 1.0
CROWD = -1.0  # a box of its class within it is neither right nor wrong
DIFFICULT = -0.5  # likewise for a box of its class that matches it by IoU
SAME = 0.5  # the least IoU, as in Pascal VOC and in mAP50

Boxes = dict[str, Tensor]  # as torchvision has them: "boxes" in pixels, "labels", and for predictions "scores"


def scale_of(like: Tensor, height: int, width: int) -> Tensor:
    """Return (width, height, width, height), which scales corners from fractions to pixels."""
    across = sent(torch.tensor([1, 0, 1, 0], dtype=like.dtype), like.device)
    return across * width + (1 - across) * height  # in a traced graph, the sides stay variable


def rows_of(corners: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    return torch.cat([corners.float(), scores[..., None].float(), classes[..., None].float()], dim=-1)


def with_corners(boxes: Tensor, corners: Tensor) -> Tensor:
    """Return the boxes with new corners. Padding rows stay zero."""
    return torch.cat([corners * (boxes[..., SCORE, None] != 0), boxes[..., SCORE:]], dim=-1)


def filled(each: Sequence[Tensor], length: int) -> Tensor:
    """Stack each image's boxes into N×length×6, padded with zeros or truncated."""
    return torch.stack([F.pad(boxes, (0, 0, 0, length))[:length] for boxes in each])


def packed(found: Sequence[Boxes], inputs: Tensor, length: int) -> Tensor:
    """Return N×length×6: each image's top-scoring boxes, with corners as fractions of the sides of `inputs`."""
    scale = scale_of(inputs, *inputs.shape[2:])
    each = [rows_of(own["boxes"] / scale, own["scores"], own["labels"]) for own in found]
    roomy = [F.pad(rows, (0, 0, 0, length)) for rows in each]
    return torch.stack([rows[rows[:, SCORE].topk(length).indices] for rows in roomy])


def targets_of(labels: Tensor, height: int, width: int) -> list[Boxes]:
    """Return torchvision-style targets in pixels of that size, without padding rows, crowds or difficult objects."""
    is_object = labels[..., SCORE] > 0
    ordered = labels.take_along_dim((~is_object).byte().argsort(dim=1, stable=True)[..., None], dim=1)
    counts = is_object.sum(1).tolist()  # the only device sync; boolean indexing would sync once per image
    objects = [rows[:count] for rows, count in zip(ordered, counts, strict=True)]
    scale = scale_of(labels, height, width)
    return [{"boxes": rows[:, CORNERS] * scale, "labels": rows[:, CLASS].long()} for rows in objects]


def from_centres(boxes: Tensor) -> Tensor:
    """Corners from a centre, a width and a height."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:4] / 2, boxes[..., :2] + boxes[..., 2:4] / 2], dim=-1)


def to_centres(corners: Tensor) -> Tensor:
    return torch.cat([(corners[..., :2] + corners[..., 2:4]) / 2, corners[..., 2:4] - corners[..., :2]], dim=-1)


def areas(corners: Tensor) -> Tensor:
    sides = (corners[..., 2:4] - corners[..., :2]).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def shared_areas(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection areas of boxes whose shapes broadcast."""
    starts = torch.maximum(first[..., :2], second[..., :2])
    ends = torch.minimum(first[..., 2:4], second[..., 2:4])
    return areas(torch.cat([starts, ends], dim=-1))


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union, of boxes whose shapes broadcast."""
    shared = shared_areas(first, second)
    return shared / (areas(first) + areas(second) - shared).clamp(min=1e-12)


def excused(found: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the boxes to ignore: those within a crowd, or matching a difficult object, of their class."""
    within = shared_areas(found[:, None], labels) >= SAME * areas(found)[:, None]
    fits = iou(found[:, None], labels) >= SAME
    covered = (within & (labels[:, SCORE] == CROWD)) | (fits & (labels[:, SCORE] == DIFFICULT))
    return (covered & (found[:, None, CLASS] == labels[:, CLASS])).any(1)
