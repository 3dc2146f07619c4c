"""Regression: one or more numbers per image."""

from typing import ClassVar

import torch
from torch import Tensor

from acclimate.support.rows import Stats
from acclimate.tasks.base import Task
from acclimate.tasks.codecs import Numbers
from acclimate.tasks.parts import Annotations, Scoring, Wrapping, named
from acclimate.tasks.records import GainScale, Metric


class NumberWrapping(Wrapping):
    takes_maps = False


class NumberScoring(Scoring):
    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs().mean(1)  # by the triangle inequality

    def echoes(self, stats: Stats) -> Tensor:
        """Flag labels that equal the predictions to the six digits that `predict` writes.

        A label with fewer than four significant digits may be right by chance, so it is not flagged.
        """
        labels = stats["labels"]
        same = (stats["outputs"] - labels).abs() <= 1e-5 * labels.abs()
        long = torch.tensor([float(f"{value:.3g}") for value in labels.flatten().tolist()]).view_as(labels) != labels
        return same.all(1) & long.any(1)

    def per_class(self, stats: Stats) -> dict[int, float]:
        errors = (stats["outputs"] - stats["labels"]).double().abs().nanmean(0)
        return {position: float(error) for position, error in enumerate(errors) if not error.isnan()}


class NumberAnnotations(Annotations):
    def pseudo_label(self, result: Tensor) -> Tensor:
        return result

    def label_units(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each output's median label, and the mean absolute deviation from it."""
        centre = labels.nanmedian(0).values.nan_to_num()
        spread = (labels - centre).abs().nanmean(0)
        return centre, spread.where(spread > 0, 1.0)


class Regression(Task):
    """Outputs and labels N×K, in the labels' own units. A NaN label is not known."""

    name = "regression"
    codec = Numbers()
    gain_scale = GainScale("mean absolute error")
    units: ClassVar = {
        "mae": Metric("MAE", lower_is_better=True, each="Output"),
        "rmse": Metric("RMSE", lower_is_better=True, each="Output"),
    }

    wrapping = named(NumberWrapping)
    scoring = named(NumberScoring)
    annotations = named(NumberAnnotations)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean of |output − y| over the known labels. Unlike Huber's loss, it has no threshold in their units."""
        known = ~labels.isnan()
        return ((outputs - labels.nan_to_num()).abs() * known).sum() / known.sum()

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        errors = (predictions - labels).double()
        return {"mae": float(errors.abs().nanmean()), "rmse": float(errors.square().nanmean().sqrt())}

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).abs().nan_to_num().mean(1)
