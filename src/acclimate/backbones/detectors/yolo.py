"""ultralytics' YOLO. Its licence rules it out as a dependency, so it is recognised by attributes and never imported."""

import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.detectors.boxes import Boxes, from_centres, packed, targets_of, to_centres
from acclimate.backbones.detectors.family import Border, Family, as_bytes, bilinear, centred, is_traced, set_mode
from acclimate.data.labels import distinct, numerals
from acclimate.data.preprocessing import Preprocessing
from acclimate.support.errors import InputError, require

SIZE = 640
LEAST_SCORE, NMS_IOU = 0.001, 0.7  # as its own validation has them
GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5, "epochs": 100}  # of its loss, which a published checkpoint lacks
_running = threading.Lock()  # its head keeps the anchors of the last input's shape


def unwrapped(net: Any) -> Any:
    """The network inside `YOLO(...)`, whose `train` starts a training run and whose call reads files."""
    inner = getattr(net, "model", None)
    return inner if hasattr(type(net), "task_map") and isinstance(inner, nn.Module) else net


class Yolo(Family):
    publisher = "ultralytics"
    threshold = 0.25
    batches = False

    @staticmethod
    def recognises(net: nn.Module) -> bool:
        layers = getattr(net, "model", None)
        if not isinstance(layers, nn.Sequential) or not len(layers) or not hasattr(net, "init_criterion"):
            return False
        return all(hasattr(layers[-1], name) for name in ("nc", "stride", "reg_max"))

    def __init__(self, net: Any) -> None:
        head = net.model[-1]
        if any(hasattr(head, part) for part in ("proto", "kpt_shape", "ne")):
            raise InputError("This YOLO gives masks, keypoints or rotated boxes. Only plain detectors can be adapted.")
        self.width = head.nc
        self.multiple = int(max(head.stride))
        names = [str(net.names[row]) for row in range(self.width)]
        if tuple(names) != numerals(self.width):
            self.classes = distinct(names)
        arguments = getattr(net, "args", {})
        self._arguments = dict(arguments if isinstance(arguments, dict) else vars(arguments))

    def preprocessing(self) -> dict[str, Any]:
        return {"size": self._arguments.get("imgsz", SIZE), "keep_aspect": True}

    def resized(self, images: Tensor, size: Sequence[int], wanted: Preprocessing) -> Tensor:
        """Resize bilinearly without antialiasing, as OpenCV does."""
        images = as_bytes(images)
        small = bilinear(images, size, Tensor.float)
        return small.round().byte() if images.dtype == torch.uint8 else small

    graph_resized = resized

    def border(self, height: int, width: int, wanted: Preprocessing) -> Border:
        """Return the least centred padding that makes each side a multiple of the largest stride."""
        assert self.multiple is not None
        step = self.multiple
        return centred(*((side + step - 1) // step * step - side for side in (height, width)))

    def detect(self, view: Any, inputs: Tensor) -> Tensor:
        set_mode(view, training=False)
        view.model[-1].dynamic = is_traced()  # or a graph would keep one size's anchors
        with _running:
            outputs = view(inputs)
        outputs = (outputs if isinstance(outputs, Tensor) else outputs[0]).detach().float()
        if getattr(view.model[-1], "end2end", False):
            found = [{"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]} for rows in outputs]
        else:
            found = [_suppressed(outputs[row].T, sum(inputs.shape[2:])) for row in range(len(outputs))]
        return packed(found, inputs, self.most)

    def loss(self, view: Any, inputs: Tensor, labels: Tensor) -> Tensor:
        set_mode(view, training=False)  # in training mode, a head without NMS cuts its gradients off
        if not getattr(view, "has_own_criterion", False):  # one from a training run may be on another device
            view.args = SimpleNamespace(**GAINS | self._arguments)
            view.criterion = view.init_criterion()
            view.has_own_criterion = True
        targets = targets_of(labels, 1, 1)
        batch = {
            "img": inputs,
            "batch_idx": torch.cat([torch.full_like(own["labels"], row) for row, own in enumerate(targets)]).float(),
            "cls": torch.cat([own["labels"] for own in targets])[:, None].float(),
            "bboxes": to_centres(torch.cat([own["boxes"] for own in targets])),
        }
        with _running:
            return view.loss(batch, view(inputs))[0].sum() / len(inputs)  # its own pass would skip the hooks


def _suppressed(anchors: Tensor, side: int) -> Boxes:
    """Apply per-class NMS to rows of anchors, each a centre, a size, and a probability for each class."""
    scores, classes = anchors[:, 4:].max(1)
    kept = ~(scores <= LEAST_SCORE)  # NaN stays, to be reported
    corners = from_centres(anchors[kept, :4])
    apart = 2 * side * classes[kept, None]  # boxes of different classes never overlap
    best = require("torchvision.ops", "torchvision").nms(corners + apart, scores[kept], NMS_IOU)
    return {"boxes": corners[best], "scores": scores[kept][best], "labels": classes[kept][best]}
