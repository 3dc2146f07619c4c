"""Conditional normalisation (Schneider et al. 2018, Eq. 3)."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from acclimate.adapters.base import Adapter, Patterns
from acclimate.backbones.layers import AFFINE, STATISTICS, TEMPERATURE, key, norm_layers, own_tensors
from acclimate.support.errors import InputError


class Norm(Adapter):
    """A domain's own means, variances, scales and offsets: y = γ_c (x − μ_c) / √(v_c + ε) + β_c.

    Layers without running statistics, such as LayerNorm and GroupNorm, have only γ and β. With `affine` or
    `statistics` off, those tensors stay shared with the source. `include` and `exclude` are shell patterns
    over layer paths, such as "layer4.*". With `head`, the domain also owns the last linear layer, or with
    "bias" its bias alone.
    """

    kind = "norm"

    def __init__(
        self,
        *,
        affine: bool = True,
        statistics: bool = True,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
        head: bool | Literal["bias"] = False,
    ) -> None:
        super().__init__()
        self._affine, self._statistics, self._head = affine, statistics, head
        self._patterns = Patterns(include, exclude)
        self._paths: list[str] = []
        self._layers = nn.ModuleList()

    def build(self, net: nn.Module, head: str | None) -> None:
        found = dict(norm_layers(net))
        for path in self._patterns.choose(found, "normalisation layer"):
            mine = nn.Module()
            for name, tensor in own_tensors(found[path]).items():
                if self._affine and name in AFFINE:
                    mine.register_parameter(name, nn.Parameter(tensor.detach().clone()))
                elif self._statistics and name in STATISTICS:
                    mine.register_buffer(name, tensor.clone())
            self._paths.append(path)
            self._layers.append(mine)
        if self._head:
            if not head:
                raise InputError(
                    "The adapter cannot hold its own head, because the network does not end in a linear layer."
                )
            tensors = own_tensors(net.get_submodule(head))
            if self._head == "bias":
                tensors = {name: tensor for name, tensor in tensors.items() if name == "bias"}
            self._paths.append(head)
            self._layers.append(nn.ParameterDict({name: tensor.detach().clone() for name, tensor in tensors.items()}))

    def options(self) -> dict[str, Any]:
        head = {"head": self._head} if self._head else {}
        return {"affine": self._affine, "statistics": self._statistics, **vars(self._patterns), **head}

    def norm_only(self) -> Adapter:
        return self

    def factors(self) -> list[nn.Parameter]:
        """Return the head's weight, if the adapter owns it. The scales' learning rate is too high for it."""
        return [layer["weight"] for layer in self._layers if isinstance(layer, nn.ParameterDict) and "weight" in layer]

    def scale_temperature(self, head: str, factor: Tensor) -> None:
        if (temperature := self.tensors().get(key(head, TEMPERATURE))) is not None:
            temperature.mul_(factor.to(temperature))
            return
        layer = nn.Module()
        layer.register_buffer(TEMPERATURE, factor.to(next(iter(self.tensors().values()), factor), copy=True))
        self._paths.append(head)
        self._layers.append(layer)

    def tensors(self) -> dict[str, Tensor]:
        return {
            key(path, name): tensor
            for path, layer in zip(self._paths, self._layers, strict=True)
            for name, tensor in own_tensors(layer).items()
        }
