"""Self-training of a cheap network on the site: on warped copies, and then on labels that spread among neighbours."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.adapters import Adapter
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.clusters import CLASS_IMAGES, regroup
from acclimate.methods.auto.neighbours import relabel
from acclimate.methods.auto.search import SHIFTED, Search
from acclimate.methods.auto.whole import can_train
from acclimate.methods.defaults import learning_rate_for, length_for, shortened
from acclimate.model import Domain
from acclimate.objectives import Consistency, Supervised
from acclimate.shift.alignment import with_own_statistics

STEPS, NEIGHBOUR_STEPS = 800, 1600
# Shares of the adapter's usual learning rate. Batch statistics absorb part of every step; stored ones do not.
RATES = {"batch": 0.35, "stored": 0.1}
TAUGHT = 2.0  # fixed labels cannot drift, so they take more
NEAR_EVEN = 0.18  # the share of the answers that would have to change for an even mix
NEIGHBOUR_IMAGES = 2000  # for a style to have neighbours


def propose(search: Search) -> Iterator[Candidate]:
    """Warped copies learn their image's answer, while the class mix is held where it was estimated to be."""
    site = search.site
    leader = search.leader()
    # Without a profile, the first layer, which a class mix moves least, is all that tells of a shift.
    unmoved = search.shifted is None and search.scores[search.base.name].get("first shift", 1.0) <= SHIFTED
    if not suits(search, leader) or (unmoved and leader is search.base):
        return
    start, settings = prepared(search, leader, STEPS)
    objective = Consistency(site.name, mix=estimated_mix(leader.seen))
    fitted = search.fit(start, [objective], settings, search.images.without_labels())
    consistent = search.trained(leader, "consistency", "consistency", fitted)
    yield consistent

    paths = list(consistent.moments)
    if len(site.images) < NEIGHBOUR_IMAGES or not paths:
        return
    search.model.put(site.name, Domain(consistent.adapter))
    images = relabel(search.model, site.name, search.images.without_labels(), paths[len(paths) // 2], site.runtime)
    if images is not None:
        start, settings = prepared(search, consistent, NEIGHBOUR_STEPS)
        settings["adapter_rate"] *= TAUGHT
        fitted = search.fit(start, [Supervised(site.name, augment=search.model.inputs.perturb)], settings, images)
        yield search.trained(consistent, "neighbours", "consistency", fitted)


def suits(search: Search, start: Candidate) -> bool:
    """Not where an image holds many decisions, since small classes fade there."""
    model = search.model
    count = len(search.images)
    if model.pretrained or not search.has_basis:
        return False
    if count < max(model.task.defaults.judged_images, CLASS_IMAGES * len(model.classes)):
        return False
    return can_train(search, search.as_asked(start))


def prepared(search: Search, start: Candidate, steps: int) -> tuple[Adapter, dict[str, Any]]:
    """The same function, ready to train on the statistics of batches where it has any, and the run's settings."""
    adapter = search.as_asked(start)
    rewritten = with_own_statistics(search.model, adapter, search.sample, search.site.runtime)
    statistics = "stored" if rewritten is None else "batch"
    usual: dict[str, Any] = {"batch_size": 32, **length_for(search.model, search.images, steps)}
    usual |= {"calibration": 1024, "statistics": statistics}
    usual["adapter_rate"] = learning_rate_for(search.site.adapter, RATES[statistics])
    warm = start.name.startswith("the earlier adapter")
    return adapter if rewritten is None else rewritten, shortened(usual) if warm else usual


def estimated_mix(seen: Observation) -> Tensor:
    """The mean of the predicted mix and the clusters'. If errors could explain all its unevenness, it is even."""
    predictions = seen.decisions.probabilities
    clusters = F.one_hot(regroup(seen.outputs.features, predictions), predictions.shape[1]).float()
    mix = (predictions + clusters).mean(0) / 2
    even = torch.full_like(mix, 1 / len(mix))
    if (mix - even).abs().sum() / 2 <= min(NEAR_EVEN, 1 - float(predictions.amax(1).mean())):
        return even
    return mix.lerp(even, 0.02)  # so that no class is ruled out
