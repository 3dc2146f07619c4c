"""Tuning a candidate's normalisation layers and head on the site's labels and pseudo-labels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.methods import supervised
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.head import head_of, may_own_head, owning
from acclimate.methods.auto.search import Search
from acclimate.methods.defaults import learning_rate_for, length_for, shortened
from acclimate.methods.site import Fitted
from acclimate.objectives import Supervised

BATCH = 32
STEPS = 8  # times the root of the number of labels
LEAST_STEPS = 20
RATE = 0.1  # of the usual learning rate, times the root of the number of labels
MANY = 2 * BATCH  # labels
STATISTICS_IMAGES = 256


def is_worthwhile(search: Search) -> bool:
    """A very short run adds nothing to a new head."""
    return search.can_train() and (_settings(search)["steps"] >= LEAST_STEPS or not _has_short_runs(search))


def starts_from_new_head(search: Search) -> bool:
    """Only a cautious run does. A head that already fits every label leaves the layers below it little to learn."""
    return _settings(search)["statistics"] == "stored"


def tune(search: Search, start: Candidate, images: Images, share: float = 1.0) -> Fitted:
    """For that `share` of the usual number of steps."""
    site = search.site
    settings = _settings(search)
    adapter = search.as_asked(start.adapter)
    # A small network's normalisation layers take a learning rate that would wreck its head.
    if search.model.pretrained and may_own_head(search) and (head := head_of(search, start)):
        adapter = owning(search, adapter, head)
    adapter, settings["statistics"] = search.for_training(adapter, settings["statistics"])
    settings |= site.settings
    settings["steps"] = math.ceil(share * settings["steps"])
    objective = Supervised(site.name, augment=_augment(search, settings))
    return search.fit(adapter, objective, settings, images, monitored=share == 1)


def _settings(search: Search) -> dict[str, Any]:
    model = search.model
    labelled = search.images.labelled()
    root = math.sqrt(len(labelled))
    steps = min(supervised.STEPS, round(STEPS * root))
    settings: dict[str, Any] = {"steps": steps // 2 if _has_short_runs(search) else steps, "batch_size": BATCH}
    if not model.pretrained or not search.classifies:
        settings |= length_for(model, labelled, supervised.STEPS)
    # Batch statistics let the labels move a network much further, which a pretrained one can afford only with many.
    cautious = model.pretrained and len(labelled) < MANY
    settings |= {"statistics": "stored" if cautious else "batch", "calibration": max(STATISTICS_IMAGES, len(labelled))}
    settings["calibration"] = min(settings["calibration"], search.site.given.calibration)
    settings |= {"rate_share": min(1.0, RATE * root), **model.task.defaults.few_labels}
    settings["adapter_rate"] = learning_rate_for(search.site.adapter, settings.pop("rate_share"))
    return settings if search.site.start is None else shortened(settings)


def _has_short_runs(search: Search) -> bool:
    """A pretrained transformer's features need less tuning, provided that its head can change."""
    return search.classifies and search.model.pretrained and not search.has_batch_norm and may_own_head(search)


def _augment(search: Search, settings: dict[str, Any]) -> Callable[[Tensor], Tensor] | None:
    """A warp keeps a class, but may move a label of another kind, unless the task moves it too."""
    perturb = search.model.inputs.perturb
    if not search.classifies:
        return perturb if search.model.task.defaults.augment else None
    if not search.model.pretrained and search.sample.known.all():
        return None  # a small adapter cannot memorise a whole site
    # Stored statistics cannot follow the warps, so half of the images stay as the site shows them.
    return perturb if settings["statistics"] == "batch" else partial(_half, perturb)


def _half(perturb: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    chosen = torch.arange(len(images), device=images.device) % 2 == 0
    return torch.where(chosen.view(-1, *[1] * (images.ndim - 1)), perturb(images), images)
