"""Random changes that keep an image's class, drawn for a whole batch at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

PHOTO_SIDE = 96


def is_photo(images: Tensor) -> bool:
    """Larger inputs are taken for photos, and the rest for glyphs, which must not be mirrored."""
    return images.ndim == 4 and min(images.shape[2:]) >= PHOTO_SIDE


def augment(images: Tensor) -> Tensor:
    """`perturb`, and half of the glyphs are inverted too, as French et al. (2018) do between digit sets."""
    return _inverted(_glyphs(images)) if _is_glyph(images) else perturb(images)


def distort(images: Tensor, warp: float = 1.0, noise: float = 0.0) -> Tensor:
    """`augment` at a chosen strength: `warp` times its warp, and noise of 0 to `noise` times each glyph's spread.

    Pixels are not interpolated, which would smooth away the very noise that a site may have to be adapted to.
    """
    if not _is_glyph(images):
        return perturb(images)
    warped = _warped(images, warp, "nearest")
    levels = noise * torch.rand(len(images), 1, 1, 1, device=images.device)
    return _inverted(warped + levels * warped.std((1, 2, 3), keepdim=True) * torch.randn_like(warped))


def perturb(images: Tensor) -> Tensor:
    """N×C×H×W images from 0 to 1, changed in the way that suits their size. Other inputs get noise."""
    if images.ndim != 4:
        return images + 0.1 * images.std(0) * torch.randn_like(images)
    return _photos(images) if is_photo(images) else _glyphs(images)


def _photos(images: Tensor) -> Tensor:
    """A crop of 0.6 to 1 of each side, mirrored half of the time, with other brightness and contrast."""
    n, device = len(images), images.device
    sides = 0.6 + 0.4 * torch.rand(n, 2, device=device)
    shift = (1 - sides) * (2 * torch.rand(n, 2, device=device) - 1)
    sides[:, 0] *= torch.randint(2, (n,), device=device) * 2 - 1
    grid = F.affine_grid(torch.cat([sides.diag_embed(), shift[..., None]], 2), list(images.shape), align_corners=False)
    cropped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    gain, contrast = 0.7 + 0.6 * torch.rand(2, n, 1, 1, 1, device=device)
    return (gain * cropped.mean((1, 2, 3), keepdim=True).lerp(cropped, contrast)).clamp(0, 1)


def _is_glyph(images: Tensor) -> bool:
    return images.ndim == 4 and not is_photo(images)


def _glyphs(images: Tensor) -> Tensor:
    """A warp, and noise of a tenth of the spread."""
    warped = _warped(images, 1.0, "bilinear")
    return warped + 0.1 * warped.std((1, 2, 3), keepdim=True) * torch.randn_like(warped)


def _warped(images: Tensor, strength: float, mode: str) -> Tensor:
    """At a strength of 1, the matrix is I + N(0, 0.1²), and the shift is up to a sixteenth of the side."""
    n, device = len(images), images.device
    matrix = torch.eye(2, device=device) + 0.1 * strength * torch.randn(n, 2, 2, device=device)
    shift = strength * (2 * torch.rand(n, 2, 1, device=device) - 1) / 8  # coordinates span 2
    grid = F.affine_grid(torch.cat([matrix, shift], dim=2), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def _inverted(images: Tensor) -> Tensor:
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, 1 - images, images)
