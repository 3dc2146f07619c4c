"""Whether a class or the reported metric has clearly fallen, whatever the pooled count of errors says.

A class is judged by a score that counts its false alarms too: F1, IoU or average precision. Recall alone would flatter
a broken base, which is never wrong about the class that it gives to everything.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acclimate.evaluation.gain import Trial
from acclimate.evaluation.intervals import ALPHA, MOST_GROUPS, jackknife_std
from acclimate.evaluation.scores import metric_of
from acclimate.tasks import scores

F1 = "f1"
NOTABLE = 0.02  # fall, as a share of the score before
LEAST_WORSE = 5  # subsets of the labels in which a score must be worse; five of five has a chance of 1 in 32

Sides = Callable[[np.ndarray], np.ndarray]  # from images' positions, 2×S scores before and after; NaN where undefined


@dataclass(frozen=True)
class Fall:
    """A clear fall in a `metric`, or with `of_class` in that class's score. Scores are on the labelled images."""

    metric: str
    of_class: str | None
    before: float
    after: float
    least: float  # the lower confidence bound of the loss
    accepted: bool = False


class ClassPredictions(NamedTuple):
    """A row for each (image, class) pair that the labels can judge: which models predict it, and if it is true."""

    images: np.ndarray
    classes: np.ndarray
    before: np.ndarray  # whether the baseline makes it
    after: np.ndarray
    true: np.ndarray
    agreed: np.ndarray  # by class: unlabelled predictions of both models, scaled to the sample. They count as right.

    @classmethod
    def of_classes(
        cls, before: np.ndarray, after: np.ndarray, labels: np.ndarray, trusted: np.ndarray
    ) -> "ClassPredictions":
        """Build the rows from each image's predicted class before and after, and the `trusted` labels."""
        rows = np.flatnonzero(trusted)
        named = np.stack([before[rows], after[rows], labels[rows]])
        images, classes = np.unique(np.stack([np.tile(rows, 3), named.ravel()]), axis=1)
        agree = before == after
        missing = max(0.0, trusted[~agree].sum() / max((~agree).sum(), 1) * agree.sum() - trusted[agree].sum())
        unasked = before[agree & ~trusted]
        agreed = np.bincount(unasked) * missing / max(len(unasked), 1)
        old, new, true = (side[images] == classes for side in (before, after, labels))
        return cls(images, classes, old, new, true, agreed)

    def f1(self, positions: np.ndarray, count: int) -> np.ndarray:
        """Return 2×`count` values of F1 = 2·hits / (predicted + true), on these images."""
        kept = np.isin(self.images, positions)
        agreed = np.pad(self.agreed, (0, count - len(self.agreed))) * kept.sum() / max(len(kept), 1)

        def total(flags: np.ndarray) -> np.ndarray:
            return np.bincount(self.classes[kept], flags[kept], count) + agreed

        truths = np.where(total(self.true) > 0, total(self.true), math.nan)
        return np.stack([2 * total(side & self.true) / (total(side) + truths) for side in (self.before, self.after)])


def clear_falls(trial: Trial, predictions: ClassPredictions | None, classes: Sequence[str]) -> list[Fall]:
    """Return the scores that clearly fell, worst first. Without `predictions`, the task scores each class."""
    task = trial.task
    positions = trial.labelled
    if len(positions) < LEAST_WORSE:
        return []
    if trial.answered is None:
        leading = next(iter(scores(task, trial.after)))
        sign = metric_of(task, leading).sign
    else:
        leading, sign = F1, 1

    def by_class(rows: np.ndarray) -> np.ndarray:
        if predictions is not None:
            return predictions.f1(rows, len(classes))
        return trial.per_class(rows, range(len(classes)), missing=math.nan)

    def overall(rows: np.ndarray) -> np.ndarray:
        return np.array([[task.scoring.leading_metric(side)] for side in trial.stats(rows)])

    falls = []
    if trial.answered is None and not task.gain_scale.of_metric:
        falls += [Fall(leading, None, *values) for _, values in _fallen(overall, positions, sign)]
    if len(classes) > 1 or not task.gain_scale.of_metric:  # otherwise the gain says the same
        metric = leading if predictions is None else F1
        falls += [Fall(metric, classes[number], *values) for number, values in _fallen(by_class, positions, sign)]
    return falls


def _fallen(sides: Sides, positions: np.ndarray, sign: int) -> list[tuple[int, tuple[float, float, float]]]:
    """Return (index, (before, after, lower bound of the loss)) for each score that clearly fell, worst first.

    The test is Student's on the jackknife, one-sided, and α is shared among the scores that changed.
    """
    from scipy.stats import t

    def loss(rows: np.ndarray) -> np.ndarray:
        before, after = sides(rows)
        return np.nan_to_num(sign * (before - after))

    before, after = sides(positions)
    losses = np.nan_to_num(sign * (before - after))
    notable = losses > NOTABLE * np.abs(np.nan_to_num(before))
    if not notable.any():
        return []
    parts = min(len(positions), MOST_GROUPS)
    worse = np.sum([loss(positions[part::parts]) > 0 for part in range(parts)], 0)
    errors = jackknife_std(lambda kept: loss(positions[kept]), np.arange(len(positions))) / math.sqrt(len(positions))
    least = losses - t.ppf(1 - ALPHA / np.count_nonzero(losses), parts - 1) * errors
    clear = notable & (worse >= LEAST_WORSE) & (least > 0)
    return [(int(k), (float(before[k]), float(after[k]), float(least[k]))) for k in np.argsort(-losses) if clear[k]]
