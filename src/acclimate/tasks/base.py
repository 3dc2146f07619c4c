"""`Task`: what a network's outputs mean. All else that differs between tasks is in the parts that a task names."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from acclimate.data.labels import Codec, numerals
from acclimate.support.errors import InputError, listing
from acclimate.support.rows import Stats, count_of
from acclimate.tasks.answers import Predictions
from acclimate.tasks.codecs import AsGiven
from acclimate.tasks.parts import Annotations, Display, Export, Inference, LabelFree, Scoring, Wrapping, named
from acclimate.tasks.records import Defaults, GainScale, Metric, Need


class Run(NamedTuple):
    """Two callables on one training batch: the network's outputs, and the loss that it computes itself."""

    outputs: Callable[[], Tensor]
    own_loss: Callable[[Tensor], Tensor]  # given the labels, for a network that needs them in its pass


class Task:
    """What a network's outputs mean. Subclass it with `loss`, `predict` and `metrics`; the rest is optional.

    `outputs` are the network's, in float32 with a row an image. `labels` are the data's, in their own shape: int64
    if they are all integers, and otherwise float32.
    """

    name: ClassVar[str] = "custom"
    codec: ClassVar[Codec] = AsGiven()
    units: ClassVar[Mapping[str, Metric]] = {}
    gain_scale: ClassVar[GainScale] = GainScale("mean loss")
    defaults: Defaults = Defaults()
    loss_name: ClassVar[str] = "loss"
    unused_classes: ClassVar[tuple[str, ...]] = ()  # names of outputs that no label has
    predictions_type: ClassVar[type[Predictions]] = Predictions

    wrapping = named(Wrapping)
    inference = named(Inference)
    scoring = named(Scoring)
    label_free = named(LabelFree)
    display = named(Display)
    export = named(Export)
    annotations = named(Annotations)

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

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        """The model's `classes`, from the names that the user gave."""
        classes = numerals(outputs) if names is None else tuple(map(str, names))
        if not len(classes) == len(set(classes)) == outputs:
            raise InputError(
                f"The network has {outputs} outputs, so it needs as many distinct class names; got {listing(classes)}."
            )
        return classes

    @property
    def offers(self) -> Set[Need]:
        """The requirements of adaptation methods (see `NEEDS`) that this task meets."""
        has_uncertainty = type(self).uncertainty is not Task.uncertainty
        return {"rows", "uncertainty"} if has_uncertainty else {"rows"}

    def batch_loss(self, run: Run, labels: Tensor, smoothing: float) -> Tensor:
        """The loss of a training batch, with label smoothing where the task has such a thing."""
        return self.loss(run.outputs(), labels)

    def class_logits(self, outputs: Tensor) -> Tensor | None:
        """Return M×K class logits, with a row for each image or pixel; None if the task picks no single class."""
        return None

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each image's error, which an adapter's gain is measured in: by default its loss."""
        return torch.tensor([float(self.loss(*pair)) for pair in zip(outputs.split(1), labels.split(1), strict=True)])

    def check_errors(self, stats: Stats) -> None:
        """Refuse a loss that is not a sum or mean over images, if the task uses the default per-image `errors`."""
        if type(self).errors is not Task.errors or count_of(stats) < 2:
            return
        each = self.errors(stats["outputs"], stats["labels"]).double()
        whole = float(self.loss(stats["outputs"], stats["labels"]))
        if not any(math.isclose(whole, float(own), rel_tol=1e-3, abs_tol=1e-6) for own in (each.mean(), each.sum())):
            raise InputError(
                f"The loss of {type(self).__name__} is no sum or mean over images: it is {whole:.4g} for all, and "
                f"{float(each.mean()):.4g} for one on average. So it cannot measure a gain. Give the task a method "
                "errors(outputs, labels), which returns each image's own error."
            )

    def confidence(self, predictions: Tensor) -> Tensor | None:
        """Return the probability of each image's prediction, or None if the task has no probabilities."""
        return None
