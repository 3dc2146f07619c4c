"""Do new images still look like those that a domain was fitted on?

The thresholds were set on the tuning half of `study label-free`; docs/fleet.md has what was measured on the other.
"""

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.model import Adaptable, Domain
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.signature import traits
from acclimate.tasks import Task

LEAST_IMAGES = 16
# In deviations. Unshifted sites reached 0.24 under any class mix, and shifts that cost over five points began at 1.9.
DISTANCE = 1.0
MIX_CHANGE, CHANCE = 0.15, 0.001  # a share of the images; a p-value that a scheduled job will rarely meet by luck
SIGNED_IMAGES = 1024


def groups_of(task: Task, predictions: Tensor) -> Tensor:
    return predictions.argmax(1) if task.one_class else torch.zeros(len(predictions), dtype=torch.long)


def traits_of(images: Images, seed: int = 0) -> Tensor:
    return torch.cat([traits(batch) for batch in images.batches(32, seed=seed)])


def appearance_of(model: Adaptable, images: Images, predictions: Tensor) -> Appearance | None:
    if not model.has_traits or len(images) < LEAST_IMAGES // 2:
        return None
    return Appearance.of(traits_of(images), groups_of(model.task, predictions))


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
