"""Which images are worth labelling, and the record of how they were drawn."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.backbones.outputs import pooled
from acclimate.data.images import Images
from acclimate.data.readers.binary import IDX
from acclimate.data.text import read_text
from acclimate.engine.inference import all_outputs, side_by_side
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable
from acclimate.support import SOURCE
from acclimate.support.seeds import derive

RECORD = re.compile(r"\b(disagreements|varied) seed (\d+)((?: of-[0-9a-f]{8})*)", re.IGNORECASE)
REMEMBERED = 24  # of an adapter's labelled training images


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
        records = {(kind.lower(), int(seed), digests.lower()) for kind, seed, digests in RECORD.findall(text)}
        if not records:
            return cls()
        if len(records) > 1:
            return cls("varied")  # several draws joined: no one rule gives each image's chance
        ((kind, seed, digests),) = records
        return cls("varied" if kind == "varied" else "disagreements", seed, tuple(digests.replace("of-", "").split()))


def sample_of(images: Images) -> Sample:
    """How the labelled images were drawn. Labels without a record are taken for a random sample."""
    path = images.label_file
    if path is None or path.suffix.lower() == ".npy" or IDX.search(path.name):
        return Sample()
    return Sample.recorded_in(read_text(path, quiet=True))


class Draw(NamedTuple):
    images: Images  # in the order in which to label them
    sample: Sample
    disagreements: int | None


def draw(model: Adaptable, names: Sequence[str], images: Images, count: int, runtime: Runtime, seed: int) -> Draw:
    """At random among the images on which any of the domains disagrees with the source, or else a varied set."""
    if not names:
        features = all_outputs(model, SOURCE, images, runtime, seed).features
        return Draw(images[varied(pooled(features), count, seed)], Sample("varied", seed), None)
    _, bounds = side_by_side(model, names, images, runtime, seed)
    differs = torch.stack(list(bounds.values())).amax(0) > 0
    order = draw_order(images.items, seed)
    sample = Sample("disagreements", seed, tuple(draw_digest(model, name, images.items) for name in names))
    return Draw(images[order[differs[order]][:count]], sample, int(differs.sum()))


def draw_order(items: Sequence[str], seed: int) -> Tensor:
    """Positions in a random order that depends on the names alone, so that a larger sample contains a smaller one."""
    return torch.tensor([derive("sample", seed, item) for item in items], dtype=torch.int64).argsort(stable=True)


def draw_digest(model: Adaptable, domain: str, items: Sequence[str]) -> str:
    """Identifies an adapter together with the images that it was compared on."""
    text = "\n".join([model.digest(domain), *sorted(items)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def varied(features: Tensor, count: int, seed: int) -> Tensor:
    """Rows that cover the features, most useful first: each brings the most images nearer to a chosen one.

    This is greedy facility location, which unlike farthest-point picking prefers the typical to the outlier.
    """
    pool = torch.randperm(len(features), generator=torch.Generator().manual_seed(derive("varied", seed)))
    pool = pool[: max(2048, count)]
    directions = F.normalize(features[pool] - features[pool].mean(0))
    similarity = directions @ directions[:2048].T
    covered, chosen = similarity.new_full((similarity.shape[1],), -1.0), list[int]()
    for _ in range(min(count, len(pool))):
        gains = (similarity - covered).clamp_(min=0).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(similarity[chosen[-1]])
    return pool[chosen]


def image_digests(images: Images) -> list[str]:
    return [
        hashlib.sha256(images.original(position).numpy().tobytes()).hexdigest()[:8] for position in range(len(images))
    ]


def label_digests(images: Images) -> str:
    """Enough to notice later that an adapter is being scored on the labels that it learnt."""
    return " ".join(image_digests(images.labelled().shuffled("marks")[:REMEMBERED]))
