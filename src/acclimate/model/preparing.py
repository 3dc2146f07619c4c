"""A network's preprocessing: the fields that the user gave, over those that come with the net and its weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from acclimate.backbones.scale import takes_unit_range
from acclimate.backbones.transforms import UnsupportedTransformError
from acclimate.backbones.views import FAILURES, accepts
from acclimate.backbones.weights import input_channels
from acclimate.data.preprocessing import Preprocessing
from acclimate.support import progress
from acclimate.support.errors import InputError, brief
from acclimate.support.readings import Origin, ambiguous, settle
from acclimate.tasks import Task

Fields = Mapping[str, Any]
FirstShape = Callable[[], tuple[int, int]]
PREPROCESSING = {  # the fields that each reading covers
    "input size": ("size",),
    "channels": ("channels",),
    "normalisation": ("mean", "std", "bgr"),
    "resizing": ("crop", "order", "interpolation", "tile", "keep_aspect", "longest"),
}
CONFLICT = "declared normalisation"  # a reading that exists only where the user has given another


class Layer(NamedTuple):
    """Some preprocessing fields, and where they came from."""

    fields: Fields
    origin: Origin
    basis: str


def described(preprocessing: Preprocessing) -> dict[str, Any]:
    """The values of the readings that a preprocessing makes up."""
    fields = preprocessing.model_dump(mode="json")
    values = {name: {field: fields[field] for field in own} for name, own in PREPROCESSING.items()}
    return values | {"input size": fields["size"], "channels": fields["channels"]}


def published(steps: Callable[[], Fields], given: Fields | None) -> Fields:
    """Return a publisher's preprocessing fields. If they cannot be used, raise unless the user has given some."""
    try:
        return steps()
    except UnsupportedTransformError as error:
        if given is None:
            raise
        return error.fields
    except InputError:
        if given is None or "size" not in given:
            raise
        return {}


def completed(given: Preprocessing | None, net: nn.Module, task: Task) -> Preprocessing | None:
    """Return the preprocessing that the network declares, overridden by the given fields, or None if it adds none."""
    own = None if given is None else given.model_dump(exclude_unset=True)
    if own and own.keys() >= Preprocessing.model_fields.keys():
        return None
    declared = published(partial(task.wrapping.published, net), own)
    return Preprocessing.parse({**declared, **(own or {})}, "The preprocessing") if declared else None


def merge(layers: Sequence[Layer], net: nn.Module, name: str) -> Preprocessing:
    """Merge the layers into one `Preprocessing`. Later layers override earlier ones, and the last is the user's."""
    declared = {field: value for layer in layers[:-1] for field, value in layer.fields.items()}
    given = layers[-1].fields
    fields = {**declared, **given}
    fewer_channels = "channels" not in given and fields.get("channels", 3) == 3 and _takes_grey_only(net, fields)
    if fewer_channels:
        fields["channels"] = 1
    for field in {"mean", "std"} & declared.keys() - given.keys() if fields.get("channels") == 1 else ():
        if len(set(declared[field])) > 1:
            raise ambiguous(
                f"{name} is normalised for three channels and gets one here. Its mean and std",
                "the average of those",
                "your own",
                "Give those that it was trained with in --preprocessing, such as mean = [0.449] and std = [0.226].",
            )
        fields[field] = declared[field][:1]
    preprocessing = Preprocessing.parse(fields, f"The preprocessing of {name}")
    for reading, value in described(preprocessing).items():
        setters = [layer for layer in layers if layer.fields.keys() & PREPROCESSING[reading]]
        _, origin, basis = setters[-1] if setters else layers[0] if layers[0].fields else layers[-1]
        settle(reading, value, origin, basis)
    _note_conflict(layers, preprocessing)
    if fewer_channels:
        settle("channels", 1, "proven", "the first layer")
    return preprocessing


def _note_conflict(layers: Sequence[Layer], used: Preprocessing) -> None:
    declared = [layer for layer in layers if layer.origin == "declared" and layer.fields.keys() >= {"mean", "std"}]
    if not declared or used.channels != declared[-1].fields.get("channels", 3):
        return
    fields, _, basis = declared[-1]
    values = {field: [round(value, 4) for value in fields[field]] for field in ("mean", "std")}
    if not all(np.allclose(own, getattr(used, field), atol=0.02) for field, own in values.items()):
        progress.note(f"Note: {conflict_in_words(settle(CONFLICT, values, 'declared', basis), basis)}")


def conflict_in_words(declared: Fields, basis: str) -> str:
    return (
        f"The normalisation that you gave contradicts {basis}, which declares mean = {declared['mean']} and "
        f"std = {declared['std']}. Leave mean and std out of --preprocessing to use those."
    )


def _takes_grey_only(net: nn.Module, fields: Fields) -> bool:
    """Return whether the network fails on RGB. One with a one-channel first layer may convert RGB to grey itself."""
    if input_channels(net) != 1:
        return False
    size = Preprocessing.parse({"size": fields.get("size")}, "The preprocessing").size
    return not accepts(net, (2, 3, *size))


def for_plain_module(
    net: nn.Module, name: str, given: Fields | None, layers: list[Layer], first_shape: FirstShape | None, task: Task
) -> Preprocessing:
    """Return the preprocessing for a factory's plain module, which declares none unless it is a known detector.

    Without given or recorded values, it gets unnormalised images at their own size, unless that is ambiguous.
    """
    if declared := published(partial(task.wrapping.published, net), given):
        return merge([Layer(declared, "declared", name), *layers], net, name)
    recorded, own = layers
    fields = dict(own.fields)
    from_data = "size" not in {**recorded.fields, **fields}
    if from_data:
        if first_shape is None:
            raise InputError(f"{name} does not say what input it takes. Give its preprocessing.")
        height, width = first_shape()
        fields["size"] = task.wrapping.input_size(height, width)
        if task.defaults.role == "classifier" and fields["size"] != (height, width):
            first = f"the images' own {height}×{width}"
            raise ambiguous(f"The input size of {name}", first, "a smaller one", "Give it, with --size N.")
    if given is None and input_channels(net) in (None, 1):
        fields["channels"] = 1
    wanted = merge([recorded, own._replace(fields=fields)], net, name)
    if from_data:
        settle("input size", list(wanted.size), "declared", "the data's first image")
    if given is None and "mean" not in recorded.fields:
        shape = (wanted.channels, *wanted.size)
        try:
            proof = takes_unit_range(net, shape)
        except FAILURES as error:
            raise InputError(f"{name} fails on inputs of shape {shape}: {brief(error)} Give --size N.") from error
        if proof is None:
            remedy = "Give its mean and std with --preprocessing; for 0 to 1, they are mean = [0] and std = [1]."
            raise ambiguous(f"The inputs of {name}", "images from 0 to 1", "normalised ones", remedy)
        settle("normalisation", described(wanted)["normalisation"], "proven", proof)
    return wanted
