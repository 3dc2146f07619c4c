"""The candidates that take forward passes only, and their judge."""

import math
from collections.abc import Iterator

import torch

from acclimate.backbones.layers import has_statistics
from acclimate.evaluation.verdict import reliability, separation
from acclimate.methods.auto.neighbours import coherence
from acclimate.methods.auto.search import SHIFTED, Candidate, Search
from acclimate.shift.alignment import adjustable_layers, mean_shift
from acclimate.summaries.profile import Profile
from acclimate.tasks.records import Decisions, entropy

ROUNDS, COSTLY_ROUNDS = 4, 2  # of estimating the mix
VARIETY, COHERENCE = 0.3, 0.3  # weights in the merit
MARGIN, STAKE = 0.02, 0.2  # the rise in merit that is needed: the first, and the second times the changed share
DENSE_STAKE = 0.35  # in its place, where an image holds many decisions
PLAIN = 0.25  # a rise that needs no second opinion
REPAIRED = 0.8  # the most that a repair leaves of the distance to the source


def best(search: Search) -> Candidate:
    if search.shifted is False:
        return search.unchanged
    if not search.unchanged.seen.decides:
        return _by_later_layers(search) if search.profile is None else _by_distance(search, search.profile)
    base = search.unchanged.seen.decisions
    # With more classes than images, merit is all but entropy alone, and even a large repair raises it little.
    # Neighbours among the decisions of one image say nothing.
    trusted = reliability(base) >= 0.5 and base.per_image == 1
    stake = STAKE if trusted else STAKE * reliability(base)
    if base.per_image > 1:
        stake = DENSE_STAKE

    def worth(seen: Decisions) -> float:
        return merit(seen) + (COHERENCE * coherence(base.features, seen.classes) if trusted else 0)

    chosen = search.unchanged
    highest = 0.0
    start = worth(base)
    for candidate in candidates(search):
        seen = candidate.seen.decisions
        rise = worth(seen) - start
        # New statistics can split one large class into tidy groups, but those do not show in the base's features.
        old, new = (separation(base.features, side.classes) for side in (base, seen))
        seconded = new > old or rise > PLAIN or not trusted
        if seconded and rise > max(highest, MARGIN + stake * candidate.seen.changed_from(search.unchanged.seen)):
            chosen = candidate
            highest = rise
    return chosen


def candidates(search: Search) -> Iterator[Candidate]:
    """The first layer sees light and contrast, whatever the class mix. Deeper ones repair more, if the mix is right."""
    start = search.unchanged.adapter
    layers = _layers(search)
    reference = search.reference()
    if not layers:
        return
    if search.profile is None:
        for name, count in _depths(len(layers)).items():
            yield search.aligned(f"statistics of {name}", start, reference, layers[:count])
        return
    yield search.aligned("statistics under the base's mix", start, search.reference(search.unchanged), layers)
    # Without batch norm, assuming the source's mix does harm, and so does moving the first layer alone.
    if any(has_statistics(search.model.net.get_submodule(path)) for path in layers):
        yield search.aligned("statistics of the first layer", start, reference, layers[:1])
        last = search.aligned("statistics under the source's mix", start, reference, layers)
        yield last
        for number in range(1, COSTLY_ROUNDS if search.model.budget.costly else ROUNDS):
            last = search.aligned(f"statistics under estimated mix {number}", start, search.reference(last), layers)
            yield last


def merit(seen: Decisions) -> float:
    """Separation, less the entropy of the predictions P as a share of ln K, plus VARIETY·‖P‖* / √(N·min(N, K)).

    The nuclear norm ‖P‖* is high for confident answers in many classes. None of the three can judge a trained adapter.
    """
    count, classes = seen.logits.shape
    unsure = float(entropy(seen.logits).mean()) / math.log(classes)
    variety = float(torch.linalg.matrix_norm(seen.probabilities, "nuc")) / math.sqrt(count * min(count, classes))
    return reliability(seen) * separation(seen.features, seen.classes) - unsure + VARIETY * variety


def _by_distance(search: Search, profile: Profile) -> Candidate:
    """There are no classes to separate, so the features must come nearer to the source's."""

    def distance(candidate: Candidate) -> float:
        return profile.distance(candidate.seen.outputs.features)

    nearest = min(candidates(search), key=distance, default=search.unchanged)
    return nearest if distance(nearest) < REPAIRED * distance(search.unchanged) else search.unchanged


def _by_later_layers(search: Search) -> Candidate:
    """With neither classes nor a profile. Moving the first layer must bring the later ones nearer to the source, which
    it does where the appearance has changed and not where the labels have. Only then are those moved too."""
    base = search.unchanged
    layers = _layers(search)
    if not layers:
        return base

    def later_shift(candidate: Candidate) -> float:
        return mean_shift(candidate.moments, {p: e for p, e in search.reference(candidate).items() if p in layers[1:]})

    first = search.aligned("statistics of the first layer", base.adapter, search.reference(), layers[:1])
    if later_shift(first) > REPAIRED * later_shift(base):
        return base
    if later_shift(first) <= SHIFTED:
        return first
    return search.aligned("statistics of all layers", base.adapter, search.reference(first), layers)


def _layers(search: Search) -> list[str]:
    """In the order in which they run."""
    adjustable = set(adjustable_layers(search.model, search.unchanged.adapter)) & search.reference().keys()
    return [path for path in search.unchanged.moments if path in adjustable]


def _depths(count: int) -> dict[str, int]:
    names = {count: "all layers", round(2 * count / 3): "two thirds of the layers", 1: "the first layer"}
    return {name: depth for depth, name in sorted(names.items())} if count > 1 else {"all layers": 1}
