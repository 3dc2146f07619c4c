"""Intervals for mean IoU. The pixels of an image err together, so it is images that are left out and counted."""

import math

import numpy as np
from torch import Tensor

from acclimate.evaluation.comparison import Gain, Verdict
from acclimate.evaluation.intervals import Interval, jackknife


def mean_ious(counts: Tensor) -> Tensor:
    """For …×3×K overlaps."""
    right, true, said = counts.double().unbind(-2)
    return (right / (true + said - right)).nanmean(-1)


def iou_interval(counts: Tensor) -> Interval:
    """From N×3×K overlaps of a random sample of images."""
    return jackknife(float(mean_ious(counts.sum(0))), _without_each(counts), (0.0, 1.0))


def iou_gain(before: Tensor, after: Tensor) -> Gain:
    differing = int((before != after).flatten(1).any(1).sum())
    if not differing:
        return Gain(0.0, (0.0, 0.0), "no-change", 0, 0, 0, 0, 0)
    gain = float(mean_ious(after.sum(0)) - mean_ious(before.sum(0)))
    low, high = jackknife(gain, _without_each(after) - _without_each(before), (-1.0, 1.0))
    verdict: Verdict = "helped" if low > 0 else "hurt" if high < 0 else "unsure"
    # The interval narrows with the root of the number of images.
    more = len(before) * (((high - low) / 2 / gain) ** 2 - 1) if gain else math.inf
    needed = 0 if verdict != "unsure" else 5 if high - low == 2 else math.ceil(more) if more < 2000 else None
    change = (after - before)[:, 0].sum(1)
    return Gain(
        gain, (low, high), verdict, differing, differing, int((change > 0).sum()), int((change < 0).sum()), needed
    )


def _without_each(counts: Tensor) -> np.ndarray:
    return mean_ious(counts.sum(0) - counts).numpy()
