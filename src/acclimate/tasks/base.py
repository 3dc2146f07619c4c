"""What every task provides. Code outside this folder calls these, and never asks which task it has."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.choosing import Wanted
from acclimate.backbones.outputs import Outputs, pooled
from acclimate.backbones.parts import Parts
from acclimate.backbones.probing import probe
from acclimate.data.labels import Codec, numerals
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.support.errors import InputError, listing
from acclimate.support.rows import Rows, Stats
from acclimate.tasks.answers import Answer, Predictions
from acclimate.tasks.asking import Labelling
from acclimate.tasks.codecs import AsGiven
from acclimate.tasks.records import Decisions, Defaults, Drawing, GainScale, Metric, Need, Tensors

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

Net = Callable[[Tensor], Tensor]
Change = Callable[[Tensor], Tensor]
MAX_GUESSED_SIDE = 224


class Setup(NamedTuple):
    task: "Task"
    backbone: Backbone
    preprocessing: Preprocessing | None


class Run(NamedTuple):
    """The two ways from one training batch to its loss."""

    outputs: Callable[[], Tensor]
    own_loss: Callable[[Tensor], Tensor]  # given the labels, for a network that needs them in its pass


class Task:
    """What a network's outputs mean. Subclass it with `loss`, `predict` and `metrics`; the rest is optional.

    `outputs` are the network's, in float32 with a row an image. `labels` are the data's, in their own shape: int64
    if they are all integers, and otherwise float32. `results` are what `infer` makes of whole images, and `stats`
    what scoring keeps of each labelled one. Both may be ragged.
    """

    name: ClassVar[str] = "custom"
    codec: ClassVar[Codec] = AsGiven()
    units: ClassVar[Mapping[str, Metric]] = {}
    gain_scale: ClassVar[GainScale] = GainScale("in the mean loss")
    defaults: Defaults = Defaults()
    loss_name: ClassVar[str] = "loss"
    unused_classes: ClassVar[tuple[str, ...]] = ()  # names of outputs that no label has
    predictions_type: ClassVar[type[Predictions]] = Predictions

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

    # Wrapping a network

    def published(self, net: nn.Module) -> dict[str, Any]:
        """The fields of its preprocessing that the network itself states."""
        return {}

    def probe(
        self, net: nn.Module, example: Tensor, features: str | None, parts: Parts | None, wanted: Wanted
    ) -> Backbone:
        return probe(net, example, features, parts, wanted)

    def with_threshold(self, threshold: float) -> "Task":
        raise InputError(f"A threshold goes with a detector, and the model's task is '{self.name}'.")

    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        """Refuse a network that does not suit. The user's own loss gets the outputs as the network gives them."""
        return Setup(self, replace(backbone, activation=None), preprocessing)

    def suits(self, width: int, maps: bool, names: Sequence[str] | None) -> bool:
        """Whether one of several outputs could be the answer."""
        if type(self).attach is not Task.attach and maps != (self.defaults.role == "segmenter"):
            return False
        try:
            self.class_names(names, width)
        except InputError:
            return False
        return True

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        """The model's `classes`, from the names that the user gave."""
        classes = numerals(outputs) if names is None else tuple(map(str, names))
        if not len(classes) == len(set(classes)) == outputs:
            raise InputError(
                f"The network has {outputs} outputs, so it needs as many distinct class names; got {listing(classes)}."
            )
        return classes

    def outputs_for(self, classes: Sequence[str]) -> int:
        """The width of a new head."""
        return len(classes)

    def fixed_width(self) -> int | None:
        """The width of a new head, if it is the same for any data."""
        return None

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """For a network that does not say, from the size of an image."""
        return (height, width) if max(height, width) <= MAX_GUESSED_SIDE else (MAX_GUESSED_SIDE, MAX_GUESSED_SIDE)

    # Data

    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.data.loading import list_images  # predicting on tensors needs no image library

        return list_images(data, request, self.codec)

    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        """Whole images as `infer` takes them."""
        return conform(images, wanted, crop)

    def window(self, images: Tensor) -> Tensor:
        """What training would see of conformed images."""
        return images

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Changed images, and their labels."""
        return change(images), labels

    # Running the network

    def forward(self, net: Net, inputs: Tensor) -> Tensor:
        """One pass over normalised inputs, as in training and in an export."""
        return net(inputs)

    def exported(self, net: Net, images: Tensor) -> Tensor:
        """`outputs` as a graph computes them, for images of any size, if the task's `tensors` allow those."""
        return net(images)

    def export_difference(self, found: Tensor, wanted: Tensor) -> tuple[float, float]:
        """The largest, and the scale to judge it on."""
        return float((found - wanted).abs().max()), max(1.0, float(wanted.abs().max()))

    def summary(self, outputs: Tensor, activations: Tensor) -> Outputs:
        """What is small enough to keep of many passes. The features come from the `activations`."""
        return Outputs(outputs, pooled(activations))

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        """For whole images, in as many passes of `net` as they take."""
        return net(images)

    def infer(self, net: Net, images: Tensor) -> Rows:
        """The results of whole images, on the CPU: by default their outputs."""
        return net(images).cpu()

    def returned(self, predictions: Tensor) -> Any:
        """What `Adaptable.predict` makes of them."""
        return predictions

    # Learning

    @property
    def offers(self) -> set[Need]:
        """Which of the methods' needs it meets."""
        has_uncertainty = type(self).uncertainty is not Task.uncertainty
        return {"rows", "uncertainty"} if has_uncertainty else {"rows"}

    def smoothed_loss(self, outputs: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """`loss` with label smoothing, where the task has such a thing."""
        return self.loss(outputs, labels)

    def batch_loss(self, run: Run, labels: Tensor, smoothing: float) -> Tensor:
        return self.smoothed_loss(run.outputs(), labels, smoothing)

    def pseudo_label(self, result: Any) -> Tensor:
        """The label that one whole image's result stands for."""
        raise InputError(f"The task '{self.name}' cannot turn a teacher's outputs into labels.")

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """A pseudo-label for a model whose class k is this one's `classes[k]`."""
        return label[classes]

    def label_units(self, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """The centre and the spread of each output's labels, if they have units that training should be rid of."""
        return None

    def class_logits(self, outputs: Tensor) -> Tensor | None:
        """A row of logits for each choice among the classes; None if the task makes none."""
        return None

    def decisions(self, seen: Outputs) -> Decisions | None:
        """Those choices in a `summary`, each with its features."""
        logits = self.class_logits(seen.logits)
        if logits is None:
            return None
        features = seen.features.movedim(1, -1).flatten(0, -2)
        return Decisions(logits, features, len(logits) // len(seen.logits))

    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        """How far the answers for changed `images` agree with `outputs`. Both are those of a `summary`."""
        warped = summarise(change(images)).cpu()
        return float(self.agreement(self.predict(warped), self.predict(outputs)).mean())

    def lost_classes(self, before: Tensor, after: Tensor, labels: Tensor) -> list[int]:
        """Those that a `summary` has largely ceased to find, where the `labels` of its first images cannot tell."""
        return []

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each image, what a gain is measured in: by default its loss."""
        return torch.tensor([float(self.loss(*pair)) for pair in zip(outputs.split(1), labels.split(1), strict=True)])

    # Scoring

    def stats(self, results: Any, labels: Any) -> Stats:
        """Of labelled images. Those of any sample of them can be joined and scored."""
        return {"outputs": results, "labels": labels}

    def score(self, stats: Stats) -> dict[str, float]:
        return self.metrics(self.predict(stats["outputs"]), stats["labels"])

    def leading_metric(self, stats: Stats) -> float:
        return float(next(iter(self.score(stats).values())))

    def per_class(self, stats: Stats) -> dict[int, float]:
        """The leading metric for each class or output that has one."""
        return {}

    def errors_in(self, stats: Stats) -> Tensor:
        return self.errors(stats["outputs"], stats["labels"])

    def confusion(self, stats: Stats) -> Counter[tuple[int, int]]:
        """How often each true class got each answer. It is empty if the task chooses no class."""
        return Counter()

    def confidences_in(self, stats: Stats) -> Tensor | None:
        """For each image, the probability that it has no error."""
        return self.confidence(self.predict(stats["outputs"]))

    def largest_change(self, first: Any, second: Any) -> Tensor:
        """For each image, the most that the errors of two results can differ by, whatever its label."""
        differs = (first != second).reshape(len(first), -1).any(1)
        return torch.where(differs, torch.inf, 0.0)

    @property
    def labelling(self) -> Labelling | None:
        """Where a person can be asked for less than a whole label."""
        return None

    # Showing

    def counts(self, outputs: Tensor) -> Tensor | None:
        """N×K: the objects of each class that a `summary` finds in each image; None if the task finds none."""
        return None

    def object_size(self, boxes: Tensor) -> Tensor | None:
        """The median side of the objects in labels or in a `summary`, as a share of the window's; None without any."""
        return None

    def confidence(self, predictions: Tensor) -> Tensor | None:
        """For each image, the probability of its answer."""
        return None

    def shares(self, outputs: Tensor) -> Tensor | None:
        """How much of a `summary` goes to each class."""
        return None

    def texts(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        """Each image's prediction, as a label list would hold it."""
        rows = predictions.reshape(len(predictions), -1).tolist()
        return [";".join(f"{value:.6g}" for value in row) for row in rows]

    def truths(self, labels: Tensor, classes: Sequence[str]) -> list[str]:
        return self.texts(labels, classes)

    def answers(self, results: Any, classes: Sequence[str]) -> Sequence[Answer]:
        predictions = self.predict(results)
        confidences = self.confidence(predictions)
        by_output = predictions.shape[1:] == (len(classes),)
        answers = []
        for row, text in enumerate(self.texts(predictions, classes)):
            confidence = None if confidences is None else confidences[row].item()
            values = dict(zip(classes, predictions[row].tolist(), strict=True)) if by_output else {}
            answers.append(Answer(text, confidence, predictions[row], values))
        return answers

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors(input_shape, "predictions", "FP32", (len(classes),))

    def draw(self, image: Tensor, results: Mapping[str, Any], label: Any, classes: Sequence[str]) -> Drawing:
        """One image with results by caption. Its `label` may be None."""
        answers = self.texts(self.predict(torch.stack(list(results.values()))), classes)
        truth = None if label is None else self.truths(label[None], classes)[0]
        return Drawing({"Image": image}, answers, truth)

    def legend(self, classes: Sequence[str]) -> dict[str, str]:
        """The colour that `draw` gives each class."""
        return {}


class OnLogits(Task):
    """A task whose outputs are a row of logits, so that a softmax or sigmoid at the network's end is undone."""

    gain_scale = GainScale("points", limit=1.0)
    loss_name = "cross-entropy"

    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        check_rows(self, backbone)
        return Setup(self, backbone, preprocessing)


def check_rows(task: Task, backbone: Backbone) -> None:
    if backbone.maps:
        raise InputError(
            f"The task '{task.name}' needs a row of outputs an image, and the network gives maps. "
            "Is its task segmentation?"
        )


def check_several(classes: Sequence[str]) -> None:
    if len(classes) < 2:
        raise InputError(f"The data has only the class '{classes[0]}'; training needs at least two.")
