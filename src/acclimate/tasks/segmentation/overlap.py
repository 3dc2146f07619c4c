"""Segmentation metrics from a confusion matrix: IoU and pixel accuracy."""

import math
from collections import Counter
from statistics import fmean

from torch import Tensor

from acclimate.tasks.segmentation.windows import VOID

Confusion = Counter[tuple[int, int]]  # pixel counts by (true, predicted) class


def confusion(answers: Tensor, mask: Tensor) -> Confusion:
    """Return one image's confusion matrix, ignoring void pixels."""
    counts = (mask.int() * (VOID + 1) + answers.int()).flatten().bincount()[: VOID * (VOID + 1)]
    return Counter({divmod(pair, VOID + 1): int(counts[pair]) for pair in counts.nonzero()[:, 0].tolist()})


def ious(pixels: Confusion) -> dict[int, float]:
    """Return IoU = correct / (true or predicted) pixels, for each class that is labelled or predicted anywhere."""
    unions: Counter[int] = Counter()
    for pair, count in pixels.items():
        unions.update(dict.fromkeys(pair, count))
    return {position: pixels[position, position] / unions[position] for position in sorted(unions)}


def mean_iou(pixels: Confusion) -> float:
    return fmean(ious(pixels).values()) if pixels else math.nan


def accuracy(pixels: Confusion) -> float:
    right = sum(count for (true, answer), count in pixels.items() if true == answer)
    return right / pixels.total() if pixels else math.nan
