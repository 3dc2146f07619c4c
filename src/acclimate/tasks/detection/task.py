"""A box around each object."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.choosing import Wanted
from acclimate.backbones.detectors import family_of
from acclimate.backbones.detectors.boxes import CLASS, CORNERS, OBJECT, SCORE, Boxes, scale_of, with_corners
from acclimate.backbones.detectors.family import Family
from acclimate.backbones.detectors.own import Decode, Loss, Own
from acclimate.backbones.detectors.probing import probe_detector
from acclimate.backbones.outputs import Outputs, pooled
from acclimate.backbones.parts import Parts
from acclimate.data.labels import Codec
from acclimate.data.preprocessing import Preprocessing, at_own_size
from acclimate.support.errors import InputError
from acclimate.support.readings import settle
from acclimate.support.rows import Stats
from acclimate.tasks import warps
from acclimate.tasks.asking import Labelling
from acclimate.tasks.base import Change, Net, Run, Setup, Task
from acclimate.tasks.detection import matching, precision
from acclimate.tasks.detection.framing import Framing, mirrored, moved
from acclimate.tasks.detection.writing import BACKGROUNDS, BoxAnswer, BoxPredictions
from acclimate.tasks.palette import colour_of
from acclimate.tasks.records import Defaults, Drawing, GainScale, Length, Metric, Need, Tensors

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

BACKGROUND = "__background__"
BATCH, BATCH_PIXELS = 8, 2**20  # the most in a training step
CHECKED_BOXES = 10  # of an export
ESTABLISHED, COVERED = 10, 5  # a class's boxes among all photos, and its objects among the labelled ones
DRIFT = 2  # errors, that small moves of the boxes which both sides find may count for: a false box and a miss


class BoxLabels(Codec):
    blank = math.nan
    names_classes = False  # a detector keeps its head


class Found(NamedTuple):
    """The result of one whole photo."""

    boxes: Tensor
    size: tuple[int, int]


class Detection(Task):
    """Object detection. torchvision's, Hugging Face's and ultralytics' detectors need no arguments.

    For your own, `decode(outputs)` gives a dictionary for each image: `boxes` (M×4, x1 y1 x2 y2 in the pixels of the
    network's input), `labels` and `scores`. `loss(outputs, targets)` gives a scalar for such dictionaries without
    scores, and only methods that train on boxes need it. `threshold` is the score from which a box counts as found.
    """

    name = "detection"
    codec = BoxLabels()
    loss_name = "detection loss"
    unused_classes = BACKGROUNDS
    predictions_type = BoxPredictions
    gain_scale = GainScale(
        "in false boxes and misses a photo",
        labels="labelled photos",
        remedy="Answer the page that `label` writes for this adapter, or draw boxes on its photos from the top.",
    )
    units: ClassVar = {"map_50": Metric("mAP50", share=True), "map": Metric("mAP", share=True)}
    # A photo holds many objects, so few photos go a long way.
    defaults = Defaults(
        net="centernet",
        role="detector",
        length=Length(epochs=6, least=100, share=0.25, batch_size=BATCH),
        from_scratch={"steps": 1500, "batch_size": BATCH, "calibration": 512, "weight_decay": 0.05},
        few_labels={"steps": 60, "batch_size": BATCH, "rate_share": 0.3, "statistics": "stored"},
        augment=True,
        at_once=8,
        drawn=3,
    )

    _framing: Framing  # once a network is attached

    def __init__(self, decode: Decode | None = None, loss: Loss | None = None, threshold: float | None = None) -> None:
        if decode is None and loss is not None:
            raise InputError("A loss goes with your own detector, which also needs its decode.")
        self._decode = decode
        self._loss = loss
        self._threshold = None if threshold is None else _checked(threshold)

    @property
    def offers(self) -> set[Need]:
        return set()

    @property
    def threshold(self) -> float:
        return self._threshold or self._framing.family.threshold

    # Wrapping a network

    def published(self, net: nn.Module) -> dict[str, Any]:
        family = None if self._decode else family_of(net)
        return {} if family is None else family.preprocessing()

    def probe(
        self, net: nn.Module, example: Tensor, features: str | None, parts: Parts | None, wanted: Wanted
    ) -> Backbone:
        if example.ndim != 4 or example.shape[1] not in (1, 3):
            raise InputError(f"Detection takes images N×C×H×W, and the example has {tuple(example.shape)}.")
        if self._decode and not wanted.classes:
            raise InputError("Name your own detector's classes, with classes=[...].")
        family = Own(self._decode, self._loss, len(wanted.classes)) if self._decode else family_of(net)
        if family is None:
            raise InputError(
                f"{type(net).__name__} is no detector from torchvision, Hugging Face or ultralytics. Say how to read "
                "its boxes: Adaptable(net, example=batch, classes=names, task=acclimate.Detection(decode=decode))."
            )
        return probe_detector(net, family, example, features, wanted.any_size and family.multiple is not None)

    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        assert backbone.detector is not None
        assert preprocessing is not None
        if preprocessing.crop:
            raise InputError("A detector sees whole photos, so its preprocessing has no crop.")
        attached = copy.copy(self)
        attached._framing = Framing(backbone.detector, preprocessing)
        size = min(BATCH, max(2, BATCH_PIXELS // math.prod(preprocessing.size)))
        assert self.defaults.length is not None
        from_scratch = {**self.defaults.from_scratch, "batch_size": size}
        attached.defaults = replace(
            self.defaults,
            length=self.defaults.length._replace(batch_size=size),
            few_labels={**self.defaults.few_labels, "batch_size": size},
            from_scratch=from_scratch,
            at_once=size,
        )
        if self._threshold is None:
            settle("threshold", attached.threshold, "declared", backbone.detector.publisher)
        else:
            settle("threshold", self._threshold, "given", "--threshold")
        return Setup(attached, backbone, preprocessing)

    def with_threshold(self, threshold: float) -> "Detection":
        changed = copy.copy(self)
        changed._threshold = _checked(threshold)
        return changed

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if names is not None and len(names) == outputs - 1 and self._framing.family.has_background:
            names = [BACKGROUND, *names]
        return super().class_names(names, outputs)

    # Data

    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.tasks.detection.listing import list_photos

        assert request.wanted is not None
        return list_photos(data, request, getattr(self, "_framing", Framing(Family(), request.wanted)))

    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        return at_own_size(images, wanted)

    def window(self, images: Tensor) -> Tensor:
        return self._framing.resized(images)

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        changed, moves = warps.moves_of(change, images)
        for move in moves:
            labels = moved(labels, move.to(labels))
        return changed, labels

    # Running the network

    def summary(self, outputs: Tensor, activations: Tensor) -> Outputs:
        return Outputs(outputs, pooled(activations))

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        """With the corners in the photos' pixels."""
        return _in_pixels(self._boxes(net, images), images.shape[2:])

    def exported(self, net: Net, images: Tensor) -> Tensor:
        return self.outputs(net, images)

    def export_difference(self, found: Tensor, wanted: Tensor) -> tuple[float, float]:
        """How far each of the best boxes lies from the nearest in the file. Rounding may reorder the rest."""
        pixels = wanted[..., CORNERS].abs().max().clamp(min=1)
        scale = torch.cat([pixels.expand(4), torch.ones(2)])
        distances = ((wanted[:, :CHECKED_BOXES, None] - found[:, None]) / scale).abs().amax(3)
        return float(distances.amin(2).max()), 1.0

    def infer(self, net: Net, images: Tensor) -> list[Found]:
        return [Found(boxes, (images.shape[2], images.shape[3])) for boxes in self._boxes(net, images).cpu()]

    def _boxes(self, net: Net, images: Tensor) -> Tensor:
        boxes = self._framing.detect(net, images)
        return with_corners(boxes, boxes[..., CORNERS].clamp(0, 1)) if self._framing.family.clips else boxes

    def returned(self, predictions: Tensor) -> list[Boxes]:
        each = (rows[rows[:, SCORE] > 0] for rows in predictions)
        return [{"boxes": rows[:, CORNERS], "labels": rows[:, CLASS].long(), "scores": rows[:, SCORE]} for rows in each]

    def _shown(self, result: Found | Tensor) -> Tensor:
        boxes = _boxes_in(result)
        return boxes[boxes[:, SCORE] >= self.threshold]

    # Learning

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise InputError("A detector computes its loss in its own pass. Use Supervised, or passes.loss.")

    def batch_loss(self, run: Run, labels: Tensor, smoothing: float) -> Tensor:
        return run.own_loss(labels)

    def pseudo_label(self, result: Found) -> Tensor:
        return self._shown(result).index_fill(1, torch.tensor([SCORE]), OBJECT)

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """Boxes of other classes are dropped."""
        rows, numbers = (label[:, CLASS, None] == classes).nonzero().T
        return label[rows].index_copy(1, torch.tensor([CLASS]), numbers[:, None].float())

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        """The share of each photo's boxes that the other side has too."""
        counts = self._pairs(first, second)
        return torch.where(counts[:, 1] > 0, counts[:, 0] / counts[:, 1], 1.0)

    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        """The share of all boxes that a mirrored copy has too. Finding nothing is not steady."""
        agreed, total = self._pairs(outputs, mirrored(summarise(images.flip(3)))).sum(0).tolist()
        return agreed / max(total, 1)

    def lost_classes(self, before: Tensor, after: Tensor, labels: Tensor) -> list[int]:
        """The labels can tell if they hold enough of a class, or show most of its old boxes to be false.

        Without any, more must be lost, since a shift can cause twice as many false boxes of a class as true ones.
        """
        old, new = (self.counts(side).sum(0) for side in (before, after))
        lost = []
        for number in ((old >= ESTABLISHED) & (new < old / (2 if len(labels) else 4))).nonzero()[:, 0].tolist():
            objects = [own[(own[:, SCORE] > 0) & (own[:, CLASS] == number)] for own in labels]
            found = [own[own[:, CLASS] == number] for own in map(self._shown, before[: len(labels)])]
            right = sum(len(matching.paired(*pair)[0]) for pair in zip(found, objects, strict=True))
            if sum(map(len, objects)) < COVERED and 2 * right >= sum(map(len, found)):
                lost.append(number)
        return lost

    def _pairs(self, first: Tensor, second: Tensor) -> Tensor:
        """For each photo, the boxes of both sides that are paired, and all of them."""
        sides = zip(map(self._shown, first), map(self._shown, second), strict=True)
        return torch.tensor([[2.0 * len(matching.paired(*pair)[0]), sum(map(len, pair))] for pair in sides]).view(-1, 2)

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """False boxes plus misses."""
        pairs = zip(map(self._shown, outputs), labels, strict=True)
        return torch.tensor([float(matching.errors(found, own.cpu())) for found, own in pairs])

    # Scoring

    def stats(self, results: Any, labels: Any) -> Stats:
        pairs = [(result, own.cpu()) for result, own in zip(results, labels, strict=True)]
        return {
            "errors": self.errors(results, labels),
            "matches": [precision.matches(_boxes_in(result), own) for result, own in pairs],
            "confusions": [matching.confusion(self._shown(result), own) for result, own in pairs],
        }

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return self.score(self.stats(predictions, labels))

    def score(self, stats: Stats) -> dict[str, float]:
        precisions = list(precision.average_precisions(stats["matches"]).values())
        by_threshold = np.mean(precisions, 0) if precisions else np.full(1, math.nan)
        return {"map_50": float(by_threshold[0]), "map": float(by_threshold.mean())}

    def leading_metric(self, stats: Stats) -> float:
        values = self.per_class(stats).values()
        return sum(values) / len(values) if values else math.nan

    def per_class(self, stats: Stats) -> dict[int, float]:
        return {number: float(own[0]) for number, own in precision.average_precisions(stats["matches"], 1).items()}

    def errors_in(self, stats: Stats) -> Tensor:
        return stats["errors"]

    def confusion(self, stats: Stats) -> Counter[tuple[int, int]]:
        return sum(stats["confusions"], Counter())

    def confidences_in(self, stats: Stats) -> None:
        """A photo has no one answer to be sure of."""

    def largest_change(self, first: list[Found], second: list[Found]) -> Tensor:
        """Each disputed box is an error of one side. What the others count for is limited to DRIFT."""
        bounds = []
        for old, new in zip(map(self._shown, first), map(self._shown, second), strict=True):
            disputed = sum(map(len, matching.unpaired(old, new)))
            drifts = disputed < len(old) + len(new) and not torch.equal(old, new)
            bounds.append(float(disputed + DRIFT * drifts))
        return torch.tensor(bounds)

    @property
    def labelling(self) -> Labelling:
        from acclimate.tasks.detection.labelling import BoxLabelling

        return BoxLabelling(self._shown)

    # Showing

    def counts(self, outputs: Tensor) -> Tensor:
        shown = (outputs[..., SCORE] >= self.threshold).float()
        return shown.new_zeros(len(outputs), self._framing.family.width).scatter_add(
            1, outputs[..., CLASS].long(), shown
        )

    def object_size(self, boxes: Tensor) -> Tensor | None:
        corners = boxes[boxes[..., SCORE] >= self.threshold][:, CORNERS]
        return (corners[:, 2:] - corners[:, :2]).prod(1).sqrt().median() if len(corners) else None

    def shares(self, outputs: Tensor) -> Tensor:
        counts = self.counts(outputs).sum(0)
        return counts / counts.sum().clamp(min=1)

    def answers(self, results: list[Found], classes: Sequence[str]) -> list[BoxAnswer]:
        """Each is labelled with its commonest class, and has the mean score of its boxes."""
        answers = []
        for result in results:
            shown = self._shown(result)
            label = classes[int(shown[:, CLASS].mode().values)] if len(shown) else ""
            confidence = float(shown[:, SCORE].mean()) if len(shown) else None
            about: dict[str, Any] = {"size": result.size, "classes": classes, "threshold": self.threshold}
            answers.append(BoxAnswer(label, confidence, _in_pixels(*result), is_class=bool(len(shown)), **about))
        return answers

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors((input_shape[0], -1, -1), "boxes", "FP32", (-1, 6))

    def draw(self, image: Tensor, results: Mapping[str, Any], label: Tensor | None, classes: Sequence[str]) -> Drawing:
        from acclimate.tasks.detection.drawing import overlays

        boxes = {caption: self._shown(result) for caption, result in results.items()}
        if label is not None:
            boxes["True"] = label[label[:, SCORE] > 0].cpu()
        present = {int(number) for own in boxes.values() for number in own[:, CLASS]}
        return Drawing(overlays(image, boxes), classes=[classes[number] for number in sorted(present)])

    def legend(self, classes: Sequence[str]) -> dict[str, str]:
        return {name: colour_of(position) for position, name in enumerate(classes)}


def _checked(threshold: float) -> float:
    if not 0 < threshold < 1:
        raise InputError(f"The threshold is a score between 0 and 1, not {threshold}.")
    return threshold


def _boxes_in(result: Found | Tensor) -> Tensor:
    """Of a whole photo, or of a window."""
    return result.boxes if isinstance(result, Found) else result.cpu()


def _in_pixels(boxes: Tensor, size: Sequence[int]) -> Tensor:
    return with_corners(boxes, boxes[..., CORNERS] * scale_of(boxes, *size))
