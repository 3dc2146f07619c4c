"""Base classes of a task's parts. Their defaults suit a network with one row of outputs per image."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.output_choice import Wanted
from acclimate.backbones.outputs import Outputs, pooled
from acclimate.backbones.parts import Parts
from acclimate.backbones.probing import probe
from acclimate.data.images import Images
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.support.errors import InputError
from acclimate.support.readings import Reading
from acclimate.support.rows import Rows, Stats, count_of
from acclimate.tasks.answers import Answer
from acclimate.tasks.questions import Disputes
from acclimate.tasks.records import Decisions, Drawing, Graph, Tensors

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

Net = Callable[[Tensor], Tensor]
Change = Callable[[Tensor], Tensor]
Setup = tuple[Any, Backbone, Preprocessing | None]  # the attached task, its backbone and its preprocessing
MAX_GUESSED_SIDE = 224


class Part:
    def __init__(self, task: Any) -> None:
        self.task = task  # the Task that names it


P_co = TypeVar("P_co", bound=Part, covariant=True)


class named(Generic[P_co]):
    """Declares a part in a task's class body. Each access binds it anew, so a copy of the task has its own."""

    def __init__(self, part: type[P_co]) -> None:
        self._part = part

    def __get__(self, task: object, owner: type) -> P_co:
        return self._part(task)


class Wrapping(Part):
    """Which networks suit the task, and what `Adaptable` must learn about one."""

    takes_maps: ClassVar[bool | None] = None  # whether outputs must be maps, or else a row an image; None takes both
    takes_logits: ClassVar[bool] = False  # whether a softmax or sigmoid at the network's end is undone

    def published(self, net: nn.Module) -> dict[str, Any]:
        """Return the `Preprocessing` fields that the network itself declares."""
        return {}

    def probe(
        self, net: nn.Module, example: Tensor, features: str | None, parts: Parts | None, wanted: Wanted
    ) -> Backbone:
        return probe(net, example, features, parts, wanted)

    def with_threshold(self, given: float | None, earlier: Mapping[str, Reading]) -> Any:
        """Return the task with the `given` threshold, or else its own, or else one that was given `earlier`."""
        if given is not None:
            raise InputError(f"A threshold goes with a detector, and the model's task is '{self.task.name}'.")
        return self.task

    def declared_classes(self) -> Sequence[str]:
        """The class names that the attached network itself holds."""
        return ()

    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        """Return the `Setup` for a network, or refuse it."""
        if backbone.maps and self.takes_maps is False:
            raise InputError(
                f"The task '{self.task.name}' needs one row of outputs per image, and the network gives maps. "
                "Is its task segmentation?"
            )
        return self.task, backbone if self.takes_logits else replace(backbone, activation=None), preprocessing

    def suits(self, width: int, maps: bool, names: Sequence[str] | None) -> bool:
        """Whether an output tensor of this width, as maps or as rows, could be the task's prediction."""
        if self.takes_maps not in (None, maps):
            return False
        try:
            self.task.class_names(names, width)
        except InputError:
            return False
        return True

    def outputs_for(self, classes: Sequence[str]) -> int:
        """The width of a new head."""
        return len(classes)

    def fixed_width(self) -> int | None:
        """The width of a new head, if it is the same for any data."""
        return None

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return an input size, from an image's size, for a network that declares none."""
        return (height, width) if max(height, width) <= MAX_GUESSED_SIDE else (MAX_GUESSED_SIDE, MAX_GUESSED_SIDE)


class LogitWrapping(Wrapping):
    takes_maps = False
    takes_logits = True


class Inference(Part):
    """How images pass through the network. Training sees windows of one size, and `infer` whole images."""

    tiles = False  # whether `infer` takes more passes for a larger image

    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        """Convert whole images to the form that `infer` takes."""
        return conform(images, wanted, crop)

    def one_by_one(self, images: object) -> bool:
        """Whether a user's batch must pass an image at a time."""
        return False

    def window(self, images: Tensor) -> Tensor:
        """Return the training windows of images that `conform` has converted."""
        return images

    def forward(self, net: Net, inputs: Tensor) -> Tensor:
        """One pass over normalised inputs, as in training and in an export."""
        return net(inputs)

    def summary(self, outputs: Tensor, activations: Tensor) -> Outputs:
        """Return outputs and features (from `activations`) in a form small enough to keep for many images."""
        return Outputs(outputs, pooled(activations))

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        """Return the outputs for whole images, in as many passes of `net` as they need."""
        return net(images)

    def infer(self, net: Net, images: Tensor) -> Rows:
        """The results of whole images, on the CPU: by default their outputs."""
        return net(images).cpu()

    def returned(self, predictions: Tensor) -> Any:
        """Convert predictions to the form that `Adaptable.predict` returns."""
        return predictions


class Scoring(Part):
    """Metrics from `stats`, which hold what scoring needs of each labelled image. They may be ragged."""

    def stats(self, results: Any, labels: Any) -> Stats:
        """Return the stats of labelled images. Those of any sample of them can be joined and scored."""
        return {"outputs": results, "labels": labels}

    def score(self, stats: Stats) -> dict[str, float]:
        """Return the named metrics. A task that overrides this needs no `metrics` of its own."""
        return self.task.metrics(self.task.predict(stats["outputs"]), stats["labels"])

    def leading_metric(self, stats: Stats) -> float:
        return float(next(iter(self.score(stats).values())))

    def pooled_score(self, stats: Stats) -> float:
        """Return the score whose change is the gain, if the task's `gain_scale` is pooled."""
        return self.leading_metric(stats)

    def answers(self, results: Any) -> torch.return_types.max | None:
        """Return each image's confidence and class, or None if the task does not give an image one class."""
        return None

    def echoes(self, stats: Stats) -> Tensor:
        """Return a mask of the labels that match the predictions so exactly that they must be copies of them."""
        return torch.zeros(count_of(stats), dtype=torch.bool)

    def per_class(self, stats: Stats) -> dict[int, float]:
        """The leading metric for each class or output that has one."""
        return {}

    def errors_in(self, stats: Stats) -> Tensor:
        return self.task.errors(stats["outputs"], stats["labels"])

    def confusion(self, stats: Stats) -> Counter[tuple[int, int]]:
        """Return the confusion matrix as counts by (true, predicted) class; empty if the task picks no class."""
        return Counter()

    def confidences_in(self, stats: Stats) -> Tensor | None:
        """For each image, the probability that it has no error."""
        return self.task.confidence(self.task.predict(stats["outputs"]))

    def largest_change(self, first: Any, second: Any) -> Tensor:
        """Return, for each image, a bound on how far the errors of two results can differ, whatever its label.

        Nothing is known of the user's own loss, so this default gives only the distance between the results.
        """
        return (first.double() - second.double()).abs().reshape(len(first), -1).sum(1)

    @property
    def is_bounded(self) -> bool:
        """Whether `largest_change` is a true bound."""
        return type(self).largest_change is not Scoring.largest_change


class LabelFree(Part):
    """Label-free measurements on the outputs that `Inference.summary` keeps."""

    def decisions(self, seen: Outputs) -> Decisions | None:
        """Return the class logits in a `summary`, each row with its features; None if the task picks no class."""
        logits = self.task.class_logits(seen.logits)
        if logits is None:
            return None
        features = seen.features.movedim(1, -1).flatten(0, -2)
        return Decisions(logits, features, len(logits) // len(seen.logits))

    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        """Return the mean agreement of predictions on perturbed `images` with `outputs`, which are a `summary`'s."""
        warped = summarise(change(images)).cpu()
        return float(self.task.agreement(self.task.predict(warped), self.task.predict(outputs)).mean())

    def lost_classes(self, before: Tensor, after: Tensor, labels: Tensor) -> list[int]:
        """Return the classes whose detections fell sharply, except those that the first images' `labels` can judge."""
        return []

    def counts(self, outputs: Tensor) -> Tensor | None:
        """N×K: the objects of each class that a `summary` finds in each image; None if the task finds none."""
        return None

    def object_size(self, boxes: Tensor) -> Tensor | None:
        """The median side of the objects in labels or in a `summary`, as a share of the window's; None without any."""
        return None


class Display(Part):
    """Predictions as text, as answers for files and requests, and as pictures."""

    def shares(self, outputs: Tensor) -> Tensor | None:
        """Return each class's share of the predictions in a `summary`, or None if the task has no classes."""
        return None

    def texts(self, predictions: Tensor, classes: Sequence[str]) -> list[str]:
        """Each image's prediction, as a label list would hold it."""
        rows = predictions.reshape(len(predictions), -1).tolist()
        return [";".join(f"{value:.6g}" for value in row) for row in rows]

    def truths(self, labels: Tensor, classes: Sequence[str]) -> list[str]:
        return self.texts(labels, classes)

    def answers(self, results: Any, classes: Sequence[str]) -> Sequence[Answer]:
        predictions = self.task.predict(results)
        confidences = self.task.confidence(predictions)
        by_output = predictions.shape[1:] == (len(classes),)
        answers = []
        for row, text in enumerate(self.texts(predictions, classes)):
            confidence = None if confidences is None else confidences[row].item()
            values = dict(zip(classes, predictions[row].tolist(), strict=True)) if by_output else {}
            answers.append(Answer(text, confidence, predictions[row], values))
        return answers

    def draw(self, image: Tensor, results: Mapping[str, Any], label: Any, classes: Sequence[str]) -> Drawing:
        """Draw one image with `results`, which are keyed by caption. Its `label` may be None."""
        answers = self.texts(self.task.predict(torch.stack(list(results.values()))), classes)
        truth = None if label is None else self.truths(label[None], classes)[0]
        return Drawing({"Image": image}, answers, truth)


class Export(Part):
    """The graph that `export` writes, and the tensors of the server's requests."""

    def exported(self, net: Net, images: Tensor) -> Tensor:
        """Compute `Inference.outputs` as the exported graph does: at any image size, if `tensors` allows that."""
        return self.task.inference.outputs(net, images)

    def export_difference(self, found: Tensor, wanted: Tensor) -> tuple[float, float]:
        """Return the largest difference between two sets of outputs, and the scale to judge it on."""
        return float((found - wanted).abs().max()), max(1.0, float(wanted.abs().max()))

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors(input_shape, "predictions", "FP32", (len(classes),))

    def graph(self) -> Graph:
        return Graph()


class Labelling(Part):
    def disputes(self, first: Any, second: Any, classes: Sequence[str]) -> Disputes:
        raise NotImplementedError

    def write_archive(self, path: Path, images: Images, classes: Sequence[str]) -> None:
        """Write the images to a .zip that a labelling tool can import."""
        raise NotImplementedError


class Annotations(Part):
    """Where labels come from: files, a teacher or a person. Also how they follow a warp of their image."""

    example: ClassVar[tuple[str, str]] = "--labels", "labels.csv"  # the option that gives labels, with a sample value

    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.data.loading import list_images  # predicting on tensors needs no image library

        return list_images(data, request, self.task.codec)

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images after `change`, and their labels moved to match."""
        return change(images), labels

    def pseudo_label(self, result: Any) -> Tensor:
        """Return the pseudo-label for one whole image's result."""
        raise InputError(f"The task '{self.task.name}' cannot turn a teacher's outputs into labels.")

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """Map a pseudo-label to a student model whose class k is this model's class `classes[k]`."""
        return label[classes]

    def label_units(self, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the centre and spread of each output's labels, to standardise them in training; None if unitless."""
        return None

    @property
    def labelling(self) -> Labelling | None:
        """The helper that asks a person only about disputed predictions, or None if the task needs whole labels."""
        return None
