"""The user's own weights, as their trainers save them."""

import contextlib
import pickle
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from acclimate.backbones.layers import weighted_layers
from acclimate.backbones.parts import last_heads
from acclimate.backbones.recorded import recorded_in
from acclimate.support.errors import InputError, brief, listing
from acclimate.support.files import PathLike
from acclimate.support.readings import ambiguous, settle

State = Mapping[str, Tensor]
MAX_DEPTH = 4  # of mappings in a checkpoint
AUXILIARY = ("AuxLogits", "aux1", "aux2", "aux_classifier")  # heads that run in training only
TRAINERS_OWN = ("criterion", "loss", "n_averaged")


class Stub:
    """Stands in for each class and function that a checkpoint names, such as a trainer's arguments."""

    state: object = None

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state


class StubDict:
    def __new__(cls, *args: object) -> Any:
        return OrderedDict()  # the restricted loader fills nothing else with items


class Weights(NamedTuple):
    states: dict[str, State]  # by their keys
    classes: Sequence[str] = ()  # as the trainer recorded them
    preprocessing: Mapping[str, Any] = {}  # likewise, as fields of a `Preprocessing`


def read_weights(path: PathLike) -> Weights:
    """Read a safetensors file or a checkpoint. Nothing in it is imported or run."""
    if not Path(path).is_file():
        raise InputError(f"The weights {path} do not exist.")
    try:
        if Path(path).suffix.lower() == ".safetensors":
            return Weights({"": safetensors.torch.load_file(path)})
        names = []
        with contextlib.suppress(ValueError):  # the format before 2020 cannot be listed
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(StubDict if "dict" in n.lower() else Stub, n) for n in names]):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not a plain state dict. Save net.state_dict(), or use safetensors.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, IndexError, TypeError) as error:
        raise InputError(f"Cannot read the weights {path}: {brief(error)}.") from error
    states = dict(_state_dicts(state, "", MAX_DEPTH))
    if not states:
        raise InputError(f"{path} is not a plain state dict. Save net.state_dict().")
    return Weights(states, *recorded_in(state))


def _state_dicts(saved: Any, path: str, depth: int) -> Iterator[tuple[str, State]]:
    if not isinstance(saved, Mapping) or not depth:
        return
    if tensors := {name: t for name, t in saved.items() if isinstance(name, str) and isinstance(t, Tensor)}:
        yield path, tensors
    for name, inner in saved.items():
        yield from _state_dicts(inner, f"{path}{name}.", depth - 1)


def select_state_dict(net: nn.Module, states: Mapping[str, State], where: PathLike, key: str | None = None) -> State:
    """Return the network's state dict from a checkpoint, without wrapper prefixes (DDP, compile) or trainer tensors.

    A checkpoint may hold several copies, such as averaged weights beside plain ones. `key` then names one.
    """
    wanted = [name for name in net.state_dict() if not name.endswith("num_batches_tracked")]
    copies = {
        f"{path}{prefix}".rstrip("."): tensors
        for path, state in states.items()
        for prefix, tensors in _under_prefixes(state, next(iter(wanted), ""))
    }
    found = {name: sum(own in tensors for own in wanted) for name, tensors in copies.items()}
    names = [name for name in copies if found[name]] or list(copies)
    if key is not None:
        known = listing(names)
        names = [key] if key in names else [name for name in names if f".{key}." in f".{name}."]
        if not names:
            raise InputError(f"{where} has no weights under '{key}'. It has some under: {known or 'no key'}.")
    most = max(found[name] for name in names)
    name, *others = [name for name in names if found[name] == most]
    own = copies[name]
    shared = [tensor for tensor in wanted if tensor in own]
    for other in others:
        if not all(tensor in copies[other] and torch.equal(own[tensor], copies[other][tensor]) for tensor in shared):
            remedy = "Say which, with --weights-key KEY or weights_key=KEY."
            raise ambiguous(f"The weights in {where}", f"those under '{name}'", f"those under '{other}'", remedy)
    if key is None:
        settle("weights", name or None, "proven", f"the only whole set of them in {Path(where).name}")
    else:
        settle("weights", name, "given", "--weights-key")
    for head in AUXILIARY:
        if getattr(net, head, None) is not None and not any(tensor.startswith(f"{head}.") for tensor in own):
            setattr(net, head, None)
    mine = net.state_dict().keys()
    return {k: t for k, t in own.items() if k in mine or not k.startswith((*AUXILIARY, *TRAINERS_OWN))}


def _under_prefixes(state: State, first: str) -> Iterator[tuple[str, State]]:
    """Yield each prefix under which the network's `first` tensor occurs, with the tensors under that prefix."""
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    prefixes = [name.removesuffix(first) for name in state if name == first or name.endswith(f".{first}")]
    for prefix in prefixes or [""]:
        yield prefix, {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}


def with_plain_head(net: nn.Module, state: State) -> tuple[State, bool]:
    """Map a saved `Sequential` head to the network's single layer. Return the state, and whether the head was lost.

    One linear layer behind a dropout is renamed. Several are dropped, as the file does not name their activations.
    """
    path = next(reversed(_weighted_layers(net)), "")
    inner = {name: t for name, t in state.items() if re.match(rf"{re.escape(path)}\.\d+\.", name)}
    if not inner or f"{path}.weight" in state:
        return state, False
    rest = {name: tensor for name, tensor in state.items() if name not in inner}
    if len({name.rpartition(".")[0] for name in inner}) == 1:
        return rest | {f"{path}.{name.rpartition('.')[2]}": tensor for name, tensor in inner.items()}, False
    return rest | net.get_submodule(path).state_dict(prefix=f"{path}."), True


def load_weights(net: nn.Module, state: State, where: PathLike, resize: bool, heads: Collection[str] = ()) -> None:
    """Load `state` strictly. With `resize`, first resize the input channels and the heads' outputs to match it.

    The heads are the layers that are as wide as the last one, and those named in `heads`.
    """
    if resize:
        _fit_ends(net, state, heads)
    mine, theirs = (
        {name: t.shape for name, t in tensors.items() if not name.endswith("num_batches_tracked")}
        for tensors in (net.state_dict(), state)
    )
    if missing := sorted(mine.keys() - theirs.keys()):
        raise InputError(f"{where} does not fit this network: it lacks {listing(missing, most=3)}.")
    if wrong := sorted({name for name, _ in mine.items() ^ theirs.items()}):
        raise InputError(f"{where} does not fit this network: they differ in {listing(wrong, most=3)}.")
    net.load_state_dict(state, strict=False)


def _fit_ends(net: nn.Module, state: State, heads: Collection[str]) -> None:
    layers = _weighted_layers(net)
    outputs = len(next(reversed(layers.values())).weight) if layers else 0
    first = next(iter(layers), None)
    for path, layer in weighted_layers(net).items():
        weight, mine = state.get(f"{path}.weight"), layer.weight
        if weight is None or weight.ndim != mine.ndim or weight.shape == mine.shape:
            continue
        if (len(mine) == outputs or path in heads) and weight.shape[1:] == mine.shape[1:]:
            replace_head(net, path, len(weight))
        elif path == first and isinstance(layer, nn.Conv2d) and layer.groups == 1 and weight.shape[1] in (1, 3):
            layer.in_channels = weight.shape[1]
            layer.weight = nn.Parameter(mine.new_zeros(len(mine), weight.shape[1], *mine.shape[2:]))


def input_channels(net: nn.Module) -> int | None:
    return next((layer.in_channels for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)


def resize_heads(net: nn.Module, outputs: int) -> None:
    """Replace the last layer, and a distillation head of the same shape, by untrained ones with `outputs` outputs."""
    for path in last_heads(_weighted_layers(net)):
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
