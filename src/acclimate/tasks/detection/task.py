"""The object detection task."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import SCORE
from acclimate.backbones.detectors.own import Decode, Loss
from acclimate.data.labels import Codec
from acclimate.support.errors import InputError
from acclimate.tasks.base import Run, Task
from acclimate.tasks.detection import matching, parts
from acclimate.tasks.detection.framing import Framing
from acclimate.tasks.detection.parts import BATCH, Found
from acclimate.tasks.detection.writing import BACKGROUNDS, BoxPredictions
from acclimate.tasks.parts import named
from acclimate.tasks.records import Defaults, GainScale, Length, Metric, Need

BACKGROUND = "__background__"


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
        doubt_teacher=True,
        at_once=8,
        drawn=3,
    )

    framing: Framing  # once a network is attached

    wrapping = named(parts.BoxWrapping)
    inference = named(parts.BoxInference)
    scoring = named(parts.BoxScoring)
    label_free = named(parts.BoxLabelFree)
    display = named(parts.BoxDisplay)
    export = named(parts.BoxExport)
    annotations = named(parts.BoxAnnotations)

    def __init__(self, decode: Decode | None = None, loss: Loss | None = None, threshold: float | None = None) -> None:
        if decode is None and loss is not None:
            raise InputError("A loss goes with your own detector, which also needs its decode.")
        self.decode = decode
        self.own_loss = loss
        self.given_threshold = None if threshold is None else parts.checked_threshold(threshold)

    @property
    def offers(self) -> set[Need]:
        return set()

    @property
    def threshold(self) -> float:
        return self.given_threshold or self.framing.family.threshold

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if names is not None and len(names) == outputs - 1 and self.framing.family.has_background:
            names = [BACKGROUND, *names]
        return super().class_names(names, outputs)

    def shown(self, result: Found | Tensor) -> Tensor:
        boxes = parts.boxes_in(result)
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
