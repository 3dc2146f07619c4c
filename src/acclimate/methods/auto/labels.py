"""With labels, measurement chooses: a start, and then a new head and tuning, unless cross-validation objects.

The folds repeat every choice that reads a label, so their scores are those of unseen images.
"""

from collections.abc import Callable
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
from acclimate.methods.auto import pseudo_labels, tuning
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.head import with_new_head
from acclimate.methods.auto.search import Search, agreed
from acclimate.methods.folds import cross_validated
from acclimate.methods.site import Fitted
from acclimate.support.rows import select

HEAD_FOLDS, TUNING_FOLDS = 5, 2
FOLD_SHARE = 0.25  # of the tuning steps
SHORT_FOLDS = 0.1  # the share of the errors that they may leave and a full run would not
CONFIDENT = 0.6  # the share of each class's pseudo-labels that is trained on
LABEL_SHARE = 0.55  # of a batch, at least; the rest has pseudo-labels


class Learnt(NamedTuple):
    chosen: Candidate
    untuned: Candidate  # what would be chosen without tuning
    # For each candidate, its outputs on the labelled images. None of them comes from a run that read that label.
    estimates: dict[Candidate, Observation]
    probabilities: Tensor | None  # behind the sample's pseudo-labels


class Plan(NamedTuple):
    """What some of the labels lead to before any tuning."""

    start: Candidate
    with_head: Candidate
    images: Images  # to tune on
    probabilities: Tensor | None = None


def learn(search: Search) -> Learnt:
    starts = [candidate for candidate in search.candidates if not search.lost_classes(candidate)]
    everything = torch.arange(len(search.labelled))
    estimates = {candidate: _part_of(candidate.seen, everything) for candidate in search.candidates}
    plans: dict[tuple[int, ...], Plan] = {}

    def plan_without(test: Images) -> Plan:
        if (key := tuple(test.rows.tolist())) not in plans:
            plans[key] = _plan(search, starts, test)
        return plans[key]

    def estimate(folds: int, pick: Callable[[Plan], Candidate]) -> Observation:
        def run(_: Images, test: Images) -> Observation:
            return _part_of(pick(plan_without(test)).seen, _rows(search, test))

        return cross_validated(search.labelled, min(folds, len(search.labelled)), run)

    def tune(plan: Plan, share: float) -> Fitted:
        return tuning.tune(search, parent(plan), plan.images, share)

    def run_tuning(_: Images, test: Images) -> Observation:
        return search.site.observe(tune(plan_without(test), FOLD_SHARE).domain, test)

    plan = plan_without(search.labelled[:0])
    start, with_head = attrgetter("start"), attrgetter("with_head")
    kept = start if _is_worse(search, estimate(HEAD_FOLDS, with_head), estimate(HEAD_FOLDS, start)) else with_head
    parent = kept if tuning.starts_from_new_head(search) else start
    if kept(plan) is not search.base:
        estimates[kept(plan)] = estimate(HEAD_FOLDS, kept)
    untuned = Learnt(kept(plan), kept(plan), estimates, plan.probabilities)
    if not tuning.is_worthwhile(search):
        return untuned

    measured = cross_validated(search.labelled, TUNING_FOLDS, run_tuning)
    # Short folds understate tuning, which does more than a new head unless the features are pretrained.
    rival = kept if search.model.pretrained else parent
    # Another kind of adapter comes only from tuning, and the user has asked for it.
    if isinstance(search.site.adapter, Norm) and _is_worse(search, measured, estimate(TUNING_FOLDS, rival)):
        return untuned
    tuned = search.evaluated(Step.TUNING, parent(plan), tune(plan, 1.0))
    search.candidates.append(tuned)
    estimates[tuned] = measured
    return untuned if search.lost_classes(tuned) else untuned._replace(chosen=tuned)


def _plan(search: Search, starts: list[Candidate], held_out: Images) -> Plan:
    """From all labels but those of the images that are `held_out`."""
    labelled = search.images[search.images.known & ~torch.isin(search.images.rows, held_out.rows)]
    rows = _rows(search, labelled)
    if not search.classifies:
        start = starts[int(agreed(torch.tensor([_measured(search, start, rows) for start in starts])).argmax())]
        return Plan(start, with_new_head(search, start, rows, search.labelled.labels[rows]), labelled)

    start, probabilities = pseudo_labels.with_labels(search, starts, rows)
    classes = probabilities.argmax(1)
    others = torch.arange(len(search.labelled), len(search.sample) - search.reserved)
    others = others[pseudo_labels.most_confident(probabilities[others], CONFIDENT)]
    repeats = max(1, round(len(others) / len(labelled) * LABEL_SHARE / (1 - LABEL_SHARE)))
    taught = torch.cat([rows.repeat(repeats), others])
    mixed = replace(
        labelled,
        rows=torch.cat([labelled.rows.repeat(repeats), search.sample.rows[others]]),
        labels=torch.cat([labelled.labels.repeat(repeats), classes[others]]),
    )
    return Plan(start, with_new_head(search, start, taught, classes[taught]), mixed, probabilities)


def _measured(search: Search, candidate: Candidate, rows: Tensor) -> float:
    task = search.model.task
    stats = select(candidate.seen.stats or {}, rows)
    return task.leading_metric(stats) if task.gain_scale.pooled else -float(task.errors_in(stats).mean())


def _is_worse(search: Search, new: Observation, old: Observation) -> bool:
    """By over one standard error, and by more than the folds' few labels and steps explain."""
    task = search.model.task
    gain, (low, high) = gain_at_one_look(task, old.stats or {}, new.stats or {})
    allowance = (high - low) / (2 * Z) + SHORT_FOLDS * abs(float(task.errors_in(old.stats or {}).mean()))
    return bool(agreed(torch.tensor(gain + allowance)) < 0)


def _part_of(seen: Observation, rows: Tensor) -> Observation:
    """Of some of the sample's labelled images."""
    outputs = Outputs(*(part[rows] for part in seen.outputs))
    return replace(seen, outputs=outputs, stats=select(seen.stats or {}, rows))


def _rows(search: Search, images: Images) -> Tensor:
    """Where in the sample these labelled images lie."""
    return torch.isin(search.labelled.rows, images.rows).nonzero()[:, 0]
