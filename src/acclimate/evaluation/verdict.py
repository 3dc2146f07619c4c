"""Did an adapter help? Right answers follow the groups that the images form among the features, and wrong ones cut
across them. A network that gives every image one class explains nothing, however sure and steady it is.

The thresholds were set on the tuning half of `study label-free`; docs/label-free.md has what was measured.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.comparison import Verdict
from acclimate.evaluation.intervals import Interval, Z
from acclimate.evaluation.observation import Observation
from acclimate.tasks import Task

NOTABLE = 0.01  # of the predictions
MIN_IMAGES = 48
MARGIN, STAKE = 0.035, 0.4  # the score that is needed: the first, and the second times the share of changed answers


@dataclass(frozen=True)
class Evidence:
    """All values are shares of the checked images. Pairs are (before, after)."""

    changed: float
    steadiness: tuple[float, float]
    score: float  # positive where the new answers look better than the old; not an estimate of accuracy
    labels: int
    gain: float | None  # on those labels: in accuracy, or the fall in another task's error
    interval: Interval | None  # of the gain, at 95 %
    separation: tuple[float, float] = (0.0, 0.0)


def least_images(task: Task) -> int:
    """To judge on. A segmenter makes a thousand decisions in each, though far from independent ones."""
    return MIN_IMAGES // 4 if task.spatial else MIN_IMAGES


def separation(features: Tensor, classes: Tensor) -> float:
    """η²: the share of the variance of the features N×D that lies between the predicted classes."""
    centred = (features - features.mean(0)).double()
    members = F.one_hot(classes.unique(return_inverse=True)[1]).double()
    between = ((members.T @ centred).square().sum(1) / members.sum(0)).sum()
    return float(between / centred.square().sum().clamp(min=1e-30))


def reliability(seen: Observation) -> float:
    """N / (N + K). Where most images have a class to themselves, separation says nothing."""
    return len(seen.predictions) / (len(seen.predictions) + seen.predictions.shape[1])


def separation_gain(before: Observation, after: Observation) -> float:
    """The rise in separation among each side's own features, plus that among the first side's.

    Training can pull features together around any answers, which inflates the first term but not the second.
    """
    before, after = before.decisions, after.decisions
    old = separation(before.outputs.features, before.classes)
    own, unchanged = (separation(side.outputs.features, after.classes) for side in (after, before))
    return reliability(before) * (own + unchanged - 2 * old)


def weigh(
    before: Observation, after: Observation, images: Images, independent: bool = True
) -> tuple[Verdict, Evidence]:
    """Labels decide where they can. Images that chose the adapter are not `independent`, and prove no gain."""
    task, changed = before.task, after.changed_from(before)
    score, separations = 0.0, (0.0, 0.0)
    if task.categorical:
        score, (old, new) = separation_gain(before, after), (before.decisions, after.decisions)
        separations = separation(old.outputs.features, old.classes), separation(new.outputs.features, new.classes)
    needed, enough = MARGIN + STAKE * changed, len(images) >= least_images(task)

    verdict: Verdict = "unsure"
    if changed <= NOTABLE:
        verdict = "no-change"
    elif collapsed(before, after) or (enough and score < -needed):
        verdict = "hurt"
    elif enough and independent and score > needed:
        verdict = "helped"

    known, gain, interval = images.known, None, None
    if known.any():
        errors = (task.errors(side.outputs.logits[known], images.labels[known]) for side in (before, after))
        gain, interval = paired_gain(*errors)
        if interval[0] > 0 or interval[1] < 0:
            verdict = "helped" if gain > 0 else "hurt"
        elif (verdict == "helped" and gain < 0) or (verdict == "hurt" and gain > 0):
            verdict = "unsure"
    steadiness = before.steadiness, after.steadiness
    return verdict, Evidence(changed, steadiness, score, int(known.sum()), gain, interval, separations)


def paired_gain(before: Tensor, after: Tensor) -> tuple[float, Interval]:
    """The fall in the mean of these errors, with the interval of Agresti and Min (2005).

    For errors of 0 and 1, that adds half an image to each of the four outcomes. For others, the two halves that differ
    do so by the largest difference that was seen.
    """
    gains, count = (before - after).double(), len(before) + 2
    largest = float(gains.abs().max()) or float(torch.cat([before, after]).eq(0).any()) or float(before.abs().max())
    centre = float(gains.sum()) / count
    width = Z * math.sqrt(float(gains.square().sum()) + largest**2 - count * centre**2) / count
    return float(gains.mean()), (max(-largest, centre - width), min(largest, centre + width))


def collapsed(before: Observation, after: Observation) -> bool:
    """One class has taken over half of the images that lay outside the commonest, and the features do not bear it out.

    At a site with one common class, they do.
    """
    if not before.task.categorical or after.mix.max() <= (1 + before.mix.max()) / 2:
        return False
    return separation_gain(before, after) < 0
