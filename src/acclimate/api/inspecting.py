"""`inspect` and `angles`: what is in a saved file, and how far apart adapters are."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acclimate.model import formats
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike

PARTS = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "offset": "bias"}
WHOLE = "whole"

Angles = dict[str, list[list[float | None]]]


def inspect(path: PathLike) -> dict[str, Any]:
    """Read a saved file's header, with its `format`, `version`, `bytes` and number of stored `parameters`.

    Args:
        path: A model's or an adapter's file.

    Example:
        >>> acclimate.inspect("site.safetensors")["parameters"]
    """
    header, tensors = formats.read_any(path)
    bulky: dict[str, Any] = {"history": True, "profile": {"tensors"}, "appearance": {"values", "content"}}
    bulky["training"] = {"memory": {"__all__": {"sketches", "looks", "digests", "bits"}}}
    return {
        "file": str(path),
        "format": header.FORMAT,
        "version": header.version,
        "bytes": Path(path).stat().st_size,
        "parameters": sum(t.numel() for t in tensors.values() if t.is_floating_point()),
        **header.model_dump(mode="json", exclude=bulky),
    }


def angles(*paths: PathLike) -> Angles:
    """Measure the angles in degrees between saved `norm` adapters of one model (Schneider et al. 2018, Eq. 2).

    Args:
        *paths: The adapters' files. The model's own file may be among them, and stands for the source.

    Returns:
        A matrix for each of "mean", "variance", "scale", "offset" and "whole" that the adapters have. The angle to a
        vector of zeros is None.

    Example:
        >>> acclimate.angles("day.safetensors", "night.safetensors")["scale"]
    """
    files = [formats.read_any(path) for path in paths]
    adapters = [tensors for header, tensors in files if isinstance(header, formats.AdapterHeader)]
    if len(files) < 2 or not adapters or not adapters[0]:
        raise InputError("Angles need two adapters, or an adapter and its model.")
    bases = [header.base if isinstance(header, formats.AdapterHeader) else header.digest for header, _ in files]
    for path, base, (header, tensors) in zip(paths, bases, files, strict=True):
        if base != bases[0]:
            raise InputError(f"{paths[0]} and {path} belong to different models, so they have no angles.")
        if isinstance(header, formats.AdapterHeader) and header.kind != "norm":
            raise InputError(f"{path} is a {header.kind} adapter; only norm adapters have angles.")
        if isinstance(header, formats.AdapterHeader) and tensors.keys() != adapters[0].keys():
            raise InputError(f"{path} adapts other tensors than the rest, so they have no angles.")
    return angles_between([{name: tensors[name] for name in adapters[0]} for _, tensors in files])


def angles_between(adapters: Sequence[Mapping[str, Tensor]]) -> Angles:
    """α_ij = arccos(⟨a_i, a_j⟩ / (‖a_i‖‖a_j‖)), where a joins one kind of vector across layers, uncentred."""
    names = sorted(adapters[0])
    groups = {part: [n for n in names if n.rpartition(".")[2] == leaf] for part, leaf in PARTS.items()}
    result: Angles = {}
    for part, group in (groups | {WHOLE: names}).items():
        if group:
            a = torch.stack([torch.cat([adapter[n].detach().flatten() for n in group]) for adapter in adapters])
            unit = a.double() / a.double().norm(dim=1, keepdim=True)
            degrees = (unit @ unit.T).clamp(-1, 1).acos().rad2deg().fill_diagonal_(0)
            result[part] = [[None if math.isnan(value) else value for value in row] for row in degrees.tolist()]
    return result
