"""Sixteen numbers that describe an image's pixels, and Gaussians over them.

They cost no pass through the network, have one size for every network, and stay valid when the backbone trains.
"""

import torch
from torch import Tensor

from acclimate.support.pooling import pooled

TRAITS = 16
MIN_SIDE = 4
FLOOR = 0.01  # the least spread of a trait, since some are constant in some domains
TRIANGLE = tuple(torch.tril_indices(TRAITS, TRAITS))


def traits(images: Tensor) -> Tensor:
    """Return N×16 traits of N×C×H×W images in 0..1: brightness, colour, sharpness, grain, clipping and the border."""
    rgb = images.expand(-1, 3, -1, -1)
    grey = rgb.mean(1, keepdim=True)
    colour = rgb - grey

    def mean(x: Tensor) -> Tensor:
        return x.mean((1, 2, 3))

    def level(x: Tensor, power: int = 1) -> Tensor:
        return (mean(x.abs() ** power) ** (1 / power) + 1e-3).log()

    centred = grey - mean(grey).view(-1, 1, 1, 1)
    curvature = grey.diff(2, 2)[..., 1:-1] + grey.diff(2, 3)[:, :, 1:-1]
    sides, ends = centred[..., [0, -1]], centred[:, :, [0, -1]]
    values = [
        mean(grey),
        mean(colour[:, :1]),
        mean(colour[:, 2:]),
        mean((grey < 0.02).float()),
        mean((grey > 0.98).float()),
        mean(sides),
        mean(ends),
        level(centred, 2),
        level(colour),
        level(colour.diff(2, 3)),
        level(grey.diff(1, 2)),
        level(grey.diff(1, 3)),
        level(curvature),
        level(curvature, 2),
        level(pooled(centred, MIN_SIDE)),
        level(ends.diff(1, 3)),
    ]
    return torch.stack(values, dim=1).cpu().double()


def packed_factor(covariance: Tensor, images: int, least_ridge: float = 0.0) -> Tensor:
    """The lower triangle of the Cholesky factor. Few images seem to vary in few directions, so the covariance is
    first pulled towards its diagonal."""
    ridge = max(least_ridge, TRAITS / (TRAITS + images))
    return torch.linalg.cholesky(covariance + torch.diag(ridge * covariance.diagonal() + FLOOR**2))[TRIANGLE]
