"""Layers in which each image takes its own domain's tensors. `rows` holds each image's position among the domains.

A copy of a layer is run by its `forward`, or the layer's hooks would fire a second time.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from acclimate.backbones.layers import AFFINE, STATISTICS, TEMPERATURE, own_tensors
from acclimate.backbones.views import make_view

Tensors = Mapping[str, Tensor]


class DomainLayer(Protocol):
    names: Sequence[str]  # of the layer's tensors that a domain may own

    def table(self, domains: Sequence[Tensors]) -> Tensors:
        """Build the lookup table for `__call__` from each domain's own tensors of this layer."""

    def __call__(self, x: Tensor, rows: Tensor, table: Tensors) -> Tensor: ...


def _stacked(domains: Sequence[Tensors], shared: Tensors, names: Sequence[str]) -> Sequence[Tensor]:
    """Return, for each name, the domains' tensors stacked along a new first axis. `shared` fills the gaps."""
    return torch.stack([own.get(name, shared[name]) for name in names for own in domains]).detach().chunk(len(names))


class BatchNorms:
    """Per-domain batch norm with stored statistics, y = m·x + b. `_rest` is any other step, such as an activation."""

    names: Sequence[str] = (*AFFINE, *STATISTICS)

    def __init__(self, layer: nn.Module) -> None:
        self._eps = getattr(layer, "eps", 1e-5)
        ones = torch.ones_like(own_tensors(layer)["running_mean"])
        neutral = {"weight": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones - self._eps}
        self._shared = neutral | own_tensors(layer)
        self._rest = nn.Identity() if type(layer).forward is _BatchNorm.forward else make_view(layer, neutral)

    def table(self, domains: Sequence[Tensors]) -> Tensors:
        weight, bias, mean, variance = _stacked(domains, self._shared, self.names)
        scale = weight * (variance + self._eps).rsqrt()
        return {"scale": scale, "shift": bias - mean * scale}

    def __call__(self, x: Tensor, rows: Tensor, table: Tensors) -> Tensor:
        shape = (-1, x.shape[1], *[1] * (x.ndim - 2))
        scale, shift = (table[name].index_select(0, rows).view(shape) for name in ("scale", "shift"))
        return self._rest.forward(torch.addcmul(shift, x, scale).to(x.dtype))


class Norms:
    """LayerNorm, GroupNorm and their like: y = act(γ·n(x) + β), where n is the layer with γ = 1 and β = 0.

    The images lie along `axis` of x, each as one row or as several in a run, such as its windows. γ and β lie along
    the last axes, or along axis 1 with `channels_first`.
    """

    names: Sequence[str] = AFFINE

    def __init__(self, layer: nn.Module, axis: int, channels_first: bool) -> None:
        ones = torch.ones_like(own_tensors(layer)["weight"])
        neutral = {"weight": ones, "bias": 0 * ones}
        self._shared = neutral | own_tensors(layer)
        self._normalise = make_view(layer, neutral)
        self._act: nn.Module = nn.Identity()
        if isinstance(act := getattr(layer, "act", None), nn.Module):  # as timm's have
            self._act = act
            self._normalise.act = nn.Identity()
        self._axis = axis
        self._channels_first = channels_first

    def table(self, domains: Sequence[Tensors]) -> Tensors:
        return dict(zip(AFFINE, _stacked(domains, self._shared, AFFINE), strict=True))

    def __call__(self, x: Tensor, rows: Tensor, table: Tensors) -> Tensor:
        normalised = self._normalise.forward(x)
        runs = normalised.movedim(self._axis, 0).unflatten(0, (rows.shape[0], -1))
        channels = self._shared["weight"].shape
        others = [1] * (x.ndim - 1 - len(channels))
        shape = (-1, 1, *channels, *others) if self._channels_first else (-1, 1, *others, *channels)
        scale, shift = (table[name].index_select(0, rows).view(shape) for name in AFFINE)
        changed = torch.addcmul(shift, runs, scale).to(normalised.dtype)
        return self._act(changed.flatten(0, 1).movedim(0, self._axis))


class Heads:
    """A linear layer with a temperature, y = (W x + b) / T.

    Looking up W for each of N images would copy N×K×D values. So each W runs in turn, and keeps its own images' rows.
    """

    names: Sequence[str] = (*AFFINE, TEMPERATURE)

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def table(self, domains: Sequence[Tensors]) -> Tensors:
        weight = self._layer.weight
        shared = {"bias": weight.new_zeros(len(weight)), TEMPERATURE: weight.new_ones(())} | own_tensors(self._layer)
        weights = {str(row): own["weight"].detach() for row, own in enumerate(domains) if "weight" in own}
        return {name: _stacked(domains, shared, [name])[0] for name in ("bias", TEMPERATURE)} | weights

    def __call__(self, x: Tensor, rows: Tensor, table: Tensors) -> Tensor:
        others = [1] * (x.ndim - 2)
        y = F.linear(x, self._layer.weight)
        for row in filter(str.isdecimal, table):
            y = torch.where((rows == int(row)).view(-1, *others, 1), F.linear(x, table[row]), y)
        y = y + table["bias"].index_select(0, rows).view(-1, *others, y.shape[-1]).to(y.dtype)
        return y / table[TEMPERATURE].index_select(0, rows).view(-1, *others, 1).to(y.dtype)
