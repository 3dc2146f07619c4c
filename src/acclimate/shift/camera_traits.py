"""Differentiable image statistics that a camera changes. They need no network, so any model can use them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.shift.camera import BLUR_STEPS, shading_terms

FLOOR = 0.004  # a step of an 8-bit image: less contrast than that is no trait
LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
OCTAVES = 3


def camera_traits(images: Tensor, places: Tensor) -> Tensor:
    """N×T from images N×C×H×W of about 0 to 1, and their pixels' `places` in the frame."""
    grey = images.mean(1, keepdim=True)
    parts = [*_tones(images, grey), *_layout(grey, places), *_textures(grey, BLUR_STEPS, OCTAVES)]
    if images.shape[1] > 1:
        parts += _textures(images - grey, BLUR_STEPS[2:3], OCTAVES)
    return torch.cat(parts, dim=1)


def _mean(values: Tensor) -> Tensor:
    return values.mean((2, 3))


def _level(power: Tensor) -> Tensor:
    """The logarithm of a root mean square, scaled to weigh about as much as a brightness."""
    return (power + FLOOR**2).log() / 8


def _tones(images: Tensor, grey: Tensor) -> list[Tensor]:
    """The mean colour, the colours of the lighter and the darker parts, contrast, and a cumulative histogram."""
    means = images.mean((2, 3), keepdim=True)
    centred = grey - means.mean(1, keepdim=True)
    variance = centred.square().mean((2, 3), keepdim=True)
    standard = centred / (variance + FLOOR**2).sqrt()
    parts = [_mean(grey), _level(_mean(variance)), _mean(standard * standard.abs()) / 4]
    parts += [_mean((images - level).relu()).mean(1, keepdim=True) for level in LEVELS]
    for side in (2, -2):
        weights = (side * standard).sigmoid().square()
        colour = _mean(images * weights) / _mean(weights)
        parts.append(torch.cat([colour.mean(1, keepdim=True), 2 * colour.diff(dim=1)], dim=1))
    if images.shape[1] > 1:
        parts += [2 * _mean(means).diff(dim=1), _level(_mean((images - means - centred).square()))]
    return parts


def _layout(grey: Tensor, places: Tensor) -> list[Tensor]:
    """Where the frame is bright, and how much of the fine detail runs along whole rows or columns."""
    parts = [2 * _mean(grey * shading_terms(places))]
    for along, across in ((2, 3), (3, 2)):
        parts.append(_level(_mean(grey.mean(along, keepdim=True).diff(dim=across).square())))
    return parts


def _textures(planes: Tensor, steps: tuple[tuple[int, int], ...], octaves: int) -> list[Tensor]:
    """For each octave, the power of the differences along each step, and two sizes of the curvature.

    A mean absolute value beside a mean square tells a few stuck pixels from noise in all of them.
    """
    parts = []
    for _ in range(octaves):
        height, width = planes.shape[2:]
        if min(height, width) < 3:
            break
        centre = planes[:, :, 1:-1, 1:-1]
        differences = [planes[:, :, 1 + r : height - 1 + r, 1 + c : width - 1 + c] - centre for r, c in steps]
        curvature = planes[:, :, :-2, 1:-1] + planes[:, :, 2:, 1:-1] + planes[:, :, 1:-1, :-2] + planes[:, :, 1:-1, 2:]
        curvature = curvature / 4 - centre
        powers = [values.square().mean((1, 2, 3)) for values in (*differences, curvature)]
        size = curvature.abs().mean((1, 2, 3)).square()
        parts += [_level(torch.stack(powers, dim=1)), 4 * (_level(powers[-1]) - _level(size))[:, None]]
        planes = F.avg_pool2d(planes, 2)
    return parts
