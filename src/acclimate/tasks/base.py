"""What every task provides."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from acclimate.data.labels import Coding, numerals
from acclimate.data.targets import AsGiven
from acclimate.support.errors import InputError, listing


class Task:
    """What a network's outputs mean. Subclass it with `loss`, `predict` and `metrics`; the rest is optional.

    `outputs` are the network's, in float32 with a row an image. `labels` are the data's, in their own shape: int64
    if they are all integers, and otherwise float32.
    """

    name: ClassVar[str] = "custom"
    coding: ClassVar[Coding] = AsGiven()
    # Whether the outputs are logits, so that a softmax or sigmoid at the network's end has to be undone.
    takes_logits: ClassVar[bool] = False
    # Whether each prediction is a choice among the classes. Such a task has `class_logits`.
    categorical: ClassVar[bool] = False
    spatial: ClassVar[bool] = False  # whether it predicts for each pixel

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """One number for the batch, to be minimised."""
        raise NotImplementedError

    def predict(self, outputs: Tensor) -> Tensor:
        """Probabilities or values, with a row an image."""
        return outputs

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """Named scores of a whole data set. Summaries lead with the first."""
        raise NotImplementedError

    def uncertainty(self, outputs: Tensor) -> Tensor:
        """A differentiable number for each image, which `tent` minimises."""
        raise InputError(f"The task '{self.name}' has no uncertainty to minimise.")

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        """For each image, how far two predictions agree, from 0 to 1.

        The default is 1 − |first − second| / s, averaged over the outputs, where s is how much they vary over images.
        """
        first, second = (predictions.reshape(len(predictions), -1).float() for predictions in (first, second))
        deviation = torch.cat([first, second]).std(0, correction=0).clamp(min=1e-12)
        return (1 - (first - second).abs() / deviation).clamp(min=0).mean(1)

    @property
    def one_class(self) -> bool:
        """Whether the answer is one class an image."""
        return self.categorical and not self.spatial

    @property
    def has_uncertainty(self) -> bool:
        return type(self).uncertainty is not Task.uncertainty

    @property
    def in_points(self) -> bool:
        """Whether `errors` are shares, so that their changes are percentage points."""
        return self.takes_logits

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each image, what a gain is measured in: by default its loss."""
        return torch.tensor([float(self.loss(*pair)) for pair in zip(outputs.split(1), labels.split(1), strict=True)])

    def largest_change(self, first: Tensor, second: Tensor) -> Tensor:
        """For each image, the most that the errors of two predictions can differ by, whatever its label."""
        # A loss may read what `predict` hides, such as a margin, so no image is ruled out unless all are alike.
        return torch.full((len(first),), 0.0 if torch.equal(first, second) else torch.inf)

    def leading_metric(self, predictions: Tensor, labels: Tensor) -> float:
        return float(next(iter(self.metrics(predictions, labels).values())))

    def confusion(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Counts, with a row for each true class."""
        raise NotImplementedError

    def truths(self, labels: Tensor, classes: Sequence[str]) -> list[str]:
        """Labels as text, like `answers`."""
        return self.answers(labels, classes)

    def class_logits(self, outputs: Tensor) -> Tensor:
        """A row of logits over the classes for each decision."""
        raise InputError(f"This objective needs one choice among classes, which the task '{self.name}' does not make.")

    def warped(self, change: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Changed images, and their labels."""
        return change(images), labels

    def smoothed_loss(self, outputs: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """`loss` with label smoothing, where the task has such a thing."""
        return self.loss(outputs, labels)

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        """The model's `classes`, from the names that the user gave."""
        classes = numerals(outputs) if names is None else tuple(map(str, names))
        if not len(classes) == len(set(classes)) == outputs:
            raise InputError(
                f"The network has {outputs} outputs, so it needs as many distinct class names; got {listing(classes)}."
            )
        return classes

    def outputs_for(self, classes: Sequence[str]) -> int:
        return len(classes)

    def per_class(self, predictions: Tensor, labels: Tensor) -> dict[int, float]:
        """The leading metric for each class or output that has one."""
        return {}

    def confidence(self, predictions: Tensor) -> Tensor | None:
        """For each image, the probability of its answer."""
        return None

    def answers(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        """Each image's prediction as text, such as a label list holds."""
        rows = predictions.reshape(len(predictions), -1).tolist()
        return [";".join(f"{value:.6g}" for value in row) for row in rows]
