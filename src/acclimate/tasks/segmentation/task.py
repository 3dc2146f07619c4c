"""One class a pixel."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.outputs import Outputs
from acclimate.data.labels import Codec
from acclimate.data.preprocessing import Preprocessing, at_own_size
from acclimate.support.errors import InputError
from acclimate.support.rows import Stats
from acclimate.tasks import warps
from acclimate.tasks.base import Change, Net, Setup, Task, check_several
from acclimate.tasks.classification import Binary
from acclimate.tasks.records import Defaults, Drawing, GainScale, Length, Metric, Need, Tensors, entropy
from acclimate.tasks.segmentation import drawing, overlap
from acclimate.tasks.segmentation.tiling import Canvas
from acclimate.tasks.segmentation.windows import VOID, on_grid
from acclimate.tasks.segmentation.writing import MaskAnswer, MaskPredictions

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

MAX_GUESSED_WINDOW = 512


class Masks(Codec):
    blank = VOID
    holds_classes = True


class Mask(NamedTuple):
    """The result of one whole image."""

    classes: Tensor  # H×W uint8
    confidence: float  # the mean over its pixels


class Segmentation(Task):
    """Logits N×K×H×W, or one a pixel for two classes. Masks are N×H×W, with 255 for void."""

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
    # An image makes a thousand decisions, though far from independent ones, so few images go a long way.
    defaults = Defaults(
        net="unet",
        role="segmenter",
        length=Length(epochs=3, least=100, share=0.25, batch_size=8),
        from_scratch={"steps": 600, "calibration": 512},
        few_labels={"steps": 100, "batch_size": 8, "rate_share": 1.0, "statistics": "batch"},
        augment=True,
        at_once=1,
        drawn=3,
    )

    _canvas: Canvas  # once a network is attached

    @property
    def offers(self) -> set[Need]:
        return {"choices", "uncertainty"}

    @torch.no_grad()
    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        if not backbone.maps:
            raise InputError("The task 'segmentation' needs maps N×K×H×W, and the network gives a row an image.")
        if example.ndim != 4:
            raise InputError(f"Segmentation takes images N×C×H×W, and the example has {tuple(example.shape)}.")
        preprocessing = preprocessing and preprocessing.model_copy(update={"crop": None, "order": "crop"})
        whole = preprocessing if preprocessing and not preprocessing.tile else None
        attached = copy.copy(self)
        attached._canvas = Canvas.of(net, example, whole)
        return Setup(attached, replace(backbone, flat_features=False), preprocessing)

    def class_names(self, names: Sequence[str] | None, outputs: int) -> tuple[str, ...]:
        if outputs > VOID:
            raise InputError(f"Segmentation takes at most {VOID} classes, and the network has {outputs}.")
        return Binary().class_names(names, 1) if outputs == 1 else super().class_names(names, outputs)

    def outputs_for(self, classes: Sequence[str]) -> int:
        check_several(classes)
        return len(classes)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Only the window, and one that any encoder can halve five times."""
        high, wide = (min(MAX_GUESSED_WINDOW, 32 * math.ceil(side / 32)) for side in (height, width))
        return high, wide

    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.tasks.segmentation.listing import list_pairs

        sized = getattr(self, "_canvas", request.wanted)
        assert sized is not None
        return list_pairs(data, request, sized.size)

    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        return at_own_size(images, wanted)

    def window(self, images: Tensor) -> Tensor:
        return self._canvas.window(images)

    def forward(self, net: Net, inputs: Tensor) -> Tensor:
        return self._canvas.run(net, inputs)

    def summary(self, outputs: Tensor, activations: Tensor) -> Outputs:
        """Both on a grid, without the padding. Where the activations are no maps, the logits stand in."""
        if activations.ndim != 4 or activations is outputs:
            return Outputs(on_grid(outputs), on_grid(outputs))
        sides = zip(activations.shape[2:], outputs.shape[2:], self._canvas.padded(*outputs.shape[2:]), strict=True)
        high, wide = (math.ceil(own * side / padded) for own, side, padded in sides)
        return Outputs(on_grid(outputs), on_grid(activations[:, :, :high, :wide]))

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        whole = None
        for rows, columns, outputs in self._canvas.pieces(net, images):
            if whole is None:
                whole = outputs.new_empty(*outputs.shape[:2], *images.shape[2:])
            whole[:, :, rows, columns] = outputs
        assert whole is not None
        return whole

    def exported(self, net: Net, images: Tensor) -> Tensor:
        return self._canvas.in_one_pass(net, images)

    def infer(self, net: Net, images: Tensor) -> list[Mask]:
        """No image's logits are held all at once."""
        classes = torch.empty(len(images), *images.shape[2:], dtype=torch.uint8)
        sums = torch.zeros(len(images), dtype=torch.float64)
        for rows, columns, outputs in self._canvas.pieces(net, images):
            probabilities, answers = self.predict(outputs).max(1)
            classes[:, rows, columns] = answers.cpu()
            sums += probabilities.sum((1, 2)).cpu()
        return list(map(Mask, classes, (sums / classes[0].numel()).tolist()))

    def maps(self, outputs: Tensor) -> Tensor:
        return Binary().class_logits(outputs)

    def class_logits(self, outputs: Tensor) -> Tensor:
        return self.maps(outputs).movedim(1, -1).flatten(0, -2)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy, with each class of the batch weighted by one over the root of its pixels.

        Mean IoU counts every class alike, and under equal weights the road and the sky would drown out the rest.
        """
        logits = self.maps(outputs)
        labels = labels.long()
        pixels = labels.flatten().bincount(minlength=VOID + 1)[: logits.shape[1]].float()
        weights = pixels.clamp(min=1).rsqrt()
        total = F.cross_entropy(logits, labels, weights, ignore_index=VOID, reduction="sum")
        return total / (weights @ pixels).clamp(min=1e-12)

    def pseudo_label(self, result: Mask) -> Tensor:
        return result.classes

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """Other classes become void."""
        table = torch.full((VOID + 1,), VOID).index_copy(0, classes, torch.arange(len(classes)))
        return table.byte()[label.long()]

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return warps.together(change, images, labels, VOID)

    def predict(self, outputs: Tensor) -> Tensor:
        return self.maps(outputs).softmax(1)

    def uncertainty(self, outputs: Tensor) -> Tensor:
        return entropy(self.maps(outputs).movedim(1, -1)).mean((1, 2))

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        return (first.argmax(1) == second.argmax(1)).float().mean((1, 2))

    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        warped, moved = self.warped(change, images, self.maps(outputs).argmax(1).to(images.device))
        return 1 - float(self.errors(summarise(warped), moved).mean())

    def errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The share of each image's pixels that are wrong."""
        known = labels != VOID
        wrong = known & (self.maps(outputs).argmax(1) != labels)
        return wrong.sum((1, 2)) / known.sum((1, 2)).clamp(min=1)

    def metrics(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        return self.score({"confusions": list(map(overlap.confusion, predictions.argmax(1), labels))})

    def stats(self, results: list[Mask] | list[Tensor], labels: list[Tensor]) -> Stats:
        """A teacher's pseudo-labels can be scored too."""
        masks = (result.classes if isinstance(result, Mask) else result for result in results)
        return {"confusions": list(map(overlap.confusion, masks, labels))}

    def confusion(self, stats: Stats) -> Counter[tuple[int, int]]:
        total: Counter[tuple[int, int]] = Counter()
        for confusion in stats["confusions"]:
            total.update(confusion)
        return total

    def score(self, stats: Stats) -> dict[str, float]:
        confusion = self.confusion(stats)
        return {"mean_iou": overlap.mean_iou(confusion), "pixel_accuracy": overlap.accuracy(confusion)}

    def per_class(self, stats: Stats) -> dict[int, float]:
        return overlap.ious(self.confusion(stats))

    def errors_in(self, stats: Stats) -> Tensor:
        return (1 - torch.tensor(list(map(overlap.accuracy, stats["confusions"])), dtype=torch.float64)).nan_to_num()

    def confidences_in(self, stats: Stats) -> None:
        """Next to no mask is without an error."""

    def largest_change(self, first: list[Mask], second: list[Mask]) -> Tensor:
        pairs = zip(first, second, strict=True)
        return torch.stack([(old.classes != new.classes).float().mean() for old, new in pairs])

    def confidence(self, predictions: Tensor) -> Tensor:
        return predictions.amax(1).mean((1, 2))

    def shares(self, outputs: Tensor) -> Tensor:
        return Binary().shares(self.class_logits(outputs))

    def answers(self, results: list[Mask], classes: Sequence[str]) -> list[MaskAnswer]:
        """Each is labelled with its commonest class."""
        return [
            MaskAnswer(classes[int(mask.flatten().bincount().argmax())], confidence, mask, is_class=True)
            for mask, confidence in results
        ]

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors((input_shape[0], -1, -1), "mask", "UINT8", (-1, -1))

    def draw(self, image: Tensor, results: Mapping[str, Mask], label: Tensor | None, classes: Sequence[str]) -> Drawing:
        masks = {caption: mask.classes for caption, mask in results.items()}
        if label is not None:
            masks["True"] = label
        return Drawing(drawing.overlays(image, masks))

    def legend(self, classes: Sequence[str]) -> dict[str, str]:
        return drawing.colours(classes)
