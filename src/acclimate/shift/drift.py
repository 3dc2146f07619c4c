"""Do new images still look like those that a domain was fitted on?

The thresholds were set on the tuning half of benchmarks/small; docs/results-serving.md reports on the other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.model import Adaptable, Domain
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.content import AXES, sketch
from acclimate.summaries.signature import SAMPLE
from acclimate.summaries.traits import TRAITS, traits
from acclimate.support.rows import collect
from acclimate.tasks import Task

LEAST_IMAGES = 16
DISTANCE = 1.0  # deviations: well above what a class mix can cause, and below any shift that costs much
CONTENT = 1.0  # deviations of the features within a predicted class
TURNED = 2.5  # standard errors; 95 % of the draws of upright photos stayed below 2
FROZEN = 0.05  # of the usual variety; live images of one class had eight times that
MOST_FROZEN = 10  # the score of images that are all the same
MIX_CHANGE, CHANCE = 0.15, 0.001  # a share of the images; a p-value that a scheduled job will rarely meet by luck


class Sample(NamedTuple):
    """The traits, predicted groups and feature sketches of N images, from which drift is measured."""

    traits: Tensor
    groups: Tensor  # each image's class, or else one group for all
    sketches: Tensor | None  # of their features

    @classmethod
    def of(cls, task: Task, values: Tensor, seen: Outputs) -> "Sample":
        decisions = task.label_free.decisions(seen)
        groups = torch.zeros(len(seen.logits), dtype=torch.long)
        if decisions is not None and decisions.per_image == 1:
            groups = decisions.classes
        has_features = len(seen.features) == len(values)
        return cls(values, groups, sketch(seen.features) if has_features else None)

    def rows(self) -> list[bytes]:
        """Return each image's values as float32 bytes, compact enough to keep many."""
        sketches = torch.full((len(self.groups), AXES), torch.nan) if self.sketches is None else self.sketches
        table = torch.cat([self.traits, self.groups[:, None], sketches], dim=1).float().numpy()
        return [row.tobytes() for row in table]

    @classmethod
    def from_rows(cls, rows: Sequence[bytes]) -> "Sample":
        """Rebuild a sample from the bytes of `rows`, leaving out images whose traits are not finite."""
        table = torch.from_numpy(np.frombuffer(b"".join(rows), np.float32).astype(np.float64))
        table = table.view(-1, TRAITS + 1 + AXES)
        values, groups, sketches = table[table[:, :TRAITS].isfinite().all(1)].split([TRAITS, 1, AXES], dim=1)
        return cls(values, groups[:, 0].long(), sketches if sketches.isfinite().all() else None)


def traits_of(images: Images, seed: int = 0) -> Tensor:
    return collect(([traits(batch)] for batch in images.batches(32, seed=seed)), len(images))[0]


def appearance_of(model: Adaptable, images: Images, seen: Outputs) -> Appearance | None:
    if not model.has_traits or len(images) < LEAST_IMAGES // 2:
        return None
    sample = Sample.of(model.task, traits_of(images), seen)
    appearance = Appearance.of(sample.traits, sample.groups)
    if sample.sketches is None or not sample.sketches.isfinite().all():
        return appearance
    return appearance.with_content(sample.sketches, sample.groups, model.backbone.feature_layer)


def known_appearance(domain: Domain) -> Appearance | None:
    if domain.appearance or not domain.signature:
        return domain.appearance
    return Appearance.from_signature(domain.signature, min(SAMPLE, domain.training.get("images", SAMPLE)))


def departure(model: Adaptable, domain: Domain, sample: Sample) -> dict[str, float]:
    """A score for each cause that the domain's record can show. Above 1 is drift."""
    if (appearance := known_appearance(domain)) is None:
        return {}
    scores = {
        "frozen": FROZEN / max(appearance.variety(sample.traits), FROZEN / MOST_FROZEN),
        "appearance": appearance.distance(sample.traits) / DISTANCE,
    }
    content = appearance.content
    if content and sample.sketches is not None and content.layer == model.backbone.feature_layer:
        groups = appearance.groups(sample.groups)
        scores["content"] = content.distance(sample.sketches, groups, appearance.counts) / CONTENT
    if max(appearance.classes) >= 0 and (len(appearance.classes) > 1 or sample.groups.any()):
        change, chance = appearance.mix_change(sample.groups)
        scores["class-mix"] = change / MIX_CHANGE
        if chance >= CHANCE:
            scores["class-mix"] = min(scores["class-mix"], (1 - chance) / (1 - CHANCE))
    return scores


def upside_down(appearance: Appearance, given: Sample, turned: Sample) -> float:
    """Score whether images are upside down, from them and turned copies. Above 1, only the copies fit the domain.

    Turning moves a photo network's features by less than sampling does over all axes. So this looks along one axis,
    that of the move itself: z = Σ_i r_i·δ_k / its standard error. r_i is an image's offset from its group k, and δ_k
    the mean of r_j − r_j(turned) over the group's other images.
    """
    content = appearance.content
    if content is None or given.sketches is None or turned.sketches is None:
        return 0.0
    groups = appearance.groups(given.groups)
    turned_groups = appearance.groups(turned.groups)
    distance = content.distance(given.sketches, groups, appearance.counts)
    if content.distance(turned.sketches, turned_groups, appearance.counts) > min(distance, CONTENT):
        return 0.0
    offsets = content.offsets(given.sketches, groups)
    moves = offsets - content.offsets(turned.sketches, turned_groups)
    total = variance = 0.0
    for group, count in enumerate(appearance.counts):
        members = (groups == group) & (turned_groups >= 0)
        if (size := int(members.sum())) < 2:
            continue
        others = (moves[members].sum(0) - moves[members]) / (size - 1)
        along = (offsets[members] * others).sum(1)
        total += float(along.sum())
        variance += float(along.var()) * size**2 * (1 / size + 1 / count)
    return total / math.sqrt(variance) / TURNED if variance > 0 else 0.0
