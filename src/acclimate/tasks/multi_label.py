"""Multi-label classification: any number of classes per image."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.support.rows import Stats
from acclimate.tasks.base import Task
from acclimate.tasks.codecs import NONE, ClassSets
from acclimate.tasks.parts import Annotations, Display, LogitWrapping, Scoring, named
from acclimate.tasks.records import GainScale, Metric, entropy


class SetScoring(Scoring):
    def per_class(self, stats: Stats) -> dict[int, float]:
        """Return the average precision of each class that has a positive label.

        It ranks logits, since large ones all round to a probability of 1.
        """
        from sklearn.metrics import average_precision_score

        precisions = {}
        for position, (truth, logits) in enumerate(zip(stats["labels"].T, stats["outputs"].T, strict=True)):
            known = ~truth.isnan()
            if (truth == 1).any():
                precisions[position] = float(average_precision_score(truth[known].numpy(), logits[known].numpy()))
        return precisions

    def score(self, stats: Stats) -> dict[str, float]:
        from sklearn.metrics import f1_score

        precisions = list(self.per_class(stats).values())
        known = ~stats["labels"].isnan()
        predicted = self.task.predict(stats["outputs"]) > 0.5
        return {
            "mean_average_precision": fmean(precisions) if precisions else math.nan,
            "f1": float(f1_score(stats["labels"][known].numpy(), predicted[known].numpy(), zero_division=1)),
        }

    def leading_metric(self, stats: Stats) -> float:
        """Return a fast mAP that ignores ties, since a confidence interval computes it about a hundred times."""
        ranked = stats["labels"].gather(0, stats["outputs"].argsort(0, descending=True))
        hits = ranked.nan_to_num()
        precisions = hits.cumsum(0) / (~ranked.isnan()).cumsum(0).clamp(min=1)
        return float(((precisions * hits).sum(0) / hits.sum(0)).nanmean())

    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        return ((first > 0) != (second > 0)).float().mean(1)


class SetDisplay(Display):
    def shares(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).float().mean(0)

    def texts(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        chosen = ([classes[position] for position in row.nonzero()[:, 0].tolist()] for row in predictions > 0.5)
        return [";".join(names) or NONE for names in chosen]


class SetAnnotations(Annotations):
    def pseudo_label(self, result: Tensor) -> Tensor:
        return (result > 0).float()


class MultiLabel(Task):
    """Logits N×K, labels N×K of zeros and ones, and independent probabilities N×K. A NaN label is not known."""

    name = "multi-label"
    codec = ClassSets()
    loss_name = "cross-entropy"
    gain_scale = GainScale("points", limit=1.0, of_metric=False)
    units: ClassVar = {
        "mean_average_precision": Metric("Mean average precision", share=True),
        "f1": Metric("F1", share=True),
    }

    wrapping = named(LogitWrapping)
    scoring = named(SetScoring)
    display = named(SetDisplay)
    annotations = named(SetAnnotations)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean of −y ln σ(z) − (1 − y) ln(1 − σ(z)) over the known labels."""
        known = ~labels.isnan()
        losses = F.binary_cross_entropy_with_logits(outputs, labels.nan_to_num(), reduction="none")
        return (losses * known).sum() / known.sum()

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """The mean entropy of the K decisions."""
        return entropy(torch.stack([torch.zeros_like(outputs), outputs], dim=-1)).mean(1)

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the IoU of the two predicted class sets. Counting shared negatives would hide any difference."""
        first, second = first > 0.5, second > 0.5
        either = (first | second).sum(1)
        return torch.where(either > 0, (first & second).sum(1) / either, 1.0)

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The share of the K decisions that are known to be wrong."""
        return (labels == (outputs <= 0)).float().mean(1)

    def confidence(self, predictions: Tensor) -> Tensor:
        """Return the probability of each image's least certain decision."""
        return predictions.maximum(1 - predictions).amin(1)
