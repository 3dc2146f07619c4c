"""Single-label classification: with one logit per class, or one logit for two classes."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.one_class import OneClass
from acclimate.support.errors import InputError
from acclimate.support.rows import Stats
from acclimate.tasks.answers import Answer
from acclimate.tasks.base import Run, Task
from acclimate.tasks.parts import Display, LogitWrapping, Scoring, named
from acclimate.tasks.records import GainScale, Metric, entropy

CLOSE_CALL = 0.4  # between the two largest logits: odds of 60 to 40
LUCKY = 10  # close calls, which all come out right by chance in under 1 % of cases
OR_REGRESSION = "One output could be a binary logit, or a number: for that, give --task regression."


class ClassWrapping(LogitWrapping):
    def outputs_for(self, classes: Sequence[str]) -> int:
        if len(classes) < 2:
            raise InputError(f"The data has only the class '{classes[0]}'; training needs at least two.")
        return len(classes)


class ClassScoring(Scoring):
    def stats(self, results: Tensor, labels: Tensor) -> Stats:
        """Return each image's predicted class, confidence, label and margin between its two highest logits."""
        first, second = self.task.class_logits(results).topk(2).values.T
        confidences, answers = self.answers(results)
        return {"answers": answers, "confidences": confidences, "margins": first - second, "labels": labels}

    def score(self, stats: Stats) -> dict[str, float]:
        return {
            "accuracy": (stats["answers"] == stats["labels"]).double().mean().item(),
            "balanced_accuracy": fmean(self.per_class(stats).values()),
        }

    def errors_in(self, stats: Stats) -> Tensor:
        return (stats["answers"] != stats["labels"]).float()

    def confidences_in(self, stats: Stats) -> Tensor:
        return stats["confidences"]

    def answers(self, results: Tensor) -> torch.return_types.max:
        return self.task.predict(results).max(1)

    def echoes(self, stats: Stats) -> Tensor:
        """Flag all labels as copied predictions if there is no error, even among `LUCKY` or more close calls."""
        flawless = not self.errors_in(stats).any() and int((stats["margins"] < CLOSE_CALL).sum()) >= LUCKY
        return torch.full((len(stats["labels"]),), flawless)

    def per_class(self, stats: Stats) -> dict[int, float]:
        """Return the recall of each class that occurs in the labels."""
        present, rows, counts = stats["labels"].unique(return_inverse=True, return_counts=True)
        right = rows.bincount((stats["answers"] == stats["labels"]).double())
        return dict(zip(present.tolist(), (right / counts).tolist(), strict=True))

    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        return (self.task.classes_of(first) != self.task.classes_of(second)).float()

    def confusion(self, stats: Stats) -> Counter[tuple[int, int]]:
        return Counter(zip(stats["labels"].tolist(), stats["answers"].tolist(), strict=True))


class ClassDisplay(Display):
    def shares(self, outputs: Tensor) -> Tensor:
        count = self.task.class_logits(outputs).shape[1]
        return self.task.classes_of(outputs).bincount(minlength=count) / len(outputs)

    def texts(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        return self.truths(predictions.argmax(1), classes)

    def truths(self, labels: Tensor, classes: Sequence[str]) -> list[str]:
        return [classes[position] for position in labels.tolist()]

    def answers(self, results: Tensor, classes: Sequence[str]) -> list[Answer]:
        predictions = self.task.predict(results)
        confidences, positions = (column.tolist() for column in predictions.max(1))
        return [
            Answer(classes[position], confidence, prediction, is_class=True, group=position)
            for position, confidence, prediction in zip(positions, confidences, predictions, strict=True)
        ]


class Classification(Task):
    """Logits N×K, labels N, and probabilities N×K that sum to 1."""

    name = "classification"
    codec = OneClass()
    loss_name = "cross-entropy"
    gain_scale = GainScale("points", limit=1.0)
    offers = frozenset({"classes", "choices", "rows", "uncertainty"})
    units: ClassVar = {
        "accuracy": Metric("Accuracy", share=True, binomial=True),
        "balanced_accuracy": Metric("Balanced accuracy", share=True),
    }

    wrapping = named(ClassWrapping)
    scoring = named(ClassScoring)
    display = named(ClassDisplay)

    def class_logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.class_logits(outputs), labels)

    def batch_loss(self, run: Run, labels: Tensor, smoothing: float) -> Tensor:
        """L = −mean Σ_k q_k ln p_k, where q = (1 − smoothing)·onehot(y) + smoothing/K."""
        return F.cross_entropy(self.class_logits(run.outputs()), labels, label_smoothing=smoothing)

    def predict(self, outputs: Tensor) -> Tensor:
        return self.class_logits(outputs).softmax(1)

    def uncertainty(self, outputs: Tensor) -> Tensor:
        return entropy(self.class_logits(outputs))

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        return (first.argmax(1) == second.argmax(1)).float()

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (self.classes_of(outputs) != labels).float()

    def confidence(self, predictions: Tensor) -> Tensor:
        return predictions.amax(1)

    def classes_of(self, outputs: Tensor) -> Tensor:
        return self.predict(outputs).argmax(1)

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs == 1:
            raise InputError("The network has one output, so its task is binary or regression, not classification.")
        return super().class_names(names, outputs)


class BinaryWrapping(ClassWrapping):
    def fixed_width(self) -> int:
        return 1

    def outputs_for(self, classes: Sequence[str]) -> int:
        if len(classes) != 2:
            raise InputError(f"A binary task has two classes, and the data has {len(classes)}. {OR_REGRESSION}")
        return 1


class BinaryScoring(ClassScoring):
    def score(self, stats: Stats) -> dict[str, float]:
        """Return the accuracies and AUROC. AUROC ranks logits, since large ones all round to a probability of 1."""
        from sklearn.metrics import roc_auc_score

        logits = stats["margins"].where(stats["answers"] == 1, -stats["margins"]).nan_to_num()
        both_occur = len(stats["labels"].unique()) == 2
        auroc = float(roc_auc_score(stats["labels"].numpy(), logits.numpy())) if both_occur else math.nan
        return super().score(stats) | {"auroc": auroc}


class Binary(Classification):
    """One logit z for the second of two classes. The logits (0, z) have the softmax (1 − σ(z), σ(z)).

    A network with a logit for each of two classes may have this task too, for its AUROC.
    """

    name = "binary"
    units: ClassVar = Classification.units | {"auroc": Metric("AUROC")}

    wrapping = named(BinaryWrapping)
    scoring = named(BinaryScoring)

    def class_logits(self, outputs: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(outputs), outputs], dim=1) if outputs.shape[1] == 1 else outputs

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs > 2:
            raise InputError(f"A binary network has one output or two, and this has {outputs}. Is it multi-label?")
        if names is not None and len(names) == outputs == 1:
            # A single name is that of the positive class. "0" is only the output's index.
            names = None if str(names[0]) == "0" else (f"not {names[0]}", names[0])
        return super().class_names(names, 2)
