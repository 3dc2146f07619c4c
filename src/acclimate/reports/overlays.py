"""A segmenter's answers, painted over their images."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.mask_files import PALETTE
from acclimate.data.preprocessing import Preprocessing, conform, to_unit
from acclimate.data.scenes import Scenes
from acclimate.engine.runtime import Runtime
from acclimate.engine.segmenting import segment
from acclimate.model import Adaptable
from acclimate.reports.pages import as_url, displayable
from acclimate.support import SOURCE

SHOWN, SIDE, OPACITY = 3, 320, 0.55


class Overlay(NamedTuple):
    item: str
    panels: dict[str, str]  # captions and pictures


def overlays(
    model: Adaptable, domain: str, images: Images, orders: Mapping[str, Tensor], runtime: Runtime, seed: int
) -> dict[str, list[Overlay]]:
    """For each order, the images with the largest positive values: bare, before, after, and under their masks."""
    model = model.on(runtime.device)

    def painted(values: Tensor) -> list[Overlay]:
        chosen = cast(
            Scenes, images[values.argsort(descending=True, stable=True)[: min(SHOWN, int((values > 0).sum()))]]
        )
        made = []
        for item, (image, mask) in zip(chosen.items, chosen.wholes(seed), strict=True):
            before, after = (segment(model, image, name, runtime).classes for name in (SOURCE, domain))
            masks = {"Image": None, "Before": before, "After": after} | ({} if mask is None else {"True": mask})
            made.append(Overlay(item, {caption: _painted(image, classes) for caption, classes in masks.items()}))
        return made

    return {name: painted(values) for name, values in orders.items()} if model.preprocessing else {}


def legend_of(model: Adaptable) -> dict[str, str]:
    """Each class's colour. It is empty unless the model segments."""
    colours = (f"#{colour.tobytes().hex()}" for colour in PALETTE)
    return dict(zip(model.classes, colours, strict=False)) if model.task.spatial else {}


def _painted(image: Tensor, classes: Tensor | None) -> str:
    high, wide = (max(1, round(side * SIDE / max(image.shape[1:]))) for side in image.shape[1:])
    small = displayable(to_unit(conform(image[None], Preprocessing(size=(high, wide)))[0]))
    if classes is not None:
        picked = F.interpolate(classes[None, None], (high, wide), mode="nearest-exact")[0, 0]
        small = small.lerp(torch.from_numpy(PALETTE)[picked.long()].permute(2, 0, 1) / 255, OPACITY)
    return as_url(small, SIDE)
