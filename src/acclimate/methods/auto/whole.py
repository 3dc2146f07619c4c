"""Candidates that are methods of their own, and that repair the whole network from what is known of the source."""

from collections.abc import Iterator
from dataclasses import replace

from acclimate.adapters import Adapter
from acclimate.engine.checks import unreachable_layers
from acclimate.methods import match, rehearse
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.search import Search
from acclimate.methods.site import Site


def earlier(search: Search) -> Iterator[Candidate]:
    if search.site.start is not None:
        yield search.look("the earlier adapter", search.site.start, {"statistics", "consistency"})


def rehearsed(search: Search) -> Iterator[Candidate]:
    if rehearse.can_rehearse(search.site) and can_train(search, search.site.adapter):
        site = _afresh(search)
        yield search.trained(search.base, "rehearsal", "rehearse", rehearse.train_on(site, rehearse.simulate(site)))


def matched(search: Search) -> Iterator[Candidate]:
    """It is for networks that statistics have not repaired, and it takes most of a costly one's budget."""
    if search.site.effort == "quick" or len(search.labelled) or "matching" in search.candidates:
        return
    wanted = not search.leader().kinds & {"statistics", "rehearse"}
    if wanted and search.profile and search.profile.layers and can_train(search, search.site.adapter):
        yield search.trained(search.base, "matching", "match", match.match(_afresh(search), search.profile))


def can_train(search: Search, adapter: Adapter) -> bool:
    return bool([*adapter.parameters()]) and not unreachable_layers(search.model, adapter)


def _afresh(search: Search) -> Site:
    return replace(search.site, images=search.images.without_labels(), start=None, checkpoint=search.checkpoint())
