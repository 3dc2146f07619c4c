"""Which boxes are the same, and counting those that are not. Only boxes from the task's threshold up come here."""

from collections import Counter

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, SAME, SCORE, excused, iou


def paired(first: Tensor, second: Tensor, by_class: bool = True, least: float = SAME) -> tuple[Tensor, Tensor]:
    """The rows on each side of the most pairs that can be made, each box in one at most."""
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
    """The boxes on each side that the other lacks."""
    rows, columns = paired(first, second, least=least)
    return _without(first, rows), _without(second, columns)


def errors(found: Tensor, labels: Tensor) -> int:
    """False boxes plus misses."""
    false, missed = unpaired(found, labels[labels[:, SCORE] > 0])
    return int((~excused(false, labels)).sum()) + len(missed)


def confusion(found: Tensor, labels: Tensor) -> Counter[tuple[int, int]]:
    """The true class and the answer, for each object that has a box of any class."""
    objects = labels[labels[:, SCORE] > 0]
    rows, columns = paired(objects, found, by_class=False)
    return Counter(zip(objects[rows, CLASS].long().tolist(), found[columns, CLASS].long().tolist(), strict=True))


def _without(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes[torch.ones(len(boxes), dtype=torch.bool).index_fill(0, rows, False)]
