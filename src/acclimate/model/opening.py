"""Models from a net's name, a saved file or the user's factory."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from acclimate.backbones import builtin, hubs
from acclimate.backbones.parts import stated
from acclimate.backbones.weights import input_channels, load_weights, read_weights, resize_heads
from acclimate.data.images import CPU
from acclimate.data.preprocessing import Preprocessing
from acclimate.model import formats
from acclimate.model.adaptable import Adaptable
from acclimate.model.base import Origin
from acclimate.model.domain import Domain
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError, listing, with_place
from acclimate.support.files import PathLike
from acclimate.support.seeds import seeded
from acclimate.tasks import TASKS, Task, name_of, task_for, task_of_net

FACTORY = re.compile(r"[\w.]+:\w+")

FirstShape = Callable[[], tuple[int, int]]


def load(
    path: PathLike,
    net: nn.Module | str | None = None,
    *,
    weights: PathLike | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    task: str | Task | None = None,
    inputs: str | None = None,
    features: str | None = None,
) -> Adaptable:
    """Open a saved model, or a net by name, such as "timm:resnet18.a1_in1k" or "package.module:factory".

    A file made from your own module needs `net`: a fresh module, or its factory's name. A named net takes your own
    `weights`, and `classes` and `preprocessing` in place of those that come with it. `task`, `inputs` and `features`
    are as for `Adaptable`, and replace what a file remembers.
    """
    meaning = {"task": task, "inputs": inputs, "features": features}
    return open_model(os.fspath(path), net, weights, classes, preprocessing, meaning)


def open_model(
    name: str,
    net: nn.Module | str | None,
    weights: PathLike | None,
    classes: Sequence[str] | None,
    preprocessing: Preprocessing | None,
    meaning: dict[str, Any],
    first_shape: FirstShape | None = None,
) -> Adaptable:
    """As `load`. A factory's bare module takes the size of the data's first image, if nothing else gives one."""
    meaning = {key: value for key, value in meaning.items() if value is not None}
    if "task" in meaning:
        meaning["task"] = task_named(meaning["task"])
    if Path(name).is_file() or not (_is_code(name) or (weights and builtin.is_named(name))):
        if weights or classes or preprocessing:
            raise InputError(f"Weights, classes and preprocessing go with a net's name, and {name} is not one.")
        return _read(name, net, meaning)
    if net is not None:
        raise InputError(f"{name} is a net already. A second one goes with a model's file only.")

    if own_task := task_of_net(name):
        meaning.setdefault("task", own_task)
    task = task_for(meaning.get("task"))
    known: Sequence[str] = ()
    example = None
    if hubs.is_named(name):
        with seeded(CPU, "hub"):  # a new decoder or head is random, and must not differ between runs
            module, steps, known, config, headless = hubs.fetch(name, weights is None, task.defaults.role)
        preprocessing = preprocessing or Preprocessing.parse(steps(), name)
        origin = Origin(name, config, generic=weights is None, headless=headless and weights is None)
    elif builtin.is_named(name):
        module, preprocessing, origin = builtin.build(name, 2), preprocessing or preprocessing_of(name), Origin(name)
    else:
        made, origin = _call(name), Origin(factory=name)
        if isinstance(made, Adaptable) and not (weights or classes or preprocessing or meaning):
            made.origin = origin
            return made
        module = made.net if isinstance(made, Adaptable) else made
        if isinstance(made, Adaptable):
            example = None if preprocessing else torch.zeros(2, *made.inputs.shape)
            known, preprocessing, meaning = made.classes, preprocessing or made.preprocessing, _meaning(made) | meaning
    if weights:
        state = read_weights(weights)
        load_weights(module, hubs.under_module_names(module, state) if origin.config else state, weights, True)
        if preprocessing and (preprocessing.channels, input_channels(module)) == (3, 1) and origin.net:
            grey = {"mean": (fmean(preprocessing.mean),), "std": (fmean(preprocessing.std),), "channels": 1}
            preprocessing = preprocessing.model_copy(update=grey)
            progress.note(f"{weights} takes one channel, so images are made grey. If not so, give --preprocessing.")

    if origin.generic and (width := task.fixed_width()):
        resize_heads(module, width)
        known = ()
        origin = replace(origin, headless=True)

    if preprocessing is None and example is None:
        preprocessing = _guessed_preprocessing(module, name, first_shape, task)
    parts = stated(module) if origin.net else None
    model = Adaptable(module, example=example, classes=classes, preprocessing=preprocessing, _parts=parts, **meaning)
    if classes is None and len(known) == len(model.classes):
        model.classes = tuple(known)
    model.origin = origin
    return model


def task_named(task: str | Task) -> Task:
    """A built-in task, or the user's own as "package.module:Class"."""
    if not isinstance(task, str) or not FACTORY.fullmatch(task):
        return task_for(task)
    made = _imported_and_called(task)
    if not isinstance(made, Task):
        raise InputError(f"{task} must be a subclass of acclimate.Task, not {type(made).__name__}.")
    return made


def resolve_net(name: str) -> str | Adaptable:
    """A NET argument: a model if it names one, else the name of a net to train from scratch."""
    return load(name) if names_model(name) else name


def names_model(name: str) -> bool:
    return name.endswith(".safetensors") or Path(name).is_file() or _is_code(name)


def create(name: str, classes: Sequence[str], task: Task, preprocessing: Preprocessing, **meaning: Any) -> Adaptable:
    """A freshly initialised model from a net's name."""
    net = builtin.build(name, task.outputs_for(classes))
    model = Adaptable(net, classes=classes, preprocessing=preprocessing, task=task, _parts=stated(net), **meaning)
    model.origin = Origin(name)
    return model


def preprocessing_of(name: str) -> Preprocessing:
    return Preprocessing.parse(builtin.input_of(name), name)


def _meaning(model: Adaptable) -> dict[str, Any]:
    return {"task": model.task, "inputs": model.inputs.kind, "features": model.backbone.feature_layer}


def _is_code(name: str) -> bool:
    return hubs.is_named(name) or bool(FACTORY.fullmatch(name))


def _call(name: str) -> nn.Module | Adaptable:
    made = _imported_and_called(name)
    if not isinstance(made, nn.Module | Adaptable):
        raise InputError(f"{name} must return a torch.nn.Module or an Adaptable, not a {type(made).__name__}.")
    return made


def _imported_and_called(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # unlike `python`, an installed command does not look in the current folder
    with seeded(CPU, "factory"):  # so that random weights are the same in every command
        try:
            factory = pkgutil.resolve_name(name)
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"Cannot import {name}: {with_place(error)}") from error
        try:
            return factory()
        except Exception as error:
            raise InputError(f"Calling {name} without arguments failed: {with_place(error)}") from error


def _guessed_preprocessing(net: nn.Module, name: str, first_shape: FirstShape | None, task: Task) -> Preprocessing:
    if first_shape is None:
        raise InputError(f"{name} does not say what input it takes. Give its preprocessing.")
    size = task.input_size(*first_shape())
    wanted = Preprocessing(size=size, channels=1 if input_channels(net) in (None, 1) else 3)
    shape = f"{wanted.channels}×{size[0]}×{size[1]}"
    progress.note(f"Feeding {name} {shape} images from 0 to 1. If it needs others, give --preprocessing.")
    return wanted


def _read(path: str, net: nn.Module | str | None, meaning: dict[str, Any]) -> Adaptable:
    header, tensors = formats.read(path, formats.ModelHeader)
    saved: dict[str, Any] = {"task": header.task, "inputs": header.inputs, "features": header.features}
    factory = net if isinstance(net, str) and net != header.net else None
    with torch.random.fork_rng(devices=[]):
        if factory:
            made = _call(factory)
            module = made.net if isinstance(made, Adaptable) else made
            if isinstance(made, Adaptable) and header.task not in TASKS:
                saved["task"] = made.task
        else:
            module = net if isinstance(net, nn.Module) else _rebuilt(header, path)
    if isinstance(task := (saved | meaning)["task"], str) and task not in TASKS:
        raise InputError(
            f"{path} has the task {task}, which is not one of {listing(TASKS)}, and no file may have code imported. "
            f"Add --task {task}, or open it with acclimate.load(path, task=...)."
        )
    load_weights(module, tensors, path, any_ends=module is not net)
    example = torch.zeros(2, *header.input_shape)
    parts = None if factory or module is net else stated(module)
    model = Adaptable(module, example=example, preprocessing=header.preprocessing, _parts=parts, **saved | meaning)
    # A binary model's two names mean nothing to another task of the same one output.
    if len(header.classes) <= len(model.classes) or model.backbone.width > 1:
        model.classes = model.task.class_names(header.classes, model.backbone.width)
    model.readings = {reading.name: reading for reading in header.readings}
    model.origin = Origin(header.net, header.config, factory or header.factory)
    # A profile describes the features and the classes that it was measured with.
    same = model.backbone.feature_layer == header.features and (
        name_of(model.task) == header.task or "task" not in meaning
    )
    source = Domain(None, header.training, header.signature)
    model.put(SOURCE, replace(source, profile=header.profile, appearance=header.appearance) if same else source)
    return model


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
