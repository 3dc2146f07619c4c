"""Loading a model from its saved file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from acclimate.backbones import builtin, hubs
from acclimate.backbones.detectors.yolo import unwrapped
from acclimate.backbones.parts import known_parts
from acclimate.backbones.positions import fit_positions
from acclimate.backbones.weights import load_weights, select_state_dict
from acclimate.data.labels import numerals
from acclimate.data.matching import CLASS_ORDER
from acclimate.data.preprocessing import Preprocessing
from acclimate.model import formats
from acclimate.model.adaptable import Adaptable
from acclimate.model.description import Description, Given, Origin
from acclimate.model.domain import Domain
from acclimate.model.factories import call_factory
from acclimate.model.preparing import described
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import Readings, readings_of
from acclimate.tasks import TASKS, Task, name_of

FILE = "the model's file"


def read_model(path: str, net: nn.Module | str | None, given: Given) -> Adaptable:
    header, tensors = formats.read(path, formats.ModelHeader)
    net = unwrapped(net)
    output = next((reading.value for reading in header.readings if reading.name == "output"), None)
    saved = Given(task=header.task, inputs=header.inputs, features=header.features, output=output).keywords
    readings = _readings(header, saved, given, path)
    factory = net if isinstance(net, str) and net != header.net else None
    dtypes: Mapping[str, torch.dtype] = {}
    with torch.random.fork_rng(devices=[]):
        if factory:
            made = call_factory(factory)
            module = made.net if isinstance(made, Adaptable) else unwrapped(made)
            dtypes = made.dtypes if isinstance(made, Adaptable) else {}
            if isinstance(made, Adaptable) and (header.task not in TASKS or header.task == made.task.name):
                saved["task"] = made.task
        else:
            module = net if isinstance(net, nn.Module) else _rebuilt(header, path)
    keywords = saved | given.keywords
    if isinstance(task := keywords.get("task"), str) and task not in TASKS:
        raise InputError(
            f"{path} has the task {task}, which is not one of {listing(TASKS)}, and no file may have code imported. "
            f"Add --task {task}, or open it with acclimate.load(path, task=...)."
        )

    if tensors.keys() != module.state_dict().keys():
        tensors = dict(select_state_dict(module, {"": tensors}, path))
    fit_positions(module, header.input_shape[1:])
    heads = readings["head"].value if "head" in readings else ()
    load_weights(module, tensors, path, resize=module is not net, heads=heads)
    preprocessing = header.preprocessing
    shape = header.input_shape
    if given.size is not None:
        if preprocessing is None:
            raise InputError(f"The inputs of {path} are not images, so they have no size to change.")
        preprocessing = Preprocessing.parse(preprocessing.model_dump() | given.fields, "--size")
        shape = (preprocessing.channels, *preprocessing.size)
        fit_positions(module, preprocessing.size)

    origin = Origin(header.net, header.config, factory or header.factory, header.headless, header.headless)
    parts = None if factory or module is net else known_parts(module)
    own_heads = heads if given.output is None else ()  # another output has other heads
    description = Description(origin, readings, parts, given.threshold, header.version, own_heads, dtypes)
    example = torch.zeros(1, *shape)
    model = Adaptable(module, example=example, preprocessing=preprocessing, _description=description, **keywords)

    # A profile describes the input size, the features and the classes that it was measured with.
    same_task = given.task is None or name_of(model.task) == header.task
    same_output = given.output is None or saved.get("output", model.backbone.output) == model.backbone.output
    same_input = preprocessing == header.preprocessing
    same = same_task and same_output and same_input and model.backbone.feature_layer == header.features
    source = Domain(None, header.training, header.signature)
    model.put(SOURCE, replace(source, profile=header.profile, appearance=header.appearance) if same else source)
    return model


def _readings(header: formats.ModelHeader, saved: dict[str, Any], given: Given, path: str) -> Readings:
    """Return the file's readings, without those that the user overrides. Formats 1 and 2 store only plain values."""
    values = described(header.preprocessing) if header.preprocessing else {"input size": list(header.input_shape)}
    readings = readings_of(values | saved, "declared", FILE)
    readings |= {reading.name: reading for reading in header.readings}
    classes = list(header.classes)
    trained_on_them = header.version < 3 and bool(header.training)
    named = "classes" in readings or trained_on_them or header.classes != numerals(len(classes))
    if named and ("classes" not in readings or readings["classes"].value != classes):
        readings |= readings_of({"classes": classes}, "declared", FILE)
    if given.classes is not None:
        readings |= readings_of({"classes": _named(header.classes, given.classes, path)}, "given", "--classes")
        readings.pop(CLASS_ORDER, None)
    anew = {*given.keywords, *(["input size"] if given.size else []), *(["threshold"] if given.threshold else [])}
    return {name: reading for name, reading in readings.items() if name not in anew}


def _named(saved: Sequence[str], names: Sequence[str], path: str) -> list[str]:
    """Return `names` for a saved model's outputs. Raise if it has class names already, or if the counts differ."""
    if tuple(saved) != numerals(len(saved)):
        raise InputError(f"{path} names its classes already: {listing(saved, 3)}. Leave out --classes.")
    if len(names) != len(saved):
        raise InputError(f"{path} has {len(saved)} classes, and --classes names {len(names)}.")
    return list(names)


def _rebuilt(header: formats.ModelHeader, path: str) -> nn.Module:
    if header.net is None:
        raise InputError(
            f"{path} holds the weights of a custom module, and no file may have code imported. Add --net "
            f"{header.factory or 'package.module:factory'}, or open it with acclimate.load(path, net)."
        )
    role = TASKS.get(header.task or "", Task).defaults.role
    if header.config is not None:
        return hubs.from_config(header.config, len(header.classes), role)
    if header.net.startswith(("timm:", "torchvision:", "hf:timm/")):
        return hubs.fetch(header.net, False, role).net
    return builtin.build(header.net, len(header.classes))
