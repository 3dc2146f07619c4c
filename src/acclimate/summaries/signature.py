"""What a domain's images look like, in about a kilobyte: enough to tell which domain a new image is from."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, model_validator
from torch import Tensor

from acclimate.summaries.gaussian import unpacked_factor
from acclimate.summaries.traits import TRAITS, TRIANGLE, packed_factor, traits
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
        """Return the signature of the N×16 traits of at least two images."""
        factor = packed_factor(values.T.cov(), len(values))
        rounded = (tuple(float(f"{v:.3g}") for v in part.tolist()) for part in (values.mean(0), factor))
        fields = dict(zip(("mean", "factor"), rounded, strict=True))
        distances = Router({"": cls(**fields, reach=1)}, "").distances(values)[0]
        return cls(**fields, reach=round(REACH * max(float(distances.quantile(0.99)), 2 * TRAITS), 1))

    def triangle(self) -> Tensor:
        return unpacked_factor(torch.tensor(self.factor, dtype=torch.float64), TRAITS)


class Router:
    """The signatures of D domains, stacked, so that one product measures an image against all of them."""

    def __init__(self, signatures: Mapping[str, Signature], fallback: str) -> None:
        def stacked(field: str, width: int) -> Tensor:
            rows = [getattr(signature, field) for signature in signatures.values()]
            return torch.from_numpy(np.array(rows, np.float64).reshape(len(rows), width))

        self._names = [fallback, *signatures]
        factors = unpacked_factor(stacked("factor", len(TRIANGLE[0])), TRAITS)
        inverses = torch.linalg.solve_triangular(factors, torch.eye(TRAITS, dtype=torch.float64), upper=False)
        self._whitening = inverses.reshape(-1, TRAITS)
        self._centres = inverses @ stacked("mean", TRAITS)[:, :, None]
        self._volumes = factors.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
        self._reaches = stacked("reach", 1)

    def distances(self, values: Tensor) -> Tensor:
        """D×N squared Mahalanobis distances ‖L⁻¹x − L⁻¹m‖² of N images' traits."""
        return ((self._whitening @ values.T).view(-1, TRAITS, len(values)) - self._centres).square().sum(1)

    def __call__(self, images: Tensor) -> list[str]:
        """Return each image's likeliest domain among those within `reach`, or the fallback if there is none."""
        if not len(images):
            return []
        distances = self.distances(traits(images))
        likelihoods = -(TAILS + TRAITS) / 2 * torch.log1p(distances / TAILS) - self._volumes
        scores = likelihoods.where(distances <= self._reaches, -torch.inf)
        return [self._names[best] for best in F.pad(scores, (0, 0, 1, 0), value=-1e30).argmax(0).tolist()]


def route(images: Tensor, signatures: Mapping[str, Signature], fallback: str) -> list[str]:
    return Router(signatures, fallback)(images)
