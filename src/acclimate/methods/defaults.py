"""Defaults that follow from the data and the network, never from their names."""

import math
from typing import Any

from acclimate.adapters import Adapter
from acclimate.data.images import Images
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.model import Adaptable
from acclimate.support import SOURCE
from acclimate.tasks.records import Length

GENTLE_RATE = 1e-4
MIN_FOR_HOLDOUT = 200


def length_for(model: Adaptable, images: Images, most: int, length: Length | None = None) -> dict[str, int]:
    """`most` steps, or fewer where they would only memorise a small set, or where each one costs much."""
    epochs, least, share, batch_size = model.task.defaults.length or length or model.budget.length
    steps = math.ceil(max(least, epochs * len(images) / (batch_size or Settings().batch_size)))
    chosen = {"steps": min(int(share * most), steps)}
    return chosen if batch_size is None else chosen | {"batch_size": batch_size}


def shortened(usual: dict[str, Any]) -> dict[str, Any]:
    """For a run from an earlier adapter. The lower rate keeps what that has learnt."""
    return usual | {"steps": math.ceil(usual["steps"] / 3), "adapter_rate": usual["adapter_rate"] / 2}


def learning_rate_for(adapter: Adapter, share: float) -> float:
    """A share of the learning rate that the adapter's scales and offsets get by default."""
    count = sum(parameter.numel() for parameter in adapter.scales_and_offsets() if parameter.requires_grad)
    return share * Settings().adapter_rate_for(count)


def is_delicate(model: Adaptable) -> bool:
    """A high learning rate would undo pretraining, and a network without batch norm cannot take it."""
    return model.pretrained or not owned_layers(model, SOURCE)


def hold_out(images: Images, seed: int) -> tuple[Images, Images | None]:
    """Set a twentieth aside, from 20 to 1,000 images, unless the set is too small to spare any."""
    if len(images) < MIN_FOR_HOLDOUT:
        return images, None
    count = min(1000, max(20, len(images) // 20))
    order = images.permutation("held out", seed)
    return images[order[count:]], images[order[:count]]
