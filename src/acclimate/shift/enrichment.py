"""Enriching a source with random cameras, since a varied source adapts best (Schneider et al. 2018)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acclimate.data.images import CPU, Images
from acclimate.data.noise import Effect
from acclimate.data.preprocessing import to_unit
from acclimate.shift.camera import Camera

STRENGTH = 0.4  # the deviation of a camera's parameters, in units of their usual size
STUCK = 3.0  # times that, since the rate of stuck pixels starts far below any that matters
CAMERAS = 3  # in a batch, beside as large a part that stays as it is
SAMPLE = 64  # images, from which the range is taken


@dataclass(frozen=True, kw_only=True)
class RandomCameras(Effect):
    """Shows each part of a batch through another camera."""

    black: float
    white: float

    @torch.no_grad()
    def apply(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        # With one camera for a whole batch, batch norm would undo it, and the network would learn nothing from it.
        plain, *others = images.chunk(1 + CAMERAS)
        return torch.cat([plain, *(self._drawn(part, generator)(part, generator) for part in others)])

    def _drawn(self, images: Tensor, generator: torch.Generator | None) -> Camera:
        """Return a camera in which each part, such as the blur or the tone, is present with probability ½."""
        with images.device:
            camera = Camera(images.shape[1], self.black, self.white).eval()
            for part in camera.parts():
                present = torch.rand((), generator=generator) < 0.5
                for parameter in part:
                    parameter.normal_(0, self.level, generator=generator).mul_(present)
        camera.stuck.mul_(STUCK)
        camera.keep_physical()
        return camera


def enriched(images: Images) -> Images:
    low, high = to_unit(next(images.take_windows(SAMPLE).batches(SAMPLE, CPU))).aminmax()
    ends = {"black": min(0.0, float(low)), "white": max(1.0, float(high))}
    return replace(images, noise=RandomCameras("cameras", STRENGTH, earlier=images.noise, **ends))
