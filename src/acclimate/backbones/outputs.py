"""Reading outputs and features from any network."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.core.canvas import Canvas
from acclimate.support.errors import InputError, listing

Key = str | int | None
Activation = Literal["softmax", "sigmoid"]
TINY = 1e-30


class Outputs(NamedTuple):
    """The network's raw outputs N×K, which are logits unless it regresses, and its features N×D. Both are float32."""

    logits: Tensor
    features: Tensor

    def detach(self) -> "Outputs":
        return Outputs(self.logits.detach(), self.features.detach())


def tensors_in(result: Any) -> dict[Key, Tensor]:
    """The tensors that a `forward` returned: alone, or in a mapping, a sequence or an object."""
    parts: Mapping[Any, Any]
    if isinstance(result, Tensor):
        parts = {None: result}
    elif isinstance(result, Mapping):
        parts = result
    elif hasattr(result, "logits"):
        parts = {"logits": result.logits}
    elif isinstance(result, tuple | list):
        parts = dict(enumerate(result))
    elif dataclasses.is_dataclass(result):
        parts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    else:
        parts = {}
    return {key: part for key, part in parts.items() if isinstance(part, Tensor)}


@dataclass(frozen=True)
class Probe:
    """What a forward pass has revealed about a network, and so how to read it."""

    key: Key  # of the outputs, among what `forward` returns
    outputs: int
    spatial: bool  # whether there are outputs for each position, N×K×H×W
    activation: Activation | None  # one that the network ends in, and that `logits` undoes
    head: str | None  # the layer that gives the outputs
    last_linear: str | None
    feature_layer: str | None  # named by the user; otherwise the features are the head's input
    features: int
    channels_last: bool
    heads: tuple[str, ...] = ()  # `head`, and any twin whose outputs are averaged with its own
    edits_input: bool = False  # in place
    gradient_through_input: bool = False  # whether gradients only flow if the input asks for one
    canvas: Canvas | None = None  # if the task wants an answer for each pixel

    def prepared(self, inputs: Tensor) -> Tensor:
        if self.channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.gradient_through_input and torch.is_grad_enabled() and not inputs.requires_grad:
            inputs = inputs.detach().requires_grad_()
        return inputs.clone() if self.edits_input else inputs

    def run(self, view: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        if self.canvas is None:
            return self.logits(view(inputs))
        return self.canvas.run(lambda padded: self.logits(view(padded)), inputs)

    def logits(self, result: Any) -> Tensor:
        found = tensors_in(result)
        # Some networks return a tuple while they train, and a bare tensor otherwise.
        outputs = found[self.key if self.key in found else next(iter(found))].float()
        if not self.spatial:
            outputs = outputs.reshape(-1, self.outputs)  # `squeeze` drops the axis of one output, or of one image
        if self.activation == "softmax":
            return outputs.clamp(min=TINY).log()
        return outputs.logit(eps=1e-7) if self.activation == "sigmoid" else outputs


def check_outputs(values: Tensor, domains: Iterable[str]) -> Tensor:
    if not values.isfinite().all():
        names = listing(map(repr, dict.fromkeys(domains)))
        raise InputError(f"The network gives NaN or infinite outputs for {names}. Check its weights for NaN.")
    return values


def pooled(activations: Tensor) -> Tensor:
    """N×D, as the mean over the tokens of N×T×D or over the positions of N×D×H×W."""
    if activations.ndim == 3:
        return activations.mean(1)
    return activations.flatten(2).mean(2) if activations.ndim > 3 else activations.reshape(len(activations), -1)


class Tap:
    """Runs a private view and also returns its features. It holds per-call state."""

    def __init__(self, view: nn.Module, probe: Probe) -> None:
        self.view, self._probe = view, probe
        self._seen: list[Tensor] = []
        if probe.feature_layer is not None:
            view.get_submodule(probe.feature_layer).register_forward_hook(self._keep_output)
        elif probe.head is not None:
            view.get_submodule(probe.head).register_forward_pre_hook(self._keep_input)

    def __call__(self, inputs: Tensor) -> Outputs:
        self._seen.clear()
        logits = self._probe.run(self.view, inputs)
        return Outputs(logits, pooled(self._seen.pop() if self._seen else logits))

    def by_pixel(self, inputs: Tensor) -> Outputs:
        """With the features as maps N×D×h×w. Where the network has no such maps, its logits stand in."""
        self._seen.clear()
        logits, canvas = self._probe.run(self.view, inputs), self._probe.canvas
        if not self._seen or self._seen[-1].ndim != 4 or canvas is None:
            return Outputs(logits, logits)
        maps, sides = self._seen.pop(), zip(inputs.shape[2:], canvas.padded(*inputs.shape[2:]), strict=True)
        high, wide = (math.ceil(own * side / padded) for own, (side, padded) in zip(maps.shape[2:], sides, strict=True))
        return Outputs(logits, maps[:, :, :high, :wide])

    def _keep_input(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs = args[0].float()
        self._seen.append(inputs.flatten(1) if isinstance(layer, nn.Linear) and not self._probe.canvas else inputs)

    def _keep_output(self, layer: nn.Module, args: object, result: Any) -> None:
        # A copy, or an in-place ReLU further on would rewrite them.
        values = next(iter(tensors_in(result).values())).float()
        self._seen.append((values if self._probe.canvas else pooled(values)).clone())
