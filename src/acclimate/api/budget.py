"""Defaults that follow from the size of the data, never from its name."""

import math

from acclimate.data.images import Images

MIN_STEPS = 100
MAX_EPOCHS = 30
MIN_FOR_HOLDOUT = 200


def steps_for(images: Images, most: int) -> int:
    """`most` steps of 64 images, or fewer where they would only memorise a small set."""
    return min(most, max(MIN_STEPS, math.ceil(MAX_EPOCHS * len(images) / 64)))


def hold_out(images: Images, seed: int) -> tuple[Images, Images | None]:
    """Set a twentieth aside, from 20 to 1,000 images, unless the set is too small to spare any."""
    if len(images) < MIN_FOR_HOLDOUT:
        return images, None
    count = min(1000, max(20, len(images) // 20))
    order = images.permutation("held out", seed)
    return images[order[count:]], images[order[:count]]
