"""Temperature scaling (Guo et al. 2017), since adaptation raises confidence whether or not accuracy rises."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from acclimate.adapters import Norm
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.head import Head, head_of, may_own_head, owning
from acclimate.methods.auto.labels import Learnt
from acclimate.methods.auto.search import Search
from acclimate.tasks import Task

HOTTEST = 100.0
PRIOR_IMAGES, LEAST_UNSEEN = 30, 16
CAUTION = 0.5  # standard errors, since too much confidence lets wrong answers pass a threshold downstream
TOLERANCE = 0.005


def mean_confidence(task: Task, logits: Tensor) -> float:
    return float(task.predict(logits).amax(1).mean())


def temperature_for(task: Task, logits: Tensor, confidence: float) -> float:
    """The T ≥ 1 under which logits / T have this mean confidence, or come nearest to it."""
    from scipy.optimize import brentq

    def excess(temperature: float) -> float:
        return mean_confidence(task, logits / temperature) - confidence

    if excess(1.0) <= TOLERANCE:
        return 1.0
    return HOTTEST if excess(HOTTEST) >= 0 else float(brentq(excess, 1.0, HOTTEST, xtol=1e-3))


def like_the_base(search: Search, best: Candidate) -> Candidate:
    """Return `best` with a temperature that caps its mean confidence at the base's. Used without labels."""
    if not search.classifies:
        return best
    task = search.model.task
    limit = mean_confidence(task, search.base.seen.outputs.logits)
    return _softened(search, best, temperature_for(task, best.seen.outputs.logits, limit))


def calibrated(search: Search, learnt: Learnt) -> Candidate:
    """Return the chosen candidate with a temperature that caps confidence on unseen images at estimated accuracy."""
    best = learnt.chosen
    if not search.classifies:
        return best
    unseen = slice(-search.reserved, None) if search.reserved >= LEAST_UNSEEN else slice(None)
    accuracy = _accuracy(search, learnt, unseen)
    return _softened(search, best, temperature_for(search.model.task, best.seen.outputs.logits[unseen], accuracy))


def _accuracy(search: Search, learnt: Learnt, unseen: slice) -> float:
    """Return a cautious cross-validated accuracy, smoothed by a prior because a few labels give a rough estimate.

    The prior is one right answer, one wrong, and up to PRIOR_IMAGES answers on `unseen` images, each at the probability
    that the pseudo-labels give it. Tuning's folds are short and have half of the labels, so the untuned candidate's
    count stands where that is higher.
    """
    estimates = (learnt.estimates[candidate] for candidate in (learnt.chosen, learnt.untuned))
    errors = min(float(search.model.task.scoring.errors_in(seen.stats or {}).sum()) for seen in estimates)
    assert learnt.plan.probabilities is not None
    count = len(search.labelled)
    chances = learnt.plan.probabilities.gather(1, learnt.chosen.seen.decisions.classes[:, None])[count:][unseen]
    prior = min(PRIOR_IMAGES, len(chances))
    expected = prior * float(chances.mean()) if prior else 0.0
    accuracy = (count - errors + 1 + expected) / (count + 2 + prior)
    return accuracy - CAUTION * math.sqrt(accuracy * (1 - accuracy) / count)


def _softened(search: Search, best: Candidate, temperature: float) -> Candidate:
    if temperature == 1 or (head := head_of(search, best)) is None:
        return best
    # An owned head holds the temperature in the network's own keys, so the file still loads without acclimate.
    if may_own_head(search) and isinstance(best.adapter, Norm):
        adapter = owning(search, best.adapter, Head(head.weight / temperature, head.bias / temperature))
    else:
        adapter = search.model.built(best.adapter)
        adapter.scale_temperature(search.model.backbone.head or "", torch.tensor(temperature))
    return replace(best, adapter=adapter, seen=search.with_logits(best, best.seen.outputs.logits / temperature))
