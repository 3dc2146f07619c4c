"""Defaults that follow from the data and the network, never from their names."""

import math
from typing import Any

from acclimate.adapters import Adapter
from acclimate.data.images import Images
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.model import Adaptable
from acclimate.support import SOURCE

GENTLE_RATE = 1e-4
# Ours, as the paper gives neither. On LeNet, ranks hardly fell in 600 steps, and the gentle rate cost three points.
TWO_STREAM_STEPS, TWO_STREAM_RATE = 3000, 5e-4
MIN_STEPS = 100
MAX_EPOCHS, LARGE_EPOCHS = 30, 3
SCENES = 8  # in a batch
MIN_FOR_HOLDOUT = 200
CHECKED, CHECKED_LARGE = 1000, 200


def checked_count(model: Adaptable) -> int:
    """The most images that a summary looks at."""
    return CHECKED_LARGE if model.inputs.large else CHECKED


def length_for(model: Adaptable, images: Images, most: int) -> dict[str, int]:
    """`most` steps, or fewer where they would only memorise a small set, or where each one costs much."""
    if model.task.spatial:
        return {
            "steps": min(most // 4, max(MIN_STEPS, math.ceil(LARGE_EPOCHS * len(images) / SCENES))),
            "batch_size": SCENES,
        }
    if model.inputs.large:
        steps = min(most // 4, max(MIN_STEPS // 2, math.ceil(LARGE_EPOCHS * len(images) / 32)))
        return {"steps": steps, "batch_size": 32}
    return {"steps": min(most, max(MIN_STEPS, math.ceil(MAX_EPOCHS * len(images) / 64)))}


def shortened(usual: dict[str, Any]) -> dict[str, Any]:
    """For a run from an earlier adapter. The lower rate keeps what that has learnt."""
    return usual | {"steps": math.ceil(usual["steps"] / 3), "adapter_rate": usual["adapter_rate"] / 2}


def learning_rate_for(adapter: Adapter, share: float) -> float:
    """A share of the learning rate that the adapter's scales and offsets get by default."""
    count = sum(parameter.numel() for parameter in adapter.scales_and_offsets() if parameter.requires_grad)
    return share * Settings().adapter_rate_for(count)


def is_delicate(model: Adaptable) -> bool:
    """A high learning rate would undo a large network's pretraining, and one without batch norm cannot take it."""
    return model.inputs.large or not owned_layers(model, SOURCE)


def hold_out(images: Images, seed: int) -> tuple[Images, Images | None]:
    """Set a twentieth aside, from 20 to 1,000 images, unless the set is too small to spare any."""
    if len(images) < MIN_FOR_HOLDOUT:
        return images, None
    count = min(1000, max(20, len(images) // 20))
    order = images.permutation("held out", seed)
    return images[order[count:]], images[order[:count]]
