"""The object detection task."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.detectors import family_of
from acclimate.backbones.detectors.boxes import CLASS, CORNERS, OBJECT, SCORE, Boxes, scale_of, with_corners
from acclimate.backbones.detectors.family import Family
from acclimate.backbones.detectors.own import Decode, Loss, Own
from acclimate.backbones.detectors.probing import probe_detector
from acclimate.backbones.output_choice import Wanted
from acclimate.backbones.parts import Parts
from acclimate.data.labels import Codec
from acclimate.data.preprocessing import Preprocessing, at_own_size
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.support.readings import Reading, settle
from acclimate.support.rows import Stats
from acclimate.tasks import drawing, parts, warps
from acclimate.tasks.base import Run, Task
from acclimate.tasks.detection import matching, precision
from acclimate.tasks.detection.framing import Framing, mirrored, moved
from acclimate.tasks.detection.writing import BACKGROUNDS, BoxAnswer, BoxPredictions
from acclimate.tasks.parts import Change, Net, Setup, named
from acclimate.tasks.records import Defaults, Drawing, GainScale, Graph, Length, Metric, Tensors

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

BATCH, BATCH_PIXELS = 8, 2**20  # the most photos, and the most pixels, in a training step
CHECKED_BOXES = 10  # the top boxes that are compared to check an export
ESTABLISHED = 10  # the fewest detections of a class for `lost_classes` to check it
COVERED = 5  # the labelled objects of a class from which `lost_classes` leaves it to the labels
DRIFT = 2  # the most errors that small moves of matched boxes may count for: a false box and a miss


class Detections(NamedTuple):
    """The result of one whole photo."""

    boxes: Tensor
    size: tuple[int, int]


class BoxWrapping(parts.Wrapping):
    def published(self, net: nn.Module) -> dict[str, Any]:
        family = None if self.task.decode else family_of(net)
        return {} if family is None else family.preprocessing()

    def probe(
        self, net: nn.Module, example: Tensor, features: str | None, parts: Parts | None, wanted: Wanted
    ) -> Backbone:
        if example.ndim != 4 or example.shape[1] not in (1, 3):
            raise InputError(f"Detection takes images N×C×H×W, and the example has {tuple(example.shape)}.")
        if self.task.decode and not wanted.classes:
            raise InputError("Name your own detector's classes, with classes=[...].")
        family = Own(self.task.decode, self.task.own_loss, len(wanted.classes)) if self.task.decode else family_of(net)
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
        attached = copy.copy(self.task)
        attached.framing = Framing(backbone.detector, preprocessing)
        size = min(BATCH, max(2, BATCH_PIXELS // math.prod(preprocessing.size)))
        attached.defaults = replace(
            self.task.defaults,
            length=self.task.defaults.length._replace(batch_size=size),
            few_labels={**self.task.defaults.few_labels, "batch_size": size},
            from_scratch={**self.task.defaults.from_scratch, "batch_size": size},
            at_once=size,
        )
        if self.task.given_threshold is None:
            settle("threshold", attached.threshold, "declared", backbone.detector.publisher)
        else:
            settle("threshold", self.task.given_threshold, "given", "--threshold")
        return attached, backbone, preprocessing

    def with_threshold(self, given: float | None, earlier: Mapping[str, Reading]) -> Any:
        changed = copy.copy(self.task)
        if given is not None:
            changed.given_threshold = _checked_threshold(given)
        elif changed.given_threshold is None and (kept := earlier.get("threshold")) and kept.origin == "given":
            changed.given_threshold = _checked_threshold(kept.value)
        return changed

    def declared_classes(self) -> Sequence[str]:
        return self.task.framing.family.classes


class BoxInference(parts.Inference):
    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        return at_own_size(images, wanted)

    def one_by_one(self, images: object) -> bool:
        return isinstance(images, list | tuple)  # of any sizes

    def window(self, images: Tensor) -> Tensor:
        return self.task.framing.resized(images)

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        """Return the boxes of whole photos, with the corners in pixels."""
        return _in_pixels(self._boxes(net, images), images.shape[2:])

    def infer(self, net: Net, images: Tensor) -> list[Detections]:
        each = self._boxes(net, images).cpu()
        if each.shape[1] >= self.task.framing.family.most and (each[:, -1, SCORE] >= self.task.threshold).any():
            _note_limit(each.shape[1])
        return [Detections(boxes, (images.shape[2], images.shape[3])) for boxes in each]

    def _boxes(self, net: Net, images: Tensor) -> Tensor:
        boxes = self.task.framing.detect(net, images)
        return with_corners(boxes, boxes[..., CORNERS].clamp(0, 1)) if self.task.framing.family.clips else boxes

    def returned(self, predictions: Tensor) -> list[Boxes]:
        each = (rows[rows[:, SCORE] > 0] for rows in predictions)
        return [{"boxes": rows[:, CORNERS], "labels": rows[:, CLASS].long(), "scores": rows[:, SCORE]} for rows in each]


@cache
def _note_limit(most: int) -> None:
    progress.note(f"Note: the detector gives {most:,} boxes per photo at most, and some photos reach that limit.")


class BoxScoring(parts.Scoring):
    def stats(self, results: Any, labels: Any) -> Stats:
        pairs = [(result, own.cpu()) for result, own in zip(results, labels, strict=True)]
        return {
            "errors": self.task.errors(results, labels),
            "matches": [precision.matches(_boxes_in(result), own) for result, own in pairs],
            "confusions": [matching.confusion(self.task.shown(result), own) for result, own in pairs],
            "echoes": torch.tensor([_echoes(result, own) for result, own in pairs], dtype=torch.bool),
        }

    def echoes(self, stats: Stats) -> Tensor:
        return stats["echoes"]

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
        """Return None: a photo has no single confidence."""

    def largest_change(self, first: list[Detections], second: list[Detections]) -> Tensor:
        """Bound each photo's change in errors: one per unmatched box, plus DRIFT if matched boxes may have moved."""
        bounds = []
        for old, new in zip(map(self.task.shown, first), map(self.task.shown, second), strict=True):
            disputed = sum(map(len, matching.unpaired(old, new)))
            drifts = disputed < len(old) + len(new) and not torch.equal(old, new)
            bounds.append(float(disputed + DRIFT * drifts))
        return torch.tensor(bounds)


class BoxLabelFree(parts.LabelFree):
    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        """Return the share of boxes that match between the photos and their mirror images; 0 if there are none."""
        agreed, total = self.task.pairs(outputs, mirrored(summarise(images.flip(3)))).sum(0).tolist()
        return agreed / max(total, 1)

    def lost_classes(self, before: Tensor, after: Tensor, labels: Tensor) -> list[int]:
        """Return the classes whose detections fell by over half, or by over three quarters if there are no labels.

        A class is left out if the labels hold enough of its objects, or show most of its old boxes to be false. The
        limit is laxer without labels, since a shift can cause twice as many false boxes of a class as true ones.
        """
        old, new = (self.counts(side).sum(0) for side in (before, after))
        lost = []
        for number in ((old >= ESTABLISHED) & (new < old / (2 if len(labels) else 4))).nonzero()[:, 0].tolist():
            objects = [own[(own[:, SCORE] > 0) & (own[:, CLASS] == number)] for own in labels]
            found = [own[own[:, CLASS] == number] for own in map(self.task.shown, before[: len(labels)])]
            right = sum(len(matching.paired(*pair)[0]) for pair in zip(found, objects, strict=True))
            if sum(map(len, objects)) < COVERED and 2 * right >= sum(map(len, found)):
                lost.append(number)
        return lost

    def counts(self, outputs: Tensor) -> Tensor:
        shown = (outputs[..., SCORE] >= self.task.threshold).float()
        none = shown.new_zeros(len(outputs), self.task.framing.family.width)
        return none.scatter_add(1, outputs[..., CLASS].long(), shown)

    def object_size(self, boxes: Tensor) -> Tensor | None:
        corners = boxes[boxes[..., SCORE] >= self.task.threshold][:, CORNERS]
        return (corners[:, 2:] - corners[:, :2]).prod(1).sqrt().median() if len(corners) else None


class BoxDisplay(parts.Display):
    def shares(self, outputs: Tensor) -> Tensor:
        counts = self.task.label_free.counts(outputs).sum(0)
        return counts / counts.sum().clamp(min=1)

    def answers(self, results: list[Detections], classes: Sequence[str]) -> list[BoxAnswer]:
        """Return each photo's boxes as an answer, with their most frequent class and their mean score."""
        answers = []
        for result in results:
            shown = self.task.shown(result)
            label = classes[int(shown[:, CLASS].mode().values)] if len(shown) else ""
            confidence = float(shown[:, SCORE].mean()) if len(shown) else None
            about: dict[str, Any] = {"size": result.size, "classes": classes, "threshold": self.task.threshold}
            answers.append(BoxAnswer(label, confidence, _in_pixels(*result), is_class=bool(len(shown)), **about))
        return answers

    def draw(self, image: Tensor, results: Mapping[str, Any], label: Tensor | None, classes: Sequence[str]) -> Drawing:
        boxes = {caption: self.task.shown(result) for caption, result in results.items()}
        if label is not None:
            boxes["True"] = label[label[:, SCORE] > 0].cpu()
        present = {int(number) for own in boxes.values() for number in own[:, CLASS]}
        legend = {classes[number]: drawing.colour_of(number) for number in sorted(present)}
        return Drawing(drawing.overlays(image, boxes, drawing.with_boxes), legend=legend)


class BoxExport(parts.Export):
    def export_difference(self, found: Tensor, wanted: Tensor) -> tuple[float, float]:
        """Return the largest distance from a top box to its nearest exported box. Rounding may reorder the rest."""
        pixels = wanted[..., CORNERS].abs().max().clamp(min=1)
        scale = torch.cat([pixels.expand(4), torch.ones(2)])
        distances = ((wanted[:, :CHECKED_BOXES, None] - found[:, None]) / scale).abs().amax(3)
        return float(distances.amin(2).max()), 1.0

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors((input_shape[0], -1, -1), "boxes", "FP32", (-1, 6))

    def graph(self) -> Graph:
        family = self.task.framing.family
        return Graph("boxes", family.batches, family.needs_tracing, may_fix_size=False)


class BoxAnnotations(parts.Annotations):
    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.tasks.detection.listing import list_photos

        assert request.wanted is not None
        return list_photos(data, request, getattr(self.task, "framing", Framing(Family(), request.wanted)))

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return warps.together(change, images, labels, moved)

    def pseudo_label(self, result: Detections) -> Tensor:
        return self.task.shown(result).index_fill(1, torch.tensor([SCORE]), OBJECT)

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """Map a pseudo-label's classes to indices into `classes`. Boxes of other classes are dropped."""
        rows, numbers = (label[:, CLASS, None] == classes).nonzero().T
        return label[rows].index_copy(1, torch.tensor([CLASS]), numbers[:, None].float())

    @property
    def labelling(self) -> parts.Labelling:
        from acclimate.tasks.detection.labelling import BoxLabelling

        return BoxLabelling(self.task)


class BoxLabels(Codec):
    blank = math.nan
    names_classes = False  # a detector keeps its head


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
    offers = frozenset()
    predictions_type = BoxPredictions
    gain_scale = GainScale(
        "errors per photo",
        of_metric=False,
        labels="labelled photos",
        remedy="Answer the page that `label` writes for this adapter, or draw boxes on its photos from the top.",
    )
    units: ClassVar = {"map_50": Metric("mAP50", share=True), "map": Metric("mAP", share=True)}
    # A photo holds many objects, so few photos are needed.
    defaults = Defaults(
        net="centernet",
        role="detector",
        length=Length(epochs=6, least=100, share=0.25, batch_size=BATCH),
        from_scratch={"steps": 1500, "batch_size": BATCH, "calibration": 512, "weight_decay": 0.05},
        few_labels={"steps": 60, "batch_size": BATCH, "rate_share": 0.3, "statistics": "stored"},
        augment=True,
        augment_source=True,  # or it memorises where the objects lie
        sample=(512, 192),
        warped=(256, 24),
        rehearse=False,  # new statistics or matching do as well, in a fraction of the time
        doubt_teacher=True,
        at_once=8,
        drawn=3,
    )

    framing: Framing  # once a network is attached

    wrapping = named(BoxWrapping)
    inference = named(BoxInference)
    scoring = named(BoxScoring)
    label_free = named(BoxLabelFree)
    display = named(BoxDisplay)
    export = named(BoxExport)
    annotations = named(BoxAnnotations)

    def __init__(self, decode: Decode | None = None, loss: Loss | None = None, threshold: float | None = None) -> None:
        if decode is None and loss is not None:
            raise InputError("A loss goes with your own detector, which also needs its decode.")
        self.decode = decode
        self.own_loss = loss
        self.given_threshold = None if threshold is None else _checked_threshold(threshold)

    @property
    def threshold(self) -> float:
        return self.given_threshold or self.framing.family.threshold

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if names is not None and len(names) == outputs - 1 and self.framing.family.has_background:
            names = [BACKGROUNDS[0], *names]
        return super().class_names(names, outputs)

    def shown(self, result: Detections | Tensor) -> Tensor:
        """Return the boxes whose score reaches the threshold."""
        boxes = _boxes_in(result)
        return boxes[boxes[:, SCORE] >= self.threshold]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        raise InputError("A detector computes its loss in its own pass. Use Supervised, or passes.loss.")

    def batch_loss(self, run: Run, labels: Tensor, smoothing: float) -> Tensor:
        return run.own_loss(labels)

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the share of each photo's boxes that match between the two results; 1 if neither has any."""
        counts = self.pairs(first, second)
        return torch.where(counts[:, 1] > 0, counts[:, 0] / counts[:, 1], 1.0)

    def pairs(self, first: Tensor, second: Tensor) -> Tensor:
        """Return N×2 counts over both results: each photo's matched boxes, and all its boxes."""
        sides = zip(map(self.shown, first), map(self.shown, second), strict=True)
        return torch.tensor([[2.0 * len(matching.paired(*pair)[0]), sum(map(len, pair))] for pair in sides]).view(-1, 2)

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each photo's number of false positives plus missed objects."""
        pairs = zip(map(self.shown, outputs), labels, strict=True)
        return torch.tensor([float(matching.errors(found, own.cpu())) for found, own in pairs])

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return self.scoring.score(self.scoring.stats(predictions, labels))


def _checked_threshold(threshold: float) -> float:
    if not 0 < threshold < 1:
        raise InputError(f"The threshold is a score between 0 and 1, not {threshold}.")
    return threshold


def _boxes_in(result: Detections | Tensor) -> Tensor:
    """Return the M×6 boxes of a whole photo's result, or of a window's."""
    return result.boxes if isinstance(result, Detections) else result.cpu()


def _echoes(result: Detections | Tensor, labels: Tensor) -> bool:
    """Whether the labels are copied predictions: all match a box to 0.01 pixels, and not all lie on whole pixels."""
    objects = labels[labels[:, SCORE] > 0]
    if not isinstance(result, Detections) or not len(objects) or not len(result.boxes):
        return False
    drawn, found = (_in_pixels(boxes, result.size)[:, CORNERS] for boxes in (objects, result.boxes))
    same = (drawn[:, None] - found).abs().amax(2).amin(1) < 0.01
    return bool(same.all() and ((drawn - drawn.round()).abs() > 0.01).any())


def _in_pixels(boxes: Tensor, size: Sequence[int]) -> Tensor:
    return with_corners(boxes, boxes[..., CORNERS] * scale_of(boxes, *size))
