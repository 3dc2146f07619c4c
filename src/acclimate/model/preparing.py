"""A named net's preprocessing: the fields that the user gave, over those that come with the net."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from acclimate.backbones.scale import takes_unit_range
from acclimate.backbones.transforms import UnrepeatableError
from acclimate.backbones.views import make_view
from acclimate.backbones.weights import input_channels
from acclimate.data.preprocessing import Preprocessing
from acclimate.model.base import PREPROCESSING, described
from acclimate.support.errors import InputError, brief
from acclimate.support.readings import ambiguous, settle
from acclimate.tasks import Task

Fields = Mapping[str, Any]
FirstShape = Callable[[], tuple[int, int]]


def published(steps: Callable[[], Fields], given: Fields | None) -> Fields:
    """A hub's fields. Where it has none that can be used, the user's own preprocessing stands in."""
    try:
        return steps()
    except UnrepeatableError as error:
        if given is None:
            raise
        return error.fields
    except InputError:
        if given is None or "size" not in given:
            raise
        return {}


def laid_over(declared: Fields, given: Fields, net: nn.Module, name: str) -> Preprocessing:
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
        if not declared or any(field in given for field in PREPROCESSING[reading]):
            settle(reading, value, "given", "--size or --preprocessing")
        else:
            settle(reading, value, "declared", name)
    if fewer_channels:
        settle("channels", 1, "proven", "the first layer")
    return preprocessing


def _takes_grey_only(net: nn.Module, fields: Fields) -> bool:
    """A network with a one-channel first layer may still take colours, and make them grey itself."""
    if input_channels(net) != 1:
        return False
    size = Preprocessing.parse({"size": fields.get("size")}, "The preprocessing").size
    try:
        make_view(net, {})(torch.zeros(2, 3, *size).to(next(net.parameters())))
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):
        return True
    return False


def of_bare_module(
    net: nn.Module, name: str, given: Fields | None, size: Fields, first_shape: FirstShape | None, task: Task
) -> Preprocessing:
    """A factory's module states nothing, unless it is a known detector. It gets the images as they are, if nothing else
    could be meant.
    """
    fields = {**(given or {}), **size}
    if declared := published(partial(task.wrapping.published, net), given):
        return laid_over(declared, fields, net, name)
    from_data = "size" not in fields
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
    wanted = laid_over({}, fields, net, name)
    if from_data:
        settle("input size", list(wanted.size), "declared", "the data's first image")
    if given is None:
        shape = (wanted.channels, *wanted.size)
        try:
            proof = takes_unit_range(net, shape)
        except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
            raise InputError(f"{name} fails on inputs of shape {shape}: {brief(error)} Give --size N.") from error
        if proof is None:
            remedy = "Give its mean and std with --preprocessing; for 0 to 1, they are mean = [0] and std = [1]."
            raise ambiguous(f"The inputs of {name}", "images from 0 to 1", "normalised ones", remedy)
        settle("normalisation", described(wanted)["normalisation"], "proven", proof)
    return wanted
