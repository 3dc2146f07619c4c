"""Self-training of a small classifier: on warped copies, and then on pseudo-labels that spread among neighbours."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from acclimate.adapters import Adapter
from acclimate.methods.auto import evidence
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.neighbours import relabel
from acclimate.methods.auto.search import Search
from acclimate.methods.defaults import learning_rate_for, length_for, shortened
from acclimate.model import Domain
from acclimate.objectives import Consistency, Supervised

STEPS, NEIGHBOUR_STEPS = 800, 1000
# Shares of the adapter's usual learning rate. Batch statistics absorb part of every step; stored ones do not.
RATES = {"batch": 0.35, "stored": 0.1}
PSEUDO_LABEL_RATE = 2.0  # times that, since fixed pseudo-labels cannot drift
NEAR_EVEN = 0.18  # the share of the answers that would have to change for an even mix
LEAST_IMAGES, CLASS_IMAGES = 48, 3  # in all, and for each class
NEIGHBOUR_ROUNDS = 2
NEIGHBOUR_IMAGES = 2000  # the least for which a rare style, such as a crossed 7, has neighbours


def self_trained(search: Search) -> Iterator[Candidate]:
    """Yield candidates from consistency training under the estimated class mix, then from propagated labels."""
    site = search.site
    if not _suits(search):
        return
    start = evidence.leader(search)
    images = search.images.without_labels()
    adapter, settings = _prepared(search, start, STEPS)
    objective = Consistency(site.name, mix=_estimated_mix(search, start))
    consistent = search.evaluated(Step.CONSISTENCY, start, search.fit(adapter, objective, settings, images))
    yield consistent

    latest = consistent
    for _ in range(NEIGHBOUR_ROUNDS if len(images) >= NEIGHBOUR_IMAGES and search.layers else 0):
        search.model.put(site.name, Domain(latest.adapter))
        relabelled = relabel(search.model, site.name, images, search.layers[len(search.layers) // 2], site.runtime)
        if relabelled is None:
            return
        adapter, settings = _prepared(search, latest, NEIGHBOUR_STEPS)
        settings["adapter_rate"] *= PSEUDO_LABEL_RATE
        fitted = search.fit(adapter, Supervised(site.name, augment=search.model.inputs.perturb), settings, relabelled)
        yield (latest := search.evaluated(Step.NEIGHBOURS, latest, fitted))


def _suits(search: Search) -> bool:
    """Return whether to self-train: only a classifier trained from scratch, with enough unlabelled images.

    A pretrained network gains as much from a new head, and in dense tasks self-training loses small classes.
    """
    if search.model.pretrained or not search.classifies or search.shifted is False:
        return False
    unlabelled = int((~search.images.known).sum())
    enough = unlabelled >= max(LEAST_IMAGES, CLASS_IMAGES * len(search.model.classes), len(search.images) / 2)
    return enough and search.can_train()


def _prepared(search: Search, start: Candidate, steps: int) -> tuple[Adapter, dict[str, Any]]:
    """Return an equivalent of `start`'s adapter, set up for batch statistics if possible, and the run's settings."""
    adapter, statistics = search.for_training(search.as_asked(start.adapter), "batch")
    usual: dict[str, Any] = {"batch_size": 32, **length_for(search.model, search.images, steps)}
    usual |= {"calibration": 1024, "statistics": statistics}
    usual["adapter_rate"] = learning_rate_for(search.site.adapter, RATES[statistics])
    usual = shortened(usual) if start.step is Step.EARLIER else usual
    return adapter, usual | dict(search.site.settings)


def _estimated_mix(search: Search, start: Candidate) -> Tensor:
    """Return the predicted class shares, or the source's with `--mix source`, rounded to uniform if close to it."""
    probabilities = start.seen.decisions.probabilities
    mix = search.source_mix if search.site.mix == "source" else probabilities.mean(0)
    even = torch.full_like(mix, 1 / len(mix))
    errors = 1.0 if search.site.mix == "source" else 1 - float(probabilities.amax(1).mean())
    if (mix - even).abs().sum() / 2 <= min(NEAR_EVEN, errors):
        return even
    return mix.lerp(even, 0.02)  # so that no class is ruled out
