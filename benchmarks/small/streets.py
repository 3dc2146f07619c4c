"""CamVid's street scenes by day and at dusk: small, with their masks, and cut into patches of one class."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SCENES, PATCHES = ("day", "dusk"), ("day patches", "dusk patches")
CLASSES, VOID = 11, 255
KEPT = (0, 1, 3, 4, 5, 8)  # sky, building, road, pavement, tree and car: the rest seldom fill a patch
SIZE = (48, 64)
SIDE, PURE = 32, 0.7  # of a patch, and the share that its class must fill


def part(folder: Path, name: str, half: str, role: str) -> tuple[Tensor, Tensor]:
    """The tuning half is the training split. By day, its first frames are the source's and its last a site's."""
    time = name.split()[0]
    images, masks = _read(folder / time / ("train" if half == "tune" else "test"))
    if time == "day":
        cut = 2 * len(images) // 3
        rows = slice(cut) if role == "source" else slice(cut, None)
        images = images[rows]
        masks = masks[rows]
    if name in PATCHES:
        return _patches(images, masks)
    small = F.interpolate(images.float(), SIZE, mode="area").round().byte()
    return small, F.interpolate(masks[:, None], SIZE, mode="nearest-exact")[:, 0].long()


def _patches(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    pixels = images.unfold(2, SIDE, SIDE).unfold(3, SIDE, SIDE).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    shares = torch.stack([F.avg_pool2d((masks == kept).float(), SIDE).flatten() for kept in KEPT], dim=1)
    largest, labels = shares.max(1)
    return pixels[largest >= PURE], labels[largest >= PURE]


@lru_cache(maxsize=4)
def _read(split: Path) -> tuple[Tensor, Tensor]:
    def stacked(folder: str) -> Tensor:
        paths = sorted((split / folder).iterdir())
        return torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in paths]))

    return stacked("images").permute(0, 3, 1, 2), stacked("masks")
