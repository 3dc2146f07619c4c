"""torchvision's Faster R-CNN and its kin, RetinaNet, FCOS and SSD. They normalise and pad their inputs themselves."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.detectors.boxes import packed, targets_of
from acclimate.backbones.detectors.family import Border, Family, Side, bilinear, least, set_mode, sides_of
from acclimate.data.preprocessing import Preprocessing, to_unit


class Torchvision(Family):
    publisher = "torchvision"
    has_background = True
    batches = False
    needs_tracing = True

    @staticmethod
    def recognises(net: nn.Module) -> bool:
        return type(getattr(net, "transform", None)).__name__ == "GeneralizedRCNNTransform"

    def __init__(self, net: Any) -> None:
        transform = net.transform
        self.multiple = transform.size_divisible
        self.most = getattr(net, "roi_heads", net).detections_per_img
        self.width = _classes_of(net)
        self.sigmoids = not hasattr(net, "roi_heads") and hasattr(net.head.classification_head, "num_classes")
        self._fields: dict[str, Any] = {"channels": len(transform.image_mean)}
        if transform.fixed_size:
            self._fields["size"] = tuple(reversed(transform.fixed_size))
        else:
            shorter = min(transform.min_size[-1], transform.max_size)
            self._fields |= {"size": shorter, "keep_aspect": True, "longest": transform.max_size / shorter}

    def preprocessing(self) -> dict[str, Any]:
        return self._fields

    def size_for(self, height: int, width: int, wanted: Preprocessing) -> tuple[int, int]:
        if not wanted.keep_aspect:
            return wanted.size
        shorter, longest = sides_of(wanted)
        scale = min(shorter / min(height, width), longest / max(height, width))
        return max(1, math.floor(height * scale)), max(1, math.floor(width * scale))

    def graph_size_for(self, height: Side, width: Side, wanted: Preprocessing) -> list[Side]:
        shorter, longest = sides_of(wanted)
        short = least(height, width)
        return [least(side * shorter // short, side * longest // (height + width - short)) for side in (height, width)]

    def resized(self, images: Tensor, size: Sequence[int], wanted: Preprocessing) -> Tensor:
        return bilinear(images, size, to_unit)

    graph_resized = resized

    def border(self, height: int, width: int, wanted: Preprocessing) -> Border:
        return Border()

    def detect(self, view: nn.Module, inputs: Tensor) -> Tensor:
        return packed(_ready(view, training=False)(inputs), inputs, self.most).detach()

    def loss(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        losses = _ready(view, training=True)(inputs, targets_of(labels, *inputs.shape[2:]))
        return torch.stack(list(losses.values())).sum()


def _ready(view: Any, training: bool) -> nn.Module:
    """Set the view's mode, and turn off its resizing (done already) and its mask and keypoint heads (unused)."""
    set_mode(view, training)
    view.transform.resize = _unchanged
    if hasattr(view, "roi_heads"):
        view.roi_heads.mask_roi_pool = None
        view.roi_heads.keypoint_roi_pool = None
    return view


def _unchanged(image: Tensor, target: object = None) -> tuple[Tensor, object]:
    return image, target


def _classes_of(net: Any) -> int:
    if hasattr(net, "roi_heads"):
        return net.roi_heads.box_predictor.cls_score.out_features
    head = net.head.classification_head
    return head.num_classes if hasattr(head, "num_classes") else head.num_columns
