"""Which images are worth labelling, and the record of how they were drawn."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.engine.inference import features_and_counts, side_by_side
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.truth import label_text
from acclimate.evaluation.units import Order, units_of
from acclimate.model import Adaptable
from acclimate.summaries.memory import memories_in, recognise
from acclimate.support import SOURCE
from acclimate.support.seeds import derive
from acclimate.tasks import Task

RECORD = re.compile(r"\b(disagreements|varied) seed (\d+)((?: of-[0-9a-f]{8})*)", re.IGNORECASE)
ENOUGH_OBJECTS = 10  # of a class


@dataclass(frozen=True)
class Sample:
    """Each row of a label file repeats this in a cell, since a spreadsheet keeps nothing else."""

    kind: Literal["random", "disagreements", "varied"] = "random"
    seed: int = 0
    adapters: tuple[str, ...] = ()  # the `draw_digest` of each

    def __str__(self) -> str:
        return " ".join([f"{self.kind} seed {self.seed}", *(f"of-{digest}" for digest in self.adapters)])

    @classmethod
    def recorded_in(cls, text: str) -> "Sample":
        """Of several draws in one file, the longest of disagreements."""
        records = Counter((kind.lower(), int(seed), digests.lower()) for kind, seed, digests in RECORD.findall(text))
        if not records:
            return cls()
        kind, seed, digests = max(records, key=lambda record: (record[0] != "varied", records[record]))
        return cls("varied" if kind == "varied" else "disagreements", seed, tuple(digests.replace("of-", "").split()))


def sample_of(images: Images) -> Sample:
    """How `label` drew the labelled images. Labels without a record have the kind "random"."""
    return Sample.recorded_in(label_text(images))


class Draw(NamedTuple):
    images: Images  # in the order in which to label them
    sample: Sample
    disagreements: int | None


def draw(
    model: Adaptable,
    names: Sequence[str],
    images: Images,
    count: int,
    runtime: Runtime,
    seed: int,
    group: str | None = None,
    bounds: Mapping[str, Any] | None = None,
) -> Draw:
    """The images whose labels `compare` needs for these domains, in its order. Without domains, a varied set.

    One image stands for each scene or `group`. The groups' other images come after all of those. `bounds` stand in
    for the task's `largest_change`, where something less than a label will be asked for.
    """
    if not names:
        return Draw(images[_to_train_on(model, images, count, runtime, seed)], Sample("varied", seed), None)
    units = units_of(images, group, model.preprocessing is not None)
    if bounds is None:
        _, bounds = side_by_side(model, names, images, runtime, seed)
    wanted = np.zeros(len(images), bool)
    for name in names:
        learnt = recognise(memories_in(model.domain(name).training), images).learnt
        wanted |= informative(model.task, np.asarray(bounds[name])) & ~np.isin(units, units[learnt])
    seed = order_seed(model, names, seed)
    everything = np.ones(len(images), bool)
    order = Order.of(images.items, units, everything, seed).images
    if group is not None:
        rest = Order.of(images.items, units, everything, seed, whole=True).images
        order = np.append(order, rest[~np.isin(rest, order)])
    order = order[wanted[order]]
    sample = Sample("disagreements", seed, tuple(draw_digest(model, name, images.items) for name in names))
    return Draw(images[torch.from_numpy(order[:count])], sample, len(order))


def _to_train_on(model: Adaptable, images: Images, count: int, runtime: Runtime, seed: int) -> Tensor:
    features, *counts = features_and_counts(model, SOURCE, images, runtime, seed)
    return varied(features, count, seed, *counts)


def informative(task: Task, bounds: np.ndarray) -> np.ndarray:
    """Where a label can move the gain. In a pooled metric, that is also where the two sides agree."""
    return np.ones(len(bounds), bool) if task.gain_scale.pooled else bounds > 0


def order_seed(model: Adaptable, names: Sequence[str], seed: int) -> int:
    """An adapter that learnt from labels gets an order of its own.

    Those labels may be the top of an earlier draw, and what they left of that top is no random sample.
    """
    memories = {memory for name in names for memory in memories_in(model.domain(name).training)}
    if not memories:
        return seed
    return derive("order", seed, sorted(memory.sketches + memory.digests for memory in memories)) % 10**6


def draw_digest(model: Adaptable, domain: str, items: Sequence[str]) -> str:
    """Identifies an adapter together with the images that it was compared on."""
    text = "\n".join([model.digest(domain), *sorted(items)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def varied(features: Tensor, count: int, seed: int, objects: Tensor | None = None) -> Tensor:
    """Rows that cover the features, most useful first: each brings the most images nearer to a chosen one.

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
    """Of classes that are equally scarce among the chosen, the commoner goes first."""
    have = objects[chosen].sum(0)
    left = objects.sum(0) - have
    scarcity = torch.where((left > 0) & (have < ENOUGH_OBJECTS), have + 1 / (1 + left), torch.inf)
    return (objects[:, scarcity.argmin()] > 0) & scarcity.min().isfinite()
