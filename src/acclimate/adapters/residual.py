"""Residual adapters (Rebuffi et al. 2017 and 2018): a 1×1 convolution α beside each larger one, W."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.adapters.weighted import Weighted, compute, stored, write
from acclimate.backbones.views import make_view
from acclimate.support.errors import InputError


@dataclass(frozen=True)
class Parallel:
    """W∗x + α∗x, which is W with α added to its centre tap, whatever the stride and padding."""

    alpha: Tensor

    def weight(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        height, width = weight.shape[2:]
        return weight + F.pad(self.alpha, [(width - 1) // 2, width // 2, (height - 1) // 2, height // 2])

    def bias(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        return bias


class Series(nn.Module):
    """h + α∗BN(h), for h = W∗x. With stored statistics, that is again one convolution."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm, self.groups = nn.BatchNorm2d(channels), groups
        self.norm.register_buffer("num_batches_tracked", None)
        self.alpha = nn.Parameter(torch.zeros(channels, channels // groups, 1, 1))

    def forward(self, h: Tensor) -> Tensor:
        return h + F.conv2d(self.norm(h), self.alpha, groups=self.groups)

    def weight(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        scale = self.norm.weight * (self.norm.get_buffer("running_var") + self.norm.eps).rsqrt()
        # Each tap of each input passes through α as a pixel would.
        scaled = (weight.flatten(1) * scale[:, None])[None, :, :, None]
        return weight + F.conv2d(scaled, self.alpha, groups=self.groups).reshape(weight.shape)

    def bias(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self((weight.new_zeros(len(weight)) if bias is None else bias).view(1, -1, 1, 1)).flatten()


class Residual(Weighted):
    """A 1×1 convolution for each 2-D convolution with a larger kernel, beside a `Norm`. α starts at zero."""

    kind = "residual"

    def __init__(
        self,
        *,
        form: Literal["parallel", "series"] = "parallel",
        affine: bool = True,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(affine, include, exclude)
        if form not in ("parallel", "series"):
            raise InputError(f"Unknown form '{form}'. Use parallel or series.")
        self._form = form

    def build(self, net: nn.Module, head: str | None) -> None:
        self._norm.build(net, head)
        paths = [p for p, layer in net.named_modules() if isinstance(layer, nn.Conv2d) and max(layer.kernel_size) > 1]
        for path, layer in self._choose(net, paths, "convolution larger than 1×1").items():
            weight = stored(layer)[0]
            if self._form == "series":
                mine: nn.Module = Series(len(weight), vars(layer)["groups"]).eval()
            else:
                mine = nn.ParameterDict({"alpha": torch.zeros(*weight.shape[:2], 1, 1)})
            self._paths.append(path)
            self._layers.append(mine.to(weight.device, weight.dtype))

    def options(self) -> dict[str, Any]:
        return super().options() | {"form": self._form}

    def bind(self, view: nn.Module, own: Mapping[str, Tensor]) -> None:
        for path, mine in zip(self._paths, self._layers, strict=True):
            layer, tensors = view.get_submodule(path), self._of(path, own)
            if self._form == "series":
                layer.add_module(self.kind, make_view(mine, tensors))
                layer.register_forward_hook(lambda layer, _, h: layer.residual(h))
            else:
                compute(layer, Parallel(tensors["alpha"]))

    def fold(self, plain: nn.Module) -> None:
        for path, mine in zip(self._paths, self._layers, strict=True):
            rule = mine.eval() if isinstance(mine, Series) else Parallel(mine.get_parameter("alpha"))
            write(plain.get_submodule(path), rule)
