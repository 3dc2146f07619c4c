"""From a candidate's scores to the numbers that the rule weighs. Each is listed with the sign that its weight may take.

The terms were chosen among some 150 by how well they predicted the gain on data sets that were left out.
"""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, get_args

from acclimate.methods.auto.candidate import Kind

Scores = Mapping[str, float]
STEADY = 0.8  # of the answers under a warp; a collapsed base is steadier still, and is no measure


class Term(NamedTuple):
    sign: Literal[-1, 0, 1]  # 0 is either
    of: Callable[[Scores], float]


def difference(scores: Scores, name: str) -> float:
    return scores[name] - scores[f"base {name}"]


def rise(scores: Scores, name: str) -> float:
    """For each changed answer, from −1 to 1."""
    return math.tanh(difference(scores, name) / (scores["changed"] + 0.1))


def misses(scores: Scores, name: str, side: str = "") -> float:
    """How often two answers that should agree do not, as a share of how often any two differ."""
    classes = min(scores["images"], scores["classes"]) ** scores[f"{side}evenness"]
    return min(1.0, (1 - scores[f"{side}{name}"]) / (1.05 - 1 / classes))


def doubt(scores: Scores, name: str) -> float:
    """How much of the change the base's own unsteadiness could account for, from 0 to 1."""
    return math.tanh((1 - scores[f"base {name}"]) / (scores["changed"] + 0.05))


def collapse(scores: Scores) -> float:
    """Near 1 where the base gives one answer, so that it is either broken or at a site of one class."""
    return scores["base commonest"] ** 2


def forced(scores: Scores) -> float:
    """How uneven a mix the candidate took for an even one, or for the source's."""
    return max(scores.get(kind, 0.0) for kind in ("even", "centroids", "recentred")) * (1 - scores["base evenness"])


def _repair(scores: Scores) -> float:
    return math.tanh(math.log((scores.get("base late shift", 0.0) + 0.05) / (scores.get("late shift", 0.0) + 0.05)))


def _tidying(scores: Scores) -> float:
    return math.tanh(math.log((1.02 - scores["base coherence"]) / (1.02 - scores["coherence"])))


def _shown_classes(scores: Scores) -> float:
    """The entropy of the candidate's mix, as far as similar images bear it out. A site of one class has none."""
    entropy = scores["evenness"] * math.log(min(scores["classes"], 30))
    return entropy * (1 - misses(scores, "pixel coherence"))


def _flag(name: str) -> Term:
    return Term(0, lambda scores: scores.get(name, 0.0))


def is_sound_rehearsal(scores: Scores) -> bool:
    """With no step after it, and steady at the site. Otherwise its camera has not prepared it for these images."""
    if [kind for kind in get_args(Kind) if kind in scores] != ["rehearse"]:
        return False
    return scores["steadiness"] >= min(scores["base steadiness"], STEADY)


def _apart(others: Mapping[str, Term], rehearsal: Mapping[str, Term]) -> dict[str, Term]:
    """A sound rehearsal has terms of its own.

    The other candidates learn from the base's answers, and can go as wrong as those are. A rehearsal learns true
    labels, so the more it differs from the base, the more of the errors are the base's.
    """

    def only(rehearsed: bool, term: Term) -> Term:
        return Term(term.sign, lambda scores: term.of(scores) if is_sound_rehearsal(scores) == rehearsed else 0.0)

    own = {"rehearsal": Term(0, lambda _: 1.0), **{f"rehearsal: {name}": term for name, term in rehearsal.items()}}
    return {name: only(name in own, term) for name, term in {**others, **own}.items()}


KINDS = ("statistics", "recentred", "centroids", "clusters", "denoised", "rehearse")
_MEAN = {
    **{name: _flag(name) for name in (*KINDS, "pretrained")},
    "steadier than the base": Term(1, lambda s: difference(s, "steadiness")),
    "parts similar images": Term(-1, lambda s: math.log(misses(s, "pixel coherence") + 0.05)),
    "joins similar images": Term(1, lambda s: rise(s, "pixel coherence")),
    "the base parts similar images": Term(1, lambda s: doubt(s, "pixel coherence")),
    "follows the base's groups": Term(1, lambda s: rise(s, "separation")),
    "tidies its own groups": Term(-1, lambda s: misses(s, "coherence", "base ") - misses(s, "coherence")),
    "later layers come nearer": Term(1, _repair),
    "less sure": Term(-1, lambda s: rise(s, "entropy")),
    "neighbours bear the changes out": Term(1, lambda s: s["votes"]),
    "changes go to common classes": Term(1, lambda s: s["share"]),
    "forces a mix": Term(-1, forced),
    "forces a mix, pretrained": Term(-1, lambda s: s["pretrained"] * forced(s)),
    "collapsed, and the first layer agrees": Term(1, lambda s: collapse(s) * s["witness"]),
    "collapsed, and statistics move": Term(1, lambda s: collapse(s) * s.get("statistics", 0.0)),
    "collapsed, and sure answers in more classes": Term(1, lambda s: collapse(s) * difference(s, "variety")),
}
_SPREAD = {
    "pretrained": _flag("pretrained"),
    "the base is unsteady": Term(-1, lambda s: doubt(s, "steadiness")),
    "the base has one common class": Term(1, lambda s: s["base commonest"]),
    "one class grows": Term(1, lambda s: rise(s, "commonest")),
    "collapsed, and yet tidy": Term(1, lambda s: collapse(s) * _tidying(s)),
    "collapsed, but the pixels show many classes": Term(-1, lambda s: collapse(s) * _shown_classes(s)),
    "a broken base may be right by luck": Term(1, lambda s: s["base commonest"] / s["classes"]),
}
# Each is near 0 at a usual site, so that the fit tells it from the rehearsal's constant.
_REHEARSAL_MEAN = {
    "changes many answers": Term(1, lambda s: s["changed"] - 0.4),
    "neighbours bear the changes out": Term(1, lambda s: s["votes"] - 0.4),
}
_REHEARSAL_SPREAD = {
    "changes many answers": Term(-1, lambda s: s["changed"] - 0.4),
    "the base has one common class": Term(1, lambda s: s["base commonest"] - 0.5),
}
MEAN = _apart(_MEAN, _REHEARSAL_MEAN)
SPREAD = _apart(_SPREAD, _REHEARSAL_SPREAD)
