"""What a domain's images look like, class by class, in a few kilobytes: enough to tell when new ones differ."""

import math
from typing import Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from acclimate.summaries import gaussian
from acclimate.summaries.content import Content
from acclimate.summaries.signature import Signature
from acclimate.summaries.traits import FLOOR, TRAITS, TRIANGLE, packed_factor
from acclimate.support.schema import Schema

MAX_GROUPS, GROUP_IMAGES = 32, 4
VARYING = FLOOR / 10  # the least deviation of a trait that counts as varying
MAD = 1.4826  # a Gaussian's deviation, in median absolute deviations
REST = -1  # the group of all classes that are too rare for their own


class Appearance(Schema):
    """The mean of the pixel `traits` for each predicted class, and their covariance within a class."""

    classes: tuple[int, ...]
    counts: tuple[PositiveInt, ...]
    values: str  # the means, then the lower triangle of the covariance's Cholesky factor: float16 in base64
    content: Content | None = None  # of the same classes; files before version 3 lack it

    @model_validator(mode="after")
    def _sizes(self) -> Self:
        stored = len(gaussian.from_base64(self.values, "<f2"))
        if len(self.counts) != len(self.classes) or stored != TRAITS * len(self.classes) + len(TRIANGLE[0]):
            raise ValueError("the appearance has the wrong size")
        if self.content and self.content.groups != len(self.classes):
            raise ValueError("the content has the wrong size")
        return self

    @classmethod
    def of(cls, traits: Tensor, predicted: Tensor) -> "Appearance":
        present, counts = predicted.unique(return_counts=True)
        commonest = counts.argsort(descending=True, stable=True)[: MAX_GROUPS - 1]
        own = torch.isin(predicted, present[commonest][counts[commonest] >= GROUP_IMAGES])
        classes, groups, counts = predicted.where(own, REST).unique(return_inverse=True, return_counts=True)
        factor = packed_factor(gaussian.within_covariance(traits, groups), len(traits), least_ridge=0.05)
        return cls._packed(classes.tolist(), counts.tolist(), gaussian.group_means(traits, groups), factor)

    def with_content(self, sketches: Tensor, predicted: Tensor, layer: str | None) -> "Appearance":
        """Return a copy with the `Content` of these feature sketches, which must be of the same images."""
        return self.model_copy(update={"content": Content.of(sketches, self.groups(predicted), layer)})

    @classmethod
    def from_signature(cls, signature: Signature, images: int) -> "Appearance":
        """Return an appearance with one group for all classes, for a file that holds only a signature."""
        return cls._packed([REST], [images], torch.tensor([signature.mean]), torch.tensor(signature.factor))

    def distance(self, traits: Tensor) -> float:
        """How far the images' mean lies from that of any mix of the classes, in deviations within a class.

        It is min over π of ‖L⁻¹(Σ π_k m_k − mean)‖, less what sampling on both sides explains. No prediction for the
        new images enters it, so a network that a shift has broken cannot hide that shift.
        """
        means, factor = self._arrays()
        offsets = gaussian.whitened(means - traits.mean(0), factor).numpy()
        shares = gaussian.shortest_mix(offsets)
        noise = TRAITS * (1 / len(traits) + float(shares**2 @ (1 / np.array(self.counts))))
        return math.sqrt(max(0.0, float(np.square(offsets @ shares).sum()) - noise))

    def variety(self, traits: Tensor) -> float:
        """Return the images' spread relative to the domain's within a class, as the median over the traits.

        It uses the median absolute deviation, so a camera that froze for over half of the images gives 0.
        """
        variances = self._arrays()[1].square().sum(1)
        deviations = (variances - FLOOR**2).clamp(min=0).sqrt()
        varying = deviations > VARYING
        if not varying.any():
            return 1.0
        spreads = MAD * (traits - traits.median(0).values).abs().median(0).values
        return float((spreads / deviations)[varying].quantile(0.5))

    def groups(self, predicted: Tensor) -> Tensor:
        """Each image's position among `classes`, or −1 if the domain had none like it."""
        positions = {group: position for position, group in enumerate(self.classes)}
        rest = positions.get(REST, -1)
        return torch.tensor([positions.get(group, rest) for group in predicted.tolist()])

    def mix_change(self, predicted: Tensor) -> tuple[float, float]:
        """Return the total variation distance between the old and new class mix, and its chi-squared p-value."""
        from scipy.stats import chi2_contingency

        new = (self.groups(predicted) + 1).bincount(minlength=len(self.counts) + 1)
        table = np.array([[0, *self.counts], new.tolist()])  # the first column is for classes that the domain lacked
        table = table[:, table.sum(0) > 0]
        shares = table / table.sum(1, keepdims=True)
        return float(np.abs(shares[0] - shares[1]).sum() / 2), float(chi2_contingency(table).pvalue)

    @classmethod
    def _packed(cls, classes: list[int], counts: list[int], means: Tensor, factor: Tensor) -> "Appearance":
        numbers = torch.cat([means.flatten(), factor]).clamp(-6e4, 6e4)
        return cls(classes=tuple(classes), counts=tuple(counts), values=gaussian.to_base64(numbers, "<f2"))

    def _arrays(self) -> tuple[Tensor, Tensor]:
        means, triangle = gaussian.from_base64(self.values, "<f2").split([TRAITS * len(self.classes), len(TRIANGLE[0])])
        return means.view(-1, TRAITS), gaussian.unpacked_factor(triangle, TRAITS)
