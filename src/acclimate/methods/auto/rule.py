"""The one rule that chooses for `auto`: from a candidate's scores to a range for its gain.

An adapter can gain or lose only where it changes an answer. So with the changed share d, and the terms x and z,

    gain = (d + SLACK)·tanh(w·x + exp(v·z)·ε),  ε ~ N(0, 1),  within ±d.

`python benchmarks/refit.py` fits the weights w and v on the benchmark's records, and writes them to rule.json.
"""

import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

from acclimate.evaluation.gain import Verdict
from acclimate.evaluation.intervals import Interval, Z
from acclimate.evaluation.verdict import NOTABLE
from acclimate.methods.auto.terms import MEAN, SPREAD, Scores, Term, difference
from acclimate.support.schema import Schema

COVERED = 1.645  # deviations on each side, for nine gains in ten
RISK, STAKE, MOST_RISK = 0.02, 0.1, 0.05  # a low end may lose the first, and the second times the gain, up to the third
SLACK = 0.03  # a few changed answers may well all go one way
# For `merit`: the most that a repair leaves of the distance to the source, and its least rise in steadiness.
REPAIRED, STEADIER = 0.8, 0.005
USUAL_OBJECTS = 5  # in an image
CLEARER, MASK_STAKE = 0.02, 0.35  # the least rise in clarity: the first, and the second times the changed share


class Forecast(NamedTuple):
    """A gain lies from `low` to `high` nine times in ten."""

    low: float
    middle: float
    high: float

    @classmethod
    def normal(cls, mean: float, deviation: float) -> "Forecast":
        return cls(mean - COVERED * deviation, mean, mean + COVERED * deviation)

    @classmethod
    def measured(cls, gain: float, interval: Interval) -> "Forecast":
        """From labels, with their interval at 95 %."""
        return cls.normal(gain, (interval[1] - interval[0]) / (2 * Z))

    @property
    def deviation(self) -> float:
        return (self.high - self.low) / (2 * COVERED)

    @property
    def is_acceptable(self) -> bool:
        return -self.low <= min(MOST_RISK, RISK + STAKE * self.middle)

    def updated(self, other: "Forecast") -> "Forecast":
        """Both together, each weighted by the inverse of its variance."""
        total = self.deviation**2 + other.deviation**2
        if not total:
            return other
        trust = self.deviation**2 / total
        return Forecast.normal(self.middle + trust * (other.middle - self.middle), math.sqrt(trust) * other.deviation)

    def plus(self, other: "Forecast") -> "Forecast":
        return Forecast.normal(self.middle + other.middle, math.hypot(self.deviation, other.deviation))

    def verdict(self, changed: float) -> Verdict:
        if changed <= NOTABLE:
            return "no-change"
        if self.low > 0:
            return "helped"
        return "hurt" if self.high < 0 else "unsure"


class Weights(Schema):
    constant: float
    terms: dict[str, float]

    def applied(self, terms: Mapping[str, Term], scores: Scores) -> float:
        return self.constant + sum(weight * terms[name].of(scores) for name, weight in self.terms.items())


class Rule(Schema):
    version: Literal[1] = 1
    mean: Weights
    spread: Weights

    def forecast(self, scores: Scores) -> Forecast:
        changed = scores["changed"]
        if not changed:
            return Forecast(0.0, 0.0, 0.0)
        centre = self.mean.applied(MEAN, scores)
        margin = COVERED * math.exp(self.spread.applied(SPREAD, scores))
        gains = ((changed + SLACK) * math.tanh(centre + side * margin) for side in (-1, 0, 1))
        return Forecast(*(min(changed, max(-changed, gain)) for gain in gains))


def select(forecasts: Mapping[str, Forecast]) -> str:
    """The highest middle among the ranges whose low end is acceptable. The first is the base, and wins ties."""
    acceptable = [name for name, forecast in forecasts.items() if forecast.is_acceptable]
    return max(acceptable, key=lambda name: forecasts[name].middle)


@cache
def fitted_rule() -> Rule:
    return Rule.model_validate_json(files(__package__).joinpath("rule.json").read_text("utf-8"))


def merit(scores: Scores, finds_things: bool) -> float:
    """What ranks candidates unless an image has one class. It is above 0 for a repair, and no estimate of the gain.

    Masks must become clearer, the more so the more they change. Of things that are found, steadiness tells most.
    Otherwise an image's features must come nearer to the profile's. Failing that, moving the first layer must bring the
    later ones nearer to the source, which it does where the look has changed and not where the labels have.
    """
    if "clarity" in scores:
        return difference(scores, "clarity") - CLEARER - MASK_STAKE * scores["changed"]
    if finds_things:
        return _steady_finds(scores, "") - _steady_finds(scores, "base ") - STEADIER
    if "distance" in scores:
        return REPAIRED - scores["distance"] / max(scores["base distance"], 1e-12)
    if "late shift" not in scores or scores["witness shift"] > REPAIRED * scores["base late shift"]:
        return -1.0
    return REPAIRED - scores["late shift"] / max(scores["base late shift"], 1e-12)


def _steady_finds(scores: Scores, side: str) -> float:
    """Half an F-score, if steady finds are right: steadiness·found / (found + USUAL_OBJECTS).

    Steadiness alone rises as the hard objects are lost.
    """
    found = scores[f"{side}objects"]
    return scores[f"{side}steadiness"] * found / (found + USUAL_OBJECTS)
