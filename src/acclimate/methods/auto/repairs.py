"""Candidates that adapt the network's layers without reading the site's labels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from acclimate.methods import match, rehearse
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.search import Search
from acclimate.methods.defaults import learning_rate_for
from acclimate.methods.site import Site
from acclimate.objectives import Entropy, InfoMax, Objective
from acclimate.shift.alignment import adjustable_layers

# A pretrained classifier gains little after its first epochs at a site.
PRETRAINED_MATCHING = {"steps": 30, "batch_size": 16}
ENTROPY_EPOCHS, ENTROPY_STEPS, ENTROPY_BATCH = 1.5, (20, 100), 32
MOST_ENTROPY_RATE = 0.02
LEAST_EXPLAINED = 0.5
SIMULATED = 96  # images on which a rehearsal may be measured


def repairs(search: Search) -> Iterator[Candidate]:
    """Yield the label-free candidates, from those that assume least about the site's class mix to most."""
    if search.site.start is not None:
        yield search.aligned(Step.EARLIER, search.site.start, layers=())
    if search.shifted is False:
        return
    depths = _depths(search)
    unchanged = search.base.adapter
    yield from (
        search.aligned(step, unchanged, layers) for step, layers in depths.items() if step is not Step.ALL_LAYERS
    )
    # Where most images have labels, tuning on them does all that these would.
    if 2 * int(search.images.known.sum()) < len(search.images) and search.can_train():
        yield from (rehearsals := list(_rehearsal(search)))
        yield from _matching(search)
        yield from _entropy(search, rehearsed=bool(rehearsals))
    if Step.ALL_LAYERS in depths:
        yield search.aligned(Step.ALL_LAYERS, unchanged, depths[Step.ALL_LAYERS])


def _depths(search: Search) -> dict[Step, list[str]]:
    """The layers to align. Early layers see light and texture, and the later ones also see the class mix."""
    movable = set(adjustable_layers(search.model, search.base.adapter)) & search.reference().keys()
    layers = [path for path in search.layers if path in movable]
    if not layers or (search.has_batch_norm and search.site.given.statistics == "stored"):
        return {}
    if search.model.pretrained and not search.has_batch_norm:
        # The residual stream bypasses the deeper layer norms, and the first seldom repays a pass of a quick run.
        return {} if search.site.effort == "quick" else {Step.FIRST_LAYER: layers[:1]}
    if search.site.effort == "quick" and search.site.mix == "source":
        return {Step.ALL_LAYERS: layers}
    if search.site.effort == "quick":
        return {Step.EARLY_LAYERS: layers[: max(1, len(layers) // 3)]}
    depths = {len(layers): Step.ALL_LAYERS, len(layers) // 2: Step.EARLY_LAYERS, 1: Step.FIRST_LAYER}
    return {step: layers[:depth] for depth, step in sorted(depths.items()) if depth}


def _rehearsal(search: Search) -> Iterator[Candidate]:
    """Yield a rehearsal candidate if a fitted camera explains the shift. If not, it would only relearn the source."""
    if not search.model.task.defaults.rehearse or not rehearse.can_rehearse(search.site):
        return
    site = _unlabelled(search)
    simulation = rehearse.simulate(site)
    if simulation.rehearsal.explained >= LEAST_EXPLAINED:
        candidate = search.evaluated(Step.REHEARSAL, search.base, rehearse.train_on(site, simulation))
        yield replace(candidate, simulated=replace(simulation.resampled[-SIMULATED:], noise=simulation.source.noise))


def _matching(search: Search) -> Iterator[Candidate]:
    """Yield an activation-matching candidate, except for a pretrained transformer, which it can collapse."""
    pretrained = search.model.pretrained and search.classifies
    if not search.profile or not search.profile.layers or (pretrained and not search.has_batch_norm):
        return
    site = _unlabelled(search)
    site = replace(site, settings={**PRETRAINED_MATCHING, **site.settings}) if pretrained else site
    yield search.evaluated(Step.MATCHING, search.base, match.match(site, search.profile))


def _entropy(search: Search, rehearsed: bool) -> Iterator[Candidate]:
    """Yield TENT and InfoMax candidates, for a classifier without batch norm.

    TENT suits a network that is mostly right, under any class mix. InfoMax also repairs one that has lost classes.
    """
    site = search.site
    if not search.classifies or search.has_batch_norm:
        return
    if rehearsed and not len(search.labelled) and site.mix != "source":
        return  # only labels or a known mix can show an entropy method to beat a rehearsal
    least, most = ENTROPY_STEPS
    steps = min(most, max(least, math.ceil(ENTROPY_EPOCHS * len(site.images) / ENTROPY_BATCH)))
    settings: dict[str, Any] = {
        "steps": search.model.budget.images(most, steps),
        "batch_size": ENTROPY_BATCH,
        "adapter_rate": min(MOST_ENTROPY_RATE, learning_rate_for(site.adapter, 1.0)),
        "statistics": "stored",
        **site.settings,
    }
    # Labels, the site's or a rehearsal's, correct a network that is mostly right better than TENT does.
    objectives: dict[Step, Objective] = {} if rehearsed or len(search.labelled) else {Step.TENT: Entropy(site.name)}
    objectives[Step.INFOMAX] = InfoMax(site.name, mix=search.source_mix)
    for step, objective in objectives.items():
        fitted = search.fit(site.adapter, objective, settings, search.images.without_labels())
        yield search.evaluated(step, search.base, fitted)


def _unlabelled(search: Search) -> Site:
    return replace(search.site, images=search.images.without_labels(), start=None, checkpoint=search.checkpoint())
