"""The base against an adapter, on labels. Their errors differ only where their answers do."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.intervals import Interval, bootstrap, confidence_sequence, wilson
from acclimate.evaluation.sampling import Sample, draw_order
from acclimate.tasks import Task, scores

Verdict = Literal["helped", "no-change", "hurt", "unsure"]
Requirement = Literal["helped", "no-harm"]
BINS = 10
MAX_CONFUSED = 100  # classes, for a matrix
MOST_LABELS = 20_000  # that are ever suggested


@dataclass(frozen=True)
class Scores:
    """One side, on the labelled images. `confusion` has a row for each true class of `Comparison.classes`."""

    metrics: dict[str, float | None]
    confusion: list[list[int]] | None
    calibration_error: float | None
    calibration: list[dict[str, float]]  # for each bin of confidence that has images

    @classmethod
    def of(cls, task: Task, outputs: Tensor, labels: Tensor, shown: list[int]) -> "Scores":
        predictions = task.predict(outputs)
        metrics, confidences = scores(task, predictions, labels), task.confidence(predictions)
        confusion = task.confusion(predictions, labels)[shown][:, shown].tolist() if shown else None
        if confidences is None:
            return cls(metrics, confusion, None, [])
        right = (task.errors(outputs, labels) == 0).float()
        bins = (confidences * BINS).long().clamp(max=BINS - 1)
        table = [
            {"confidence": confidences[rows].mean().item(), "accuracy": right[rows].mean().item(), "images": len(rows)}
            for rows in ((bins == number).nonzero()[:, 0] for number in bins.unique())
        ]
        error = sum(row["images"] * abs(row["confidence"] - row["accuracy"]) for row in table) / len(right)
        return cls(metrics, confusion, error, table)


@dataclass(frozen=True)
class Gain:
    """`gain` is the fall in the task's error, over all of the data: for classes, the rise in accuracy."""

    gain: float
    interval: Interval
    verdict: Verdict
    disagreements: int
    labelled: int  # among those
    fixed: int
    broken: int
    more_labels: int | None  # that would likely settle an open case; None if no number would


@dataclass(frozen=True)
class Compared(Gain):
    domain: str
    digest: str
    scores: Scores | None
    per_class: dict[str, dict[str, Any]]
    warnings: list[str]


@dataclass(frozen=True)
class Comparison:
    task: str
    images: int
    labelled: int
    sample: str  # "random", "disagreements" or "varied". Unless random, only the gains describe all of the data.
    classes: list[str]
    base: Scores | None
    adapters: list[Compared]
    recommendation: str
    identity: dict[str, str] = field(default_factory=dict)

    def meets(self, requirement: Requirement, margin: float = 0.0) -> bool:
        """Whether every adapter is shown to gain, or for "no-harm" to lose at most `margin`."""
        if requirement == "helped":
            return all(adapter.verdict == "helped" for adapter in self.adapters)
        return all(adapter.interval[0] >= -margin for adapter in self.adapters)


def measure_gain(
    task: Task, before: Tensor, after: Tensor, images: Images, sample: Sample, random: bool = True
) -> Gain:
    """From both sides' outputs for all images: with D of N differing, (D/N) times the mean gain on the labelled ones.

    Unless those were drawn at `random` from the D, the interval allows anything of the unlabelled ones.
    """
    bounds = task.largest_change(task.predict(before), task.predict(after))
    differing = draw_order(images.items, sample.seed)
    differing = differing[bounds[differing] > 0]
    rows = differing[images.known[differing]]
    if not len(differing):
        return Gain(0.0, (0.0, 0.0), "no-change", 0, 0, 0, 0, 0)
    gains = np.zeros(0)
    if len(rows):
        gains = (task.errors(before[rows], images.labels[rows]) - task.errors(after[rows], images.labels[rows])).numpy()
    # The user's own loss has no known bound, so twice the largest change that was seen stands in for it.
    bound = float(bounds.max()) if bounds.isfinite().all() else 2 * float(np.abs(gains).max(initial=1e-12))
    values, scale = np.clip(gains.astype(float) / bound, -1, 1), bound * len(differing) / len(images)
    # A draw from these images speaks of them. Other labels are themselves a sample, of the site.
    population = len(differing) if sample.kind == "disagreements" else None
    if random:
        mean, (low, high) = float(values.mean()) if len(values) else 0.0, confidence_sequence(values, population)
    else:
        mean, unknown = float(values.sum()) / len(differing), 1 - len(rows) / len(differing)
        low, high = mean - unknown, mean + unknown
    verdict: Verdict = "helped" if low > 0 else "hurt" if high < 0 else "no-change" if low == high else "unsure"
    more = 0 if verdict != "unsure" else _more_labels(values, population) if random else None
    counts = len(differing), len(rows), int((gains > 0).sum()), int((gains < 0).sum())
    return Gain(scale * mean, (scale * low, scale * high), verdict, *counts, more)


def _more_labels(values: np.ndarray, population: int | None) -> int | None:
    """The fewest further labelled disagreements that settle the sign, if they go as these did."""
    left = math.inf if population is None else population - len(values)
    more = 5
    while len(values) and more < min(left, MOST_LABELS):
        low, high = confidence_sequence(np.resize(values, len(values) + more), population)
        if low > 0 or high < 0:
            return more
        more = math.ceil(1.25 * more)
    return None if population is None else int(left)


def leading_interval(task: Task, predictions: Tensor, labels: Tensor) -> Interval | None:
    """For the task's first metric, on a random sample of images."""
    if task.one_class:
        return wilson(int((predictions.argmax(1) == labels).sum()), len(labels))

    def statistic(rows: np.ndarray) -> float:
        try:
            return task.leading_metric(predictions[rows], labels[rows])
        except (ValueError, ZeroDivisionError):  # the user's own metric may be undefined on a resample
            return math.nan

    return bootstrap(statistic, len(labels))


def per_class(task: Task, before: Tensor, after: Tensor, labels: Tensor) -> dict[int, dict[str, Any]]:
    """On labelled images: the leading metric of each class, and for single classes its images fixed and broken."""
    old, new = (task.per_class(task.predict(outputs), labels) for outputs in (before, after))
    table: dict[int, dict[str, Any]] = {k: {"before": old[k], "after": new[k]} for k in old if k in new}
    if task.one_class:
        change = task.errors(before, labels) - task.errors(after, labels)
        for position, row in table.items():
            mine = change[labels == position]
            row |= {"images": len(mine), "fixed": int((mine > 0).sum()), "broken": int((mine < 0).sum())}
    return table


def confused_classes(task: Task, labels: Tensor, outputs: list[Tensor]) -> list[int]:
    """The classes that occur as a label or an answer, if they are few enough for a matrix."""
    if not task.categorical:
        return []
    answers = [task.predict(side).argmax(1).unique() for side in outputs]
    present = torch.cat([labels.unique(), *answers]).unique()
    present = present[(present >= 0) & (present < task.predict(outputs[0][:1]).shape[1])].tolist()
    return present if len(present) <= MAX_CONFUSED else []
