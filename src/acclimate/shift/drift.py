"""Do new images still look like those that a domain was fitted on?

The thresholds were set on the tuning half of `study label-free`; docs/fleet.md has what was measured on the other.
"""

import torch
from torch import Tensor

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.model import Adaptable, Domain
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.traits import traits
from acclimate.tasks import Task

LEAST_IMAGES = 16
DISTANCE = 1.0  # deviations: well above what a class mix can cause, and below any shift that costs much
MIX_CHANGE, CHANCE = 0.15, 0.001  # a share of the images; a p-value that a scheduled job will rarely meet by luck
SIGNED_IMAGES = 1024


def groups_of(task: Task, seen: Outputs) -> Tensor:
    """Each image's class, or else one group for all."""
    decisions = task.decisions(seen)
    if decisions is None or decisions.per_image > 1:
        return torch.zeros(len(seen.logits), dtype=torch.long)
    return decisions.classes


def traits_of(images: Images, seed: int = 0) -> Tensor:
    return torch.cat([traits(batch) for batch in images.batches(32, seed=seed)])


def appearance_of(model: Adaptable, images: Images, seen: Outputs) -> Appearance | None:
    if not model.has_traits or len(images) < LEAST_IMAGES // 2:
        return None
    return Appearance.of(traits_of(images), groups_of(model.task, seen))


def known_appearance(domain: Domain) -> Appearance | None:
    if domain.appearance or not domain.signature:
        return domain.appearance
    return Appearance.from_signature(domain.signature, min(SIGNED_IMAGES, domain.training.get("images", SIGNED_IMAGES)))


def departure(domain: Domain, values: Tensor, groups: Tensor) -> dict[str, float]:
    """A score for each cause that the domain's record can show. Above 1 is drift."""
    if (appearance := known_appearance(domain)) is None:
        return {}
    scores = {"appearance": appearance.distance(values) / DISTANCE}
    if max(appearance.classes) >= 0 and (len(appearance.classes) > 1 or groups.any()):
        change, chance = appearance.mix_change(groups)
        scores["class-mix"] = (
            change / MIX_CHANGE if chance < CHANCE else min(change / MIX_CHANGE, (1 - chance) / (1 - CHANCE))
        )
    return scores
