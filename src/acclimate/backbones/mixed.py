"""Running a batch of mixed domains in one pass, if they differ only in normalisation layers and the head."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.domain_layers import BatchNorms, DomainLayer, Heads, Norms, Tensors
from acclimate.backbones.layers import AFFINE, has_statistics, key, norm_layers, own_tensors
from acclimate.backbones.views import make_view

Tables = Mapping[str, Tensors]  # by path, for the layers in which the domains differ
Plan = Mapping[str, Callable[[nn.Module], DomainLayer]]  # by path
TRIAL = (0, 1, 1)  # the domains of a trial's images. An odd and uneven batch shows rows that go to the wrong image.


class Mixed(nn.Module):
    """A view whose layers look up each image's tensors in tables passed to `forward`, so none can go stale."""

    @torch.no_grad()
    def __init__(self, net: nn.Module, backbone: Backbone, plan: Plan) -> None:
        super().__init__()
        self.view = make_view(net, {})
        self.plan = plan
        self._backbone = backbone
        self._call = threading.local()
        self._layers = {path: make(self.view.get_submodule(path)) for path, make in plan.items()}
        self._places = {key(path, name): (path, name) for path, own in self._layers.items() for name in own.names}
        for path, lookup in self._layers.items():
            layer = self.view.get_submodule(path)
            vars(layer)["forward"] = partial(_forward, self._call, path, lookup, layer.forward)
            layer.register_forward_pre_hook(_nothing)  # or PyTorch's fused transformer path would skip the layer
        backbone.heads_in_float32(self.view)

    def covers(self, domains: Sequence[Tensors]) -> bool:
        """Whether every tensor that the domains own belongs to a layer in the plan."""
        return all(self._places.keys() >= own.keys() for own in domains)

    def tables(self, domains: Sequence[Tensors]) -> Tables:
        owned: dict[str, list[dict[str, Tensor]]] = {}
        for row, own in enumerate(domains):
            for full, tensor in own.items():
                path, name = self._places[full]
                if path not in owned:
                    owned[path] = [{} for _ in domains]
                owned[path][row][name] = tensor
        return {path: self._layers[path].table(tensors) for path, tensors in owned.items()}

    def forward(self, inputs: Tensor, rows: Tensor, tables: Tables) -> Tensor:
        """Return the logits of a mixed batch. `rows` gives each input's domain, as an index into `tables`."""
        self._call.rows = rows
        self._call.tables = tables
        try:
            return self._backbone.run(self.view, inputs)
        finally:
            vars(self._call).clear()


def _forward(call: Any, path: str, lookup: DomainLayer, shared: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if path not in call.tables:
        return shared(*args, **options)
    [x] = (*args, *options.values())
    return lookup(x, call.rows, call.tables[path])


def _nothing(layer: nn.Module, args: object) -> None: ...


@torch.no_grad()
def mix(net: nn.Module, backbone: Backbone, example: Tensor) -> Mixed | None:
    """Return a `Mixed` over the kinds of layer that match separate passes on one `example` input, or None."""
    with torch.autocast(example.device.type, enabled=False):
        batch_norms = {path: BatchNorms for path, layer in net.named_modules() if path and has_statistics(layer)}
        plan: dict[str, Callable[[nn.Module], DomainLayer]] = {}
        for kind in (batch_norms, _norms(net, backbone, example), _head(net, backbone)):
            if kind and _matches_network(net, backbone, kind, example):
                plan.update(kind)
        return Mixed(net, backbone, plan) if plan else None


def _head(net: nn.Module, backbone: Backbone) -> Plan:
    path = backbone.last_linear
    return {path: Heads} if path and "weight" in own_tensors(net.get_submodule(path)) else {}


def _norms(net: nn.Module, backbone: Backbone, example: Tensor) -> Plan:
    """Return a plan for the normalisation layers without statistics, each in a layout that reproduces its outputs."""

    def rule_out(path: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        original = net.get_submodule(path)
        layouts[path] = [make for make in layouts[path] if _matches_layer(original, make(original), args)]

    view = make_view(net, {})
    layouts: dict[str, list[Callable[[nn.Module], DomainLayer]]] = {}
    for path, layer in norm_layers(view):
        axis = backbone.batch_axes.get(path, 0)
        if path and axis is not None and "weight" in own_tensors(layer) and not has_statistics(layer):
            layouts[path] = [partial(Norms, axis=axis, channels_first=first) for first in (False, True)]
            layer.register_forward_pre_hook(partial(rule_out, path))
    if layouts:
        view(torch.cat([example] * len(TRIAL)))
    return {path: left[0] for path, left in layouts.items() if left}


def _matches_layer(layer: nn.Module, lookup: DomainLayer, args: tuple[Any, ...]) -> bool:
    changed = _perturbed(layer)
    try:
        [x] = args
        rows = torch.zeros(len(TRIAL), dtype=torch.long, device=x.device)
        found = lookup(x.clone(), rows, lookup.table([changed]))
        wanted = make_view(layer, changed)(x.clone())
        return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-3, atol=1e-3)
    except (RuntimeError, AttributeError, TypeError, ValueError, IndexError):
        return False


def _matches_network(net: nn.Module, backbone: Backbone, plan: Plan, example: Tensor) -> bool:
    mixed = Mixed(net, backbone, plan)
    changed = {key(path, name): t for path in plan for name, t in _perturbed(net.get_submodule(path)).items()}
    domains = [{}, changed]
    rows = torch.tensor(TRIAL, device=example.device)
    try:
        found = mixed(torch.cat([example] * len(rows)), rows, mixed.tables(domains))
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return False
    wanted = torch.cat([backbone.run(make_view(net, own), example.clone()) for own in domains])
    # The tolerance scales with the change, which may be small. GPU rounding is about 1e-3 and varies by batch size.
    allowed = 1e-2 * (wanted[1] - wanted[0]).abs().max() + 2e-3 * wanted.abs().max()
    return found.shape[1:] == wanted.shape[1:] and bool((found - wanted[rows]).abs().max() <= allowed)


def _perturbed(layer: nn.Module) -> dict[str, Tensor]:
    """Return perturbed copies of some of the layer's tensors, with a different offset for each element."""
    # A dead channel has next to no variance, so a new scale there would blow up.
    names = ("running_mean", "bias") if has_statistics(layer) else AFFINE
    tensors = {name: tensor for name, tensor in own_tensors(layer).items() if name in names}
    return {name: t + 0.1 * torch.arange(1, t.numel() + 1).sin().view(t.shape).to(t) for name, t in tensors.items()}
