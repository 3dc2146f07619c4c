"""Better than the base is not always good enough: floors for an adapter's metrics, and for each of its classes.

A gate needs all of its floors to be shown, so each may take the whole α (Berger 1982).
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from acclimate.data.images import Images
from acclimate.evaluation.gain import Trial
from acclimate.evaluation.intervals import ALPHA, LEAST_JACKKNIFED, jackknife_std, mean_lower_bound, t_lower_bound
from acclimate.evaluation.scores import metric_of
from acclimate.support.errors import InputError, listing
from acclimate.support.rows import Stats
from acclimate.tasks import Task, scores

MOST_GAPS = 0.1  # the largest unlabelled share of a run whose figures are still quoted as the site's


@dataclass(frozen=True)
class Floor:
    """A required level of a `metric` and its outcome. With `of_class`, `required` is the most that class may lose."""

    metric: str
    of_class: str | None
    required: float
    value: float | None  # on the labels
    worst: float | None  # the worst value that the labels allow at 95 %; None if unbounded
    met: bool
    is_open: bool = True  # whether more labels could still meet it: false if `value` itself misses


def check_floors(task: Task, minimum: Mapping[str, float], max_class_loss: float | None) -> None:
    if task.units:  # the user's own task names its metrics only when it computes them
        check_metric_names(minimum, task.units)
    for name, value in minimum.items():
        if not math.isfinite(value) or (metric_of(task, name).share and not 0 <= value <= 1):
            raise InputError(f"The floor for {name} is on the metric's own scale, such as 0.7 for 70 %, not {value:g}.")
    if max_class_loss is not None and not 0 <= max_class_loss <= (task.gain_scale.limit or math.inf):
        raise InputError(f"A class's loss is on its own scale, such as 0.05 for five points, not {max_class_loss:g}.")


def check_metric_names(names: Iterable[str], known: Mapping[str, object]) -> None:
    if unknown := set(names) - set(known):
        raise InputError(f"Unknown metric '{min(unknown)}'. This task has {listing(known)}.")


def site_stats(trial: Trial) -> Stats | None:
    """Return the adapter's stats if the labels are a random sample of all images, or else None."""
    run, gaps = trial.run
    most = 2 * len(run) > trial.order.all(trial.trusted).sum()
    only_disagreements = gaps and trial.bounds[run.images].all() and not trial.bounds[trial.order.images].all()
    if len(run) < LEAST_JACKKNIFED or gaps > MOST_GAPS * len(run) or not most or only_disagreements:
        return None
    return trial.stats(run.images)[1]


def floors_of(trial: Trial, images: Images, minimum: Mapping[str, float], max_class_loss: float | None) -> list[Floor]:
    """Return every floor that was asked for. Where images form clusters, it must hold with their wider margin too."""
    found = [metric_floor(trial, name, value) for name, value in minimum.items()]
    if max_class_loss is not None:
        labels = images.labels.numpy() if images.labelled().by_class else None
        found += class_floors(trial, labels, images.classes, max_class_loss)
    if not found or not trial.by_cluster:
        return found
    once_each = floors_of(trial.by_cluster[0], images, minimum, max_class_loss)
    return [_widened(trial, floor, once) for floor, once in zip(found, once_each, strict=True)]


def _widened(trial: Trial, floor: Floor, once: Floor) -> Floor:
    if floor.worst is None or once.worst is None:
        return replace(floor, worst=None, met=False)
    sign = metric_of(trial.task, floor.metric).sign if floor.of_class is None else -1
    worst = min(sign * floor.worst, sign * once.worst)
    if floor.value is not None and once.value is not None:
        worst = trial.lowered(*(sign * value for value in (floor.value, floor.worst, once.value, once.worst)))
    return replace(floor, worst=sign * worst, met=worst >= sign * floor.required)


def metric_floor(trial: Trial, name: str, required: float) -> Floor:
    """Test a floor on one metric. For an error, such as the MAE, `required` is the most that it may be."""
    task = trial.task
    if trial.scored.any():
        check_metric_names([name], scores(task, trial.after))
    metric = metric_of(task, name)
    sign = metric.sign
    run, gaps = trial.run

    def level(rows: np.ndarray) -> float:
        try:
            return sign * float(task.scoring.score(trial.stats(run.images[rows])[1])[name])
        except (ValueError, ZeroDivisionError):  # the user's own metric may be undefined on some of the images
            return math.nan

    if len(run) < LEAST_JACKKNIFED:
        return Floor(name, None, required, None, None, False)
    value = level(np.ones(len(run.images), bool))
    if metric.binomial:
        right = np.zeros(len(trial.scored))
        right[trial.scored] = (task.scoring.errors_in(trial.after) == 0).numpy()
        lows = 2 * trial.order.means(right * trial.trusted) - 1
        worst = min(value, (1 + mean_lower_bound(lows, ALPHA / 2)) / 2)
    else:
        deviation = float(jackknife_std(level, run.places))
        if 0 <= sign * value <= 1 and sign > 0 and not task.gain_scale.pooled:
            deviation = max(deviation, 1 / math.sqrt(len(run)))  # a flawless sample may hide one miss
        worst = t_lower_bound(value, deviation, len(run), gaps, value - 3 * deviation, ALPHA)
    quoted = _finite(sign * value) if site_stats(trial) else None
    is_open = quoted is None or value > sign * required
    return Floor(name, None, required, quoted, _finite(sign * worst), worst >= sign * required, is_open)


def class_floors(trial: Trial, labels: np.ndarray | None, classes: tuple[str, ...], allowed: float) -> list[Floor]:
    """Return a floor for each labelled class. `labels` has each image's class, for a single-label task."""
    task = trial.task
    if not trial.trusted.any():
        return [Floor("", "", allowed, None, None, False)]
    name = next(iter(scores(task, trial.after)))
    present = sorted(set().union(*map(task.scoring.per_class, trial.stats(np.flatnonzero(trial.trusted)))))
    if not present:
        raise InputError(f"The task '{task.name}' has no figure for each class. Set a floor with --min.")
    run, gaps = trial.run

    def change(rows: np.ndarray) -> np.ndarray:
        before, after = trial.per_class(run.images[rows], present, missing=0.0)
        return metric_of(task, name).sign * (after - before)

    changes = deviations = np.full(len(present), math.nan)
    if len(run) >= LEAST_JACKKNIFED:
        changes = change(np.ones(len(run.images), bool))
        deviations = jackknife_std(change, run.places) if labels is None else deviations
    floors = []
    for position, value, deviation in zip(present, changes.tolist(), deviations.tolist(), strict=True):
        if labels is None:
            lowest = t_lower_bound(value, deviation, len(run), gaps, -abs(value) - 2 * deviation, ALPHA)
        else:
            lowest = _lowest_recall_change(trial, trial.trusted & (labels == position))
        loss = _finite(-value) if site_stats(trial) else None
        is_open = loss is None or loss < allowed
        floors.append(Floor(name, classes[position], allowed, loss, _finite(-lowest), -lowest <= allowed, is_open))
    return floors


def _lowest_recall_change(trial: Trial, own: np.ndarray) -> float:
    """Return a lower bound, at most 0, on the change in recall of the class whose labelled images are `own`.

    An unlabelled disagreement counts as a broken image of this class. An unlabelled agreement may be of this class
    too, and would then speak against any loss. Leaving it out is safe for a bound of 0 or less.
    """
    order = trial.order
    unknown = ~trial.trusted & (trial.bounds > 0)
    shares = order.means(own | unknown)
    lows = order.means(trial.gains * own - unknown)[shares > 0] / shares[shares > 0]
    return min(0.0, mean_lower_bound(lows, ALPHA / 2))


def _finite(value: float) -> float | None:
    return value + 0.0 if math.isfinite(value) else None  # the sum turns −0 into 0
