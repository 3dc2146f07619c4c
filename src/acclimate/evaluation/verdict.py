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
    """η²: the share of the variance of the features N×D that lies between the predicted classes."""
    centred = (features - features.mean(0)).double()
    members = F.one_hot(classes.unique(return_inverse=True)[1]).double()
    between = ((members.T @ centred).square().sum(1) / members.sum(0)).sum()
    return float(between / centred.square().sum().clamp(min=1e-30))


def reliability(decisions: Decisions) -> float:
    """M / (M + K). Where most decisions have a class to themselves, separation says nothing."""
    count, classes = decisions.logits.shape
    return count / (count + classes)


def separation_gain(before: Observation, after: Observation) -> float:
    """The rise in separation among each side's own features, plus that among the first side's.

    Training can pull features together around any answers, which inflates the first term but not the second.
    """
    old, new = before.decisions, after.decisions
    own, unchanged = (separation(side.features, new.classes) for side in (new, old))
    return reliability(old) * (own + unchanged - 2 * separation(old.features, old.classes))


def verdict_of(before: Observation, after: Observation) -> tuple[Verdict, Evidence]:
    """If both sides have stats, the verdict is that of the gain's interval."""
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
    """One class has taken over half of the answers outside the commonest, or the effective number of classes halved."""
    if not before.decides:
        return False
    old, new = before.decisions, after.decisions
    takes_over = float(new.mix.max()) > (1 + float(old.mix.max())) / 2
    return takes_over or effective_classes(new.logits) < effective_classes(old.logits) / 2


def collapsed(before: Observation, after: Observation) -> bool:
    """Classes were lost, and the features do not bear that out. At a site with one common class, they do."""
    return loses_classes(before, after) and separation_gain(before, after) < 0
