"""The views that serve a model's domains. Making one copies the module tree, so they are kept."""

import math
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.layers import STATISTICS, has_statistics, key
from acclimate.backbones.mixed import Mixed, mix
from acclimate.model.domain import Domain

T = TypeVar("T")


class Views:
    """A cache of views, each kept as long as its adapter. Two threads may both build one, which does no harm."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[nn.Module, dict[str, tuple[list[int], Any]]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Views, ()  # a copied or pickled model starts afresh

    def serving(self, net: nn.Module, backbone: Backbone, domain: Domain) -> nn.Module:
        """Return the domain's view for internal inference. Users never get it, so it stays in evaluation mode."""
        return self._get("serving", net, domain, lambda: backbone.heads_in_float32(domain.view(net)))

    def public(self, net: nn.Module, domain: Domain, casts_inputs: bool) -> nn.Module:
        """Return the domain's view for users. Running it in training mode does not change the shared buffers.

        With `casts_inputs`, it takes inputs in the precision that their network had before it was made float32.
        """

        def make() -> nn.Module:
            own = domain.tensors()
            private = {name: t.clone() for name, t in net.named_buffers() if not name.endswith(STATISTICS)}
            view = domain.view(net, private | own)
            for path, layer in view.named_modules():
                if has_statistics(layer) and key(path, "running_mean") not in own:
                    layer.momentum = 0.0
            if casts_inputs:
                view.register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
            return view

        return self._get("public", net, domain, make)

    def mixed(self, net: nn.Module, backbone: Backbone, shape: tuple[int, ...], device: torch.device) -> Mixed | None:
        def make() -> Mixed | None:
            return mix(net, backbone, torch.linspace(0, 1, math.prod(shape), device=device).view(1, *shape))

        return self._get("mixed", net, Domain(), make)

    def _get(self, role: str, net: nn.Module, domain: Domain, make: Callable[[], T]) -> T:
        # Moving or casting a module gives it new storage, which older views would not see.
        storage = [t.data_ptr() for t in (*net.parameters(), *net.buffers(), *domain.tensors().values())]
        entries = self._kept.setdefault(net if domain.adapter is None else domain.adapter, {})
        entry = entries.get(role)
        if entry is None or entry[0] != storage:
            with torch.inference_mode(False):
                entry = entries[role] = (storage, make())
        return entry[1]
