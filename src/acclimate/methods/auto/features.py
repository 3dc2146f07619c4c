"""Candidates that act above the last features. One pass gives those, and the rest costs next to nothing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from acclimate.engine.inference import all_outputs
from acclimate.evaluation.observation import effective_classes
from acclimate.methods.auto import clusters, late
from acclimate.methods.auto.candidate import Candidate, Kind
from acclimate.methods.auto.head import Head, own_head, refitted, with_head
from acclimate.methods.auto.search import Search
from acclimate.model import Domain
from acclimate.support import parallel

MOST = 4000  # images, as finding neighbours is quadratic


def propose(search: Search) -> Iterator[Candidate]:
    start = search.leader()
    head = own_head(search, start)
    if head is None or not search.has_basis:
        return
    features = of_site(search, start) if can_cluster(search) else start.seen.outputs.features
    heads = {}
    for step, kind, new in _heads(search, head, features):
        heads[start.then(step)] = new
        yield with_head(search, start, step, {kind}, new)

    best = search.choice(probes=True)
    if best.adapter is None and best.name in heads and search.site.effort == "full":
        labels = probabilities(search, heads[best.name], features).argmax(1)
        images = replace(search.images[: len(features)].without_labels(), labels=labels)
        yield from late.taught(search, start, best, images)


def _heads(search: Search, head: Head, features: Tensor) -> Iterator[tuple[str, Kind, Head]]:
    # Without a profile, the source's centre is unknown, and the site's stays where it is.
    offset = torch.zeros(features.shape[1]) if search.profile is None else search.profile.centre - features.mean(0)
    recentred = Head(head.weight, head.bias + head.weight @ offset)
    if search.profile is not None:
        yield "recentred features", "recentred", recentred
    if not can_cluster(search):
        return
    towards = partial(refitted, head, search.model.task, features)
    plain = probabilities(search, head, features)
    moved = probabilities(search, recentred, features)
    yield "centroids", "centroids", towards(clusters.by_centroids(features + offset, moved))
    yield "clusters", "clusters", towards(clusters.regroup(features, plain))
    yield "even clusters", "even", towards(clusters.regroup(features, clusters.evened(plain)))


def can_cluster(search: Search) -> bool:
    """Only the classes that the base predicts count, since a site may hold few of the network's."""
    if not search.has_basis:
        return False
    classes = effective_classes(search.base.seen.decisions.logits)
    return min(MOST, len(search.images)) > max(clusters.LEAST_IMAGES, clusters.CLASS_IMAGES * classes)


def probabilities(search: Search, head: Head, features: Tensor) -> Tensor:
    logits = search.model.task.class_logits(head(features))
    assert logits is not None
    return logits.softmax(1)


def of_site(search: Search, candidate: Candidate) -> Tensor:
    """The features of up to MOST images. Those of the sample are known, and no image runs twice."""
    site = search.site
    known = candidate.seen.outputs.features
    rest = search.images[len(known) : MOST]
    if not len(rest):
        return known
    if id(known) not in search.features:  # candidates that differ in their heads alone share their features
        search.model.put(site.name, Domain(candidate.adapter))
        more = all_outputs(search.model, site.name, rest, site.runtime, site.given.seed, batch_size=32).features
        parallel.follow_leader([more])
        search.features[id(known)] = torch.cat([known, more])
    return search.features[id(known)]
