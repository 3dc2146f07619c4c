"""Measuring a network by running it, and finding its parts where nobody has stated them."""

import itertools
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.backbones.backbone import Backbone, Tap
from acclimate.backbones.final_activation import activation_of
from acclimate.backbones.layers import norm_layers, weighted_layers
from acclimate.backbones.output_choice import USUAL_NAMES, Lineage, Wanted, candidates, given_key, undecided
from acclimate.backbones.outputs import Key, as_rows, tensors_in
from acclimate.backbones.parts import Parts
from acclimate.backbones.views import FAILURES, hooked_view, make_view
from acclimate.support.errors import InputError, brief, listing
from acclimate.support.readings import settle

# Each output of a layer is written, normalised and activated, which takes a CPU as long as this many operations.
# Without it, a MobileNet would seem a sixth as slow as it is.
VALUE_COST = 450


class Call(NamedTuple):
    path: str
    linear: bool
    inputs: Tensor
    outputs: Tensor
    cost: int


@torch.no_grad()
def probe(net: nn.Module, example: Tensor, feature_layer: str | None, parts: Parts | None, wanted: Wanted) -> Backbone:
    """Run the network to find its output, heads, final activation and features. `example` is a batch of one."""
    check_feature_layer(net, feature_layer)
    # A blank example can hide what a network does, so a varied input goes with it.
    varied = torch.linspace(0, 99, example[0].numel()).sin().abs().view_as(example[0]).to(example)
    batch = torch.stack([example[0], varied])
    given = batch.clone()
    if parts and wanted.key not in (None, parts.output):
        parts = None  # they describe the publisher's own choice of output
    lineage = Lineage()
    found, calls = _traced(net, given, None if parts else lineage)
    if feature_layer is not None and feature_layer not in _activations(net, batch, [feature_layer]):
        raise InputError(f"The layer '{feature_layer}' never runs, so it gives no features. Name one that does.")

    if parts:
        widths = {settle("output", parts.output, "declared", "the known architecture"): 0}
    else:
        widths = {key: as_rows(found[key]).shape[1] for key in _outputs(found, len(batch), wanted, calls, lineage)}
    if len(set(widths.values())) < len(widths):  # no labels could tell them apart later
        raise undecided(widths)
    key = next(iter(widths))
    outputs = as_rows(found[key])
    if stated := [call for call in calls if parts and call.path in parts.heads]:
        head: Call | None = stated[-1]
        heads = tuple(dict.fromkeys(call.path for call in stated))
        settle("head", list(heads), "declared", "the known architecture")
    else:
        last = _last_calls(calls, lineage.of(found[key]), outputs.shape[1], wanted)
        head = _head(outputs, last)
        heads = _heads(outputs, head, last)
        settle("head", list(heads), "proven", "tracing the output back")
    if parts:
        activation = settle("activation", None, "declared", "the known architecture")
    else:
        activation = activation_of(net, batch, key, outputs)
        settle("activation", activation, "proven", "running the network on extreme values")
    watched = [] if parts else [path for path, _ in norm_layers(net)]
    watched += [] if feature_layer is None else [feature_layer]
    backbone = Backbone(
        output=key,
        activation=activation,
        heads=heads,
        batch_axes=_batch_axes(net, batch, watched) if watched else {},
        head=head.path if head else None,
        feature_layer=feature_layer,
        last_linear=next((call.path for call in reversed(calls) if call.linear), None),
        width=outputs.shape[1],
        maps=outputs[0, 0].numel() > 1,
        cost=sum(call.cost for call in calls) / len(batch),
        flat_features=head is not None and head.linear,
        edits_input=not torch.equal(given, batch),
        ends_in_head=head is not None and _width(head) == outputs.shape[1],
        rivals=widths if len(widths) > 1 else {},
    )
    return with_features(net, backbone, batch, "the input of the head" if head else "the outputs, as there is no head")


def check_feature_layer(net: nn.Module, feature_layer: str | None) -> None:
    paths = [path for path, _ in net.named_modules()]
    if feature_layer is not None and feature_layer not in paths:
        raise InputError(f"The network has no layer '{feature_layer}'. Its last ones are {listing(paths[-8:])}.")


def cost_of(layer: Any, outputs: Tensor) -> int:
    """Return the estimated cost of one call of a weighted layer, in operations."""
    return outputs.numel() * (2 * layer.weight[0].numel() + VALUE_COST)


def _traced(net: nn.Module, batch: Tensor, lineage: Lineage | None) -> tuple[dict[Key, Tensor], list[Call]]:
    """Return the network's output tensors and its weighted layers' calls. `lineage` marks each call by its index."""

    def note(path: str, layer: Any, args: tuple[Tensor, ...], outputs: Tensor) -> None:
        if lineage:
            lineage.mark(outputs, len(calls))
        calls.append(Call(path, isinstance(layer, nn.Linear), args[0], outputs, cost_of(layer, outputs)))

    calls: list[Call] = []
    view = hooked_view(net, weighted_layers(net), note)
    try:
        with lineage or nullcontext():
            result = view(batch)
        return tensors_in(result), calls
    except FAILURES as error:
        raise InputError(f"The network fails on an input of shape {tuple(batch.shape)}: {brief(error)}") from error


def _activations(net: nn.Module, batch: Tensor, paths: Collection[str]) -> dict[str, Tensor]:
    """The first output of each of those layers that runs."""

    def keep(path: str, layer: nn.Module, args: object, result: Any) -> None:
        for tensor in tensors_in(result).values():
            kept.setdefault(path, tensor.clone())

    kept: dict[str, Tensor] = {}
    hooked_view(net, paths, keep)(batch.clone())
    return kept


def _batch_axes(net: nn.Module, batch: Tensor, paths: Collection[str]) -> dict[str, int | None]:
    """Return each layer's batch axis where it is not 0, or None if it has none.

    Only the second of two images is changed, so along the batch axis the first half stays as it was.
    """
    before = _activations(net, batch, paths)
    after = _activations(net, torch.stack([batch[0], 1 - batch[1] / 2]), paths)
    axes: dict[str, int | None] = {}
    for path, old in before.items():
        new = after.get(path)
        if new is None or new.shape != old.shape:
            axes[path] = None
            continue
        changed = ~torch.isclose(old, new, rtol=1e-3, atol=1e-4, equal_nan=True)
        halved = [axis for axis, side in enumerate(changed.shape) if side % 2 == 0]
        steady = [axis for axis in halved if not changed.chunk(2, axis)[0].any()]
        if 0 not in steady:
            axes[path] = steady[0] if steady and changed.any() else None
    return axes


def _outputs(found: dict[Key, Tensor], images: int, wanted: Wanted, calls: list[Call], lineage: Lineage) -> list[Key]:
    """Return the key of the prediction among the outputs, or every candidate if it is ambiguous."""
    floats = {key: t for key, t in found.items() if t.ndim and len(t) == images and t.is_floating_point() and t.numel()}
    if not floats:
        raise InputError("The network must return a float tensor with one row of outputs, such as logits, per image.")
    if wanted.key is not None:
        return [settle("output", given_key(floats, wanted.key), "given", "--output")]
    if not wanted.old_format:
        return candidates(floats, wanted, lineage)
    consumed = {call.inputs.data_ptr() for call in calls}
    named = [name for name in USUAL_NAMES if name in floats]
    unused = [key for key, tensor in floats.items() if tensor.data_ptr() not in consumed]
    return [settle("output", [*named, *unused, *floats][0], "declared", "the rule of the file's format")]


def _last_calls(calls: list[Call], upstream: Collection[int], width: int, wanted: Wanted) -> list[Call]:
    """Return the calls that may be heads: the output is computed from them, and no layer of another width follows."""
    if wanted.old_format:
        return calls
    if named := [call for call in calls if call.path in wanted.heads]:
        return named
    calls = [calls[number] for number in sorted(upstream)] or calls
    as_wide = list(itertools.takewhile(lambda call: _width(call) == width, reversed(calls)))
    return as_wide[::-1] or calls


def _width(call: Call) -> int:
    return call.outputs.shape[-1 if call.linear else 1]


def _head(outputs: Tensor, calls: list[Call]) -> Call | None:
    """The layer that returned the outputs; failing that the last of their width, then the last linear one."""
    same = [call for call in calls if call.outputs.data_ptr() == outputs.data_ptr()]
    as_wide = [call for call in calls if _width(call) == outputs.shape[1]]
    linear = [call for call in calls if call.linear]
    if not same and (maps := [call for call in as_wide if not call.linear and call.outputs.ndim == outputs.ndim == 4]):
        return max(reversed(maps), key=lambda call: _similarity(call.outputs, outputs))
    ranked = same or [call for call in as_wide if call.linear] or as_wide or linear
    return ranked[-1] if ranked else None


def _similarity(coarse: Tensor, outputs: Tensor) -> float:
    return float(F.cosine_similarity(F.interpolate(coarse, outputs.shape[2:]).flatten(), outputs.flatten(), dim=0))


def _heads(outputs: Tensor, head: Call | None, calls: list[Call]) -> tuple[str, ...]:
    """Return the head's path, or two paths if the output is their mean (distilled transformers) or sum (LR-ASPP)."""
    pair = [call.outputs for call in calls[-2:]]
    is_sum = is_mean = False
    if outputs.ndim == 4 and [own.shape[:2] for own in pair] == [outputs.shape[:2]] * 2:
        maps = (F.interpolate(own, outputs.shape[2:], mode="bilinear") for own in pair if own.ndim == 4)
        is_sum = torch.allclose(sum(maps, torch.zeros_like(outputs)), outputs, atol=1e-5)
    if [own.shape for own in pair] == [outputs.shape] * 2:
        direct = head is not None and head.outputs.data_ptr() == outputs.data_ptr()
        is_mean = not direct and torch.allclose((pair[0] + pair[1]) / 2, outputs)
    if is_sum or is_mean:
        return tuple(call.path for call in calls[-2:])
    return (head.path,) if head else ()


def with_features(net: nn.Module, backbone: Backbone, batch: Tensor, default: str) -> Backbone:
    """Return `backbone` with its feature count, and `channels_last` if the network runs in that layout.

    Many hand-written networks flatten with `.view`, which only works in the default memory layout. `default` says in
    words what the features are if the user has named no layer.
    """
    if backbone.feature_layer is None:
        settle("features", None, "proven", default)
    else:
        settle("features", backbone.feature_layer, "given", "--features")
    tap = Tap(make_view(net, {}), backbone)
    # On a CPU, torch 2.9 crashes in the backward pass of a channels-last group norm whose input needs no gradient.
    crashes = torch.__version__ < "2.13" and any(isinstance(layer, nn.GroupNorm) for layer in tap.view.modules())
    if batch.ndim == 4 and not crashes:
        try:
            features = tap.features(tap(batch.to(memory_format=torch.channels_last, copy=True)))
            return replace(backbone, features=features.shape[1], channels_last=True)
        except RuntimeError:
            pass
    return replace(backbone, features=tap.features(tap(batch.clone())).shape[1])
