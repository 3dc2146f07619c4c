"""Any number of classes an image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.targets import NONE, ClassSets
from acclimate.tasks.base import Task
from acclimate.tasks.classification import entropy


class MultiLabel(Task):
    """Logits N×K, labels N×K of zeros and ones, and independent probabilities N×K. A NaN label is not known."""

    name = "multi-label"
    coding = ClassSets()
    takes_logits = True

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
        """The overlap of the two sets of classes. The many that both reject would hide any difference."""
        first, second = first > 0.5, second > 0.5
        either = (first | second).sum(1)
        return torch.where(either > 0, (first & second).sum(1) / either, 1.0)

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        from sklearn.metrics import f1_score

        precisions, known = list(self.per_class(predictions, labels).values()), ~labels.isnan()
        return {
            "mean_average_precision": torch.tensor(precisions, dtype=torch.float64).mean().item(),
            "f1": float(f1_score(labels[known].numpy(), (predictions[known] > 0.5).numpy(), zero_division=1)),
        }

    def per_class(self, predictions: Tensor, labels: Tensor) -> dict[int, float]:
        """Average precision, which a class has only if it occurs."""
        from sklearn.metrics import average_precision_score

        return {
            position: float(average_precision_score(truth[~truth.isnan()].numpy(), scores[~truth.isnan()].numpy()))
            for position, (truth, scores) in enumerate(zip(labels.T, predictions.T, strict=True))
            if (truth == 1).any()
        }

    def leading_metric(self, predictions: Tensor, labels: Tensor) -> float:
        """For resampling, which asks hundreds of times: all classes at once, and without regard to ties."""
        ranked = labels.gather(0, predictions.argsort(0, descending=True))
        hits = ranked.nan_to_num()
        precisions = hits.cumsum(0) / (~ranked.isnan()).cumsum(0).clamp(min=1)
        return float(((precisions * hits).sum(0) / hits.sum(0)).nanmean())

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The share of the K decisions that are known to be wrong."""
        return (labels == (outputs <= 0)).float().mean(1)

    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        return ((first > 0.5) != (second > 0.5)).float().mean(1)

    def confidence(self, predictions: Tensor) -> Tensor:
        """That of the least certain decision."""
        return predictions.maximum(1 - predictions).amin(1)

    def answers(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        chosen = ([classes[position] for position in row.nonzero()[:, 0].tolist()] for row in predictions > 0.5)
        return [";".join(names) or NONE for names in chosen]
