"""One class an image: from a logit a class, or from one logit for two."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.labels import OneClass
from acclimate.support.errors import InputError
from acclimate.tasks.base import Task


def entropy(logits: Tensor) -> Tensor:
    """H(p) = −Σ_k p_k ln p_k over the last axis."""
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


class Classification(Task):
    """Logits N×K, labels N, and probabilities N×K that sum to 1."""

    name = "classification"
    coding = OneClass()
    takes_logits = categorical = True

    def class_logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.smoothed_loss(outputs, labels, 0.0)

    def smoothed_loss(self, outputs: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """L = −mean Σ_k q_k ln p_k, where q = (1 − smoothing)·onehot(y) + smoothing/K."""
        return F.cross_entropy(self.class_logits(outputs), labels, label_smoothing=smoothing)

    def predict(self, outputs: Tensor) -> Tensor:
        return self.class_logits(outputs).softmax(1)

    def uncertainty(self, outputs: Tensor) -> Tensor:
        return entropy(self.class_logits(outputs))

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        return (first.argmax(1) == second.argmax(1)).float()

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        recalls = self.per_class(predictions, labels).values()
        return {
            "accuracy": (predictions.argmax(1) == labels).double().mean().item(),
            "balanced_accuracy": sum(recalls) / len(recalls),
        }

    def per_class(self, predictions: Tensor, labels: Tensor) -> dict[int, float]:
        from sklearn.metrics import recall_score

        present = labels.unique().tolist()
        recalls = recall_score(labels.numpy(), predictions.argmax(1).numpy(), labels=present, average=None)
        return dict(zip(present, recalls.tolist(), strict=True))

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (self.predict(outputs).argmax(1) != labels).float()

    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        return 1 - self.agreement(first, second)

    def confusion(self, predictions: Tensor, labels: Tensor) -> Tensor:
        count = predictions.shape[1]
        return (labels * count + predictions.argmax(1)).bincount(minlength=count**2).view(count, count)

    def truths(self, labels: Tensor, classes: Sequence[str]) -> list[str]:
        return [classes[position] for position in labels.tolist()]

    def confidence(self, predictions: Tensor) -> Tensor:
        return predictions.amax(1)

    def answers(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        return [classes[position] for position in predictions.argmax(1).tolist()]

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs == 1:
            raise InputError("The network has one output, so its task is binary or regression, not classification.")
        return super().class_names(names, outputs)


class Binary(Classification):
    """One logit z for the second of two classes. The logits (0, z) have the softmax (1 − σ(z), σ(z)).

    A network with a logit for each of two classes may have this task too, for its AUROC.
    """

    name = "binary"

    def class_logits(self, outputs: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(outputs), outputs], dim=1) if outputs.shape[1] == 1 else outputs

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        from sklearn.metrics import roc_auc_score

        both_occur = len(labels.unique()) == 2
        auroc = float(roc_auc_score(labels.numpy(), predictions[:, 1].numpy())) if both_occur else float("nan")
        return super().metrics(predictions, labels) | {"auroc": auroc}

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs > 2:
            raise InputError(f"A binary network has one output or two, and this has {outputs}. Is it multi-label?")
        if names is not None and len(names) == outputs == 1:
            # The one output's own name. "0" only numbers it.
            names = None if str(names[0]) == "0" else (f"not {names[0]}", names[0])
        return super().class_names(names, 2)

    def outputs_for(self, classes: Sequence[str]) -> int:
        if len(classes) != 2:
            raise InputError(f"A binary task has two classes, and the data has {len(classes)}.")
        return 1
