"""Choosing without labels. Each candidate in turn replaces the leader, if evidence that needs no labels favours it.

No score here estimates a gain. The margins were tuned on benchmarks/league, apart from its `unlabelled` sites.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.evaluation.verdict import loses_classes, reliability, separation
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.denoising import Denoised
from acclimate.methods.auto.neighbours import neighbour_agreement
from acclimate.methods.auto.search import Search
from acclimate.tasks.records import Decisions, entropy

ASSUME_LITTLE = {Step.FIRST_LAYER, Step.EARLY_LAYERS}
MAY_SPLIT = {Step.EARLY_LAYERS, Step.ALL_LAYERS}
ASSUME_SOURCE_MIX = {Step.ALL_LAYERS, Step.INFOMAX}
MINIMISE_ENTROPY = {Step.TENT, Step.INFOMAX}
SELF_TRAINING = {Step.CONSISTENCY, Step.NEIGHBOURS}

KAPPA_MARGIN, NEIGHBOUR_MARGIN = 0.03, 0.02
KAPPA_BONUS, BONUS = 0.05, 0.02  # for a candidate whose assumption about the mix the user has confirmed
CLEAR_KAPPA = 0.8  # a neighbour kappa that a split of one real class does not reach
ONE_CLASS = 0.8  # below this raw agreement, the base's predictions cannot be those of a one-class site
# Each pair is a class's share of the base's predictions, and how much of that share a repair must keep.
MAJORITY, COMMON, PRESENT = (0.5, 0.9), (0.15, 2 / 3), (0.05, 1 / 4)
CLUSTERED, CLUSTER_ALLOWANCE = 0.85, 0.05  # of the agreement between neighbours in the base's features
OVERTURNED = 2 / 3  # share of the predictions that change
WARP_ALLOWANCE = 0.25  # times the share of the answers that change
MUCH_STEADIER = 0.08
CLARITY_MARGIN, CLARITY_STAKE, VARIETY = 0.02, 0.35, 0.3
STEADIER, USUAL_OBJECTS = 0.035, 5
NEARER, MUCH_NEARER = 0.8, 0.7  # the most that a repair may leave of the distance to the source
RESTORED = 0.4  # the most that a repair may leave of the late layers' shift
SIMULATED_GAIN, LARGE_SIMULATED_GAIN = 0.05, 0.3  # in accuracy on the simulated source


class Consistency(NamedTuple):
    """How often a classifier gives an image the same class as its nearest neighbours, and as its warped copy."""

    neighbours: float
    warps: float
    neighbour_kappa: float  # the same two, corrected for chance
    warp_kappa: float

    @property
    def agreement(self) -> float:
        return (self.neighbours + self.warps) / 2

    @property
    def kappa(self) -> float:
        return (self.neighbour_kappa + self.warp_kappa) / 2

    def agrees_as_often_as(self, other: "Consistency") -> bool:
        return self.neighbours >= other.neighbours and self.warps >= other.warps


def leader(search: Search) -> Candidate:
    best = _first_leader(search)
    for candidate in search.candidates[search.candidates.index(best) + 1 :]:
        if not collapses(search, candidate) and _beats(search, candidate, best):
            best = candidate
    return best


def _first_leader(search: Search) -> Candidate:
    """Return the base. A filter also smooths real detail, so behind one the early layers need new statistics anyway."""
    smoothed = isinstance(search.sample.noise, Denoised) and search.model.pretrained and search.classifies
    return next((own for own in eligible(search) if smoothed and own.step is Step.EARLY_LAYERS), search.base)


def proven_rehearsal(search: Search) -> Candidate | None:
    """Return a classifier's rehearsal if labels show that it repairs the fitted camera, whatever the site's class mix.

    The camera is only a model of the site. So unless the gain is large, the site's neighbours must also agree more.
    """
    rehearsal = next((candidate for candidate in eligible(search) if candidate.step is Step.REHEARSAL), None)
    if rehearsal is None or rehearsal.simulated is None or not search.classifies:
        return None
    gain = search.error_rate(search.base, rehearsal.simulated) - search.error_rate(rehearsal, rehearsal.simulated)
    new, old = consistency(search, rehearsal), consistency(search, search.base)
    confirmed = new.neighbours >= old.neighbours and new.neighbour_kappa >= old.neighbour_kappa
    return rehearsal if gain > (SIMULATED_GAIN if confirmed else LARGE_SIMULATED_GAIN) else None


def eligible(search: Search) -> list[Candidate]:
    return [candidate for candidate in search.candidates if not collapses(search, candidate)]


def score(search: Search, candidate: Candidate) -> float | None:
    """What candidates are ranked by, for the task at hand. Higher is better, and None means that nothing is known."""
    seen = candidate.seen
    if search.classifies:
        return consistency(search, candidate).kappa
    if seen.decides:
        return clarity(seen.decisions)
    if (counts := search.model.task.label_free.counts(seen.outputs.logits)) is not None:
        return steady_boxes(seen.steadiness, float(counts.sum()) / len(counts))
    distance = candidate.late_shift if search.profile is None else search.profile.distance(seen.outputs.features)
    return None if distance is None else -math.log(distance + 1e-12)


def kappa(first: Tensor, second: Tensor) -> float:
    """Return Cohen's kappa, (agreement − chance) / (1 − chance). An added 0.02 gives 0 if all classes are the same."""
    classes = int(max(first.max(), second.max())) + 1
    first_mix, second_mix = (side.flatten().bincount(minlength=classes) / side.numel() for side in (first, second))
    chance = float(first_mix @ second_mix)
    return (float((first == second).float().mean()) - chance) / (1.02 - chance)


def neighbour_kappa(classes: Tensor, neighbours: Tensor) -> float:
    """Return Cohen's kappa between each image's class and those of its N×k `neighbours`."""
    return kappa(classes[:, None].expand_as(neighbours), classes[neighbours])


def consistency(search: Search, candidate: Candidate) -> Consistency:
    """Return the candidate's agreement with neighbours and warped copies.

    Neighbours come from all candidates that are not self-trained, since self-training shapes features to agree.
    """
    classes = candidate.seen.decisions.classes
    judges = [other for other in search.candidates if other.step not in SELF_TRAINING]
    near = torch.cat([judge.neighbours for judge in judges], dim=1)

    while candidate.step in SELF_TRAINING and candidate.parent is not None:
        candidate = candidate.parent  # it has trained on such warps, so only its parent's count
    assert candidate.warped is not None
    warped = search.model.task.predict(candidate.warped).argmax(1)
    plain = candidate.seen.decisions.classes[: len(warped)]
    neighbours = float(neighbour_agreement(classes, near))
    warps = float((plain == warped).float().mean())
    return Consistency(neighbours, warps, neighbour_kappa(classes, near), kappa(plain, warped))


def clarity(decisions: Decisions) -> float:
    """Return a label-free score for masks: high for confident, varied classes that separate the features."""
    count, classes = decisions.logits.shape
    parted = reliability(decisions) * separation(decisions.features, decisions.classes)
    uncertainty = float(entropy(decisions.logits).mean()) / math.log(classes)
    variety = float(torch.linalg.matrix_norm(decisions.probabilities, "nuc")) / math.sqrt(count * min(count, classes))
    return parted - uncertainty + VARIETY * variety


def steady_boxes(steadiness: float, objects: float) -> float:
    """Return half an F-score, taking boxes that survive mirroring as correct. Steadiness alone rewards misses."""
    return steadiness * objects / (objects + USUAL_OBJECTS)


def collapses(search: Search, candidate: Candidate) -> bool:
    return bool(search.lost_classes(candidate)) or loses_classes(search.base.seen, candidate.seen)


def falls_behind(search: Search, taught: Candidate, best: Candidate) -> bool:
    """Return whether `taught` collapses or scores below `best`: a teacher good on the source may fail at the site."""
    if not search.model.task.defaults.doubt_teacher:
        return False
    new, old = score(search, taught), score(search, best)
    if new is None or old is None:
        return False
    return collapses(search, taught) or new < old


def _beats(search: Search, challenger: Candidate, best: Candidate) -> bool:
    new, old = score(search, challenger), score(search, best)
    if new is None or old is None:
        return False
    if search.classifies:
        return _is_more_consistent(search, challenger, best, new - old)
    if search.model.task.label_free.counts(best.seen.outputs.logits) is not None:
        return _has_steadier_boxes(search, challenger, best, new - old)

    first = best is search.base
    vouched = search.site.mix == "source"
    new += BONUS * (vouched and challenger.step in ASSUME_SOURCE_MIX and not first)
    if best.seen.decides:
        stake = CLARITY_STAKE * challenger.seen.changed_from(best.seen)
        return new > old + (CLARITY_MARGIN * first if vouched else CLARITY_MARGIN + stake)
    # Moving deep layers brings them nearer to the source even where only the labels' distribution has changed.
    justified = vouched or search.profile is not None or not first or challenger.step in ASSUME_LITTLE
    return justified and new > old - math.log(NEARER) * first


def _is_more_consistent(search: Search, challenger: Candidate, best: Candidate, rise: float) -> bool:
    if _rehearsal_is_steadier(search, challenger, best):
        return True
    if _rehearsal_is_steadier(search, best, challenger):
        return False
    if search.site.mix == "source":
        return rise + KAPPA_BONUS * (challenger.step in ASSUME_SOURCE_MIX | SELF_TRAINING) > 0
    # Self-training is judged by its neighbours alone, in features that it has not shaped, which is harder.
    margin = KAPPA_MARGIN if best is search.base and challenger.step not in SELF_TRAINING else 0
    repairs = _repairs_pretrained if search.model.pretrained else _repairs_small
    return rise > margin and repairs(search, challenger, best)


def _has_steadier_boxes(search: Search, challenger: Candidate, best: Candidate, rise: float) -> bool:
    """Return whether a detector beats `best`. Steadiness counts too, as removing false boxes hardly moves the score."""
    if best is not search.base:
        return rise > STEADIER / 8
    if search.site.mix == "source" and challenger.step is not Step.FIRST_LAYER:
        return rise > -STEADIER
    return rise > 0 and max(rise, challenger.seen.steadiness - best.seen.steadiness) > STEADIER


def _repairs_pretrained(search: Search, challenger: Candidate, best: Candidate) -> bool:
    """Return whether a pretrained classifier's higher kappa is a real repair, and not one class split or renamed.

    Unless its neighbour kappa is very high, it must keep the raw agreement and the base's common classes. The repair of
    a collapsed network does neither. It passes instead if its features come much nearer to the source's, provided that
    the base's predictions agreed too seldom to be one real class.
    """
    new, old, base = (consistency(search, side) for side in (challenger, best, search.base))
    if new.neighbour_kappa < old.neighbour_kappa + NEIGHBOUR_MARGIN or _cuts_clusters(search.base, challenger):
        return False
    if challenger.step in MINIMISE_ENTROPY and not _keeps_classes(search.base, challenger, *PRESENT):
        return False  # merging two real classes makes the answers both more confident and more consistent
    unchecked_mix = challenger.step is Step.INFOMAX and search.profile is None
    if unchecked_mix and not _keeps_classes(search.base, challenger, *MAJORITY):
        return False  # it pulls towards an even mix, and no distance to the source can show that to be right
    if new.neighbour_kappa > CLEAR_KAPPA and new.agrees_as_often_as(base):
        return True
    if search.profile is None:
        clearer = new.neighbour_kappa > base.neighbour_kappa + 2 * NEIGHBOUR_MARGIN
        much_nearer = clearer and _restores_late_layers(search.base, challenger)
    else:
        after, before = (search.profile.distance(side.seen.outputs.features) for side in (challenger, search.base))
        if after > before:
            return False
        much_nearer = after < MUCH_NEARER * before
    if much_nearer and base.agreement < ONE_CLASS:
        return True
    return new.agrees_as_often_as(base) and _keeps_classes(search.base, challenger, *COMMON)


def _restores_late_layers(base: Candidate, challenger: Candidate) -> bool:
    """Return whether aligning only early layers brings the late layers much nearer to their stored statistics."""
    if challenger.step not in ASSUME_LITTLE or challenger.late_shift is None or base.late_shift is None:
        return False
    return challenger.late_shift < RESTORED * base.late_shift


def _cuts_clusters(base: Candidate, challenger: Candidate) -> bool:
    """Return whether the challenger splits classes that are clear clusters in the base's features, so likely real."""
    new, old = (float(neighbour_agreement(side.seen.decisions.classes, base.neighbours)) for side in (challenger, base))
    return old > CLUSTERED and new < old - CLUSTER_ALLOWANCE


def _keeps_classes(base: Candidate, challenger: Candidate, least: float, kept: float) -> bool:
    """Return whether every class with a share ≥ `least` of the base's predictions keeps the fraction `kept` of it."""
    old, new = base.seen.decisions.mix, challenger.seen.decisions.mix
    return bool(((old < least) | (new >= kept * old)).all())


def _repairs_small(search: Search, challenger: Candidate, best: Candidate) -> bool:
    """Return whether a from-scratch classifier's higher kappa is a real repair, and not one class split.

    A split lowers the raw agreement. So does repairing a collapsed network, which passes if it changes most predictions
    and they stay nearly as stable under warps. Steps in `MAY_SPLIT` cannot pass so, as they do that to one class too.
    """
    new, old = consistency(search, challenger), consistency(search, best)
    changed = challenger.seen.changed_from(best.seen)
    steady = new.warps > old.warps - WARP_ALLOWANCE * changed
    return new.agrees_as_often_as(old) or (changed > OVERTURNED and steady and challenger.step not in MAY_SPLIT)


def _rehearsal_is_steadier(search: Search, rehearsal: Candidate, other: Candidate) -> bool:
    """Return whether a rehearsal is much more stable under warps. Neighbours are ignored: heavy noise misleads them."""
    if rehearsal.step is not Step.REHEARSAL:
        return False
    ours, theirs = consistency(search, rehearsal), consistency(search, other)
    return min(ours.warps - theirs.warps, ours.warp_kappa - theirs.warp_kappa) > MUCH_STEADIER
