"""A view is a copy of a network's module tree that copies none of its weights.

Each domain runs through its own view, so no layer needs to know the current domain, the wrapped network is
never edited, and threads share no state.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.layers import all_tensors
from acclimate.support.errors import InputError, brief

FAILURES = (RuntimeError, TypeError, ValueError, AssertionError, IndexError)  # what an unsuitable input may raise


@torch.inference_mode(False)  # views are kept, and one made in that mode could never be trained
def make_view(net: nn.Module, own: Mapping[str, Tensor], trained: Collection[str] = ()) -> nn.Module:
    """A view of `net` in evaluation mode.

    Tensors named in `own` are replaced. Parameters named in `trained` are the network's own and receive
    gradients. Every other parameter is a frozen alias: it follows updates of the original, but no gradient
    is computed for it. Buffers are shared.
    """
    memo: dict[int, Any] = {}
    for name, tensor in all_tensors(net).items():
        if name in own:
            memo[id(tensor)] = own[name]
        elif isinstance(tensor, nn.Parameter) and name not in trained:
            memo[id(tensor)] = nn.Parameter(tensor.detach(), requires_grad=False)
        else:
            memo[id(tensor)] = tensor
    view = copied(net, memo)
    view.eval()  # not chained: a user's own `train` may return nothing
    return view


def hooked_view(net: nn.Module, paths: Iterable[str], hook: Callable[..., Any]) -> nn.Module:
    """Return a view that calls the forward hook `hook(path, layer, args, outputs)` on each of those layers."""
    view = make_view(net, {})
    for path in paths:
        view.get_submodule(path).register_forward_hook(partial(hook, path))
    return view


@torch.no_grad()
def accepts(net: nn.Module, shape: tuple[int, ...]) -> bool:
    """Return whether the network runs on a batch of this shape."""
    try:
        make_view(net, {})(torch.zeros(shape).to(next(net.parameters())))
    except FAILURES:
        return False
    return True


def copied(net: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Return a deep copy in which each object whose id is in `memo` is replaced by its entry there."""
    values = [value for layer in net.modules() for value in list(vars(layer).values())]
    # Pruning and weight norm leave computed tensors on a layer, which deepcopy refuses. Each pass makes them anew.
    computed = {id(value): value.detach() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    # Each layer has a dozen empty tables of hooks, on which deepcopy would spend most of its time.
    empty = {id(value): type(value)() for value in values if type(value) in (OrderedDict, set) and not value}
    try:
        return copy.deepcopy(net, computed | empty | (memo or {}))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The network cannot be copied with copy.deepcopy: {brief(error)}") from error


def check_viewable(net: nn.Module) -> None:
    """Refuse networks whose copies would go on reading the original's tensors."""
    if not isinstance(net, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(net).__name__}.")
    for path, layer in net.named_modules():
        where = f"Layer '{path}'" if path else "The network"
        if isinstance(layer, torch.jit.ScriptModule):
            raise InputError(f"{where} is TorchScript; pass the original Python module.")
        if ".quantized" in type(layer).__module__:
            raise InputError(f"{where} is quantised; adapt the float model, fold it, then quantise.")
        if "forward" in vars(layer):
            raise InputError(f"{where} has a patched or compiled forward; pass the plain module.")
    for name, tensor in all_tensors(net).items():
        if tensor.is_meta or type(tensor).__name__ == "DTensor":
            raise InputError(f"'{name}' is offloaded or sharded; load the whole network on one device.")


def with_scratch_buffers(net: nn.Module, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`own`, plus a throwaway copy of every buffer: a view made from this can update no statistics."""
    tensors = dict(net.named_buffers()) | dict(own)
    return {name: t if isinstance(t, nn.Parameter) else t.clone() for name, t in tensors.items()}
