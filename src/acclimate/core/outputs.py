"""Reading logits and features from any classifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.errors import InputError, brief


class Outputs(NamedTuple):
    """Logits N×K, and the features N×D that the classifier read. Both are float32."""

    logits: Tensor
    features: Tensor

    def detach(self) -> "Outputs":
        return Outputs(self.logits.detach(), self.features.detach())


def logits_of(output: Any) -> Tensor:
    """Accepts a tensor, an object or mapping with `logits`, or a sequence that starts with them."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise InputError("The network must return logits of shape images × classes.")
    return output


@dataclass(frozen=True)
class Probe:
    """What one forward pass reveals about a network."""

    classes: int
    features: int
    head: str | None  # the last linear layer to run
    channels_last: bool


@torch.no_grad()
def probe(view: nn.Module, example: Tensor) -> Probe:
    """`view` must be private: it keeps the hooks."""
    linears: list[tuple[str, int]] = []
    for path, layer in view.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, args, path=path: linears.append((path, args[0][0].numel())))
    try:
        output = view(example)
    except (RuntimeError, TypeError, ValueError) as error:
        shape = tuple(example.shape)
        raise InputError(f"The network fails on an input of shape {shape}: {brief(error)}") from error
    classes = logits_of(output).shape[1]
    head, features = linears[-1] if linears else (None, classes)
    return Probe(classes, features, head, _takes_channels_last(view, example))


def _takes_channels_last(view: nn.Module, example: Tensor) -> bool:
    """Many hand-written networks flatten with `.view`, which only works in the default memory layout."""
    if example.ndim != 4:
        return False
    try:
        view(torch.cat([example, example]).to(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


class Tap:
    """Runs a private view and also returns the input of its head. It holds per-call state."""

    def __init__(self, view: nn.Module, head: str | None) -> None:
        self.view = view
        self._seen: list[Tensor] = []
        if head is not None:
            view.get_submodule(head).register_forward_pre_hook(lambda _, args: self._seen.append(args[0]))

    def __call__(self, inputs: Tensor) -> Outputs:
        self._seen.clear()
        logits = logits_of(self.view(inputs)).float()
        features = self._seen.pop().float().flatten(1) if self._seen else logits
        return Outputs(logits, features)
