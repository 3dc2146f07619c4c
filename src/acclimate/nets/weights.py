"""The user's own weights, and heads of another size."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from acclimate.support.errors import InputError, brief, listing
from acclimate.support.files import PathLike

NESTED = ("state_dict", "model_state_dict", "model", "net")
WRAPPERS = ("module.", "_orig_mod.", "model.", "net.")  # what DDP, torch.compile and training wrappers prefix


def read_weights(path: PathLike) -> dict[str, Tensor]:
    """A safetensors file, or a state dict saved by PyTorch, of which nothing but tensors is ever built."""
    if not Path(path).is_file():
        raise InputError(f"The weights {path} do not exist.")
    try:
        if Path(path).suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} is not a plain state dict. Save net.state_dict(), or use safetensors.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"Cannot read the weights {path}: {brief(error)}.") from error
    if isinstance(state, Mapping):
        state = next((state[name] for name in NESTED if isinstance(state.get(name), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise InputError(f"{path} is not a state dict. Save net.state_dict().")
    return dict(state)


def load_weights(net: nn.Module, state: Mapping[str, Tensor], where: PathLike, any_head: bool) -> None:
    """Strictly. With `any_head`, the last linear layer takes the number of outputs that `state` has."""
    for prefix in WRAPPERS:
        if all(name.startswith(prefix) for name in state) and not state.keys() & net.state_dict().keys():
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    linears = _linear_layers(net)
    if any_head and linears and (weight := state.get(f"{linears[-1]}.weight")) is not None and weight.ndim == 2:
        replace_head(net, linears[-1], len(weight))
    mine, theirs = (
        {name: t.shape for name, t in tensors.items() if not name.endswith("num_batches_tracked")}
        for tensors in (net.state_dict(), state)
    )
    if wrong := sorted({name for name, _ in mine.items() ^ theirs.items()}):
        raise InputError(f"{where} does not fit this network: they differ in {listing(wrong, most=3)}.")
    net.load_state_dict(state, strict=False)


def resize_head(net: nn.Module, outputs: int) -> None:
    """Replace the last linear layer by an untrained one."""
    if linears := _linear_layers(net):
        replace_head(net, linears[-1], outputs)


def _linear_layers(net: nn.Module) -> list[str]:
    return [path for path, layer in net.named_modules() if path and isinstance(layer, nn.Linear)]


def replace_head(net: nn.Module, path: str, classes: int) -> None:
    old = net.get_submodule(path)
    assert isinstance(old, nn.Linear)
    with torch.random.fork_rng(devices=[]):
        head = nn.Linear(old.in_features, classes, bias=old.bias is not None).to(old.weight)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    net.set_submodule(path, head)
