"""Detecting, by trial passes, network behaviour that would make an adapter silently wrong."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone
from acclimate.backbones.layers import AFFINE, STATISTICS, key, norm_layers, own_tensors
from acclimate.backbones.outputs import tensors_in
from acclimate.backbones.views import make_view
from acclimate.support.errors import listing


@torch.no_grad()
def fault_of(net: nn.Module, backbone: Backbone, shape: tuple[int, ...], device: torch.device) -> str | None:
    """Why the network cannot take an adapter, and the remedy; None if it can."""
    if backbone.detector and backbone.detector.trusted:
        return None
    layers = dict(norm_layers(net))
    own = {
        key(path, name): tensor.detach().clone()
        for path, layer in layers.items()
        for name, tensor in own_tensors(layer).items()
        if name in (*AFFINE, *STATISTICS)
    }
    view, calls = make_view(net, own), dict[str, tuple[Any, ...]]()
    for path in layers:
        view.get_submodule(path).register_forward_pre_hook(lambda _, args, path=path: calls.__setitem__(path, args))
    first, second, third = trial_inputs(shape, device, 3).split(1)
    with _calls_of_original(net) as reached:
        outputs, again = (backbone.run(view, torch.cat([first, other]))[0] for other in (second, 1 - 0.5 * third))
    if reached:
        return (
            f"A copy of the network still runs the original's layer '{reached[0]}', so no adapter could act there. A "
            "lambda, a closure or a global holds it: call it from `forward` as an attribute instead."
        )
    if (outputs - again).abs().max() > 1e-3 * (outputs.abs().max() + 1e-6):
        return (
            "In evaluation mode, the network's output for an image depends on the rest of the batch or on chance, so "
            "no adapter would give fixed results. Let batch norms track running statistics, and give functional "
            "dropout and batch norm `training=self.training`."
        )
    if cached := [path for path, args in list(calls.items()) if _ignores_its_tensors(view.get_submodule(path), args)]:
        return (
            f"Changing the tensors of {listing(cached, most=3)} changes nothing, so no adapter could act there. The "
            "layer seems to keep a result that it computed from them: compute it in each `forward` instead."
        )
    return None


def without_gradients(
    run: Callable[[Tensor], Tensor], parameters: Mapping[str, Tensor], inputs: Tensor
) -> tuple[list[str], bool]:
    """Return the parameters that get no gradient, and whether more get one if the input has `requires_grad`.

    Reentrant activation checkpointing needs that. `parameters` must be copies, as they get gradients.
    """
    found = []
    for through_input in (False, True):
        with torch.enable_grad():
            outputs = run(inputs.clone().requires_grad_(through_input).clone())
            if outputs.requires_grad:
                outputs.sum().backward()
        found.append([name for name, parameter in parameters.items() if parameter.grad is None])
        if not found[-1]:
            break
    return found[-1], len(found[-1]) < len(found[0])


def trial_inputs(shape: tuple[int, ...], device: torch.device, count: int) -> Tensor:
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0)).to(device)


def _ignores_its_tensors(layer: nn.Module, args: tuple[Any, ...]) -> bool:
    tensors = [tensor for name, tensor in own_tensors(layer).items() if name in (*AFFINE, *STATISTICS)]
    if not tensors or len(args) != 1:
        return False
    inputs = trial_inputs(args[0].shape[1:], args[0].device, len(args[0])).to(args[0].dtype)
    before = next(iter(tensors_in(layer(inputs.clone())).values()))
    for tensor, step in zip(tensors, (1.0, 9.0, 0.5, 0.25), strict=False):
        tensor.add_(step)
    return torch.equal(before, next(iter(tensors_in(layer(inputs)).values())))


@contextmanager
def _calls_of_original(net: nn.Module) -> Iterator[list[str]]:
    """Collect the paths of the original network's normalisation layers that this thread runs inside the block."""
    reached, thread = list[str](), threading.get_ident()

    def note(layer: nn.Module, args: object) -> None:
        if threading.get_ident() == thread and layer in paths:
            reached.append(paths[layer])

    paths = {layer: path for path, layer in norm_layers(net)}
    # The original may be in training mode, and must come out of this with its statistics as they were.
    saved = [(tensor, tensor.clone()) for tensor in net.buffers()]
    try:
        # A hook on the layers themselves would end up in any view that another thread makes now.
        with nn.modules.module.register_module_forward_pre_hook(note):
            yield reached
    finally:
        for tensor, value in saved if reached else ():
            tensor.copy_(value)
