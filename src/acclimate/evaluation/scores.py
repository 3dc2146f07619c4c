"""Metrics, confusion matrices and calibration on labelled images, all computed from the task's stats."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.intervals import Interval, jackknife, wilson
from acclimate.support.rows import Stats, count_of, select
from acclimate.tasks import Task, scores
from acclimate.tasks.records import Metric

BINS = 10
MAX_CONFUSED = 100  # classes, for a matrix

PerClass = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Scores:
    """One model's scores on the labels. `confusion` has a row for each true class of `Comparison.classes`."""

    images: int
    metrics: dict[str, float | None]
    confusion: list[list[int]] | None
    calibration_error: float | None
    calibration: list[dict[str, float]]  # for each bin of confidence that has images

    @classmethod
    def of(cls, task: Task, stats: Stats, shown: list[int]) -> "Scores":
        metrics = scores(task, stats)
        counts = task.scoring.confusion(stats)
        confusion = [[counts[true, answer] for answer in shown] for true in shown] or None
        confidences = task.scoring.confidences_in(stats)
        if confidences is None:
            return cls(count_of(stats), metrics, confusion, None, [])
        right = (task.scoring.errors_in(stats) == 0).float()
        bins = (confidences * BINS).long().clamp(max=BINS - 1)
        table = [
            {"confidence": confidences[rows].mean().item(), "accuracy": right[rows].mean().item(), "images": len(rows)}
            for rows in ((bins == number).nonzero()[:, 0] for number in bins.unique())
        ]
        error = sum(row["images"] * abs(row["confidence"] - row["accuracy"]) for row in table) / len(right)
        return cls(count_of(stats), metrics, confusion, error, table)


def metric_of(task: Task, name: str) -> Metric:
    return task.units.get(name, Metric(name))


def leading_interval(task: Task, stats: Stats) -> Interval | None:
    """Return the 95 % interval of the task's first metric on a random sample of images, or None if unbounded."""
    name, value = next(iter(scores(task, stats).items()))
    metric = metric_of(task, name)
    count = count_of(stats)
    if metric.binomial and value is not None:
        return wilson(round(value * count), count)

    def statistic(rows: Tensor) -> float:
        try:
            return task.scoring.leading_metric(select(stats, rows))
        except (ValueError, ZeroDivisionError):  # the user's own metric may be undefined on some of the images
            return math.nan

    low, high = jackknife(statistic, count, (0.0, 1.0) if metric.share else (-math.inf, math.inf))
    return (low, high) if math.isfinite(high - low) else None


def per_class(task: Task, before: Stats, after: Stats, labelled: Images) -> PerClass:
    """Return each class's leading metric before and after, and for single-label tasks its fixed and broken counts."""
    old = task.scoring.per_class(before)
    new = task.scoring.per_class(after)
    table: dict[int, dict[str, Any]] = {
        k: {"before": old.get(k, 0.0), "after": new.get(k, 0.0)} for k in sorted(old | new)
    }
    if labelled.by_class:
        gains = task.scoring.errors_in(before) - task.scoring.errors_in(after)
        for position, row in table.items():
            own = gains[labelled.labels == position]
            row |= {"images": len(own), "fixed": int((own > 0).sum()), "broken": int((own < 0).sum())}
    return {labelled.classes[position]: row for position, row in table.items()}


def labels_per_class(task: Task, stats: Stats, labelled: Images) -> Counter[int]:
    """Return how many of the `labelled` images hold each class. `stats` has a row for each of them."""
    if task.codec.form == "one":
        return Counter(labelled.labels.tolist())
    if task.codec.form == "many":
        return Counter((labelled.labels == 1).nonzero()[:, 1].tolist())
    counts: Counter[int] = Counter()
    for row in torch.arange(len(labelled))[:, None]:
        own = select(stats, row)
        pairs = task.scoring.confusion(own)
        only_predicted = {answer for _, answer in pairs} - {true for true, _ in pairs}  # these have an IoU too
        counts.update(task.scoring.per_class(own).keys() - only_predicted)
    return counts


def confused_classes(task: Task, sides: list[Stats]) -> list[int]:
    """Return the classes that occur as a label or a prediction, or none if too many for a confusion matrix."""
    present = {position for stats in sides for pair in task.scoring.confusion(stats) for position in pair}
    return sorted(present) if len(present) <= MAX_CONFUSED else []
