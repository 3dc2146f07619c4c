"""Shared code for the adapters that add weights to a `Norm`."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from acclimate.adapters.base import Adapter, Patterns
from acclimate.adapters.norm import Norm
from acclimate.backbones.layers import all_tensors, key, own_tensors
from acclimate.support.errors import InputError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Weighted(Adapter):
    """A `Norm`, plus tensors for each chosen layer under the keys "LAYER.KIND.NAME"."""

    def __init__(self, affine: bool, include: Sequence[str], exclude: Sequence[str]) -> None:
        super().__init__()
        self._norm, self._patterns = Norm(affine=affine), Patterns(include, exclude)
        self._paths: list[str] = []
        self._layers = nn.ModuleList()

    def options(self) -> dict[str, Any]:
        return {"affine": self._norm.options()["affine"], **vars(self._patterns)}

    def norm_only(self) -> Adapter:
        return self._norm

    def tensors(self) -> dict[str, Tensor]:
        return self._norm.tensors() | {
            self._key(path, name): tensor
            for path, layer in zip(self._paths, self._layers, strict=True)
            for name, tensor in all_tensors(layer).items()
        }

    def factors(self) -> list[nn.Parameter]:
        return [*self._layers.parameters(), *self._norm.factors()]

    def _key(self, path: str, name: str) -> str:
        return key(path, f"{self.kind}.{name}")

    def _of(self, path: str, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        prefix = self._key(path, "")
        return {name.removeprefix(prefix): tensor for name, tensor in own.items() if name.startswith(prefix)}

    def _choose(self, net: nn.Module, paths: Sequence[str], what: str) -> dict[str, nn.Module]:
        # A parametrised layer computes its weight, and has none to change.
        plain = [path for path in paths if "weight" in own_tensors(net.get_submodule(path))]
        layers = {path: net.get_submodule(path) for path in self._patterns.choose(plain, what)}
        if not layers:
            raise InputError(f"A {self.kind} adapter needs a {what}, and found none.")
        uses = Counter(id(tensor) for layer in net.modules() for tensor in own_tensors(layer).values())
        for path, layer in layers.items():
            if uses[id(layer.weight)] > 1:
                raise InputError(f"Layer '{path}' shares its weight with another, so it cannot be folded. Exclude it.")
        return layers


class Rule(Protocol):
    """A domain's version of one layer, from the shared weight and bias."""

    def weight(self, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None: ...


def stored(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    tensors = own_tensors(layer)
    return tensors["weight"], tensors.get("bias")


class Computed(nn.Module):
    """A mixin that computes `weight` and `bias` by `rule`. Properties, since some parents read `.weight` directly."""

    rule: Any

    @property
    def weight(self) -> Tensor:
        return self.rule.weight(*stored(self))

    @property
    def bias(self) -> Tensor | None:
        return self.rule.bias(*stored(self))


@functools.cache
def _subclass(mixin: type, host: type) -> type:
    return type(host.__name__, (mixin, host), {})


def compute(layer: nn.Module, rule: Rule, mixin: type[Computed] = Computed) -> None:
    """Make a view's layer follow `rule`."""
    layer.__class__ = _subclass(mixin, type(layer))  # type: ignore[arg-type]
    vars(layer)["rule"] = rule


@torch.no_grad()
def write(layer: nn.Module, rule: Rule) -> None:
    """Make a plain layer's own tensors the result of `rule`."""
    weight, bias = stored(layer)
    new_weight, new_bias = rule.weight(weight, bias), rule.bias(weight, bias)
    weight.copy_(new_weight)
    if new_bias is not None:
        layer.bias = nn.Parameter(new_bias.clone())
