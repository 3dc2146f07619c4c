"""Tuning a candidate's normalisation layers and head on the site's labels and pseudo-labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.adapters import Adapter
from acclimate.data.images import Images
from acclimate.engine.settings import Statistics
from acclimate.methods import supervised
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.head import head_of, may_own_head, owning
from acclimate.methods.auto.neighbours import nearest
from acclimate.methods.auto.plan import Pick, Plan
from acclimate.methods.auto.pseudo_labels import spread, with_vote
from acclimate.methods.auto.search import Search
from acclimate.methods.defaults import learning_rate_for, length_for, shortened
from acclimate.methods.site import Fitted
from acclimate.objectives import Supervised
from acclimate.tasks import warps

Augment = Callable[[Tensor], Tensor]

BATCH, LEAST_BATCH = 32, 16
STEPS = 8  # times the root of the number of labels
LEAST_STEPS = 20
RATE = 0.1  # of the usual learning rate, times the root of the number of labels
BOLD_RATE = 2  # times that, for a pretrained network on batch statistics
MANY = 2 * BATCH  # labels
STATISTICS_IMAGES = 256
FIRST_ROUND, LEAST_FIRST_STEPS = 0.6, 10  # a share of the second round's steps


def is_worthwhile(plan: Plan) -> bool:
    """Return whether tuning is possible and long enough. A very short run adds nothing to a new head."""
    search = plan.search
    return search.can_train() and (_steps(search, plan.trusted) >= LEAST_STEPS or not _has_short_runs(search))


def is_cautious(search: Search, labels: int) -> bool:
    """Return whether to tune on stored statistics: batch ones move a pretrained network too far for few labels.

    Only a cautious run starts from the new head, since a head that fits every label leaves the layers little to learn.
    """
    return search.model.pretrained and labels < MANY


def tune(plan: Plan, start: Pick, share: float = 1.0) -> tuple[Fitted, Plan]:
    """Tune for a `share` of the usual steps. Return the result, and the plan with the pseudo-labels trained on."""
    search = plan.search
    cautious = is_cautious(search, plan.trusted)
    adapter = None
    if plan.from_teacher is not None:
        adapter = distil(search, plan.start, plan.from_teacher, share).domain.adapter
    elif (first := _on_labels_alone(plan, FIRST_ROUND * share)) is not None:
        plan = _revised(plan, first)
        adapter = None if cautious else first.domain.adapter
    adapter = _trainable(search, start(plan)) if adapter is None else adapter
    statistics: Statistics = "stored" if cautious else "batch"
    return _fit(search, adapter, plan.images, plan.trusted, statistics, share), plan


def distil(search: Search, start: Candidate, images: Images, share: float = 1.0) -> Fitted:
    """Train `start` on a teacher's pseudo-labels, as if they were the site's labels."""
    statistics: Statistics = "stored" if is_cautious(search, len(images)) else "batch"
    return _fit(search, _trainable(search, start), images, len(images), statistics, share)


def _on_labels_alone(plan: Plan, share: float) -> Fitted | None:
    """Return a first round of tuning without pseudo-labels, which carry the untuned errors; None if it is skipped.

    A small network has self-training for that, and a transformer's features need too little tuning.
    """
    search = plan.search
    suits = search.model.pretrained and search.has_batch_norm and len(plan.pseudo_labelled) > 0 and not plan.is_taught
    if not suits or share * search.site.settings.get("steps", _steps(search, plan.trusted)) < LEAST_FIRST_STEPS:
        return None
    return _fit(search, _trainable(search, plan.start), plan.labelled, plan.trusted, "batch", share)


def _revised(plan: Plan, tuned: Fitted) -> Plan:
    search = plan.search
    rows = search.rows_of(plan.labelled)
    logits, features = search.outputs(tuned)
    neighbours = nearest(features, plan.start.neighbours.shape[1])
    vote = spread(search.model.task.predict(logits), neighbours, rows, search.sample.labels[rows])
    assert plan.probabilities is not None
    return replace(plan, probabilities=with_vote(plan.probabilities, vote, len(rows)))


def _trainable(search: Search, start: Candidate) -> Adapter:
    adapter = search.as_asked(start.adapter)
    head = head_of(search, start) if may_own_head(search) else None
    return adapter if head is None else owning(search, adapter, head)


def _fit(search: Search, adapter: Adapter, images: Images, labels: int, statistics: Statistics, share: float) -> Fitted:
    statistics = search.model.task.defaults.few_labels.get("statistics", statistics)
    adapter, statistics = search.for_training(adapter, statistics)
    settings = _settings(search, images, labels, statistics) | dict(search.site.settings)
    settings["steps"] = math.ceil(share * settings["steps"])
    objective = Supervised(search.site.name, augment=_augment(search, statistics))
    return search.fit(adapter, objective, settings, images)


def _steps(search: Search, labels: int) -> int:
    steps = min(supervised.STEPS, round(STEPS * math.sqrt(labels)))
    return steps // 2 if _has_short_runs(search) else steps


def _settings(search: Search, images: Images, labels: int, statistics: Statistics) -> dict[str, Any]:
    model = search.model
    settings: dict[str, Any] = {
        "steps": _steps(search, labels),
        "batch_size": min(BATCH, max(LEAST_BATCH, len(images))),
    }
    if not model.pretrained or not search.classifies:
        settings |= {"batch_size": BATCH, **length_for(model, search.images[:labels], supervised.STEPS)}
    calibration = min(max(STATISTICS_IMAGES, labels), search.site.given.calibration)
    bold = model.pretrained and search.classifies and statistics == "batch"
    settings["rate_share"] = min(1.0, RATE * math.sqrt(labels)) * (BOLD_RATE if bold else 1)
    settings |= {**model.task.defaults.few_labels, "statistics": statistics, "calibration": calibration}
    settings["adapter_rate"] = learning_rate_for(search.site.adapter, settings.pop("rate_share"))
    return settings if search.site.start is None else shortened(settings)


def _has_short_runs(search: Search) -> bool:
    """Return whether to halve the steps: a pretrained transformer needs less tuning if its head can change."""
    return search.classifies and search.model.pretrained and not search.has_batch_norm and may_own_head(search)


def _augment(search: Search, statistics: Statistics) -> Augment | None:
    """Return the augmentation to tune with, or None. A warp keeps a class, but may invalidate other labels."""
    inputs = search.model.inputs
    if not search.classifies:
        return inputs.perturb if search.model.task.defaults.augment else None
    if not search.model.pretrained and search.sample.known.all():
        return None  # a small adapter cannot memorise a whole site
    if statistics == "stored":
        # Stored statistics cannot follow the warps, so half of the images stay as the site shows them.
        return partial(_half, inputs.perturb, nn.Identity())
    if search.model.pretrained and inputs.kind == "photos":
        # A crop enlarges and smooths a photo, so half of the photos keep the site's own scale and grain.
        return partial(_half, inputs.perturb, warps.shifted)
    return inputs.perturb


def _half(first: Augment, second: Augment, images: Tensor) -> Tensor:
    """Augment half of the images in one way, and the rest in the other."""
    chosen = torch.arange(len(images), device=images.device) % 2 == 0
    return torch.where(chosen.view(-1, *[1] * (images.ndim - 1)), first(images), second(images))
