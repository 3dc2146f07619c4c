"""The kind of a network's inputs, which decides the augmentations that preserve their labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.support.errors import InputError, listing
from acclimate.tasks import warps

WARPS = {"photos": warps.photos, "glyphs": warps.glyphs, "spectrograms": warps.spectrograms, "signals": warps.signals}
# Digit and character sets have sides of 16 to 64, and pretrained networks take 96 or more.
PHOTO_SIDE = 96


@dataclass(frozen=True)
class Inputs:
    kind: str
    shape: tuple[int, ...]  # of one input

    @classmethod
    def of(cls, shape: tuple[int, ...], kind: str | None = None) -> "Inputs":
        """Infer a missing `kind`: large images are photos, small ones glyphs (never mirrored), the rest signals."""
        if kind is None and len(shape) != 3:
            return cls("signals", shape)
        if kind is None:
            return cls("photos" if min(shape[1:]) >= PHOTO_SIDE else "glyphs", shape)
        if kind not in WARPS:
            raise InputError(f"Unknown inputs '{kind}'. Use {listing(WARPS)}.")
        if kind != "signals" and len(shape) != 3 and (kind, len(shape)) != ("spectrograms", 2):
            raise InputError(f"Inputs of shape {shape} cannot be {kind}. Use signals.")
        return cls(kind, shape)

    def displace(self, batch: Tensor) -> Tensor:
        """Return perturbed copies to measure prediction consistency on.

        Photos are only mirrored and shifted: a change of lighting or sharpness would undo the shift an adapter fits.
        """
        return warps.mirrored_and_shifted(batch) if self.kind == "photos" else self.perturb(batch)

    def perturb(self, batch: Tensor) -> Tensor:
        """A small random change of each input."""
        return WARPS[self.kind](batch)

    def augment(self, batch: Tensor) -> Tensor:
        """`perturb`, and half of the glyphs are inverted too, as French et al. (2018) do between digit sets."""
        return warps.inverted(self.perturb(batch), batch) if self.kind == "glyphs" else self.perturb(batch)

    def distort(self, batch: Tensor, warp: float = 1.0, noise: float = 0.0, invert: bool = True) -> Tensor:
        """`augment` at a chosen strength: `warp` times its warp, and noise of 0 to `noise` times a glyph's deviation.

        Pixels are not interpolated, which would smooth away the very noise that a site may have to be adapted to.
        """
        if self.kind != "glyphs":
            return self.perturb(batch)
        warped = warps.affine(batch, warp, "nearest")
        noisy = warps.noisy(warped, noise * torch.rand(len(batch), 1, 1, 1, device=batch.device))
        return warps.inverted(noisy, batch) if invert else noisy
