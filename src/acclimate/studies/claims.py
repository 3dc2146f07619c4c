"""The three claims in the abstract of Schneider et al. (2018), each judged by a fixed rule."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from acclimate.studies.analysis import Results, coefficient

HARDER = "Adapting to noise is harder than adapting between digit sets."
PREDICTIVE = "The angle between two adapters predicts how well one serves the other's domain."
RICHER = "A rich or noisy source generalises best."

MARGIN = 1.0  # points; smaller differences are within the sampling error of the test sets
STRONG = -0.8


class Claim(NamedTuple):
    claim: str
    verdict: str  # supported, partly supported, not supported, not tested or inconclusive
    evidence: str


def judge(claim: str, checks: Sequence[bool], evidence: str) -> Claim:
    if not checks:
        return Claim(claim, "not tested", evidence)
    if all(checks):
        return Claim(claim, "supported", evidence)
    return Claim(claim, "partly supported" if any(checks) else "not supported", evidence)


def harder(noise: Mapping[str, float], digits: Mapping[str, float]) -> Claim:
    """Judge `HARDER`. Both arguments map a target to its adapter's accuracy on one clean SVHN backbone."""
    if not noise or not digits:
        return judge(HARDER, [], "This needs SVHN as a source, with both noise and other digit sets as targets.")
    return judge(
        HARDER,
        [value < min(digits.values()) - MARGIN for value in noise.values()],
        f"With adapters, one SVHN backbone reaches {_listed(noise)} under the strongest noise, against "
        f"{_listed(digits)}. Rule: each noise ends more than a point below every digit set.",
    )


def predictive(grids: Sequence[Results], cells: str) -> Claim:
    found = {r.grid.name: [r.correlation(part, cells).spearman for part in ("scale", "offset")] for r in grids}
    found = {name: pair for name, pair in found.items() if not np.isnan(pair).all()}
    if not found:
        return judge(PREDICTIVE, [], "There are too few distinct cells for a correlation.")
    figures = "; ".join(
        f"{name}: {coefficient(scale)} and {coefficient(offset)}" for name, (scale, offset) in found.items()
    )
    return judge(
        PREDICTIVE,
        [np.nanmin(pair) <= STRONG for pair in found.values()],
        f"Spearman's coefficient of accuracy with the scale and the offset angle, {cells}: {figures}. "
        f"Rule: one of the two is {STRONG} or lower in each grid.",
    )


def richer(pairs: Sequence[tuple[Results, Results]]) -> Claim:
    """Judge `RICHER`. Each pair holds a richer source's grid, then a plainer one's over the same domains."""
    if not pairs:
        return judge(RICHER, [], "This needs sources that are known to differ in richness.")
    means = {r.grid.name: float(r.accuracies().diagonal().mean()) for pair in pairs for r in pair}
    return judge(
        RICHER,
        [means[rich.grid.name] > means[plain.grid.name] + MARGIN for rich, plain in pairs],
        f"Mean accuracy over all domains, each with its own adapter: {_listed(means)}. "
        "Rule: each richer or noisier source leads each plainer one by more than a point.",
    )


def _listed(values: Mapping[str, float]) -> str:
    return ", ".join(f"{value:.1f} ({name})" for name, value in values.items())
