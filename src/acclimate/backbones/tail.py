"""A network's last blocks, run on activations that were kept from an earlier pass.

No network says where it may be cut. So each layer that ends before the late ones is tried, latest first, and a cut
counts only if the rest of the network, given that layer's output and nothing else, returns the whole network's answer.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.views import make_view

TRIES = 24  # layers, which reach back over a block or two


class Call(NamedTuple):
    path: str
    output: Any


class Given(nn.Module):
    """Stands in for a layer that need not run."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def forward(self, *args: Any, **options: Any) -> Tensor:
        return self.value.clone()  # a later layer may work in place


class Tail(nn.Module):
    """From the activations at the layer `cut` to the raw outputs. Its tensors keep their names, under `net`."""

    def __init__(
        self, view: nn.Module, backbone: Backbone, cut: str, skipped: dict[str, Tensor], example: Tensor
    ) -> None:
        super().__init__()
        self.net = make_view(view, {})
        self.cut = cut
        self._backbone = backbone
        self._shapes = {path: output.shape[1:] for path, output in skipped.items()}
        self._input = example.shape[1:]
        for path in (*skipped, cut):
            self.net.set_submodule(path, Given(example))

    def forward(self, activations: Tensor) -> Tensor:
        def zeros(shape: torch.Size) -> Tensor:
            return activations.new_zeros(()).expand(len(activations), *shape)

        for path, value in (
            {path: zeros(shape) for path, shape in self._shapes.items()} | {self.cut: activations}
        ).items():
            vars(self.net.get_submodule(path))["value"] = value
        return self._backbone.run(self.net, zeros(self._input))


@torch.no_grad()
def tail_of(view: nn.Module, backbone: Backbone, first_late: str, example: Tensor) -> Tail | None:
    """The shortest tail that holds the layer `first_late`, or None. `example` is a batch of two or more inputs."""
    calls, wanted = _traced(view, backbone, example)
    counts = Counter(call.path for call in calls)
    ended = calls[: [call.path for call in calls].index(first_late)]

    def can_stand_in(call: Call) -> bool:
        return counts[call.path] == 1 and isinstance(call.output, Tensor) and call.output.shape[:1] == example.shape[:1]

    for end in range(len(ended), max(0, len(ended) - TRIES), -1):
        if not can_stand_in(cut := ended[end - 1]):
            continue
        skipped = dict(_outermost([call for call in ended[:end] if can_stand_in(call)]))
        del skipped[cut.path]
        tail = Tail(view, backbone, cut.path, skipped, example)
        try:
            found = tail(cut.output)
        except (AttributeError, RuntimeError, TypeError):
            continue  # the network reads more of a skipped layer than its output
        if torch.allclose(found, wanted, rtol=1e-3, atol=1e-4 * float(wanted.abs().max())):
            return tail
    return None


def _traced(view: nn.Module, backbone: Backbone, example: Tensor) -> tuple[list[Call], Tensor]:
    """Every layer's output, in the order in which they end."""
    calls: list[Call] = []

    def keep(path: str, layer: nn.Module, args: Any, output: Any) -> None:
        calls.append(Call(path, output.clone() if isinstance(output, Tensor) else None))

    traced = make_view(view, {})
    for path, layer in traced.named_modules():
        layer.register_forward_hook(partial(keep, path))
    return calls, backbone.run(traced, example.clone())


def _outermost(calls: list[Call]) -> Iterator[Call]:
    paths = {call.path for call in calls}
    for call in calls:
        parts = call.path.split(".")
        if not any(".".join(parts[:depth]) in paths for depth in range(1, len(parts))):
            yield call
