"""An adapter's gain over the base on the site's future images.

The premise is that the data's units are independent draws from the site. `Order` shuffles them by their names, so they
still are, whatever anybody then chooses to label. Each unit's gain is known if it has a label, and otherwise lies
within the most that a label could make of it. The intervals need no more than that, so no way of labelling can
mislead them: it can only waste labels. Where units form clusters, an interval has at least the margins of one unit
from each cluster.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from acclimate.evaluation.intervals import (
    ALPHA,
    LEAST_JACKKNIFED,
    Interval,
    confidence_sequence,
    jackknife,
    jackknife_std,
    paired_mean,
    share_sequence,
    t_lower_bound,
    t_sequence,
)
from acclimate.evaluation.sampling import informative, usual_bound
from acclimate.evaluation.units import Order, run_length
from acclimate.support.rows import Stats, count_of, select
from acclimate.tasks import Task

Verdict = Literal["helped", "no-change", "hurt", "unsure"]
# How α is split. Most goes to the lower end, which gates use. The share of disagreements cannot change the sign.
LOW_ALPHA, HIGH_ALPHA, SHARE_ALPHA = 0.8, 0.1, 0.1
MOST_LABELS = 20_000  # the most further labels that are ever suggested


@dataclass(frozen=True)
class Gain:
    """`gain` is the fall in the task's error: for classes, the rise in accuracy. The counts are of units."""

    gain: float
    interval: Interval
    verdict: Verdict
    disagreements: int
    labelled: int  # of those, in the run from the top of the draw
    skipped: int  # in that run
    stray: int  # labelled, but further down
    fixed: int
    broken: int
    more_labels: int | None  # that would likely settle an open case; None if all that the data has left would not


@dataclass(frozen=True)
class Trial:
    """The base and one adapter on some data. Arrays have a value for each image."""

    task: Task
    before: Stats
    after: Stats
    scored: np.ndarray  # whether it has a row in those stats
    trusted: np.ndarray  # whether its label counts
    bounds: np.ndarray  # the task's `largest_change`
    order: Order
    answered: np.ndarray | None = None  # each image's gain, where a person's answers give it in place of labels
    unanswered: np.ndarray | None = None  # and then the part of its bound that they leave open
    clusters: np.ndarray | None = None  # its video or scene
    familiar: np.ndarray | None = None  # whether a label from its cluster trained the adapter

    @property
    def unknown(self) -> np.ndarray:
        """The most by which each image's true gain can differ from `gains`."""
        return np.where(self.trusted, 0.0 if self.unanswered is None else self.unanswered, self.bounds)

    @property
    def labelled(self) -> np.ndarray:
        """The positions of the images whose label counts, in the random order."""
        return self.order.images[self.trusted[self.order.images]]

    @cached_property
    def by_cluster(self) -> "tuple[Trial, float] | None":
        """A trial of one image from each cluster unseen in training, and the factor by which its margins widen.

        The factor is Kish's, for uneven cluster sizes. It leaves out a cluster of over half of the images, which is the
        site's usual view and no accident of the sample. None if all images are independent.
        """
        if self.clusters is None or self.familiar is None:
            return None
        fresh = self.order.images[~self.familiar[self.order.images]]
        _, firsts, sizes = np.unique(self.clusters[fresh], return_index=True, return_counts=True)
        if len(firsts) == len(self.order.images):
            return None
        shares = sizes / max(len(fresh), 1)
        factor = math.sqrt(max(1.0, len(shares) * np.square(shares[shares <= 0.5]).sum()))
        return replace(self, order=Order(fresh[np.sort(firsts)], np.arange(len(firsts))), clusters=None), factor

    def lowered(self, value: float, low: float, once: float, once_low: float) -> float:
        """Return `low`, widened to the margin of the `by_cluster` trial: its value `once` less its `once_low`."""
        assert self.by_cluster is not None
        assert self.familiar is not None
        if self.familiar[self.order.images].any():  # clusters seen in training inflate the value
            value = min(value, once)
        return min(low, value - self.by_cluster[1] * max(0.0, once - once_low))

    @cached_property
    def gains(self) -> np.ndarray:
        """The fall in each image's error; 0 without a trusted label."""
        if self.answered is not None:
            return np.where(self.trusted, self.answered, 0.0)
        gains = np.zeros(len(self.scored))
        scoring = self.task.scoring
        if self.trusted.any():
            gains[self.scored] = (scoring.errors_in(self.before) - scoring.errors_in(self.after)).double().numpy()
        if not self.task.gain_scale.pooled and scoring.is_bounded:
            gains = gains.clip(-self.bounds, self.bounds)  # only a detector's can lie beyond, by its boxes' drift
        return gains * self.trusted

    def stats(self, positions: np.ndarray) -> tuple[Stats, Stats]:
        """Return the stats before and after, for the labelled images at `positions`."""
        rows = torch.from_numpy(self.scored.cumsum()[positions] - 1)
        return select(self.before, rows), select(self.after, rows)

    def per_class(self, positions: np.ndarray, classes: Sequence[int], missing: float) -> np.ndarray:
        """Return 2×K scores of the `classes` on these images, before and after. One without a score gets `missing`."""
        sides = map(self.task.scoring.per_class, self.stats(positions))
        return np.array([[side.get(number, missing) for number in classes] for side in sides])

    @cached_property
    def run(self) -> tuple[Order, int]:
        """The labelled run from the top of all units, agreeing ones too, and the number of gaps in it."""
        labelled = self.order.all(self.trusted)
        labelled[run_length(labelled) :] = False
        gaps = run_length(labelled) - int(labelled.sum())
        members = labelled[self.order.places]
        places = np.unique(self.order.places[members], return_inverse=True)[1]
        return Order(self.order.images[members], places), gaps


def measure_gain(trial: Trial, alpha: float = ALPHA, most_labels: int = MOST_LABELS) -> Gain:
    """Return the gain, its interval and its verdict. `most_labels` caps the search for `more_labels`."""
    order = trial.order
    open_images = informative(trial.task, trial.bounds)
    differs = order.means(open_images) > 0
    labelled = order.all(trial.trusted | ~open_images)[differs]
    run = run_length(labelled)
    gains = order.means(trial.gains)[differs][:run][labelled[:run]]
    unlabelled = int((~labelled).sum())
    measure = _pooled_gain if trial.task.gain_scale.pooled else _mean_gain
    gain, (low, high), more = measure(trial, gains, alpha, min(most_labels, unlabelled))

    # Labels beyond the run count for the interval, and can move it off the estimate.
    gain = min(max(gain, low), high) if low <= high else gain
    low, high = sorted((low, high))
    if trial.by_cluster:
        once = measure_gain(trial.by_cluster[0], alpha, most_labels)
        limit = trial.task.gain_scale.limit or math.inf
        low = max(-limit, trial.lowered(gain, low, once.gain, once.interval[0]))
        high = min(limit, max(high, gain + trial.by_cluster[1] * (once.interval[1] - once.gain)))
        if once.more_labels is None or more is None:
            more = None
        else:  # some of the labels go to clusters that have one
            more = min(max(more, 2 * once.more_labels), unlabelled) or None

    verdict: Verdict = "unsure"
    if low > 0:
        verdict = "helped"
    elif high < 0:
        verdict = "hurt"
    elif len(order) and not trial.bounds.any():
        verdict = "no-change"
    if verdict != "unsure":
        more = 0
    return Gain(
        gain=gain,
        interval=(low, high),
        verdict=verdict,
        disagreements=len(labelled),
        labelled=len(gains),
        skipped=run - len(gains),
        stray=int(labelled[run:].sum()),
        fixed=int((gains > 0).sum()),
        broken=int((gains < 0).sum()),
        more_labels=more,
    )


def _mean_gain(trial: Trial, gains: np.ndarray, alpha: float, left: int) -> tuple[float, Interval, int | None]:
    """Return the gain p·μ, its interval and the labels still needed. A share p of units disagree, with mean gain μ.

    Each factor has an interval, and their errors add up to α. The largest change in the data bounds the draws of μ. For
    a class that is exact. Otherwise it leaves out the one future unit in N + 1 that changes by more.

    An outlier, such as a crowded photo, would make that bound useless. So draws are clipped, and the part that is cut
    off counts only against a claim: as its total in the data, plus a standard error.
    """
    order = trial.order
    if not trial.task.scoring.is_bounded:
        trial = replace(trial, bounds=_assumed_bounds(trial))
    largest = order.means(trial.bounds)
    differs = largest > 0
    bound = trial.task.gain_scale.limit or float(trial.bounds.max()) or 1.0
    if differs.any():
        bound = usual_bound(largest[differs])
    known, unknown = (order.means(values)[differs] / bound for values in (trial.gains, trial.unknown))
    lows, highs = known - unknown, known + unknown
    alphas = LOW_ALPHA * alpha, HIGH_ALPHA * alpha
    low, high = confidence_sequence(lows.clip(-1, 1), highs.clip(-1, 1), alphas)
    low -= _excess(-lows)
    high += _excess(highs)
    mean = float(gains.mean()) / bound if len(gains) else 0.0
    if len(gains) == len(lows) > 0:  # with every label, the data's own gain is reported, and must lie within
        low = min(low, mean)
        high = max(high, mean)
    shares = share_sequence(int(differs.sum()), len(differs), SHARE_ALPHA * alpha)
    interval = bound * min(low * share for share in shares), bound * max(high * share for share in shares)
    more = _more_labels(gains / bound, left, alphas) if low <= 0 <= high else 0
    return bound * mean * int(differs.sum()) / max(len(differs), 1), interval, more


def _assumed_bounds(trial: Trial) -> np.ndarray:
    """Return bounds for an unbounded loss: each image's change in outputs, times the steepest slope seen on labels.

    A loss with steps has no slope, so twice the largest change that was seen limits the bound of the usual image.
    An image whose outputs change by more than usual counts as that many images, so a crowded photo widens no other.
    """
    seen = trial.trusted & (trial.bounds > 0)
    changes = np.abs(trial.gains[seen])
    if not changes.any():
        return trial.bounds
    by_slope = (changes / trial.bounds[seen]).max() * trial.bounds
    sizes = np.maximum(1, trial.bounds / np.quantile(trial.bounds[seen], 0.9))
    return np.minimum(by_slope, 2 * (changes / sizes[seen]).max() * sizes)


def _excess(values: np.ndarray) -> float:
    """Return the mean of the parts above 1, plus its standard error."""
    parts = (values - 1).clip(min=0)
    return float(parts.sum() + np.linalg.norm(parts)) / max(len(values), 1)


def _more_labels(values: np.ndarray, left: int, alphas: tuple[float, float]) -> int | None:
    """Estimate how many more labelled disagreements would settle the sign, or return None if `left` are too few."""
    more = 0
    while len(values) and more < left:
        more = min(left, max(5, math.ceil(1.25 * more)))
        longer = np.resize(values.clip(-1, 1), len(values) + more)
        low, high = confidence_sequence(longer, longer, alphas)
        if low > 0 or high < 0:
            return more
    return None


def _pooled_gain(trial: Trial, gains: np.ndarray, alpha: float, left: int) -> tuple[float, Interval, int | None]:
    """Return a pooled metric's gain, its interval and the labels still needed.

    Such a metric is close to a mean of each unit's part in it, and that part has no useful bound.

    So the interval is approximate: it treats those parts as normal, with the jackknife's spread. A few labels may miss
    the units that change most, so the spread is at least what the changes of all units suggest. A gap counts as a loss
    of the gain and two deviations, or for the upper end as such a win.
    """
    task = trial.task
    limit = task.gain_scale.limit
    run, gaps = trial.run

    def gain_of(rows: np.ndarray) -> float:
        before, after = trial.stats(run.images[rows])
        return task.scoring.pooled_score(after) - task.scoring.pooled_score(before)

    gain = gain_of(np.ones(len(run.images), bool)) if len(run) else 0.0
    if len(run) < LEAST_JACKKNIFED or not math.isfinite(gain):
        return float(np.nan_to_num(gain)), (-limit, limit), min(left, LEAST_JACKKNIFED) or None
    changes = trial.order.means(trial.bounds)
    seen = float(run.means(trial.bounds).mean())
    if seen:
        deviation = max(float(jackknife_std(gain_of, run.places)), abs(gain) * float(changes.std()) / seen)
    else:  # no labelled unit changed, which says little of the others
        deviation = limit / math.sqrt(len(run))
    worst = -abs(gain) - 2 * deviation
    low = t_lower_bound(gain, deviation, len(run), gaps, worst, alpha)
    high = -t_lower_bound(-gain, deviation, len(run), gaps, worst, alpha)
    counts = range(len(run) + 1, len(run) + left + 1)
    enough = next((count for count in counts if t_sequence(count, alpha) * deviation < abs(gain)), None)
    return gain, (max(low, -limit), min(high, limit)), enough and enough - len(run)


def gain_at_one_look(task: Task, before: Stats, after: Stats) -> tuple[float, Interval]:
    """Return the gain and a fixed-sample interval from a random sample. `adapt` reports it; no gate relies on it."""
    if not task.gain_scale.pooled:
        return paired_mean(task.scoring.errors_in(before), task.scoring.errors_in(after))

    def gain(rows: torch.Tensor) -> float:
        return task.scoring.pooled_score(select(after, rows)) - task.scoring.pooled_score(select(before, rows))

    count = count_of(before)
    return gain(torch.arange(count)), jackknife(gain, count, (-1.0, 1.0))
