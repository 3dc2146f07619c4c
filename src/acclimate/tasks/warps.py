"""Random changes that keep an input's label, drawn for a whole batch at once.

Images run from 0 to 1 unless the user's loader has normalised them, so no change here may assume that range.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.batches import beyond_unit_range
from acclimate.support.devices import sent

IMAGE = (1, 2, 3)  # the axes of one image
_moves: ContextVar[list[Tensor] | None] = ContextVar("moves", default=None)


def together(
    change: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, moved: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return `change(images)`, and the labels `moved` by the N×2×3 affine matrices of each warp that it applied."""
    moves: list[Tensor] = []
    token = _moves.set(moves)
    try:
        return change(images), reduce(moved, moves, labels)
    finally:
        _moves.reset(token)


def photos(images: Tensor) -> Tensor:
    """A crop of 0.6 to 1 of each side, mirrored half of the time, with other brightness and contrast."""
    count, device = len(images), images.device
    sides = 0.6 + 0.4 * torch.rand(count, 2, device=device)
    shift = (1 - sides) * (2 * torch.rand(count, 2, device=device) - 1)
    sides[:, 0] *= torch.randint(2, (count,), device=device) * 2 - 1
    cropped = resampled(images, sides.diag_embed(), shift[..., None], "bilinear")
    gain, contrast = 0.7 + 0.6 * torch.rand(2, count, 1, 1, 1, device=device)
    changed = gain * cropped.mean(IMAGE, keepdim=True).lerp(cropped, contrast)
    in_unit_range = (images.amin(IMAGE, keepdim=True) >= 0) & (images.amax(IMAGE, keepdim=True) <= 1)
    return torch.where(in_unit_range, changed.clamp(0, 1), changed)


def mirrored_and_shifted(images: Tensor) -> Tensor:
    """A mirror image, moved by up to an eighth of each side. No pixel changes its value."""
    count, device = len(images), images.device
    mirror = sent(torch.tensor([-1.0, 1.0]), device).diag().expand(count, 2, 2)
    shift = (2 * torch.rand(count, 2, 1, device=device) - 1) / 4  # coordinates span 2
    return resampled(images, mirror, shift, "nearest", "reflection")


def shifted(images: Tensor) -> Tensor:
    """`mirrored_and_shifted`, but a random half of the images are mirrored back."""
    moved = mirrored_and_shifted(images)
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, moved, moved.flip(3))


def cropped(images: Tensor, most: int) -> Tensor:
    """Return a view of one random window of at most `most` pixels a side. It is the same for all of the images."""
    for axis in (-2, -1):
        side = min(most, images.shape[axis])
        images = images.narrow(axis, int(torch.randint(images.shape[axis] - side + 1, ())), side)
    return images


def glyphs(images: Tensor) -> Tensor:
    """A small affine warp, and noise of a tenth of the image's deviation."""
    return noisy(affine(images, 1.0, "bilinear"))


def spectrograms(batch: Tensor) -> Tensor:
    """Time, the last axis, is stretched and shifted by up to a tenth. Frequencies stay where they are."""
    images = batch if batch.ndim == 4 else batch[:, None]
    stretch, delay = 0.1 * (2 * torch.rand(2, len(images), device=images.device) - 1)
    matrix = torch.stack([1 + stretch, torch.ones_like(stretch)], dim=1).diag_embed()
    shift = torch.stack([2 * delay, torch.zeros_like(delay)], dim=1)
    return noisy(resampled(images, matrix, shift[..., None], "bilinear")).view_as(batch)


def signals(batch: Tensor) -> Tensor:
    """Noise of a tenth of each value's deviation over the batch. Nothing moves, so positions keep their meaning."""
    return batch + 0.1 * batch.std(0, correction=int(len(batch) > 1)) * torch.randn_like(batch)


def affine(images: Tensor, strength: float, mode: str) -> Tensor:
    """Apply a random affine warp. At strength 1, the matrix is I + N(0, 0.1²) and the shift up to 1/16 of a side."""
    count, device = len(images), images.device
    matrix = torch.eye(2, device=device) + 0.1 * strength * torch.randn(count, 2, 2, device=device)
    shift = strength * (2 * torch.rand(count, 2, 1, device=device) - 1) / 8  # coordinates span 2
    return resampled(images, matrix, shift, mode)


def inverted(images: Tensor, originals: Tensor) -> Tensor:
    """Half of the images become their negatives, black + white − x.

    Black and white are 0 and 1, or the minimum and maximum of `originals` if those lie beyond that range.
    """
    negatives = torch.where(beyond_unit_range(originals), originals.min() + originals.max(), 1) - images
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, negatives, images)


def noisy(images: Tensor, level: float | Tensor = 0.1) -> Tensor:
    return images + level * images.std(IMAGE, keepdim=True) * torch.randn_like(images)


def resampled(images: Tensor, matrix: Tensor, shift: Tensor, mode: str, padding: str = "border") -> Tensor:
    move = torch.cat([matrix, shift], dim=2)
    if (moves := _moves.get()) is not None:
        moves.append(move)
    grid = F.affine_grid(move, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, padding_mode=padding, align_corners=False)
