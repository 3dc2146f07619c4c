"""Fitting `auto`'s rule on the benchmark's records, and validating it on what was left out."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from acclimate.methods.auto.rule import SLACK, Forecast, Rule, Weights, select
from acclimate.methods.auto.terms import MEAN, SPREAD
from acclimate.studies.records import CandidateRecord, SiteRecord

PULLS = 30, 20  # towards weights of 0, for the mean and the spread
ALL_ONE_WAY = 0.95  # the most that a gain counts for, as a share of the change
TELLING = 0.15  # the changed share from which a candidate counts in full
BOUNDS = {-1: (None, 0), 0: (None, None), 1: (0, None)}


class Outcome(NamedTuple):
    """What the rule chose at one site."""

    record: SiteRecord
    gain: float
    forecast: Forecast


def source_of(record: SiteRecord) -> str:
    """The data set that the network was trained on."""
    return record.site.partition(" from ")[2].split()[0]


def fit_rule(records: Sequence[SiteRecord]) -> Rule:
    """The ranges are widened until they fit the errors on data sets that were left out."""
    squares = weights = 0.0
    for rule, unseen in _folds(records):
        for candidate, target, weight in _rows(unseen):
            error = target - rule.mean.applied(MEAN, candidate.scores)
            squares += weight * (error / math.exp(rule.spread.applied(SPREAD, candidate.scores))) ** 2
            weights += weight
    rule = _fitted(records)
    constant = round(rule.spread.constant + math.log(squares / weights) / 2, 3)
    return rule.model_copy(update={"spread": Weights(constant=constant, terms=rule.spread.terms)})


def chosen(rule: Rule, record: SiteRecord) -> Outcome:
    real = {candidate.name: candidate for candidate in record.candidates if not candidate.probe}
    forecasts = {name: rule.forecast(candidate.scores) for name, candidate in real.items()}
    name = select(forecasts)
    return Outcome(record, real[name].gain, forecasts[name])


def left_out(records: Sequence[SiteRecord], group_of: Callable[[SiteRecord], str]) -> list[Outcome]:
    """Each site's outcome under a rule that was fitted, and widened, without its whole group."""
    outcomes = []
    for group in dict.fromkeys(map(group_of, records)):
        rule = fit_rule([record for record in records if group_of(record) != group])
        outcomes += [chosen(rule, record) for record in records if group_of(record) == group]
    return outcomes


def _folds(records: Sequence[SiteRecord]) -> Iterator[tuple[Rule, list[SiteRecord]]]:
    for source in dict.fromkeys(map(source_of, records)):
        rule = _fitted([record for record in records if source_of(record) != source])
        yield rule, [record for record in records if source_of(record) == source]


def _rows(records: Sequence[SiteRecord]) -> Iterator[tuple[CandidateRecord, float, float]]:
    """Each candidate with what the rule should give inside its tanh, and its weight. Those of one site are alike."""
    for record in records:
        moved = [candidate for candidate in record.candidates if candidate.scores["changed"]]
        for candidate in moved:
            changed = candidate.scores["changed"]
            share = min(ALL_ONE_WAY, max(-ALL_ONE_WAY, candidate.gain / (changed + SLACK)))
            yield candidate, math.atanh(share), min(1.0, changed / TELLING) / math.sqrt(len(moved))


def _fitted(records: Sequence[SiteRecord]) -> Rule:
    """By the likelihood, with each weight held to its term's sign."""
    candidates, *columns = zip(*_rows(records), strict=True)
    targets, weights = map(np.array, columns)
    tables = MEAN, SPREAD
    values = [np.array([[term.of(each.scores) for term in table.values()] for each in candidates]) for table in tables]
    x, z = (np.c_[np.ones(len(targets)), part - part.mean(0)] for part in values)
    pulls = np.concatenate([np.r_[0, pull * (part.var(0) + 0.01)] for pull, part in zip(PULLS, values, strict=True)])

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        w, v = np.split(both, [x.shape[1]])
        precision = np.exp(-z @ v)
        errors = (targets - x @ w) * precision
        gradient = np.r_[(-weights * errors * precision) @ x, (weights * (1 - errors**2)) @ z]
        return weights @ (z @ v + errors**2 / 2) + pulls @ both**2, gradient + 2 * pulls * both

    bounds = [BOUNDS[sign] for table in tables for sign in (0, *(term.sign for term in table.values()))]
    best = minimize(loss, np.zeros(len(pulls)), jac=True, method="L-BFGS-B", bounds=bounds).x
    found = []
    for table, part, row in zip(tables, values, np.split(best, [x.shape[1]]), strict=True):
        terms = dict(zip(table, row[1:].round(3).tolist(), strict=True))
        found.append(Weights(constant=round(row[0] - row[1:] @ part.mean(0), 3), terms=terms))
    return Rule(mean=found[0], spread=found[1])
