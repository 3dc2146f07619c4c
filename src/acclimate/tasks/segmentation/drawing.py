"""Masks, painted over their image."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.preprocessing import Preprocessing, conform, displayable
from acclimate.tasks.segmentation.writing import PALETTE

SIDE = 320
OPACITY = 0.55


def overlays(image: Tensor, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return pictures by caption: the plain image, then the image with each mask painted over it."""
    high, wide = (max(1, round(side * SIDE / max(image.shape[1:]))) for side in image.shape[1:])
    small = displayable(conform(image[None], Preprocessing(size=(high, wide)))[0])
    pictures = {"Image": small}
    for caption, mask in masks.items():
        classes = F.interpolate(mask[None, None], (high, wide), mode="nearest-exact")[0, 0]
        paint = torch.from_numpy(PALETTE)[classes.long()].permute(2, 0, 1) / 255
        pictures[caption] = small.lerp(paint, OPACITY)
    return pictures
