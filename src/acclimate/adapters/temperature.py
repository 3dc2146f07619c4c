"""A temperature that divides the head's outputs. It calibrates an adapter that does not own the head."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from acclimate.backbones.layers import TEMPERATURE, own_tensors


def temperatures(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the temperatures among an adapter's tensors, keyed by layer path."""
    parts = ((name.rpartition("."), tensor) for name, tensor in tensors.items())
    return {path: tensor for (path, _, last), tensor in parts if last == TEMPERATURE}


def bind(view: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for path, temperature in temperatures(tensors).items():
        layer = view.get_submodule(path)
        layer.register_buffer(TEMPERATURE, temperature, persistent=False)
        layer.register_forward_hook(_divided)


@torch.no_grad()
def fold(plain: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for path, temperature in temperatures(tensors).items():
        for tensor in own_tensors(plain.get_submodule(path)).values():
            tensor.div_(temperature)


def _divided(layer: nn.Module, _: object, outputs: Tensor) -> Tensor:
    return outputs / layer.get_buffer(TEMPERATURE)
