"""Candidates that move the normalisation layers by as much as the site differs from the source, in one pass each."""

from collections.abc import Iterator

from acclimate.backbones.layers import has_statistics
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.search import Search
from acclimate.methods.auto.whole import matched
from acclimate.shift.alignment import adjustable_layers


def propose(search: Search) -> Iterator[Candidate]:
    """The first layer sees light and contrast, whatever the class mix. Deeper ones repair more, if the mix is right."""
    if search.finds_things:
        # Statistics also follow how crowded a photo is, a harm that no score can see. So they only stand in for a
        # matching that could not run, or that was too short to help.
        yield from matched(search)
        if "match" in search.leader().kinds or ("matching" in search.candidates and not search.model.budget.costly):
            return
    start = search.base.adapter
    assert start is not None
    known = set(adjustable_layers(search.model, start)) & search.reference().keys()
    layers = [path for path in search.base.moments if path in known]  # in the order in which they run
    batch_norm = any(has_statistics(search.model.net.get_submodule(path)) for path in layers)
    if not layers or (search.costly and not batch_norm):  # `match` does that better
        return

    def moved(name: str, depth: int, like: Candidate | None = None) -> Candidate:
        reference = search.reference(like)
        moving = {path: reference[path] for path in layers[:depth]}
        return search.look(f"statistics {name}", start, {"statistics"}, moving)

    yield (first := moved("of the first layer", 1))
    if search.profile is None:
        depths = {len(layers): "of all layers", round(2 * len(layers) / 3): "of two thirds of the layers"}
        yield from (moved(name, depth) for depth, name in sorted(depths.items()) if depth > 1)
        return
    if not batch_norm:  # then assuming the source's mix does harm
        yield moved("under the base's mix", len(layers), search.base)
        return
    yield moved("under the first layer's mix", len(layers), first)
    yield (assumed := moved("under the source's mix", len(layers)))
    if not search.costly:
        yield moved("under the base's mix", len(layers), search.base)
        yield moved("under the estimated mix", len(layers), assumed)
