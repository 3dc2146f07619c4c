"""Recovering a publisher's preprocessing by running it, since its settings differ in meaning between models."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.preprocessing import Preprocessing, conform, normalise
from acclimate.support.errors import InputError

TOLERANCE = 1.0  # grey levels, on average; two libraries' filters differ by a quarter of that


class UnsupportedTransformError(InputError):
    def __init__(self, message: str, fields: dict[str, Any]) -> None:
        super().__init__(message)
        self.fields = fields  # what is known all the same: the size and the normalisation


def infer_preprocessing(transform: Callable[[Any], Tensor], name: str) -> dict[str, Any]:
    """Return the `Preprocessing` fields that reproduce `transform`, which maps a PIL image to C×H×W."""
    from PIL import Image

    def run(pixels: Tensor) -> Tensor:
        return torch.as_tensor(transform(Image.fromarray(pixels.permute(1, 2, 0).byte().numpy()))).float()

    black, white, red = (
        run(torch.tensor(rgb).view(3, 1, 1).expand(3, 64, 64)) for rgb in ([0] * 3, [255] * 3, [255, 0, 0])
    )
    if black.ndim != 3 or len(black) not in (1, 3):
        raise InputError(f"{name} does not take plain images, so it cannot be used.")
    channels, height, width = black.shape
    low, high, reddish = (colour[:, height // 2, width // 2].double() for colour in (black, white, red))
    std = 1 / (high - low)
    fields: dict[str, Any] = {
        "size": (height, width),
        "channels": channels,
        "mean": np.round((-low * std).tolist(), 6).tolist(),
        "std": np.round(std.tolist(), 6).tolist(),
        "bgr": bool(((reddish - low) * std).argmax() == 2),
    }

    # A gradient image gives the rough crop ratio. Noise images of two shapes then identify the exact steps.
    ramp = run(torch.linspace(0, 255, 1024).round().expand(3, 1024, 1024))[0, height // 2]
    kept = float((ramp[-1] - ramp[0]).abs() * std[0]) * width / max(1, width - 1)
    filled = int(((white[0, :, width // 2] - low[0]) * std[0] > 0.5).sum())  # the rest is a border
    side = max(filled, (height + 1) // 2) if filled < height else max(height, round(height / max(kept, 0.1)))
    grain = torch.rand(1, 3, 60, 60, generator=torch.Generator().manual_seed(0))
    trials = [(255 * F.interpolate(grain, size)).byte() for size in ((301, 402), (375, 290))]
    wanted = [run(trial[0]) for trial in trials]

    def error(steps: dict[str, Any]) -> float:
        mine = Preprocessing(**fields, **steps)
        found = (normalise(conform(trial, mine) / 255, mine)[0] for trial in trials)
        return max(255 * float(((a - b).abs().mean((1, 2)) * std).mean()) for a, b in zip(found, wanted, strict=True))

    sides = [side] if side < height else range(max(height, side - 2), side + 3)
    filters = ("bilinear", "bicubic", "nearest", "lanczos")
    options = itertools.product(sides, ("squash", "resize", "resize-round"), filters)
    best = min(({"crop": height / side, "order": order, "interpolation": f} for side, order, f in options), key=error)
    if error(best) > TOLERANCE:
        raise UnsupportedTransformError(
            f"{name} rotates or otherwise prepares its images in a way that acclimate cannot repeat. Give "
            "--preprocessing for images that you have prepared yourself.",
            fields,
        )
    plain = (best["crop"], best["order"]) == (1, "squash")
    return fields | best | ({"crop": None, "order": "crop"} if plain else {})
