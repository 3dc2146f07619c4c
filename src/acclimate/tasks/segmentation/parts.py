"""The parts of the task `segmentation`."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.outputs import Outputs
from acclimate.data.preprocessing import Preprocessing, at_own_size
from acclimate.support.errors import InputError
from acclimate.support.rows import Stats
from acclimate.tasks import warps
from acclimate.tasks.classification import Binary
from acclimate.tasks.palette import colour_of
from acclimate.tasks.parts import (
    Annotations,
    Change,
    Display,
    Export,
    Inference,
    LabelFree,
    Net,
    Scoring,
    Setup,
    Wrapping,
    check_several,
)
from acclimate.tasks.records import Drawing, Tensors
from acclimate.tasks.segmentation import drawing, overlap
from acclimate.tasks.segmentation.tiling import Canvas
from acclimate.tasks.segmentation.windows import VOID, on_grid
from acclimate.tasks.segmentation.writing import MaskAnswer

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

MAX_GUESSED_WINDOW = 512


class Mask(NamedTuple):
    """The result of one whole image."""

    classes: Tensor  # H×W uint8
    confidence: float  # the mean over its pixels


class MaskWrapping(Wrapping):
    @torch.no_grad()
    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        if not backbone.maps:
            raise InputError("The task 'segmentation' needs maps N×K×H×W, and the network gives a row an image.")
        if example.ndim != 4:
            raise InputError(f"Segmentation takes images N×C×H×W, and the example has {tuple(example.shape)}.")
        preprocessing = preprocessing and preprocessing.model_copy(update={"crop": None, "order": "crop"})
        whole = preprocessing if preprocessing and not preprocessing.tile else None
        attached = copy.copy(self.task)
        attached.canvas = Canvas.of(net, example, whole)
        return Setup(attached, replace(backbone, flat_features=False), preprocessing)

    def outputs_for(self, classes: Sequence[str]) -> int:
        check_several(classes)
        return len(classes)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the training window's size: multiples of 32, so that an encoder can halve it five times."""
        high, wide = (min(MAX_GUESSED_WINDOW, 32 * math.ceil(side / 32)) for side in (height, width))
        return high, wide


class MaskInference(Inference):
    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        return at_own_size(images, wanted)

    def window(self, images: Tensor) -> Tensor:
        return self.task.canvas.window(images)

    def forward(self, net: Net, inputs: Tensor) -> Tensor:
        return self.task.canvas.run(net, inputs)

    def summary(self, outputs: Tensor, activations: Tensor) -> Outputs:
        """Sample logits and features on a grid, without padding. Logits replace activations that are not maps."""
        if activations.ndim != 4 or activations is outputs:
            return Outputs(on_grid(outputs), on_grid(outputs))
        sides = zip(activations.shape[2:], outputs.shape[2:], self.task.canvas.padded(*outputs.shape[2:]), strict=True)
        high, wide = (math.ceil(own * side / padded) for own, side, padded in sides)
        return Outputs(on_grid(outputs), on_grid(activations[:, :, :high, :wide]))

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        whole = None
        for rows, columns, outputs in self.task.canvas.pieces(net, images):
            if whole is None:
                whole = outputs.new_empty(*outputs.shape[:2], *images.shape[2:])
            whole[:, :, rows, columns] = outputs
        assert whole is not None
        return whole

    def infer(self, net: Net, images: Tensor) -> list[Mask]:
        """Return each image's mask and mean confidence, tile by tile, so a large image's logits are never all held."""
        classes = torch.empty(len(images), *images.shape[2:], dtype=torch.uint8)
        sums = torch.zeros(len(images), dtype=torch.float64)
        for rows, columns, outputs in self.task.canvas.pieces(net, images):
            probabilities, answers = self.task.predict(outputs).max(1)
            classes[:, rows, columns] = answers.cpu()
            sums += probabilities.sum((1, 2)).cpu()
        return list(map(Mask, classes, (sums / classes[0].numel()).tolist()))


class MaskScoring(Scoring):
    def stats(self, results: list[Mask] | list[Tensor], labels: list[Tensor]) -> Stats:
        """Return each image's confusion matrix. The `results` may also be a teacher's pseudo-labels."""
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

    def pooled_score(self, stats: Stats) -> float:
        """Return mean IoU over the labelled classes only: one stray pixel of another class would cost it points."""
        confusion = self.confusion(stats)
        ious = overlap.ious(confusion)
        return fmean(ious[true] for true in {true for true, _ in confusion}) if confusion else math.nan

    def per_class(self, stats: Stats) -> dict[int, float]:
        return overlap.ious(self.confusion(stats))

    def errors_in(self, stats: Stats) -> Tensor:
        return (1 - torch.tensor(list(map(overlap.accuracy, stats["confusions"])), dtype=torch.float64)).nan_to_num()

    def confidences_in(self, stats: Stats) -> None:
        """Return None: a mask has no single confidence."""

    def largest_change(self, first: list[Mask], second: list[Mask]) -> Tensor:
        pairs = zip(first, second, strict=True)
        return torch.stack([(old.classes != new.classes).float().mean() for old, new in pairs])


class MaskLabelFree(LabelFree):
    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        warped, moved = self.task.annotations.warped(
            change, images, self.task.maps(outputs).argmax(1).to(images.device)
        )
        return 1 - float(self.task.errors(summarise(warped), moved).mean())


class MaskDisplay(Display):
    def shares(self, outputs: Tensor) -> Tensor:
        return Binary().display.shares(self.task.class_logits(outputs))

    def answers(self, results: list[Mask], classes: Sequence[str]) -> list[MaskAnswer]:
        """Return each image's mask as an answer, labelled with its most frequent class."""
        return [
            MaskAnswer(classes[int(mask.flatten().bincount().argmax())], confidence, mask, is_class=True)
            for mask, confidence in results
        ]

    def draw(self, image: Tensor, results: Mapping[str, Mask], label: Tensor | None, classes: Sequence[str]) -> Drawing:
        masks = {caption: mask.classes for caption, mask in results.items()}
        if label is not None:
            masks["True"] = label
        return Drawing(
            drawing.overlays(image, masks), legend={name: colour_of(number) for number, name in enumerate(classes)}
        )


class MaskExport(Export):
    def exported(self, net: Net, images: Tensor) -> Tensor:
        return self.task.canvas.in_one_pass(net, images)

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors((input_shape[0], -1, -1), "mask", "UINT8", (-1, -1))


class MaskAnnotations(Annotations):
    example = "--masks", "masks"

    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.tasks.segmentation.listing import list_pairs

        sized = getattr(self.task, "canvas", request.wanted)
        assert sized is not None
        return list_pairs(data, request, sized.size)

    def pseudo_label(self, result: Mask) -> Tensor:
        return result.classes

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """Map a pseudo-label mask to indices into `classes`. Other classes become void."""
        table = torch.full((VOID + 1,), VOID).index_copy(0, classes, torch.arange(len(classes)))
        return table.byte()[label.long()]

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return warps.together(change, images, labels, VOID)
