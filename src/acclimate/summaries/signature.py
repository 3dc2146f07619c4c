"""What a domain's images look like, in about a kilobyte: enough to tell which domain a new image is from.

The description is taken from the pixels, not from a layer. It costs no pass through the network, has one size for
every network, and stays valid when the backbone trains.
"""

from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, model_validator
from torch import Tensor

from acclimate.support.schema import Schema

TRAITS = 16
SAMPLE = 1024
MIN_SIDE = 4
FLOOR = 0.01  # the least spread of a trait, since some are constant in some domains
TAILS = 8  # degrees of freedom of the Student's t that scores an image
REACH = 4.0  # times the squared distance that holds 99 % of the domain's own images


def traits(images: Tensor) -> Tensor:
    """N×C×H×W images from 0 to 1 to N×16: brightness, colour, sharpness, grain, clipping and the border."""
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
        level(F.adaptive_avg_pool2d(centred, MIN_SIDE)),
        level(ends.diff(1, 3)),
    ]
    return torch.stack(values, dim=1).cpu().double()


class Signature(Schema):
    """A mean and a covariance over `traits`, the latter as the lower triangle of its Cholesky factor."""

    mean: tuple[float, ...]
    factor: tuple[float, ...]
    reach: PositiveFloat

    @model_validator(mode="after")
    def _sizes(self) -> Self:
        if (len(self.mean), len(self.factor)) != (TRAITS, TRAITS * (TRAITS + 1) // 2):
            raise ValueError("the signature has the wrong size")
        return self

    @classmethod
    def of(cls, values: Tensor) -> "Signature":
        """From the traits of at least two images."""
        covariance, few = values.T.cov(), TRAITS / (TRAITS + len(values))
        # Few images seem to vary in few directions, so the covariance is pulled towards its diagonal.
        covariance = covariance + torch.diag(few * covariance.diagonal() + FLOOR**2)
        factor = torch.linalg.cholesky(covariance)[*torch.tril_indices(TRAITS, TRAITS)]
        rounded = (tuple(float(f"{v:.3g}") for v in part.tolist()) for part in (values.mean(0), factor))
        fields = dict(zip(("mean", "factor"), rounded, strict=True))
        distances = cls(**fields, reach=1).measure(values)[0]
        return cls(**fields, reach=round(REACH * max(float(distances.quantile(0.99)), 2 * TRAITS), 1))

    def triangle(self) -> Tensor:
        factor = torch.zeros(TRAITS, TRAITS, dtype=torch.float64)
        factor[*torch.tril_indices(TRAITS, TRAITS)] = factor.new_tensor(self.factor)
        return factor

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's squared Mahalanobis distance, and its log-likelihood up to a constant."""
        factor = self.triangle()
        offsets = (values - values.new_tensor(self.mean)).T
        distances = torch.linalg.solve_triangular(factor, offsets, upper=False).square().sum(0)
        return distances, -(TAILS + TRAITS) / 2 * torch.log1p(distances / TAILS) - factor.diagonal().log().sum()


def route(images: Tensor, signatures: Mapping[str, Signature], fallback: str) -> list[str]:
    """For each image, the likeliest domain among those that reach it."""
    values = traits(images)
    scores = [values.new_full((len(values),), -1e30)]
    for signature in signatures.values():
        distances, likelihoods = signature.measure(values)
        scores.append(likelihoods.where(distances <= signature.reach, -torch.inf))
    names = [fallback, *signatures]
    return [names[best] for best in torch.stack(scores).argmax(0).tolist()]
