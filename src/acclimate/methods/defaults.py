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
    """Return the steps, and maybe a batch size: `most` steps, or fewer for a small data set or a costly network."""
    epochs, least, share, batch_size = model.task.defaults.length or length or model.budget.length
    steps = math.ceil(max(least, epochs * len(images) / (batch_size or Settings().batch_size)))
    chosen = {"steps": min(int(share * most), steps)}
    return chosen if batch_size is None else chosen | {"batch_size": batch_size}


def shortened(usual: dict[str, Any]) -> dict[str, Any]:
    """Return settings for a warm start: a third of the steps, at half the rate to keep what the adapter has learnt."""
    return usual | {"steps": math.ceil(usual["steps"] / 3), "adapter_rate": usual["adapter_rate"] / 2}


def learning_rate_for(adapter: Adapter, share: float) -> float:
    """A share of the learning rate that the adapter's scales and offsets get by default."""
    count = sum(parameter.numel() for parameter in adapter.scales_and_offsets() if parameter.requires_grad)
    return share * Settings().adapter_rate_for(count)


def needs_low_rate(model: Adaptable) -> bool:
    """Return whether the backbone needs a low learning rate: it is pretrained, or has no batch norm."""
    return model.pretrained or not owned_layers(model, SOURCE)


def hold_out(images: Images, seed: int) -> tuple[Images, Images | None]:
    """Set a twentieth aside, from 20 to 1,000 images, unless the set is too small to spare any."""
    if len(images) < MIN_FOR_HOLDOUT:
        return images, None
    count = min(1000, max(20, len(images) // 20))
    order = images.permutation("held out", seed)
    return images[order[count:]], images[order[:count]]
