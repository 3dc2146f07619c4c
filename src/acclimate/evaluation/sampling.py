"""Which images are worth labelling, and which labels are kept for measuring."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images, Sample
from acclimate.data.sheets import DISAGREEMENTS, MEASURE, TRAIN
from acclimate.engine.inference import features_and_counts
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.baseline import Baseline, side_by_side
from acclimate.evaluation.intervals import LEAST_JACKKNIFED
from acclimate.evaluation.units import Order, clusters_of, run_length, units_of
from acclimate.model import Adaptable
from acclimate.summaries.memory import recognise
from acclimate.support import SOURCE
from acclimate.support.seeds import derive
from acclimate.tasks import Task

ENOUGH_OBJECTS = 10  # of one class, after which `varied` no longer favours it
MANY_CLUSTERS = 10  # with this many clusters or more, every second one is kept out of training
MOST_MEASURED = 1000  # images, of a set that is labelled throughout
OUTLIER = 1.5  # a bound above this multiple of the 90th percentile is an outlier
DECISIVE = 0.005  # share of the sum of all bounds, by which a decisive outlier exceeds the usual bound
RESERVED = "measuring seed"  # key in a domain's `training`: the seed of the order whose top was held out


class Draw(NamedTuple):
    images: Images  # in the order in which to label them
    samples: list[Sample]  # how each was drawn
    disagreements: int | None = None


def draw_two_parts(
    model: Adaptable, images: Images, count: int, runtime: Runtime, seed: int, group: str | None
) -> Draw:
    """Draw images to label, in a repeating pattern: one diverse image to train on, two random ones to measure.

    The random ones are the top of `compare`'s order, and the varied ones come from its second half. So the two parts
    can be told apart even where masks or boxes come back without the sheet.
    """
    units = units_of(images, group)
    order = Order.of(images.items, units, np.ones(len(images), bool), seed).images
    measured = order[: min(2 * count // 3, 2 * len(order) // 3)]
    free = np.isin(units, units[order[max(len(measured), len(order) // 2) :]])
    if group is None:
        # A video or a scene that has trained the adapter says little about new ones.
        clusters = clusters_of(images, model.preprocessing is not None)
        several = np.flatnonzero(np.bincount(clusters) > 1)
        unseen = np.isin(clusters, several[::2] if len(several) >= MANY_CLUSTERS else [])
        free &= ~unseen if (free & ~unseen).sum() >= count - len(measured) else free
    candidates = np.flatnonzero(free)
    features, *counts = features_and_counts(model, SOURCE, images[torch.from_numpy(candidates)], runtime, seed)
    trained = candidates[varied(features, count - len(measured), seed, *counts).numpy()]
    turns = zip_longest(trained, measured[::2], measured[1::2])
    parts = (TRAIN, MEASURE, MEASURE)
    drawn = {int(row): part for turn in turns for row, part in zip(turn, parts, strict=True) if row is not None}
    return Draw(images[torch.tensor(list(drawn))], [Sample(part, seed) for part in drawn.values()])


def draw_to_compare(
    baseline: Baseline,
    model: Adaptable,
    names: Sequence[str],
    images: Images,
    count: int,
    runtime: Runtime,
    seed: int,
    group: str | None = None,
    bounds: Mapping[str, Any] | None = None,
    random: bool = False,
) -> Draw:
    """Return the images whose labels `compare` needs for these domains, in its order.

    One image stands for each `group`, and the groups' other images come after all of those. `bounds` stand in for the
    task's `largest_change`, where less than a label will be asked for. With `random`, agreeing images are drawn too.
    """
    units = units_of(images, group)
    if bounds is None and not random:
        bounds = side_by_side(baseline, model, names, images, runtime, seed).bounds
    wanted = np.zeros(len(images), bool)
    urgent = np.zeros(len(images), bool)
    for name in names:
        learnt = recognise(baseline.memories_with(model, name), images).learnt
        useful = True if random or bounds is None else informative(model.task, np.asarray(bounds[name]))
        wanted |= useful & ~np.isin(units, units[learnt])
        urgent |= False if bounds is None else decisive(np.asarray(bounds[name]))
    seed = order_seed(baseline, model, names, images.drawn, seed)
    everything = np.ones(len(images), bool)
    order = Order.of(images.items, units, everything, seed).images
    if group is not None:
        rest = Order.of(images.items, units, everything, seed, whole=True).images
        order = np.append(order, rest[~np.isin(rest, order)])
    order = order[wanted[order]]
    order = order[np.argsort(~urgent[order], kind="stable")]
    chosen = images[torch.from_numpy(order[:count])]
    if random:
        return Draw(chosen, [Sample(MEASURE, seed)] * len(chosen))
    sample = Sample(DISAGREEMENTS, seed, tuple(draw_digest(model, name, images.items) for name in names))
    return Draw(chosen, [sample] * len(chosen), len(order))


def with_measuring_part(images: Images, seed: int, group: str | None, needed: bool, random: bool) -> Images:
    """Return the images with their `measuring` part, where no sheet has named it.

    It is the labelled run from the top of the order, as far as the first half. Unless one is `needed`, that run must
    be too long for chance, and about the share of the labels that `label` draws for measuring.
    """
    known = images.known.numpy()
    if images.drawn.kind != "random" or not known.any():
        return images
    order = Order.of(images.items, units_of(images, group), known | (not random), seed).images
    top = order[: min(run_length(known[order]), math.ceil(len(order) / 2), MOST_MEASURED)]
    top = top[known[top]]
    drawn = known[order].mean() ** len(top) < 1e-3 and 1 / 3 <= len(top) / known.sum() <= 0.8
    if len(top) < LEAST_JACKKNIFED or not (needed or drawn):
        return images
    return replace(images, measuring=frozenset(images[torch.from_numpy(top)].items))


def informative(task: Task, bounds: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose label can change the gain: disagreements, or all for a pooled metric."""
    return np.ones(len(bounds), bool) if task.gain_scale.pooled else bounds > 0


def usual_bound(bounds: np.ndarray) -> float:
    """Return the largest of these positive bounds, short of outliers such as a crowded photo's."""
    return float(bounds[bounds <= OUTLIER * np.quantile(bounds, 0.9)].max())


def decisive(bounds: np.ndarray) -> np.ndarray:
    """Return a mask of the outlier images that, while unlabelled, could hide the site's whole gain."""
    if not bounds.any():
        return np.zeros(len(bounds), bool)
    return bounds - usual_bound(bounds[bounds > 0]) > DECISIVE * bounds.sum()


def order_seed(baseline: Baseline, model: Adaptable, names: Sequence[str], drawn: Sample, seed: int) -> int:
    """Return the seed of the order: a sheet's own, or else one whose top has trained none of the adapters.

    Training labels may be the top of an earlier draw, and the rest of that top is then not a random sample.
    """
    if drawn.kind in (DISAGREEMENTS, "two-part"):
        return drawn.seed
    trainings = [model.domain(name).training for name in names]
    reserved = {training[RESERVED] for training in trainings if RESERVED in training}
    if len(reserved) == 1:
        return int(reserved.pop())
    memories = {memory for name in names for memory in baseline.memories_with(model, name)}
    if not memories:
        return seed
    return derive("order", seed, sorted(memory.looks + memory.digests for memory in memories)) % 10**6


def draw_digest(model: Adaptable, domain: str, items: Sequence[str]) -> str:
    """Return a short digest of an adapter together with the names of the images that it was compared on."""
    text = "\n".join([model.digest(domain), *sorted(items)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def varied(features: Tensor, count: int, seed: int, objects: Tensor | None = None) -> Tensor:
    """Return `count` row indices that cover the features, ordered by how much each adds to the coverage.

    This is greedy facility location, which unlike farthest-point picking prefers the typical to the outlier.
    Training on images that lack a rare class would unlearn it. So given N×K counts of `objects`, every second choice is
    among the images that hold the class which is scarcest so far.
    """
    pool = torch.randperm(len(features), generator=torch.Generator().manual_seed(derive("varied", seed)))
    pool = pool[: max(2048, count)]
    directions = F.normalize(features[pool] - features[pool].mean(0))
    similarity = directions @ directions[:2048].T
    covered, chosen = similarity.new_full((similarity.shape[1],), -1.0), list[int]()
    for _ in range(min(count, len(pool))):
        gains = (similarity - covered).clamp_(min=0).sum(1)
        if objects is not None and len(chosen) % 2:
            gains += 4 * len(covered) * _hold_the_scarcest(objects[pool], chosen)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(similarity[chosen[-1]])
    return pool[chosen]


def _hold_the_scarcest(objects: Tensor, chosen: list[int]) -> Tensor:
    """Return a mask of the images with the class that is scarcest among `chosen`. Ties go to the commoner class."""
    have = objects[chosen].sum(0)
    left = objects.sum(0) - have
    scarcity = torch.where((left > 0) & (have < ENOUGH_OBJECTS), have + 1 / (1 + left), torch.inf)
    return (objects[:, scarcity.argmin()] > 0) & scarcity.min().isfinite()
