"""What every family of detectors provides. The defaults suit a network that takes photos stretched to one size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.detectors.boxes import OBJECT, SAME, SCORE, excused, filled, iou
from acclimate.data.preprocessing import Preprocessing, conform, in_graph, to_unit

MAX_ASPECT = 4.0  # of the network's input, where the publisher sets no limit
STRIP = 2**22  # values

Side = Any  # a length in a graph: a symbol, or under TorchScript's tracer a tensor


class Border(NamedTuple):
    """In pixels."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


class Family:
    """How to run one kind of detector. It never holds the network: each pass is given a domain's private view."""

    publisher = "the network"
    trusted = True  # whether its code is known to work with adapters, so that `fault_of` skips its trials
    width = 0  # classes
    classes: Sequence[str] = ()  # if the network names them
    has_background = False  # whether class 0 may stand for no object
    sigmoids = False  # whether each class has its own sigmoid, so that class 0 need not be the background
    clips = True  # whether its publisher cuts boxes to the photo
    threshold = 0.5  # the score from which its publisher shows a box
    batches = True  # whether a graph of it takes several photos at once. NMS goes photo by photo.
    needs_tracing = False  # whether only TorchScript's tracer can export it
    most = 300  # boxes an image
    multiple: int | None = 32  # of the sides that it takes without padding; None if it takes one size only

    def preprocessing(self) -> dict[str, Any]:
        """The fields of a `Preprocessing` that the publisher states."""
        return {}

    def size_for(self, height: int, width: int, wanted: Preprocessing) -> tuple[int, int]:
        """Return a photo's size after resizing, without any padding."""
        if not wanted.keep_aspect:
            return wanted.size
        scale = min(wanted.size[0] / height, wanted.size[1] / width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def graph_size_for(self, height: Side, width: Side, wanted: Preprocessing) -> list[Side]:
        """`size_for` in whole numbers, as a graph can compute it. A side may differ by a pixel."""
        high, wide = wanted.size
        return [least(rounded(side * high, height), rounded(side * wide, width)) for side in (height, width)]

    def resized(self, images: Tensor, size: tuple[int, int], wanted: Preprocessing) -> Tensor:
        plain = Preprocessing(size=size, channels=wanted.channels, interpolation=wanted.interpolation)
        return conform(as_bytes(images), plain)

    def graph_resized(self, images: Tensor, size: Sequence[Side], wanted: Preprocessing) -> Tensor:
        return in_graph(images, size, wanted)

    def border(self, height: int, width: int, wanted: Preprocessing) -> Border:
        """Return the padding around a resized photo."""
        return centred(wanted.size[0] - height, wanted.size[1] - width)

    def detect(self, view: nn.Module, inputs: Tensor) -> Tensor:
        """Return N×most×6 boxes, in the format that the module `boxes` describes."""
        raise NotImplementedError

    def loss(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the publisher's training loss. Normalisation layers stay in the mode that they are in."""
        raise NotImplementedError

    @torch.no_grad()
    def completed(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        """Add the detections on crowds and difficult objects to the labels, so that the loss does not penalise them."""
        if not (labels[..., SCORE] < 0).any():
            return labels
        each = []
        for found, own in zip(self.detect(view, inputs).to(labels), labels, strict=True):
            labelled = (iou(found[:, None], own[own[:, SCORE] > 0]) >= SAME).any(1)
            found = found[(found[:, SCORE] >= self.threshold) & excused(found, own) & ~labelled]
            found[:, SCORE] = OBJECT
            each.append(torch.cat([own, found]))
        return filled(each, max(map(len, each)))


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def least(first: Side, second: Side) -> Side:
    return torch.minimum(first, second) if isinstance(first, Tensor) else torch.sym_min(first, second)


def rounded(numerator: Side, denominator: Side) -> Side:
    return (2 * numerator + denominator) // (2 * denominator)


def centred(rows: int, columns: int) -> Border:
    return Border(columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)


def sides_of(wanted: Preprocessing) -> tuple[int, int]:
    """Return the target length of the shorter side, and the limit on the longer side."""
    shorter = min(wanted.size)
    return shorter, round(shorter * (wanted.longest or MAX_ASPECT))


def bilinear(images: Tensor, size: Sequence[Side], as_floats: Callable[[Tensor], Tensor]) -> Tensor:
    """Resize without antialiasing. A large photo is first narrowed in strips, so that it is never whole in floats."""
    if not is_traced() and images[0].numel() > STRIP:
        strips = images.split(max(1, STRIP // images[0, :, 0].numel()), dim=2)
        images = torch.cat([F.interpolate(as_floats(x), (x.shape[2], size[1]), mode="bilinear") for x in strips], dim=2)
    return F.interpolate(as_floats(images), size, mode="bilinear")


def as_bytes(images: Tensor) -> Tensor:
    """Convert floats that came from uint8 back to uint8, so that resizing rounds as the publisher's does."""
    if images.dtype == torch.uint8 or is_traced():
        return images
    whole = (255 * images).clamp(0, 255).round().byte()
    return whole if torch.equal(to_unit(whole), images) else images


def set_mode(view: nn.Module, training: bool) -> None:
    """Set `training` on the parent modules, which decide what is returned. Leaves, such as batch norms, keep theirs."""
    for module in view.modules():
        if next(module.children(), None) is not None and not hasattr(module, "running_mean"):
            module.training = training
