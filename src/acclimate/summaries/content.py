"""What a domain's images look like to its network, class by class, in about two kilobytes."""

import math
from functools import cache
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from acclimate.backbones.outputs import pooled
from acclimate.summaries import gaussian
from acclimate.summaries.gaussian import from_base64, to_base64
from acclimate.support.schema import Schema

AXES = 32
TRIANGLE = tuple(torch.tril_indices(AXES, AXES))
RIDGE = 0.05
ROUNDING = 0.02  # of the features' size: the least deviation, so that bf16 alone is no change
LEVELS = 127 / 1.5  # int8 steps per deviation
ERRORS = 2  # standard errors that a distance must exceed


def sketch(features: Tensor) -> Tensor:
    """N×AXES projections of the features on fixed directions of ±1, which cost no bytes to store."""
    rows = pooled(features).float().cpu()
    return (rows @ _directions(rows.shape[1])).double()


@cache
@torch.inference_mode(False)
def _directions(width: int) -> Tensor:
    return gaussian.random_signs(b"content", width, AXES) / math.sqrt(width)


class Content(Schema):
    """The mean `sketch` of each group of images, and the covariance within a group. Arrays are in base64."""

    layer: str | None  # the feature layer, if the user named one
    units: str  # each axis's centre, then its deviation within a group: float32
    means: str  # in those units: float16
    factor: str  # the lower triangle of the Cholesky factor, in those units: int8

    @model_validator(mode="after")
    def _sizes(self) -> Self:
        try:
            units, means, factor = self._arrays()
        except RuntimeError as error:
            raise ValueError("the content has the wrong size") from error
        if not (units.isfinite().all() and means.isfinite().all() and units[1].all() and factor.diagonal().all()):
            raise ValueError("the content is damaged")
        return self

    @classmethod
    def of(cls, sketches: Tensor, groups: Tensor, layer: str | None) -> "Content":
        """Return the content of N×AXES `sketches`. The `groups` count from 0, and none is empty."""
        covariance = gaussian.within_covariance(sketches, groups)
        least = (ROUNDING**2 * sketches.square().mean()).clamp(min=1e-20)
        centre = sketches.mean(0)
        deviation = covariance.diagonal().maximum(least).sqrt()
        # Few images seem to vary in few directions, so the covariance is pulled towards its diagonal.
        ridge = max(RIDGE, AXES / (AXES + len(sketches)))
        correlation = (covariance / deviation.outer(deviation)).fill_diagonal_(1 + ridge)
        return cls(
            layer=layer,
            units=to_base64(torch.stack([centre, deviation]), "<f4"),
            means=to_base64((gaussian.group_means(sketches, groups) - centre) / deviation, "<f2"),
            factor=to_base64((LEVELS * torch.linalg.cholesky(correlation)[TRIANGLE]).round(), "i1"),
        )

    @property
    def groups(self) -> int:
        return len(self._arrays()[1])

    def distance(self, sketches: Tensor, groups: Tensor, counts: tuple[int, ...]) -> float:
        """How far the images of each group lie from its mean, in deviations. `counts` images gave those means.

        d² = Σ w_k (‖L⁻¹(mean_k − m_k)‖² − s_k), less two standard errors, where s_k is what sampling explains.
        The weights w_k go with the square of a group's images: under another class mix, a group that has become small
        holds mostly mistakes, which lie far from its mean. Images whose group is −1 are left out.
        """
        every = self.offsets(sketches, groups)
        weights = total = variance = 0.0
        for group, count in enumerate(counts):
            members = every[groups == group]
            if len(members) < 2:
                continue
            scatter = members.T.cov()
            own_share = min(1, AXES / max(1e-12, float(scatter.trace())))  # of the scatter, that the domain had too
            sampling = scatter * (1 / len(members) + own_share / count)
            weight = len(members) ** 2
            weights += weight
            total += weight * float(members.mean(0).square().sum() - sampling.trace())
            variance += 2 * weight**2 * float(sampling.square().sum())
        return math.sqrt(max(0.0, total - ERRORS * math.sqrt(variance)) / max(1, weights))

    def offsets(self, sketches: Tensor, groups: Tensor) -> Tensor:
        """N×AXES: L⁻¹(x − m_k) for each image x of the group k. It means nothing where that is −1."""
        (centre, deviation), means, factor = self._arrays()
        return gaussian.whitened((sketches - centre) / deviation - means[groups], factor).T

    def _arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        factor = gaussian.unpacked_factor(from_base64(self.factor, "i1") / LEVELS, AXES)
        return from_base64(self.units, "<f4").view(2, AXES), from_base64(self.means, "<f2").view(-1, AXES), factor
