"""Training an input filter to restore corrupted images. No network runs, and no label is read."""

from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.tasks.warps import cropped

CROP = 32  # pixels; a filter sees only a few around each one
HIDDEN = 0.15  # the share of the pixels that a blind-spot loss hides
NEAREST, FARTHEST = 2, 4  # pixels, from a hidden one to its replacement

Corruption = Callable[[Tensor], tuple[Tensor, Tensor | float]]  # the corrupted images, and each pixel's weight


class Restoration(Objective):
    """The L1 distance from crops to their corrupted and `filtered` copies. Outliers among the crops do not bias it."""

    def __init__(self, domain: str, filtered: Callable[[Tensor], Tensor], corrupt: Corruption) -> None:
        super().__init__(domain)
        self.filtered = filtered
        self.corrupt = corrupt

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        crops = cropped(passes.images(self.domains[0]), CROP)
        corrupted, weights = self.corrupt(crops)
        return {"restoration": (weights * (self.filtered(corrupted) - crops).abs()).mean()}


def blind_spots(images: Tensor) -> tuple[Tensor, Tensor]:
    """Replace some pixels by ones nearby, and weigh only those (Krull et al. 2019).

    Their neighbours can predict a pixel's signal but not its noise, so noisy images alone teach a denoiser.
    """
    hidden = torch.rand_like(images[:, :1]) < HIDDEN
    nearby = images.roll(torch.randint(NEAREST, FARTHEST + 1, (2,)).tolist(), dims=(2, 3))
    return torch.where(hidden, nearby, images), hidden / HIDDEN
