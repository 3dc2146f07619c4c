"""A network's parts, and reading its outputs and features through them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from acclimate.backbones.detectors.family import Family
from acclimate.backbones.outputs import Key, pooled, tensors_in

Activation = Literal["softmax", "sigmoid", "log-softmax", "log-sigmoid"]
TINY = 1e-30


@dataclass(frozen=True)
class Backbone:
    """Where a network's outputs and features are. Hubs state the first four fields; probing finds them otherwise."""

    output: Key  # which of the tensors that `forward` returns is the prediction, here called the answer
    activation: Activation | None  # one that the network ends in, and that `answer` undoes
    heads: tuple[str, ...]  # the output layer, after any second head that is averaged or summed with it
    # The batch axis of each normalisation layer where it is not 0. None if no single axis indexes the images.
    batch_axes: Mapping[str, int | None]

    head: str | None  # the layer whose input is the features, unless the user names a `feature_layer`
    feature_layer: str | None
    last_linear: str | None
    width: int  # the number of outputs per image, or per position
    maps: bool  # whether there are outputs for each position, N×K×H×W
    cost: float  # of one image's pass, in operations
    features: int = 0
    flat_features: bool = False  # whether a linear head reads them, so that there are no positions to pool
    channels_last: bool = False
    edits_input: bool = False  # whether `forward` modifies its input in place
    gradient_through_input: bool = False  # whether gradients only flow if the input has `requires_grad`
    ends_in_head: bool = True  # whether the `heads` compute the answer, so that bf16 can run the layers before them
    rivals: Mapping[Key, int] = field(default_factory=dict)  # each candidate output's width, until one is chosen
    detector: Family | None = None  # if the answer is boxes, which only its family can decode

    @property
    def differentiable(self) -> bool:
        """Whether the answer has gradients, which decoded boxes lack."""
        return self.detector is None

    def heads_in_float32(self, view: nn.Module) -> nn.Module:
        """Let the heads of a private view run in float32 under autocast. Near 2,000, bf16 has steps of 8."""
        for head in map(view.get_submodule, self.heads):
            vars(head)["forward"] = partial(_in_float32, head.forward)
        return view

    def prepared(self, inputs: Tensor) -> Tensor:
        if self.channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.gradient_through_input and torch.is_grad_enabled() and not inputs.requires_grad:
            inputs = inputs.detach().requires_grad_()
        return inputs.clone() if self.edits_input else inputs

    def run(self, view: nn.Module, inputs: Tensor) -> Tensor:
        return self.detector.detect(view, inputs) if self.detector else self.answer(view(inputs))

    def is_unambiguous(self, result: Any) -> bool:
        """Whether the answer can be identified among the tensors that `forward` returned."""
        found = tensors_in(result)
        return self.output in found or "logits" in found or len(found) == 1

    def answer(self, result: Any) -> Tensor:
        """The raw outputs in float32, from whatever `forward` returned."""
        found = tensors_in(result)
        # Some networks return several tensors while they train, and a bare one otherwise.
        key = next(key for key in (self.output, "logits", *found) if key in found)
        outputs = found[key].float()
        if not self.maps:
            outputs = outputs.reshape(-1, self.width)  # `squeeze` drops the axis of one output, or of one image
        if self.activation == "softmax":
            return outputs.clamp(min=TINY).log()
        if self.activation == "sigmoid":
            return outputs.logit(eps=1e-7)
        if self.activation == "log-sigmoid":
            return outputs - (-outputs.expm1()).clamp(min=TINY).log()
        return outputs


def _in_float32(forward: Callable[..., Tensor], inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    if inputs.is_meta or not torch.is_autocast_enabled(inputs.device.type):
        return forward(inputs, *args, **options)
    with torch.autocast(inputs.device.type, enabled=False):
        return forward(inputs.float(), *args, **options)


class Tap:
    """Runs a private view, and captures by a hook the activations that the features come from."""

    def __init__(self, view: nn.Module, backbone: Backbone) -> None:
        self.view = backbone.heads_in_float32(view)
        self._backbone = backbone
        self._seen: list[Tensor] = []
        if backbone.feature_layer is not None:
            view.get_submodule(backbone.feature_layer).register_forward_hook(self._keep_output)
        elif backbone.head is not None:
            view.get_submodule(backbone.head).register_forward_pre_hook(self._keep_input)

    def __call__(self, inputs: Tensor) -> Tensor:
        self._seen.clear()
        if self._backbone.detector:
            return self._backbone.run(self.view, inputs)
        result = self.view(inputs)
        if self.view.training and not self._backbone.is_unambiguous(result):
            # Training mode added outputs, and the answer is ambiguous. Rerun with only the leaf layers in that mode.
            for layer in self.view.modules():
                layer.training = layer.training and not list(layer.children())
            self.view.training = False
            return self(inputs)
        return self._backbone.answer(result)

    def own_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        assert self._backbone.detector is not None
        detector = self._backbone.detector
        loss = detector.loss(self.view, inputs, detector.completed(self.view, inputs, labels))
        self._seen.clear()
        return loss

    def activations(self, outputs: Tensor) -> Tensor:
        """Return the activations captured in the last pass, or `outputs` if there are none."""
        return self._seen.pop() if self._seen else outputs

    def features(self, outputs: Tensor) -> Tensor:
        return pooled(self.activations(outputs))

    def _keep_input(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs = args[0].float()
        self._seen.append(inputs.flatten(1) if self._backbone.flat_features else inputs)

    def _keep_output(self, layer: nn.Module, args: object, result: Any) -> None:
        values = next(iter(tensors_in(result).values())).float()
        if (axis := self._backbone.batch_axes.get(self._backbone.feature_layer or "")) is not None:
            values = values.movedim(axis, 0)
        self._seen.append(values.clone())  # or an in-place ReLU further on would rewrite them
