"""Many batch-norm domains in one pass. With stored statistics, such a layer is y = m·x + b for each domain."""

import threading
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from acclimate.core.outputs import logits_of
from acclimate.core.sites import AFFINE, STATISTICS, has_statistics, key, own_tensors
from acclimate.core.views import make_view


class Gathered(nn.Module):
    """Looks up each image's m and b. `rest` is whatever else the original layer does, such as an activation."""

    scales: Tensor
    shifts: Tensor

    def __init__(self, scales: Tensor, shifts: Tensor, rest: nn.Module, call: threading.local) -> None:
        super().__init__()
        self.register_buffer("scales", scales)
        self.register_buffer("shifts", shifts)
        self.rest, self._call = rest, call

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, x.shape[1], *[1] * (x.ndim - 2))
        scale, shift = (table.index_select(0, self._call.domains).view(shape) for table in (self.scales, self.shifts))
        return self.rest(torch.addcmul(shift, x, scale).to(x.dtype))


class Mixed(nn.Module):
    """(inputs, each one's position in `domains`) to logits. It holds a snapshot of the domains' tensors."""

    @torch.no_grad()
    def __init__(self, net: nn.Module, domains: Sequence[Mapping[str, Tensor]]) -> None:
        super().__init__()
        self.view, self._call = make_view(net, {}), threading.local()
        for path, layer in list(self.view.named_modules()):
            if not has_statistics(layer):
                continue
            shared, eps = own_tensors(layer), getattr(layer, "eps", 1e-5)
            ones = torch.ones_like(shared["running_mean"])
            neutral = {"weight": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones - eps}
            weight, bias, mean, variance = (
                torch.stack([own.get(key(path, name), shared.get(name, neutral[name])) for own in domains])
                for name in (*AFFINE, *STATISTICS)
            )
            scales = weight * (variance + eps).rsqrt()
            rest = nn.Identity() if type(layer).forward is _BatchNorm.forward else make_view(layer, neutral)
            self.view.set_submodule(path, Gathered(scales, bias - mean * scales, rest, self._call))

    def forward(self, inputs: Tensor, domains: Tensor) -> Tensor:
        self._call.domains = domains
        return logits_of(self.view(inputs))


@torch.no_grad()
def mix(net: nn.Module, domains: Sequence[Mapping[str, Tensor]], example: Tensor) -> Mixed | None:
    """None unless the domains differ in batch norms alone, and these see one image in each row."""
    layers = [path for path, layer in net.named_modules() if path and has_statistics(layer)]
    allowed = {key(path, name) for path in layers for name in (*AFFINE, *STATISTICS)}
    if not layers or not all(allowed.issuperset(own) for own in domains):
        return None
    mixed, last = Mixed(net, domains), len(domains) - 1
    with torch.autocast(example.device.type, enabled=False):
        try:
            found = mixed(example.expand(2, *example.shape[1:]), torch.tensor([0, last], device=example.device))
        except (RuntimeError, AttributeError):
            return None
        wanted = torch.cat([logits_of(make_view(net, domains[row])(example)) for row in (0, last)])
    return mixed if (found - wanted).abs().max() <= 1e-2 * (1 + wanted.abs().max()) else None
