"""The semantic segmentation task: one class per pixel."""

from collections.abc import Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.labels import Codec
from acclimate.support.errors import InputError
from acclimate.tasks.base import Task
from acclimate.tasks.classification import Binary
from acclimate.tasks.parts import named
from acclimate.tasks.records import Defaults, GainScale, Length, Metric, Need, entropy
from acclimate.tasks.segmentation import overlap, parts
from acclimate.tasks.segmentation.tiling import Canvas
from acclimate.tasks.segmentation.windows import VOID
from acclimate.tasks.segmentation.writing import MaskPredictions


class Masks(Codec):
    blank = VOID
    holds_classes = True


class Segmentation(Task):
    """Logits are N×K×H×W, or N×1×H×W for two classes. Masks are N×H×W, with 255 for void."""

    name = "segmentation"
    codec = Masks()
    loss_name = "cross-entropy"
    predictions_type = MaskPredictions
    gain_scale = GainScale(
        "points",
        limit=1.0,
        pooled=True,
        labels="masks",
        remedy="Draw masks for the images that `label` lists for this adapter, from the top, and give --masks DIR.",
    )
    units: ClassVar = {
        "mean_iou": Metric("Mean IoU", share=True),
        "pixel_accuracy": Metric("Pixel accuracy", share=True),
    }
    # Each image gives about a thousand pixel predictions, though correlated ones, so few images are needed.
    defaults = Defaults(
        net="unet",
        role="segmenter",
        length=Length(epochs=3, least=100, share=0.25, batch_size=8),
        from_scratch={"steps": 600, "calibration": 512},
        few_labels={"steps": 100, "batch_size": 8, "rate_share": 1.0, "statistics": "batch"},
        augment=True,
        sample=(512, 192),
        warped=(256, 24),
        doubt_teacher=True,
        at_once=1,
        drawn=3,
    )

    canvas: Canvas  # once a network is attached

    wrapping = named(parts.MaskWrapping)
    inference = named(parts.MaskInference)
    scoring = named(parts.MaskScoring)
    label_free = named(parts.MaskLabelFree)
    display = named(parts.MaskDisplay)
    export = named(parts.MaskExport)
    annotations = named(parts.MaskAnnotations)

    @property
    def offers(self) -> set[Need]:
        return {"choices", "uncertainty"}

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs > VOID:
            raise InputError(f"Segmentation takes at most {VOID} classes, and the network has {outputs}.")
        return Binary().class_names(names, 1) if outputs == 1 else super().class_names(names, outputs)

    def maps(self, outputs: Tensor) -> Tensor:
        return Binary().class_logits(outputs)

    def class_logits(self, outputs: Tensor) -> Tensor:
        return self.maps(outputs).movedim(1, -1).flatten(0, -2)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy, with each class weighted by 1/√(its pixel count in the batch).

        Mean IoU counts every class alike, and under equal weights the road and the sky would drown out the rest.
        """
        logits = self.maps(outputs)
        labels = labels.long()
        pixels = logits.new_zeros(VOID + 1).index_add(0, labels.flatten(), logits.new_ones(labels.numel()))[
            : logits.shape[1]
        ]
        weights = pixels.clamp(min=1).rsqrt()
        total = F.cross_entropy(logits, labels, weights, ignore_index=VOID, reduction="sum")
        return total / (weights @ pixels).clamp(min=1e-12)

    def predict(self, outputs: Tensor) -> Tensor:
        return self.maps(outputs).softmax(1)

    def uncertainty(self, outputs: Tensor) -> Tensor:
        return entropy(self.maps(outputs).movedim(1, -1)).mean((1, 2))

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        return (first.argmax(1) == second.argmax(1)).float().mean((1, 2))

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The share of each image's pixels that are wrong."""
        known = labels != VOID
        wrong = known & (self.maps(outputs).argmax(1) != labels)
        return wrong.sum((1, 2)) / known.sum((1, 2)).clamp(min=1)

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return self.scoring.score({"confusions": list(map(overlap.confusion, predictions.argmax(1), labels))})

    def confidence(self, predictions: Tensor) -> Tensor:
        return predictions.amax(1).mean((1, 2))
