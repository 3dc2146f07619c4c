"""Detecting a final softmax or sigmoid by saturating the network, since logits may lie from 0 to 1 too."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from acclimate.backbones.backbone import Activation
from acclimate.backbones.layers import weighted_layers
from acclimate.backbones.outputs import Key, as_rows, tensors_in
from acclimate.backbones.views import hooked_view

PUSH = 40.0  # σ(±40) is 0 or 1 in float32, and e⁴⁰ is still finite
OVERSHOOT = 0.5  # bicubic resizing takes probabilities beyond 0 and 1, though by less
TOLERANCE = 1e-3
SIGMOIDS = ("sigmoid", "sigmoid_", "special_expit", "log_sigmoid")


class _Saturating(TorchFunctionMode):
    """Sets the input of every sigmoid to `value`, to reach those that no weighted layer feeds, as on cosines."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "") in SIGMOIDS:
            args = (torch.full_like(args[0], self._value), *args[1:])
        return func(*args, **(kwargs or {}))


def activation_of(net: nn.Module, batch: Tensor, key: Key, outputs: Tensor) -> Activation | None:
    """Return the activation that the network ends in, or None. `outputs` are those of `batch`.

    Every weighted layer is forced to output −40, and then +40. Logits follow, while probabilities stay from 0 to 1:
    a softmax's still sum to 1, and a sigmoid's go from one end to the other.
    """
    logarithms = bool(outputs.max() <= 0)
    if not (logarithms or _within(outputs, OVERSHOOT)):
        return None
    low, high = (_saturated(net, batch, key, value) for value in (-PUSH, PUSH))
    if ending := _ending(outputs, low, high):
        return ending
    ending = _ending(outputs.exp(), low.exp(), high.exp()) if logarithms else None
    if ending is None:
        return None
    return "log-softmax" if ending == "softmax" else "log-sigmoid"


def _ending(plain: Tensor, low: Tensor, high: Tensor) -> Activation | None:
    if not (_within(plain, OVERSHOOT) and _within(low, TOLERANCE) and _within(high, TOLERANCE)):
        return None
    if plain.shape[1] > 1 and all((values.sum(1) - 1).abs().max() < TOLERANCE for values in (plain, low, high)):
        return "softmax"
    return "sigmoid" if (high - low).abs().max() > 0.9 else None


def _within(values: Tensor, margin: float) -> bool:
    return bool(values.min() >= -margin and values.max() <= 1 + margin)


def _saturated(net: nn.Module, batch: Tensor, key: Key, value: float) -> Tensor:
    view = hooked_view(net, weighted_layers(net), lambda _path, _layer, _args, outputs: torch.full_like(outputs, value))
    with _Saturating(value):
        result = view(batch.clone())
    return as_rows(tensors_in(result)[key])
