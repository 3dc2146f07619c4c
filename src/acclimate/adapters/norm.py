"""Conditional normalisation (Schneider et al. 2018, Eq. 3)."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from acclimate.adapters.base import Adapter
from acclimate.core.sites import AFFINE, STATISTICS, key, norm_layers, own_tensors
from acclimate.errors import InputError, listing


class Norm(Adapter):
    """A domain's own means, variances, scales and offsets: y = γ_c (x − μ_c) / √(v_c + ε) + β_c.

    Layers without running statistics, such as LayerNorm and GroupNorm, have only γ and β. With `affine` or
    `statistics` off, those tensors stay shared with the source. `include` and `exclude` are shell patterns
    over layer paths, such as "layer4.*".
    """

    kind = "norm"

    def __init__(
        self,
        *,
        affine: bool = True,
        statistics: bool = True,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._affine, self._statistics = affine, statistics
        self._include, self._exclude = ([p] if isinstance(p, str) else list(p) for p in (include, exclude))
        self._paths: list[str] = []
        self._layers = nn.ModuleList()

    def build(self, net: nn.Module) -> None:
        found = dict(norm_layers(net))
        for pattern in {*self._include, *self._exclude} - {"*"}:
            if not any(fnmatchcase(path, pattern) for path in found):
                raise InputError(f"'{pattern}' matches no normalisation layer. They are {listing(found)}.")
        for path, layer in found.items():
            if not _matches(path, self._include) or _matches(path, self._exclude):
                continue
            mine = nn.Module()
            for name, tensor in own_tensors(layer).items():
                if self._affine and name in AFFINE:
                    mine.register_parameter(name, nn.Parameter(tensor.detach().clone()))
                elif self._statistics and name in STATISTICS:
                    mine.register_buffer(name, tensor.clone())
            self._paths.append(path)
            self._layers.append(mine)

    def options(self) -> dict[str, Any]:
        return {
            "affine": self._affine,
            "statistics": self._statistics,
            "include": self._include,
            "exclude": self._exclude,
        }

    def tensors(self) -> dict[str, Tensor]:
        return {
            key(path, name): tensor
            for path, layer in zip(self._paths, self._layers, strict=True)
            for name, tensor in own_tensors(layer).items()
        }


def _matches(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)
