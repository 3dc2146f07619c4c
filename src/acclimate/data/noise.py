"""The two noise families of Schneider et al. (2018), drawn for a whole batch on its device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.support.errors import InputError


def gaussian(images: Tensor, sigma: float, generator: torch.Generator | None = None) -> Tensor:
    """x + σn with n ~ N(0, 1) for each pixel and channel, unclipped. σ is a standard deviation."""
    return images + sigma * torch.randn(images.shape, generator=generator, device=images.device)


def salt_pepper(images: Tensor, p: float, generator: torch.Generator | None = None) -> Tensor:
    """Each pixel of each channel becomes 0 with probability p/2, and 1 with probability p/2."""
    u = torch.rand(images.shape, generator=generator, device=images.device)
    return torch.where(u < p, (u >= p / 2).to(images.dtype), images)


FAMILIES = {"gaussian": gaussian, "salt-pepper": salt_pepper}


@dataclass(frozen=True)
class Noise:
    family: str
    level: float

    @classmethod
    def parse(cls, text: str) -> "Noise":
        family, _, number = text.lower().partition(":")
        try:
            level = float(number)
        except ValueError:
            level = math.nan
        if family not in FAMILIES or not 0 <= level <= 1:
            raise InputError(
                f"Unknown noise '{text}'. Write gaussian:SIGMA or salt-pepper:FRACTION with a level from "
                "0 to 1, such as gaussian:0.3."
            )
        return cls(family, level)

    def __call__(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """`images` are float32 from 0 to 1; bf16 would round faint noise away."""
        return FAMILIES[self.family](images, self.level, generator)

    def __str__(self) -> str:
        return f"{self.family}:{self.level:g}"


@dataclass(frozen=True, kw_only=True)
class Effect(Noise):
    """A change of images after their own, `earlier` noise. It is a `Noise`, so any `Images` can be read through it."""

    earlier: Noise | None = None

    def __call__(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if images.ndim == 3:
            return self(images[None], generator)[0]
        return self.apply(self.earlier(images, generator) if self.earlier else images, generator)

    def apply(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        raise NotImplementedError
