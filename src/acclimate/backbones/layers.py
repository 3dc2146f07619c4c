"""The tensors and the normalisation layers of any network."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

STATISTICS = ("running_mean", "running_var")
AFFINE = ("weight", "bias")
TEMPERATURE = "logit_temperature"  # the name of the tensor that an adapter adds to the head
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Return a layer's own parameters and buffers. Frozen batch norms keep their scale and offset as buffers."""
    return {**dict(layer.named_parameters(recurse=False)), **dict(layer.named_buffers(recurse=False))}


def all_tensors(net: nn.Module) -> dict[str, Tensor]:
    return {**dict(net.named_parameters()), **dict(net.named_buffers())}


def weighted_layers(net: nn.Module) -> dict[str, Any]:
    """Return the linear and convolutional layers by their paths."""
    return {path: layer for path, layer in net.named_modules() if isinstance(layer, WEIGHTED)}


def digest(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 over names, shapes and bytes. Batch counters are left out, as they never affect an output."""
    sha = hashlib.sha256()
    for name in sorted(tensors):
        if not name.endswith("num_batches_tracked"):
            tensor = tensors[name].detach().cpu()
            sha.update(f"{name}{list(tensor.shape)}".encode())
            sha.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return sha.hexdigest()


def key(path: str, name: str) -> str:
    """The state-dict key of tensor `name` in the layer at `path`."""
    return f"{path}.{name}" if path else name


def has_statistics(layer: nn.Module) -> bool:
    return own_tensors(layer).keys() >= set(STATISTICS)


def is_frozen(layer: nn.Module) -> bool:
    """Whether it is a batch norm that never tracks its inputs, as those of torchvision's detectors and DETR are.

    Its statistics come from pretraining. If earlier layers were fine-tuned since, they may be far from the source's.
    """
    return has_statistics(layer) and not isinstance(layer, _NormBase)


def norm_layers(net: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the normalisation layers with their paths: PyTorch's classes, and others by their tensors or name."""
    for path, layer in net.named_modules():
        weight = own_tensors(layer).get("weight")
        known = isinstance(layer, _NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
        custom = type(layer).__name__.endswith(("Norm", "Norm2d")) and weight is not None and weight.ndim == 1
        if known or custom or has_statistics(layer):
            yield path, layer
