"""One class a pixel."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.scenes import VOID
from acclimate.support.errors import InputError
from acclimate.tasks import warps
from acclimate.tasks.base import Task
from acclimate.tasks.classification import Binary, entropy


class Segmentation(Task):
    """Logits N×K×H×W, or one a pixel for two classes. Masks are N×H×W, with 255 for void."""

    name = "segmentation"
    takes_logits = categorical = spatial = True

    def maps(self, outputs: Tensor) -> Tensor:
        return Binary().class_logits(outputs)

    def class_logits(self, outputs: Tensor) -> Tensor:
        return self.maps(outputs).movedim(1, -1).flatten(0, -2)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy, with each class of the batch weighted by one over the root of its pixels.

        Mean IoU counts every class alike, and under equal weights the road and the sky would drown out the rest.
        """
        logits, labels = self.maps(outputs), labels.long()
        pixels = labels.flatten().bincount(minlength=VOID + 1)[: logits.shape[1]].float()
        weights = pixels.clamp(min=1).rsqrt()
        total = F.cross_entropy(logits, labels, weights, ignore_index=VOID, reduction="sum")
        return total / (weights @ pixels).clamp(min=1e-12)

    def warped(self, change: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return warps.together(change, images, labels, VOID)

    def predict(self, outputs: Tensor) -> Tensor:
        return self.maps(outputs).softmax(1)

    def uncertainty(self, outputs: Tensor) -> Tensor:
        return entropy(self.maps(outputs).movedim(1, -1)).mean((1, 2))

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        return (first.argmax(1) == second.argmax(1)).float().mean((1, 2))

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return metrics_of(overlaps(self.confusion(predictions, labels)))

    def per_class(self, predictions: Tensor, labels: Tensor) -> dict[int, float]:
        return ious_of(overlaps(self.confusion(predictions, labels)))

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The share of each image's pixels that are wrong."""
        wrong, known = self.maps(outputs).argmax(1) != labels, labels != VOID
        return (wrong & known).sum((1, 2)) / known.sum((1, 2)).clamp(min=1)

    def confusion(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return confusion_of(predictions.argmax(1), labels, predictions.shape[1])

    def confidence(self, predictions: Tensor) -> Tensor:
        return predictions.amax(1).mean((1, 2))

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs > VOID:
            raise InputError(f"Segmentation takes at most {VOID} classes, and the network has {outputs}.")
        return Binary().class_names(names, 1) if outputs == 1 else super().class_names(names, outputs)


def confusion_of(answers: Tensor, masks: Tensor, classes: int) -> Tensor:
    """Pixels, with a row for each true class."""
    pairs = (masks.int() * (VOID + 1) + answers.int()).flatten()
    return pairs.bincount(minlength=(VOID + 1) ** 2).view(VOID + 1, -1)[:classes, :classes].clone()


def overlaps(confusion: Tensor) -> Tensor:
    """3×K: each class's pixels that are right, true and predicted. These add up over images."""
    return torch.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])


def ious_of(counts: Tensor) -> dict[int, float]:
    """IoU = right / (true + predicted − right), for the classes that are true or predicted anywhere."""
    return {k: right / (true + said - right) for k, (right, true, said) in enumerate(counts.T.tolist()) if true + said}


def metrics_of(counts: Tensor) -> dict[str, float]:
    ious = ious_of(counts).values()
    accuracy = float(counts[0].sum().double() / counts[1].sum())
    return {"mean_iou": sum(ious) / len(ious) if ious else float("nan"), "pixel_accuracy": accuracy}
