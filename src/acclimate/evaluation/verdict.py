"""Did an adapter help? Only labels can say so. Without them, all that shows is a collapse, or that nothing changed."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from acclimate.evaluation.gain import Verdict, gain_at_one_look
from acclimate.evaluation.intervals import Interval
from acclimate.evaluation.observation import Observation, effective_classes
from acclimate.support.rows import count_of
from acclimate.tasks.records import Decisions

NOTABLE = 0.01  # of the predictions


@dataclass(frozen=True)
class Evidence:
    """All values are shares of the checked images. Pairs are (before, after)."""

    changed: float
    steadiness: tuple[float, float]
    score: float  # positive where the new answers look better than the old; not an estimate of accuracy
    labels: int
    gain: float | None  # on those labels: in accuracy, or the fall in another task's error
    interval: Interval | None  # of the gain, at 95 %
    unit: str  # of the gain; "points" are hundredths
    separation: tuple[float, float]


def separation(features: Tensor, classes: Tensor) -> float:
    """Return η², the share of the variance of the N×D features that lies between the predicted classes."""
    centred = (features - features.mean(0)).double()
    members = F.one_hot(classes.unique(return_inverse=True)[1]).double()
    between = ((members.T @ centred).square().sum(1) / members.sum(0)).sum()
    return float(between / centred.square().sum().clamp(min=1e-30))


def reliability(decisions: Decisions) -> float:
    """Return M / (M + K) for M predictions and K classes. Separation says little if few predictions share a class."""
    count, classes = decisions.logits.shape
    return count / (count + classes)


def separation_gain(before: Observation, after: Observation) -> float:
    """Return the rise in class separation on each side's own features, plus the rise on the features from before.

    Training can pull features together around any answers, which inflates the first term but not the second.
    """
    old, new = before.decisions, after.decisions
    own, unchanged = (separation(side.features, new.classes) for side in (new, old))
    return reliability(old) * (own + unchanged - 2 * separation(old.features, old.classes))


def verdict_of(before: Observation, after: Observation) -> tuple[Verdict, Evidence]:
    """Return the verdict and its evidence. With labels, the gain's interval decides; without, a collapse is "hurt"."""
    task = before.task
    changed = after.changed_from(before)
    score = old = new = 0.0
    if before.decides:
        score = separation_gain(before, after)
        old, new = (separation(side.decisions.features, side.decisions.classes) for side in (before, after))

    verdict: Verdict = "no-change" if changed <= NOTABLE else "unsure"
    labels = 0
    gain = interval = None
    if before.stats and after.stats:
        labels = count_of(after.stats)
        gain, interval = gain_at_one_look(task, before.stats, after.stats)
        if interval[0] > 0 or interval[1] < 0:
            verdict = "helped" if gain > 0 else "hurt"
    elif collapsed(before, after):
        verdict = "hurt"
    steadiness = before.steadiness, after.steadiness
    return verdict, Evidence(changed, steadiness, score, labels, gain, interval, task.gain_scale.unit, (old, new))


def loses_classes(before: Observation, after: Observation) -> bool:
    """Whether the top class's share rose over halfway to 1, or the effective number of classes halved."""
    if not before.decides:
        return False
    old, new = before.decisions, after.decisions
    takes_over = float(new.mix.max()) > (1 + float(old.mix.max())) / 2
    return takes_over or effective_classes(new.logits) < effective_classes(old.logits) / 2


def collapsed(before: Observation, after: Observation) -> bool:
    """Whether classes were lost and feature separation fell, without a teacher to confirm the narrower mix."""
    return not after.taught and loses_classes(before, after) and separation_gain(before, after) < 0
