"""The candidates that take gradient steps, each from the best so far, and their judge."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.adapters import Norm
from acclimate.backbones.layers import norm_layers
from acclimate.engine.checks import unreachable_layers
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.verdict import collapsed, separation, separation_gain
from acclimate.methods.auto.clusters import by_clusters, regroup
from acclimate.methods.auto.neighbours import coherence, relabel
from acclimate.methods.auto.search import SHIFTED, Candidate, Search
from acclimate.methods.defaults import learning_rate_for, length_for, shortened
from acclimate.model import Domain
from acclimate.objectives import Consistency, Supervised
from acclimate.shift.alignment import mean_shift, with_own_statistics

CONSISTENCY_STEPS, NEIGHBOUR_STEPS, CLUSTER_STEPS = 800, 1600, 400
# Shares of the adapter's usual learning rate. Batch statistics absorb part of every step; stored ones do not.
RATES = {"batch": 0.35, "stored": 0.1}
TAUGHT, CLUSTER_RATE = 2.0, 3.0  # fixed labels cannot drift, so they take more
NEAR_EVEN = 0.18  # the share of the answers that would have to change for an even mix
MAX_CHANGED = 0.4  # of the answers; a run that changes more has usually lost its way
PARTED = 0.015  # of the neighbours, which a run may set apart
REVIVED = 0.5  # a rise in separation that only a collapsed network can show
STEADY = 0.98  # of the answers under a warp, which leaves consistency nothing to teach
REGROUPED = 0.05  # of the answers; where the clusters overrule fewer, there is nothing to learn
CLASS_IMAGES = 3  # on average, for clusters to form
NEIGHBOUR_IMAGES = 2000  # for a style to have neighbours


def improved(search: Search, best: Candidate) -> Candidate:
    model = search.model
    # Where an image holds many decisions, small classes fade under consistency and entropy alike.
    if not best.seen.decides or best.seen.decisions.per_image > 1:
        return best
    if len(search.site.images) < max(model.task.defaults.judged_images, CLASS_IMAGES * len(model.classes)):
        return best
    start = search.as_asked(best)
    if not list(start.parameters()) or (start.scales_and_offsets() and unreachable_layers(model, start)):
        return best
    if best is search.unchanged and search.shifted is None and not _may_gain(search):
        return best
    if model.pretrained:
        clustered = _clusters(search, best)
        return clustered if clustered and separation_gain(best.seen, clustered.seen) > 0 else best
    consistent, statistics = _consistency(search, best)
    chosen = consistent if _stayed_near(best, consistent) and _kept_neighbours(search, best, consistent) else best
    styled = None if chosen is best else _neighbours(search, chosen, statistics)
    return styled if styled and _stayed_near(chosen, styled) else chosen


def _may_gain(search: Search) -> bool:
    """Without a profile: not if the base is steady, or the first layer, which a class mix moves least, is unmoved."""
    first = dict(list(search.reference().items())[:1])
    unmoved = bool(first) and mean_shift(search.unchanged.moments, first) <= SHIFTED
    return not unmoved and (search.model.pretrained or search.site.before.steadiness < STEADY)


def _stayed_near(start: Candidate, trained: Candidate) -> bool:
    """Training improves whatever a label-free score reads, so it is judged by how far it went instead."""
    return not collapsed(start.seen, trained.seen) and trained.seen.changed_from(start.seen) <= MAX_CHANGED


def _kept_neighbours(search: Search, start: Candidate, trained: Candidate) -> bool:
    """Images with similar pixels, or similar features at the start, must share an answer about as often as before.

    Training can touch neither. A start that gives nearly all images one class has no agreement worth keeping.
    """
    old, new = (separation(side.seen.outputs.features, side.seen.decisions.classes) for side in (start, trained))
    if new > old + REVIVED:
        return True
    pixels = torch.cat([batch.flatten(1) for batch in search.sample.batches(64, seed=search.site.given.seed)])
    spaces = pixels, start.seen.outputs.features
    old, new = (sum(coherence(space, side.seen.decisions.classes) for space in spaces) / 2 for side in (start, trained))
    return new >= old - PARTED


def _consistency(search: Search, best: Candidate) -> tuple[Candidate, str]:
    """Warped copies learn their image's answer, while the class mix is held where it was estimated to be."""
    model = search.model
    site = search.site
    start = search.as_asked(best)
    rewritten = with_own_statistics(model, start, search.sample, site.runtime)
    statistics = "stored" if rewritten is None else "batch"
    objective = Consistency(site.name, mix=estimated_mix(best.seen))
    settings = _usual(search, CONSISTENCY_STEPS, statistics)
    start = start if rewritten is None else rewritten
    return search.trained("consistency", start, objective, settings, site.images), statistics


def estimated_mix(seen: Observation) -> Tensor:
    """The mean of the predicted mix and the clusters'. If errors could explain all its unevenness, it is even."""
    predictions = seen.predictions
    clusters = F.one_hot(regroup(seen.outputs.features, predictions), predictions.shape[1]).float()
    mix = (predictions + clusters).mean(0) / 2
    even = torch.full_like(mix, 1 / len(mix))
    if (mix - even).abs().sum() / 2 <= min(NEAR_EVEN, 1 - float(predictions.amax(1).mean())):
        return even
    return mix.lerp(even, 0.02)  # so that no class is ruled out


def _neighbours(search: Search, best: Candidate, statistics: str) -> Candidate | None:
    model = search.model
    site = search.site
    paths = list(best.moments)
    if len(site.images) < NEIGHBOUR_IMAGES or not paths:
        return None
    model.put(site.name, Domain(best.adapter))
    images = relabel(model, site.name, site.images, paths[len(paths) // 2], site.runtime)
    if images is None:
        return None
    objective = Supervised(site.name, augment=model.inputs.perturb)
    settings = _usual(search, NEIGHBOUR_STEPS, statistics)
    settings["adapter_rate"] *= TAUGHT
    return search.trained("consistency, then neighbours", best.adapter, objective, settings, images)


def _clusters(search: Search, best: Candidate) -> Candidate | None:
    """The last quarter of the layers learn the clusters as well as all would, and spare most of the backward pass."""
    model = search.model
    site = search.site
    model.put(site.name, Domain(best.adapter))
    images, regrouped = by_clusters(model, site.name, site.images, site.runtime)
    if regrouped < REGROUPED:
        return None
    start = model.built(search.as_asked(best))
    paths = [path for path, _ in norm_layers(model.net) if f"{path}.weight" in start.tensors()]
    late = tuple(f"{path}." for path in paths[-((len(paths) + 3) // 4) :])
    for name, tensor in start.tensors().items() if isinstance(start, Norm) else ():
        if tensor.requires_grad and not name.startswith(late):
            tensor.requires_grad_(False)
    settings: dict[str, Any] = {
        "steps": 4 * length_for(model, images, CLUSTER_STEPS)["steps"],
        "batch_size": 16,
        "statistics": "stored",
    }
    settings["adapter_rate"] = learning_rate_for(start, CLUSTER_RATE)
    settings = shortened(settings) if search.warm else settings
    trained = search.trained("clusters", start, Supervised(site.name, augment=model.inputs.perturb), settings, images)
    trained.adapter.requires_grad_()
    return trained


def _usual(search: Search, steps: int, statistics: str) -> dict[str, Any]:
    usual: dict[str, Any] = {"calibration": 1024, "statistics": statistics}
    usual["adapter_rate"] = learning_rate_for(search.site.adapter, RATES[statistics])
    usual = {"batch_size": 32} | length_for(search.model, search.site.images, steps) | usual
    return shortened(usual) if search.warm else usual
