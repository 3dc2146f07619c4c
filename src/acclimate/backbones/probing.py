"""Finding out how to read a network, by running it."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.outputs import Activation, Key, Probe, Tap, tensors_in
from acclimate.backbones.views import make_view
from acclimate.support.errors import InputError, brief, listing

OUTPUT_NAMES = ("logits", "out", "output", "outputs", "pred", "preds", "prediction", "predictions", "scores")
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Call(NamedTuple):
    path: str
    linear: bool
    inputs: Tensor
    outputs: Tensor


@torch.no_grad()
def probe(net: nn.Module, example: Tensor, feature_layer: str | None = None) -> Probe:
    view, calls = make_view(net, {}), list[Call]()
    layers = dict(view.named_modules())
    if feature_layer is not None and feature_layer not in layers:
        raise InputError(f"The network has no layer '{feature_layer}'. Its last ones are {listing([*layers][-8:])}.")
    for path, layer in layers.items():
        if isinstance(layer, WEIGHTED):
            layer.register_forward_hook(
                lambda layer, args, outputs, path=path: calls.append(
                    Call(path, isinstance(layer, nn.Linear), args[0], outputs)
                )
            )
    # A blank example can hide what a network does, so a varied input goes with it.
    varied = torch.linspace(0, 99, example[0].numel()).sin().abs().view_as(example[0]).to(example)
    batch = torch.stack([example[0], varied])
    try:
        found = tensors_in(view(given := batch.clone()))
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        raise InputError(f"The network fails on an input of shape {tuple(batch.shape)}: {brief(error)}") from error

    key = _key_of_outputs({key: t for key, t in found.items() if t.ndim and len(t) == len(batch)}, calls)
    outputs = found[key] if found[key].ndim > 1 else found[key][:, None]
    head = _head(outputs, calls)
    result = Probe(
        key=key,
        outputs=outputs.shape[1],
        spatial=outputs[0, 0].numel() > 1,
        activation=_activation(outputs, head),
        head=head.path if head else None,
        last_linear=next((call.path for call in reversed(calls) if call.linear), None),
        feature_layer=feature_layer,
        features=0,
        channels_last=False,
        heads=_heads(outputs, head, calls),
        edits_input=not torch.equal(given, batch),
    )
    tap = Tap(make_view(net, {}), result)
    if feature_layer is not None and not _is_called(tap.view, feature_layer, batch):
        raise InputError(f"The layer '{feature_layer}' never runs, so it gives no features. Name one that does.")
    features, channels_last = _features_in_fastest_layout(tap, batch)
    return replace(result, features=features, channels_last=channels_last)


def _key_of_outputs(found: dict[Key, Tensor], calls: list[Call]) -> Key:
    """The tensor with a usual name, or else the first that is not the input of a layer, as features would be."""
    floats = {key: tensor for key, tensor in found.items() if tensor.is_floating_point()}
    if not floats:
        raise InputError("The network must return a float tensor with a row of outputs, such as logits, an image.")
    for name in OUTPUT_NAMES:
        if name in floats:
            return name
    consumed = {call.inputs.data_ptr() for call in calls}
    return next((key for key, tensor in floats.items() if tensor.data_ptr() not in consumed), next(iter(floats)))


def _head(outputs: Tensor, calls: list[Call]) -> Call | None:
    """The layer that returned the outputs; failing that the last of their width, then the last linear one."""
    same = [call for call in calls if call.outputs.data_ptr() == outputs.data_ptr()]
    as_wide = [call for call in calls if call.outputs.shape[-1 if call.linear else 1] == outputs.shape[1]]
    linear = [call for call in calls if call.linear]
    if not same and (maps := [call for call in as_wide if not call.linear and call.outputs.ndim == outputs.ndim == 4]):
        return max(reversed(maps), key=lambda call: _likeness(call.outputs, outputs))  # an auxiliary head may run later
    ranked = same or [call for call in as_wide if call.linear] or as_wide or linear
    return ranked[-1] if ranked else None


def _likeness(coarse: Tensor, outputs: Tensor) -> float:
    return float(F.cosine_similarity(F.interpolate(coarse, outputs.shape[2:]).flatten(), outputs.flatten(), dim=0))


def _heads(outputs: Tensor, head: Call | None, calls: list[Call]) -> tuple[str, ...]:
    """A distilled transformer returns the mean of two layers' outputs, and LR-ASPP their sum."""
    last_two = calls[-2:]
    if [call.outputs.shape[:2] for call in last_two] == [outputs.shape[:2]] * 2 and outputs.ndim == 4:
        parts = (
            F.interpolate(call.outputs, outputs.shape[2:], mode="bilinear")
            for call in last_two
            if call.outputs.ndim == 4
        )
        if torch.allclose(sum(parts, torch.zeros_like(outputs)), outputs, atol=1e-5):
            return tuple(call.path for call in last_two)
    if len(last_two) == 2 and all(call.outputs.shape == outputs.shape for call in last_two):
        direct = head is not None and head.outputs.data_ptr() == outputs.data_ptr()
        if not direct and torch.allclose((last_two[0].outputs + last_two[1].outputs) / 2, outputs):
            return tuple(call.path for call in last_two)
    return (head.path,) if head else ()


def _activation(outputs: Tensor, head: Call | None) -> Activation | None:
    if outputs.min() < 0 or outputs.max() > 1:
        return None
    if outputs.shape[1] > 1 and (outputs.sum(1) - 1).abs().max() < 1e-4:
        return "softmax"
    comparable = head is not None and head.outputs.numel() == outputs.numel()
    if head and comparable and torch.allclose(head.outputs.sigmoid().flatten(), outputs.flatten(), atol=1e-5):
        return "sigmoid"
    return None


def _is_called(view: nn.Module, path: str, batch: Tensor) -> bool:
    calls = []
    with view.get_submodule(path).register_forward_pre_hook(lambda *_: calls.append(path)):
        view(batch.clone())
    return bool(calls)


def _features_in_fastest_layout(tap: Tap, batch: Tensor) -> tuple[int, bool]:
    """Many hand-written networks flatten with `.view`, which only works in the default memory layout."""
    # On a CPU, torch 2.9 crashes in the backward pass of a channels-last group norm whose input needs no gradient.
    crashes = torch.__version__ < "2.13" and any(isinstance(layer, nn.GroupNorm) for layer in tap.view.modules())
    if batch.ndim == 4 and not crashes:
        try:
            return tap(batch.to(memory_format=torch.channels_last, copy=True)).features.shape[1], True
        except RuntimeError:
            pass
    return tap(batch.clone()).features.shape[1], False
