"""The semantic segmentation task: one class per pixel."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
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
from acclimate.tasks import drawing, parts, warps
from acclimate.tasks.base import Task
from acclimate.tasks.classification import Binary, ClassWrapping
from acclimate.tasks.parts import Change, Net, Setup, named
from acclimate.tasks.records import Defaults, Drawing, GainScale, Length, Metric, Tensors, entropy
from acclimate.tasks.segmentation.tiling import Tiler
from acclimate.tasks.segmentation.windows import VOID, on_grid
from acclimate.tasks.segmentation.writing import MaskAnswer, MaskPredictions

if TYPE_CHECKING:
    from acclimate.data.loading import Data, Listing, Request

MAX_GUESSED_WINDOW = 512
Confusion = Counter[tuple[int, int]]  # pixel counts by (true, predicted) class


class Mask(NamedTuple):
    """The result of one whole image."""

    classes: Tensor  # H×W uint8
    confidence: float  # the mean over its pixels


class MaskWrapping(ClassWrapping):
    takes_maps = True

    @torch.no_grad()
    def attach(self, net: nn.Module, example: Tensor, backbone: Backbone, preprocessing: Preprocessing | None) -> Setup:
        if not backbone.maps:
            raise InputError("The task 'segmentation' needs maps N×K×H×W, and the network gives one row per image.")
        if example.ndim != 4:
            raise InputError(f"Segmentation takes images N×C×H×W, and the example has {tuple(example.shape)}.")
        preprocessing = preprocessing and preprocessing.model_copy(update={"crop": None, "order": "crop"})
        whole = preprocessing if preprocessing and not preprocessing.tile else None
        attached = copy.copy(self.task)
        attached.tiler = Tiler.of(net, example, whole)
        return attached, replace(backbone, flat_features=False), preprocessing

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the training window's size: multiples of 32, so that an encoder can halve it five times."""
        high, wide = (min(MAX_GUESSED_WINDOW, 32 * math.ceil(side / 32)) for side in (height, width))
        return high, wide


class MaskInference(parts.Inference):
    tiles = True

    def conform(self, images: Tensor, wanted: Preprocessing, crop: bool) -> Tensor:
        return at_own_size(images, wanted)

    def window(self, images: Tensor) -> Tensor:
        return self.task.tiler.window(images)

    def forward(self, net: Net, inputs: Tensor) -> Tensor:
        return self.task.tiler.run(net, inputs)

    def summary(self, outputs: Tensor, activations: Tensor) -> Outputs:
        """Sample logits and features on a grid, without padding. Logits replace activations that are not maps."""
        if activations.ndim != 4 or activations is outputs:
            return Outputs(on_grid(outputs), on_grid(outputs))
        sides = zip(activations.shape[2:], outputs.shape[2:], self.task.tiler.padded(*outputs.shape[2:]), strict=True)
        high, wide = (math.ceil(own * side / padded) for own, side, padded in sides)
        return Outputs(on_grid(outputs), on_grid(activations[:, :, :high, :wide]))

    def outputs(self, net: Net, images: Tensor) -> Tensor:
        whole = None
        for rows, columns, outputs in self.task.tiler.tiles(net, images):
            if whole is None:
                whole = outputs.new_empty(*outputs.shape[:2], *images.shape[2:])
            whole[:, :, rows, columns] = outputs
        assert whole is not None
        return whole

    def infer(self, net: Net, images: Tensor) -> list[Mask]:
        """Return each image's mask and mean confidence, tile by tile, so a large image's logits are never all held."""
        classes = torch.empty(len(images), *images.shape[2:], dtype=torch.uint8)
        sums = torch.zeros(len(images), dtype=torch.float64)
        for rows, columns, outputs in self.task.tiler.tiles(net, images):
            probabilities, answers = self.task.predict(outputs).max(1)
            classes[:, rows, columns] = answers.cpu()
            sums += probabilities.sum((1, 2)).cpu()
        return list(map(Mask, classes, (sums / classes[0].numel()).tolist()))


class MaskScoring(parts.Scoring):
    def stats(self, results: list[Mask] | list[Tensor], labels: list[Tensor]) -> Stats:
        """Return each image's confusion matrix. The `results` may also be a teacher's pseudo-labels."""
        masks = (result.classes if isinstance(result, Mask) else result for result in results)
        return {"confusions": list(map(_confusion, masks, labels))}

    def confusion(self, stats: Stats) -> Confusion:
        total: Confusion = Counter()
        for confusion in stats["confusions"]:
            total.update(confusion)
        return total

    def score(self, stats: Stats) -> dict[str, float]:
        confusion = self.confusion(stats)
        mean_iou = fmean(_ious(confusion).values()) if confusion else math.nan
        return {"mean_iou": mean_iou, "pixel_accuracy": _accuracy(confusion)}

    def pooled_score(self, stats: Stats) -> float:
        """Return mean IoU over the labelled classes only: one stray pixel of another class would cost it points."""
        confusion = self.confusion(stats)
        ious = _ious(confusion)
        return fmean(ious[true] for true in {true for true, _ in confusion}) if confusion else math.nan

    def per_class(self, stats: Stats) -> dict[int, float]:
        return _ious(self.confusion(stats))

    def errors_in(self, stats: Stats) -> Tensor:
        return (1 - torch.tensor(list(map(_accuracy, stats["confusions"])), dtype=torch.float64)).nan_to_num()

    def confidences_in(self, stats: Stats) -> None:
        """Return None: a mask has no single confidence."""

    def largest_change(self, first: list[Mask], second: list[Mask]) -> Tensor:
        pairs = zip(first, second, strict=True)
        return torch.stack([(old.classes != new.classes).float().mean() for old, new in pairs])


class MaskLabelFree(parts.LabelFree):
    def steadiness(self, summarise: Net, change: Change, images: Tensor, outputs: Tensor) -> float:
        masks = self.task.maps(outputs).argmax(1).to(images.device)
        warped, moved = self.task.annotations.warped(change, images, masks)
        return 1 - float(self.task.errors(summarise(warped), moved).mean())


class MaskDisplay(parts.Display):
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
        legend = {name: drawing.colour_of(number) for number, name in enumerate(classes)}
        return Drawing(drawing.overlays(image, masks, drawing.with_mask), legend=legend)


class MaskExport(parts.Export):
    def exported(self, net: Net, images: Tensor) -> Tensor:
        return self.task.tiler.in_one_pass(net, images)

    def tensors(self, input_shape: tuple[int, ...], classes: Sequence[str]) -> Tensors:
        return Tensors((input_shape[0], -1, -1), "mask", "UINT8", (-1, -1))


class MaskAnnotations(parts.Annotations):
    example = "--masks", "masks"

    def list_data(self, data: "Data", request: "Request") -> "Listing":
        from acclimate.tasks.segmentation.listing import list_pairs

        sized = getattr(self.task, "tiler", request.wanted)
        assert sized is not None
        return list_pairs(data, request, sized.size)

    def pseudo_label(self, result: Mask) -> Tensor:
        return result.classes

    def renumbered(self, label: Tensor, classes: Tensor) -> Tensor:
        """Map a pseudo-label mask to indices into `classes`. Other classes become void."""
        table = torch.full((VOID + 1,), VOID).index_copy(0, classes, torch.arange(len(classes)))
        return table.byte()[label.long()]

    def warped(self, change: Change, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return warps.together(change, images, labels, _moved)


class Masks(Codec):
    blank = VOID
    holds_classes = True


class Segmentation(Task):
    """Logits are N×K×H×W, or N×1×H×W for two classes. Masks are N×H×W, with 255 for void."""

    name = "segmentation"
    codec = Masks()
    loss_name = "cross-entropy"
    offers = frozenset({"choices", "uncertainty"})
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

    tiler: Tiler  # once a network is attached

    wrapping = named(MaskWrapping)
    inference = named(MaskInference)
    scoring = named(MaskScoring)
    label_free = named(MaskLabelFree)
    display = named(MaskDisplay)
    export = named(MaskExport)
    annotations = named(MaskAnnotations)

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
        counts = logits.new_zeros(VOID + 1).index_add(0, labels.flatten(), logits.new_ones(labels.numel()))
        pixels = counts[: logits.shape[1]]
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

    def confidence(self, predictions: Tensor) -> Tensor:
        return predictions.amax(1).mean((1, 2))


def _confusion(answers: Tensor, mask: Tensor) -> Confusion:
    """Return one image's confusion matrix, ignoring void pixels."""
    counts = (mask.int() * (VOID + 1) + answers.int()).flatten().bincount()[: VOID * (VOID + 1)]
    return Counter({divmod(pair, VOID + 1): int(counts[pair]) for pair in counts.nonzero()[:, 0].tolist()})


def _ious(pixels: Confusion) -> dict[int, float]:
    """Return IoU = correct / (true or predicted) pixels, for each class that is labelled or predicted anywhere."""
    unions: Counter[int] = Counter()
    for pair, count in pixels.items():
        unions.update(dict.fromkeys(pair, count))
    return {position: pixels[position, position] / unions[position] for position in sorted(unions)}


def _accuracy(pixels: Confusion) -> float:
    right = sum(count for (true, answer), count in pixels.items() if true == answer)
    return right / pixels.total() if pixels else math.nan


def _moved(masks: Tensor, move: Tensor) -> Tensor:
    """Move masks N×h×w with images that were warped by N×2×3 affine matrices."""
    planes = (masks.long() - VOID)[:, None].float()  # so that what comes from beyond the edge is void
    grid = F.affine_grid(move.to(planes), list(planes.shape), align_corners=False)
    return F.grid_sample(planes, grid, "nearest", align_corners=False)[:, 0].long() + VOID
