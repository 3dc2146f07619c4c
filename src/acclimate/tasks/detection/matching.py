"""Matching boxes by IoU, and counting errors. Predictions below the task's threshold are already removed."""

from collections import Counter

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, SAME, SCORE, excused, iou


def paired(first: Tensor, second: Tensor, by_class: bool = True, least: float = SAME) -> tuple[Tensor, Tensor]:
    """Return the row indices on each side of a maximum one-to-one matching of boxes with an IoU of `least` or more."""
    from scipy.optimize import linear_sum_assignment

    overlaps = iou(first[:, None], second)
    allowed = overlaps >= least
    if by_class:
        allowed &= first[:, None, CLASS] == second[:, CLASS]
    worth = allowed * (1 + overlaps / (1 + len(first)))  # the overlap only breaks ties
    rows, columns = map(torch.from_numpy, linear_sum_assignment(worth.numpy(), maximize=True))
    made = allowed[rows, columns]
    return rows[made], columns[made]


def unpaired(first: Tensor, second: Tensor, least: float = SAME) -> tuple[Tensor, Tensor]:
    """Return the unmatched boxes of each side."""
    rows, columns = paired(first, second, least=least)
    return _without(first, rows), _without(second, columns)


def errors(found: Tensor, labels: Tensor) -> int:
    """Return the number of false positives plus missed objects in one photo."""
    false, missed = unpaired(found, labels[labels[:, SCORE] > 0])
    return int((~excused(false, labels)).sum()) + len(missed)


def confusion(found: Tensor, labels: Tensor) -> Counter[tuple[int, int]]:
    """Return counts by (true, predicted) class, over the objects that match a box of any class."""
    objects = labels[labels[:, SCORE] > 0]
    rows, columns = paired(objects, found, by_class=False)
    return Counter(zip(objects[rows, CLASS].long().tolist(), found[columns, CLASS].long().tolist(), strict=True))


def _without(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes[torch.ones(len(boxes), dtype=torch.bool).index_fill(0, rows, False)]
