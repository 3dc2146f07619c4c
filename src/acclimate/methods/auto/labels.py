"""Choosing with labels: the best starting candidate, then a new head and tuning, unless cross-validation rejects them.

The folds repeat every choice that reads a label, so their scores are those of unseen images.
"""

from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.adapters import Norm
from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.evaluation.gain import gain_at_one_look
from acclimate.evaluation.intervals import Z
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto import evidence, tuning
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.plan import Pick, Plan
from acclimate.methods.auto.search import Search, agreed
from acclimate.methods.auto.teaching import Teaching
from acclimate.methods.folds import cross_validated
from acclimate.support.rows import select

HEAD_FOLDS, TUNING_FOLDS = 5, 2
FOLD_SHARE = 0.25  # of the tuning steps
SHORT_FOLDS = 0.1  # the share of extra errors that is put down to the folds' shorter runs
CLASS_LABELS = 2
START, WITH_HEAD = attrgetter("start"), attrgetter("with_head")


class Learnt(NamedTuple):
    chosen: Candidate
    untuned: Candidate  # what would be chosen without tuning
    # For each candidate, its outputs on the labelled images. None of them comes from a run that read that label.
    estimates: dict[Candidate, Observation]
    plan: Plan


class Folds:
    """Cross-validation of what a plan leads to. Each fold's plan is made once."""

    def __init__(self, search: Search, teaching: Teaching | None) -> None:
        self._search = search
        self._teaching = teaching
        self._starts = [candidate for candidate in search.candidates if not search.lost_classes(candidate)]
        self._plans: dict[tuple[int, ...], Plan] = {}

    def plan(self, held_out: Images) -> Plan:
        key = tuple(held_out.rows.tolist())
        if key not in self._plans:
            self._plans[key] = Plan.of(self._search, self._starts, held_out, self._teaching)
        return self._plans[key]

    def untuned(self, pick: Pick, folds: int = HEAD_FOLDS) -> Observation:
        def run(_: Images, test: Images) -> Observation:
            return _part_of(pick(self.plan(test)).seen, self._search.rows_of(test))

        return cross_validated(self._search.labelled, min(folds, len(self._search.labelled)), run)

    def tuned(self, pick: Pick) -> Observation:
        def run(_: Images, test: Images) -> Observation:
            fitted = tuning.tune(self.plan(test).with_teacher(self._teaching), pick, FOLD_SHARE)[0]
            return self._search.site.observe(fitted.domain, test)

        return cross_validated(self._search.labelled, TUNING_FOLDS, run)


def learn(search: Search, teaching: Teaching | None) -> Learnt:
    folds = Folds(search, teaching)
    plan = folds.plan(held_out=search.labelled[:0]).with_teacher(teaching)
    everything = torch.arange(len(search.labelled))
    estimates = {candidate: _part_of(candidate.seen, everything) for candidate in search.candidates}

    kept = START if _is_worse(search, folds.untuned(WITH_HEAD), folds.untuned(START), errors=1) else WITH_HEAD
    if kept(plan) is not search.base:
        estimates[kept(plan)] = folds.untuned(kept)
    untuned = Learnt(kept(plan), kept(plan), estimates, plan)
    if not tuning.is_worthwhile(plan):
        return _if_shown(search, untuned)

    parent = kept if tuning.is_cautious(search, plan.trusted) else START
    measured = folds.tuned(parent)
    # Another kind of adapter comes only from tuning, and the user has asked for it.
    if isinstance(search.site.adapter, Norm) and _is_worse(search, measured, folds.untuned(parent, TUNING_FOLDS), Z):
        return untuned
    fitted, plan = tuning.tune(plan, parent)
    tuned = search.evaluated(Step.TUNING, parent(plan), fitted)
    search.candidates.append(tuned)
    estimates[tuned] = measured
    return untuned if search.lost_classes(tuned) else untuned._replace(chosen=tuned, plan=plan)


def _if_shown(search: Search, learnt: Learnt) -> Learnt:
    """Fall back to the label-free leader if a from-scratch classifier has too few labels to show a gain over it."""
    if not search.classifies or search.model.pretrained or learnt.plan.is_taught:
        return learnt
    leader = evidence.leader(search)
    enough = len(search.labelled) >= CLASS_LABELS * len(search.model.classes)
    if enough or _is_worse(search, learnt.estimates[leader], learnt.estimates[learnt.chosen], errors=1):
        return learnt
    return learnt._replace(chosen=leader, untuned=leader)


def _is_worse(search: Search, new: Observation, old: Observation, errors: float) -> bool:
    """Return whether `new` is worse than `old` by over `errors` standard errors, plus a margin for short folds."""
    task = search.model.task
    gain, (low, high) = gain_at_one_look(task, old.stats or {}, new.stats or {})
    allowance = errors * (high - low) / (2 * Z) + SHORT_FOLDS * abs(
        float(task.scoring.errors_in(old.stats or {}).mean())
    )
    return bool(agreed(torch.tensor(gain + allowance)) < 0)


def _part_of(seen: Observation, rows: Tensor) -> Observation:
    """Return the observation restricted to these `rows` of the sample's labelled images."""
    outputs = Outputs(*(part[rows] for part in seen.outputs))
    return replace(seen, outputs=outputs, stats=select(seen.stats or {}, rows))
