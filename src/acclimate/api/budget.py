"""Defaults that follow from the data and the network, never from their names."""

import math

from acclimate.adapters import Adapter
from acclimate.core import SOURCE
from acclimate.data.images import Images
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.model import Adaptable
from acclimate.objectives.augment import is_photo

GENTLE_RATE = 1e-4
MIN_STEPS = 100
MAX_EPOCHS, PHOTO_EPOCHS = 30, 3
MIN_FOR_HOLDOUT = 200


def length_for(images: Images, most: int) -> dict[str, int]:
    """`most` steps, or fewer where they would only memorise a small set.

    A photo costs some forty times as much as a digit, and its network is nearly always pretrained.
    """
    if is_photo(images.pixels):
        steps = min(most // 4, max(MIN_STEPS // 2, math.ceil(PHOTO_EPOCHS * len(images) / 32)))
        return {"steps": steps, "batch_size": 32}
    return {"steps": min(most, max(MIN_STEPS, math.ceil(MAX_EPOCHS * len(images) / 64)))}


def rate_for(adapter: Adapter, share: float) -> float:
    """A share of the rate that the adapter's scales and offsets get by default."""
    return share * Settings().rate_for(sum(parameter.numel() for parameter in adapter.scales_and_offsets()))


def is_delicate(model: Adaptable, images: Images) -> bool:
    """Networks for photos are pretrained, and a high rate would undo that. Those without batch norm cannot take one."""
    return is_photo(images.pixels) or not owned_layers(model, SOURCE)


def hold_out(images: Images, seed: int) -> tuple[Images, Images | None]:
    """Set a twentieth aside, from 20 to 1,000 images, unless the set is too small to spare any."""
    if len(images) < MIN_FOR_HOLDOUT:
        return images, None
    count = min(1000, max(20, len(images) // 20))
    order = images.permutation("held out", seed)
    return images[order[count:]], images[order[:count]]
