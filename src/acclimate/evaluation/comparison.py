"""The base against an adapter, on labels. Their errors differ only where their answers do."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.intervals import Interval, confidence_sequence, jackknife, paired_mean
from acclimate.evaluation.sampling import Sample, draw_order
from acclimate.evaluation.scores import PerClass, Scores
from acclimate.support.rows import Stats, count_of, select
from acclimate.tasks import Task

Verdict = Literal["helped", "no-change", "hurt", "unsure"]
Requirement = Literal["helped", "no-harm"]
MOST_LABELS = 20_000  # that are ever suggested
MOST_POOLED = 2000  # where each is an image's worth of labels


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
    per_class: PerClass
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
    identity: dict[str, str]
    unit: str  # of the gains; "points" are hundredths
    pooled: bool  # whether they are changes in the leading metric, with intervals for one look

    def meets(self, requirement: Requirement, margin: float = 0.0) -> bool:
        """Whether every adapter is shown to gain, or for "no-harm" to lose at most `margin`."""
        if requirement == "helped":
            return all(adapter.verdict == "helped" for adapter in self.adapters)
        return all(adapter.interval[0] >= -margin for adapter in self.adapters)


NO_CHANGE = Gain(0.0, (0.0, 0.0), "no-change", 0, 0, 0, 0, 0)


def gain_at_one_look(task: Task, before: Stats, after: Stats) -> tuple[float, Interval]:
    """From both sides' stats of a random sample of images."""
    if not task.gain_scale.pooled:
        return paired_mean(task.errors_in(before), task.errors_in(after))

    def gain(rows: Tensor) -> float:
        return task.leading_metric(select(after, rows)) - task.leading_metric(select(before, rows))

    count = count_of(before)
    return gain(torch.arange(count)), jackknife(gain, count, (-1.0, 1.0))


def measure_gain(
    task: Task, before: Stats, after: Stats, bounds: Tensor, images: Images, sample: Sample, random: bool = True
) -> Gain:
    """From both sides' stats of the labelled images, and the `largest_change` of all.

    With D of N differing, the gain is (D/N) times the mean gain on the labelled ones. Unless those were drawn at
    `random` from the D, the interval allows anything of the unlabelled ones.
    """
    if not bounds.any():
        return NO_CHANGE
    differing = draw_order(images.items, sample.seed)
    differing = differing[bounds[differing] > 0]
    rows = differing[images.known[differing]]
    gains = image_gains(task, before, after, images)[rows].double().numpy()
    counts = len(differing), len(rows), int((gains > 0).sum()), int((gains < 0).sum())
    if task.gain_scale.pooled:
        gain, interval = gain_at_one_look(task, before, after) if len(rows) else (0.0, (-1.0, 1.0))
        verdict = _verdict(interval)
        more: int | None = _more_images(gain, interval, count_of(before)) if verdict == "unsure" else 0
        return Gain(gain, interval, verdict, *counts, more)

    # The user's own loss has no known bound, so twice the largest change that was seen stands in for it.
    bound = float(bounds.max()) if bounds.isfinite().all() else 2 * float(np.abs(gains).max(initial=1e-12))
    values = np.clip(gains / bound, -1, 1)
    # A draw from these images speaks of them. Other labels are themselves a sample, of the site.
    population = len(differing) if sample.kind == "disagreements" else None
    if random:
        mean = float(values.mean()) if len(values) else 0.0
        low, high = confidence_sequence(values, population)
    else:
        mean = float(values.sum()) / len(differing)
        unknown = 1 - len(rows) / len(differing)
        low, high = mean - unknown, mean + unknown
    verdict = _verdict((low, high))
    more = 0
    if verdict == "unsure":
        more = _more_labels(values, population) if random else None
    scale = bound * len(differing) / len(images)
    return Gain(scale * mean, (scale * low, scale * high), verdict, *counts, more)


def image_gains(task: Task, before: Stats, after: Stats, images: Images) -> Tensor:
    """The fall in each image's error; 0 for one without a label."""
    gains = torch.zeros(len(images), dtype=torch.float64)
    if images.known.any():
        gains[images.known] = (task.errors_in(before) - task.errors_in(after)).double()
    return gains


def _verdict(interval: Interval) -> Verdict:
    low, high = interval
    if low > 0:
        return "helped"
    if high < 0:
        return "hurt"
    return "no-change" if low == high else "unsure"


def _more_images(gain: float, interval: Interval, count: int) -> int | None:
    """An interval for one look narrows with the root of the number of images."""
    margin = (interval[1] - interval[0]) / 2
    if margin == 1:  # there were too few for any
        return 5
    more = count * ((margin / gain) ** 2 - 1) if gain else math.inf
    return math.ceil(more) if more < MOST_POOLED else None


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
