"""Many batch-norm domains in one pass. With stored statistics, such a layer is y = m·x + b for each domain."""

import threading
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.layers import AFFINE, STATISTICS, has_statistics, key, own_tensors
from acclimate.backbones.views import make_view

Tensors = Mapping[str, Tensor]
Tables = dict[str, Tensor]  # for each layer, m and b of every domain: 2×domains×channels


class Gathered(nn.Module):
    """Looks up each image's m and b. `rest` is whatever else the original layer does, such as an activation."""

    def __init__(self, path: str, rest: nn.Module, call: threading.local) -> None:
        super().__init__()
        self.rest, self._path, self._call = rest, path, call

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, x.shape[1], *[1] * (x.ndim - 2))
        scale, shift = (table.index_select(0, self._call.rows).view(shape) for table in self._call.tables[self._path])
        return self.rest(torch.addcmul(shift, x, scale).to(x.dtype))


class Mixed(nn.Module):
    """A view whose batch norms take each image's tensors from tables. It keeps none, so none can go stale."""

    @torch.no_grad()
    def __init__(self, net: nn.Module, backbone: Backbone) -> None:
        super().__init__()
        self.view = backbone.keep_digits(make_view(net, {}))
        self._backbone = backbone
        self._call = threading.local()
        self._shared: dict[str, tuple[dict[str, Tensor], float]] = {}
        for path, layer in list(self.view.named_modules()):
            if path and has_statistics(layer):
                shared, eps = own_tensors(layer), getattr(layer, "eps", 1e-5)
                ones = torch.ones_like(shared["running_mean"])
                neutral = {"weight": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones - eps}
                rest = nn.Identity() if type(layer).forward is _BatchNorm.forward else make_view(layer, neutral)
                self._shared[path] = (neutral | shared, eps)
                self.view.set_submodule(path, Gathered(path, rest, self._call))
        self._keys = {key(path, name) for path in self._shared for name in (*AFFINE, *STATISTICS)}

    def covers(self, domains: Sequence[Tensors]) -> bool:
        """Whether the domains differ in batch norms alone."""
        return all(self._keys.issuperset(own) for own in domains)

    def tables(self, domains: Sequence[Tensors]) -> Tables:
        tables = {}
        for path, (shared, eps) in self._shared.items():
            keys = {name: key(path, name) for name in (*AFFINE, *STATISTICS)}
            stacked = torch.stack([own.get(full, shared[name]) for name, full in keys.items() for own in domains])
            weight, bias, mean, variance = stacked.detach().chunk(len(keys))
            scale = weight * (variance + eps).rsqrt()
            tables[path] = torch.stack([scale, bias - mean * scale])
        return tables

    def forward(self, inputs: Tensor, rows: Tensor, tables: Tables) -> Tensor:
        """Logits for inputs that each belong to the domain in one of the tables' `rows`."""
        self._call.rows, self._call.tables = rows, tables
        return self._backbone.run(self.view, inputs)


@torch.no_grad()
def mix(net: nn.Module, backbone: Backbone, example: Tensor) -> Mixed | None:
    """None unless the network has batch norms, and these see one image in each row. `example` is one input."""
    changed = {
        key(path, "running_mean"): layer.get_buffer("running_mean") + 0.1
        for path, layer in net.named_modules()
        if path and has_statistics(layer)
    }
    if not changed:
        return None
    mixed = Mixed(net, backbone)
    domains = [{}, changed]
    with torch.autocast(example.device.type, enabled=False):
        try:
            found = mixed(torch.cat([example, example]), torch.arange(2, device=example.device), mixed.tables(domains))
        except (RuntimeError, AttributeError):
            return None
        wanted = torch.cat([backbone.run(make_view(net, own), example.clone()) for own in domains])
    return mixed if (found - wanted).abs().max() <= 1e-2 * (1 + wanted.abs().max()) else None
