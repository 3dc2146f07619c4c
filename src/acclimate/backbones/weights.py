"""The user's own weights, as their trainers save them."""

import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from acclimate.support import progress
from acclimate.support.errors import InputError, brief, listing
from acclimate.support.files import PathLike

NESTED = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights")
AVERAGED = ("state_dict_ema", "model_ema", "ema")
AUXILIARY = ("AuxLogits", "aux1", "aux2", "aux_classifier")  # heads that run in training only
TRAINERS_OWN = ("criterion", "loss", "n_averaged")


class Inert:
    """Stands in for each class and function that a checkpoint names, such as a trainer's arguments."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class InertDict:
    def __new__(cls, *args: object) -> Any:
        return OrderedDict()  # the restricted loader fills nothing else with items


def read_weights(path: PathLike) -> dict[str, Tensor]:
    """A safetensors file, or a checkpoint saved by PyTorch. Nothing that it names is imported or run."""
    if not Path(path).is_file():
        raise InputError(f"The weights {path} do not exist.")
    try:
        if Path(path).suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        names = []
        with contextlib.suppress(ValueError):  # the format before 2020 cannot be listed
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(InertDict if "dict" in n.lower() else Inert, n) for n in names]):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not a plain state dict. Save net.state_dict(), or use safetensors.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, IndexError, TypeError) as error:
        raise InputError(f"Cannot read the weights {path}: {brief(error)}.") from error
    while isinstance(state, Mapping) and (
        inner := [k for k in (*NESTED, *AVERAGED) if isinstance(state.get(k), Mapping)]
    ):
        if averaged := [name for name in inner[1:] if name in AVERAGED]:
            progress.note(f"Reading '{inner[0]}' from {path}, and not its averaged weights, '{averaged[0]}'.")
        state = state[inner[0]]
    tensors = {k: v for k, v in state.items() if isinstance(v, Tensor)} if isinstance(state, Mapping) else {}
    if not tensors:
        raise InputError(f"{path} is not a plain state dict. Save net.state_dict().")
    return tensors


def load_weights(net: nn.Module, state: Mapping[str, Tensor], where: PathLike, any_ends: bool) -> None:
    """Strictly. With `any_ends`, the first layer takes the channels of `state`, and the heads its outputs."""
    if state.keys() != net.state_dict().keys():
        state = _own_part(net, state, where)
    if any_ends:
        _fit_ends(net, state)
    mine, theirs = (
        {name: t.shape for name, t in tensors.items() if not name.endswith("num_batches_tracked")}
        for tensors in (net.state_dict(), state)
    )
    if wrong := sorted({name for name, _ in mine.items() ^ theirs.items()}):
        raise InputError(f"{where} does not fit this network: they differ in {listing(wrong, most=3)}.")
    net.load_state_dict(state, strict=False)


def _own_part(net: nn.Module, state: Mapping[str, Tensor], where: PathLike) -> dict[str, Tensor]:
    """The network's tensors without the prefixes of DDP, torch.compile and training wrappers, or a trainer's own."""
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    wanted = net.state_dict().keys()
    first = next(iter(wanted), "")
    prefixes = [name.removesuffix(first) for name in state if name == first or name.endswith(f".{first}")]
    found = {prefix: sum(prefix + name in state for name in wanted) for prefix in prefixes or [""]}
    prefix, *others = [prefix for prefix, count in found.items() if count == max(found.values())]
    if others:
        progress.note(f"Reading '{prefix}*' from {where}, and not {listing(f'{other}*' for other in others)}.")
    own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    for head in AUXILIARY:
        if getattr(net, head, None) is not None and not any(name.startswith(f"{head}.") for name in own):
            setattr(net, head, None)
    return {k: t for k, t in own.items() if k in wanted or not k.startswith((*AUXILIARY, *TRAINERS_OWN))}


def _fit_ends(net: nn.Module, state: Mapping[str, Tensor]) -> None:
    layers = _weighted_layers(net)
    outputs = len(next(reversed(layers.values())).weight) if layers else 0
    for number, (path, layer) in enumerate(layers.items()):
        weight, mine = state.get(f"{path}.weight"), layer.weight
        if weight is None or weight.ndim != mine.ndim or weight.shape == mine.shape:
            continue
        if len(mine) == outputs and weight.shape[1:] == mine.shape[1:]:
            replace_head(net, path, len(weight))
        elif number == 0 and isinstance(layer, nn.Conv2d) and layer.groups == 1 and weight.shape[1] in (1, 3):
            layer.in_channels = weight.shape[1]
            layer.weight = nn.Parameter(mine.new_zeros(len(mine), weight.shape[1], *mine.shape[2:]))


def input_channels(net: nn.Module) -> int | None:
    return next((layer.in_channels for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)


def resize_heads(net: nn.Module, outputs: int) -> None:
    """Replace the last layer by an untrained one, and its twin in a distilled network."""
    paths = list(layers := _weighted_layers(net))
    for path in paths[-2:]:
        if layers[path].weight.shape == layers[paths[-1]].weight.shape:
            replace_head(net, path, outputs)


def _weighted_layers(net: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {path: layer for path, layer in net.named_modules() if path and isinstance(layer, nn.Linear | nn.Conv2d)}


def replace_head(net: nn.Module, path: str, outputs: int) -> None:
    """Give a linear or convolutional layer this many outputs, all zero. It keeps its class."""
    head: Any = net.get_submodule(path)
    head.weight = nn.Parameter(head.weight.new_zeros(outputs, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_zeros(outputs))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", outputs)
