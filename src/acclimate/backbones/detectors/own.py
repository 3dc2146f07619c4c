"""The user's own detector, with their functions for its boxes and its loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.detectors.boxes import Boxes, packed, targets_of
from acclimate.backbones.detectors.family import Family, is_traced, set_mode
from acclimate.support.errors import InputError

Decode = Callable[[Any], Sequence[Boxes]]
Loss = Callable[[Any, list[Boxes]], Tensor]
KEYS = ("boxes", "labels", "scores")
FORM = "decode must return a dictionary for each image, with the tensors boxes (M×4), labels (M) and scores (M)"


class Own(Family):
    trusted = False
    batches = False
    clips = False
    most = 1000
    multiple = None

    def __init__(self, decode: Decode, loss: Loss | None, width: int) -> None:
        self._decode = decode
        self._loss = loss
        self.width = width

    def detect(self, view: nn.Module, inputs: Tensor) -> Tensor:
        set_mode(view, training=False)
        outputs = view(inputs)
        with torch.no_grad():
            found = self._decode(outputs)
            if not is_traced():
                self._check(found, len(inputs))
            # Much decoding code ends on the CPU, such as any that goes through NumPy.
            found = [{key: own[key].to(inputs.device) for key in KEYS} for own in found]
            return packed(found, inputs, self.most).detach()

    def loss(self, view: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        if self._loss is None:
            raise InputError("This method trains on boxes, and the detector has no loss. Give Detection(loss=...).")
        set_mode(view, training=False)
        return self._loss(view(inputs), targets_of(labels, *inputs.shape[2:]))

    def _check(self, found: Any, images: int) -> None:
        if not isinstance(found, Sequence) or len(found) != images:
            raise InputError(f"{FORM}. For {images} images, it returned {type(found).__name__}.")
        for own in found:
            if not isinstance(own, Mapping) or not all(isinstance(own.get(key), Tensor) for key in KEYS):
                raise InputError(f"{FORM}.")
            count = own["scores"].numel()
            shapes = [tuple(own[key].shape) for key in KEYS]
            if shapes != [(count, 4), (count,), (count,)]:
                raise InputError(f"{FORM}, and not of the shapes {shapes}.")
            if ((own["labels"] < 0) | (own["labels"] >= self.width)).any():
                raise InputError(f"decode returned a label outside 0 to {self.width - 1}. Name every class in classes.")
            if ((own["scores"] < 0) | (own["scores"] > 1)).any():
                raise InputError("decode returned a score outside 0 to 1. Give probabilities, and not logits.")
