"""Did an adapter help? Wrong predictions are more easily upset by a small change to the image than right ones."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from acclimate.data.images import Images
from acclimate.evidence.observation import Observation

Verdict = Literal["helped", "no-change", "hurt", "unsure"]

COPIES = 2
NOTABLE = 0.01
MIN_CHANGED = 0.06  # with fewer, the evidence cannot tell a gain from a loss
FLATTER = 1.15  # times the effective number of classes
FORCED = 0.03  # the gain in steadiness that a wrongly even mix has been seen to reach
MIN_IMAGES = 48
Z = 1.96


@dataclass(frozen=True)
class Evidence:
    """All values are shares of the checked images. Pairs are (before, after)."""

    changed: float
    steadiness: tuple[float, float]
    score: float  # positive where the new answers look better than the old; not an estimate of accuracy
    labels: int
    gain: float | None  # in accuracy, on those labels
    interval: tuple[float, float] | None  # of the gain, at 95 %


def weigh(before: Observation, after: Observation, images: Images) -> tuple[Verdict, Evidence]:
    """It helped if predictions became steadier, and the score agrees. Training can inflate steadiness alone.

    For a changed image, let a and b be the support of the old and the new answer. The old one is taken to be right
    with probability a, and the new one with (1 − a)·b: only if the old one is wrong. The score is the mean of their
    difference, and training cannot touch a.
    """
    changed = before.predicted != after.predicted
    scores = changed * ((1 - before.support) * after.support - before.support)
    (score_low, score_high), (low, high) = _interval(scores), _interval(after.steadiness - before.steadiness)
    # Forcing an even mix on an uneven site also makes predictions steadier, so a flatter mix needs more proof.
    flatter = after.variety > FLATTER * before.variety
    agrees = (score_low > 0 and low > FORCED) if flatter else (score_high > 0 and low > 0)
    share, enough = float(changed.float().mean()), len(changed) >= MIN_IMAGES

    verdict: Verdict = "unsure"
    if share <= NOTABLE:
        verdict = "no-change"
    elif collapsed(before, after) or (enough and (high < 0 or (score_high < -NOTABLE and low <= 0))):
        verdict = "hurt"
    elif enough and share >= MIN_CHANGED and agrees:
        verdict = "helped"

    known, labels, gain, interval = images.known, images.labels, None, None
    if known.any():
        gain, interval = paired_gain((before.predicted == labels)[known], (after.predicted == labels)[known])
        if interval[0] > 0 or interval[1] < 0:
            verdict = "helped" if gain > 0 else "hurt"
        elif (verdict == "helped" and gain < 0) or (verdict == "hurt" and gain > 0):
            verdict = "unsure"
    steadiness = float(before.steadiness.mean()), float(after.steadiness.mean())
    return verdict, Evidence(share, steadiness, float(scores.mean()), int(known.sum()), gain, interval)


def prefers(first: Observation, second: Observation) -> bool:
    """Whether the second has more support where the two differ. Both must have been trained alike."""
    return _interval((first.predicted != second.predicted) * (second.support - first.support))[0] > 0


def _interval(values: Tensor) -> tuple[float, float]:
    mean, margin = float(values.mean()), Z * float(values.std(correction=0)) / math.sqrt(len(values))
    return mean - margin, mean + margin


def paired_gain(before: Tensor, after: Tensor) -> tuple[float, tuple[float, float]]:
    """The change in accuracy, with the interval of Agresti and Min (2005): half an image is added to each outcome."""
    won, lost, n = int((after & ~before).sum()), int((before & ~after).sum()), len(before)
    centre = (won - lost) / (n + 2)
    width = Z * math.sqrt(won + lost + 1 - (won - lost) ** 2 / (n + 2)) / (n + 2)
    return (won - lost) / n, (max(-1.0, centre - width), min(1.0, centre + width))


def collapsed(before: Observation, after: Observation) -> bool:
    """One class has taken over half of the images that lay outside the commonest class."""
    return before.task.categorical and bool(after.mix.max() > (1 + before.mix.max()) / 2)
