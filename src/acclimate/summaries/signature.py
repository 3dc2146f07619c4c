"""What a domain's images look like, in about a kilobyte: enough to tell which domain a new image is from."""

from collections.abc import Mapping
from typing import Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor

from acclimate.summaries.traits import TRAITS, packed_factor, traits, unpacked_factor, whitened
from acclimate.support.schema import Schema

SAMPLE = 1024
TAILS = 8  # degrees of freedom of the Student's t that scores an image
REACH = 4.0  # times the squared distance that holds 99 % of the domain's own images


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
        factor = packed_factor(values.T.cov(), len(values))
        rounded = (tuple(float(f"{v:.3g}") for v in part.tolist()) for part in (values.mean(0), factor))
        fields = dict(zip(("mean", "factor"), rounded, strict=True))
        distances = cls(**fields, reach=1).measure(values)[0]
        return cls(**fields, reach=round(REACH * max(float(distances.quantile(0.99)), 2 * TRAITS), 1))

    def triangle(self) -> Tensor:
        return unpacked_factor(torch.tensor(self.factor, dtype=torch.float64))

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's squared Mahalanobis distance, and its log-likelihood up to a constant."""
        factor = self.triangle()
        distances = whitened(values - values.new_tensor(self.mean), factor).square().sum(0)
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
