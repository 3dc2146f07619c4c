"""Models from a net's name, a saved file or the user's factory."""

import os
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acclimate.backbones import builtin, hubs
from acclimate.backbones.detectors.yolo import unwrapped
from acclimate.backbones.output_choice import Saved
from acclimate.backbones.outputs import Key
from acclimate.backbones.parts import stated
from acclimate.backbones.positions import fit_positions
from acclimate.backbones.weights import load_weights, own_copy, read_weights, resize_heads
from acclimate.backbones.zero_shot import PROMPT, Prompts
from acclimate.data.images import CPU
from acclimate.data.labels import numerals
from acclimate.data.matching import CLASS_ORDER
from acclimate.data.preprocessing import Preprocessing
from acclimate.model import formats, preparing
from acclimate.model.adaptable import Adaptable
from acclimate.model.base import PREPROCESSING, Origin
from acclimate.model.domain import Domain
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, listing, with_place
from acclimate.support.files import PathLike
from acclimate.support.readings import Reading, recording, settle
from acclimate.support.seeds import seeded
from acclimate.tasks import TASKS, Inputs, Task, name_of, task_for, task_of_module, task_of_net

FACTORY = re.compile(r"[\w.]+:\w+")

Size = int | tuple[int, int]


@dataclass(frozen=True)
class Given:
    """What the user says about a network. The fields are the keywords of `load`."""

    weights: PathLike | None = None
    weights_key: str | None = None
    classes: Sequence[str] | None = None
    preprocessing: Mapping[str, Any] | None = None  # only the fields that were given
    size: Size | None = None
    task: str | Task | None = None
    inputs: str | None = None
    features: str | None = None
    output: Key = None
    prompt: str | None = None
    threshold: float | None = None

    @property
    def meaning(self) -> dict[str, Any]:
        """The keywords for `Adaptable`."""
        task = None if self.task is None else task_named(self.task)
        keywords = {"task": task, "inputs": self.inputs, "features": self.features, "output": self.output}
        return {name: value for name, value in keywords.items() if value is not None}

    @property
    def resized(self) -> dict[str, Size]:
        return {} if self.size is None else {"size": self.size}

    @property
    def fields(self) -> dict[str, Any]:
        """Those of the preprocessing, with the size."""
        return {**(self.preprocessing or {}), **self.resized}


def load(
    path: PathLike,
    net: nn.Module | str | None = None,
    *,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    size: Size | None = None,
    task: str | Task | None = None,
    inputs: str | None = None,
    features: str | None = None,
    output: Key = None,
    prompt: str | None = None,
    threshold: float | None = None,
) -> Adaptable:
    """Open a saved model, or a network by name.

    `task`, `inputs`, `features` and `output` are as for `Adaptable`, and replace what a file remembers.

    Args:
        path: A model's file, or a name such as "timm:resnet18.a1_in1k" or "package.module:factory".
        net: For a file that was made from your own module: a fresh module, or its factory's name.
        weights: Your own checkpoint for a named network.
        weights_key: Which copy of the weights to take, if the checkpoint holds several.
        classes: The names of the outputs. A CLIP or SigLIP gets its head from them.
        preprocessing: The fields that you set replace those that come with the network.
        size: Another input size.
        prompt: For a CLIP or SigLIP, a text with {} in place of the class name.
        threshold: For a detector, the score from which a box counts as found.

    Example:
        >>> model = acclimate.load("timm:resnet50", weights="last.pth", classes=["cat", "dog"])
    """
    fields = preprocessing.model_dump(exclude_unset=True) if preprocessing else None
    given = Given(weights, weights_key, classes, fields, size, task, inputs, features, output, prompt, threshold)
    return open_model(os.fspath(path), net, given)


def open_model(
    name: str, net: nn.Module | str | None, given: Given, first_shape: preparing.FirstShape | None = None
) -> Adaptable:
    """As `load`. A factory's bare module takes the size of the data's first image, if nothing else gives one."""
    model = _opened(name, net, replace(given, threshold=None), first_shape)
    if given.threshold is not None:
        model.set_threshold(given.threshold)
    return model


def _opened(
    name: str, net: nn.Module | str | None, given: Given, first_shape: preparing.FirstShape | None
) -> Adaptable:
    if given.weights_key is not None and not given.weights:
        raise InputError("--weights-key goes with --weights.")
    if given.prompt is not None and not (given.classes and _is_zero_shot(name, given)):
        raise InputError("--prompt goes with --classes and the name of a CLIP or SigLIP, such as hf:REPO.")
    if Path(name).suffix.lower() in (".onnx", ".ort") and Path(name).is_file():
        raise InputError(
            f"{name} is an ONNX graph, which can be run but not adapted. Name the PyTorch network that it was exported "
            "from as MODEL, such as timm:resnet18 or module:factory, and add --weights with its checkpoint."
        )
    if Path(name).is_file() or not (_is_code(name) or (given.weights and builtin.is_named(name))):
        if given.weights or given.preprocessing:
            raise InputError(f"Weights and preprocessing go with a net's name, and {name} is not one.")
        return _read(name, net, given)
    if net is not None:
        raise InputError(f"{name} is a net already. A second one goes with a model's file only.")
    if hubs.is_named(name) or builtin.is_named(name):
        return _published(name, given)
    return _from_factory(name, given, first_shape)


def _published(name: str, given: Given) -> Adaptable:
    """A hub's network, or a built-in one."""
    meaning = given.meaning
    known: Sequence[str] = ()
    with recording() as readings:
        if "task" not in meaning and (own := task_of_net(name) or hubs.declared_task(name)):
            meaning["task"] = task_for(own)
            settle("task", meaning["task"].name, "declared", name)
        task = task_for(meaning.get("task"))
        if hubs.is_named(name):
            if given.task is not None:
                hubs.check_role(name, task.defaults.role)
            with seeded(CPU, "hub"):  # a new decoder or head is random, and must not differ between runs
                (module, steps, known, config, headless), generic = _fetched(name, given, task)
            declared = preparing.published(steps, given.preprocessing)
            origin = Origin(name, config, generic=generic, headless=headless and generic)
        else:
            module = builtin.build(name, 2)
            declared = builtin.input_of(name)
            origin = Origin(name)
        if "inputs" not in meaning and "size" in declared:
            meaning["inputs"] = settle("inputs", usual_inputs(declared["size"]), "default", f"the size of {name}")
        _take_weights_and_size(module, given, renamed=origin.config is not None)
        preprocessing = preparing.laid_over(declared, given.fields, module, name)
    if origin.generic and (width := task.wrapping.fixed_width()) and (origin.headless or len(known) not in (1, 2)):
        resize_heads(module, width)
        known = ()
        origin = replace(origin, headless=True)
    model = Adaptable(module, classes=given.classes, preprocessing=preprocessing, _parts=stated(module), **meaning)
    model.origin = origin
    model.readings = {**model.readings, **readings}
    if given.classes is None and len(known) == len(model.classes):
        model.classes = tuple(known)
        model.know("classes", list(known), "declared", name)
    return model


def _fetched(name: str, given: Given, task: Task) -> tuple[hubs.Described, bool]:
    """A hub's network, and whether its head is the hub's own and not the user's."""
    if given.weights:
        hubs.check_takes_weights(name)
    if task.defaults.role == hubs.DETECTOR:  # it keeps its head, and is matched to the data by its classes' names
        if given.weights and name.startswith("torchvision:"):
            return hubs.fetch_detector_for(name, next(iter(read_weights(given.weights).values()))), False
        return hubs.fetch(name, not given.weights, hubs.DETECTOR), False
    if task.defaults.role != hubs.CLASSIFIER or not _is_zero_shot(name, given):
        return hubs.fetch(name, not given.weights, task.defaults.role), not given.weights
    if not given.classes:
        return hubs.fetch_zero_shot(name, None), True
    if task.codec.form not in ("one", "many"):
        raise InputError(f"Names give {name} no head for the task '{task.name}'. Leave out --classes, and train one.")
    if task.codec.form == "one" and len(given.classes) < 2:
        raise InputError(f"{name} chooses among the classes that it is given, so it needs at least two.")
    if given.prompt is None:
        template = settle("prompt", PROMPT, "default")
    else:
        template = settle("prompt", given.prompt, "given", "--prompt")
    return hubs.fetch_zero_shot(name, Prompts(given.classes, template, task.codec.form == "many")), False


def _is_zero_shot(name: str, given: Given) -> bool:
    return not given.weights and hubs.reads_text(name)


def _from_factory(name: str, given: Given, first_shape: preparing.FirstShape | None) -> Adaptable:
    made = _call(name)
    if isinstance(made, Adaptable) and given == Given():
        made.origin = Origin(factory=name)
        return made
    module = made.net if isinstance(made, Adaptable) else unwrapped(made)
    meaning = given.meaning
    example = preprocessing = None
    with recording() as readings:
        _take_weights_and_size(module, given)
        if not isinstance(made, Adaptable):
            task = task_for(task_of_module(module, meaning.get("task")))
            preprocessing = preparing.of_bare_module(
                module, name, given.preprocessing, given.resized, first_shape, task
            )
        elif made.preprocessing or given.fields:
            declared = made.preprocessing.model_dump() if made.preprocessing else {}
            preprocessing = preparing.laid_over(declared, given.fields, module, name)
        else:
            example = torch.zeros(1, *made.inputs.shape)
    if isinstance(made, Adaptable):
        meaning = _meaning(made) | meaning
        meaning["_saved"] = Saved(classes=made.classes)
    model = Adaptable(module, example=example, classes=given.classes, preprocessing=preprocessing, **meaning)
    model.origin = Origin(factory=name)
    if isinstance(made, Adaptable):
        if given.classes is None and len(made.classes) == len(model.classes):
            model.classes = made.classes
        _recall(model, made.readings)
    model.readings = {**model.readings, **readings}
    return model


def _take_weights_and_size(module: nn.Module, given: Given, renamed: bool = False) -> None:
    size = Preprocessing.parse({"size": given.fields["size"]}, "The size").size if "size" in given.fields else ()
    if given.weights:
        states = read_weights(given.weights)
        if renamed:
            states = {key: hubs.under_module_names(module, state) for key, state in states.items()}
        state = own_copy(module, states, given.weights, given.weights_key)
        try:
            load_weights(module, state, given.weights, True)
        except InputError:
            if not fit_positions(module, size):  # they may have been trained at that size
                raise
            load_weights(module, state, given.weights, True)
    fit_positions(module, size)


def _recall(model: Adaptable, earlier: Mapping[str, Reading]) -> None:
    """Take over earlier readings with their origins, but for those that are now settled otherwise."""
    now = model.readings
    kept = {name: old for name, old in earlier.items() if name not in now or now[name].value == old.value}
    model.readings = {**now, **kept}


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
    net = builtin.build(name, task.wrapping.outputs_for(classes))
    model = Adaptable(net, classes=classes, preprocessing=preprocessing, task=task, _parts=stated(net), **meaning)
    model.origin = Origin(name)
    for reading in PREPROCESSING:
        model.know(reading, model.readings[reading].value, "declared", name)
    return model


def usual_inputs(size: Size) -> str:
    """The kind of inputs of a net that was made for this size. It stays under another."""
    return Inputs.of((3, *Preprocessing(size=size).size)).kind  # type: ignore[arg-type]


def preprocessing_of(name: str, size: Size | None = None) -> Preprocessing:
    return Preprocessing.parse(builtin.input_of(name) | Given(size=size).resized, name)


def with_output(model: Adaptable, output: Key) -> Adaptable:
    """The same network, with one of its outputs for the answer."""
    meaning: dict[str, Any] = {**_meaning(model), "output": output}
    example = torch.zeros(1, *model.inputs.shape)
    chosen = Adaptable(model.net, example=example, preprocessing=model.preprocessing, **meaning)
    chosen.origin = model.origin
    chosen.dtypes = model.dtypes
    _recall(chosen, model.readings)
    return chosen


def _meaning(model: Adaptable) -> dict[str, Any]:
    """The keywords that wrap its network in the same way again."""
    meaning: dict[str, Any] = {"inputs": model.inputs.kind, "features": model.backbone.feature_layer}
    if not model.backbone.rivals:
        return meaning | {"task": model.task, "output": model.backbone.output}
    return meaning | ({"task": model.task} if model.readings["task"].origin == "given" else {})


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


def _read(path: str, net: nn.Module | str | None, given: Given) -> Adaptable:
    header, tensors = formats.read(path, formats.ModelHeader)
    net = unwrapped(net)
    readings = {reading.name: reading for reading in header.readings}
    if given.classes is not None:
        header = header.model_copy(update={"classes": _named(header.classes, given.classes, path)})
        readings["classes"] = Reading(name="classes", value=list(header.classes), origin="given", basis="--classes")
        readings.pop(CLASS_ORDER, None)
    meaning = given.meaning
    saved: dict[str, Any] = {"task": header.task, "inputs": header.inputs, "features": header.features}
    if "output" in readings:
        saved["output"] = readings["output"].value
    factory = net if isinstance(net, str) and net != header.net else None
    with torch.random.fork_rng(devices=[]):
        if factory:
            made = _call(factory)
            module = made.net if isinstance(made, Adaptable) else unwrapped(made)
            if isinstance(made, Adaptable) and (header.task not in TASKS or header.task == made.task.name):
                saved["task"] = made.task
        else:
            module = net if isinstance(net, nn.Module) else _rebuilt(header, path)
    if isinstance(task := (saved | meaning)["task"], str) and task not in TASKS:
        raise InputError(
            f"{path} has the task {task}, which is not one of {listing(TASKS)}, and no file may have code imported. "
            f"Add --task {task}, or open it with acclimate.load(path, task=...)."
        )
    if tensors.keys() != module.state_dict().keys():
        tensors = dict(own_copy(module, {"": tensors}, path))
    fit_positions(module, header.input_shape[1:])
    load_weights(module, tensors, path, any_ends=module is not net)
    preprocessing = header.preprocessing
    shape = header.input_shape
    if given.size is not None:
        if preprocessing is None:
            raise InputError(f"The inputs of {path} are not images, so they have no size to change.")
        preprocessing = Preprocessing.parse(preprocessing.model_dump() | given.resized, "--size")
        shape = (preprocessing.channels, *preprocessing.size)
        fit_positions(module, preprocessing.size)
    heads = readings["head"].value if "head" in readings and "output" not in meaning else ()
    parts = None if factory or module is net else stated(module)
    model = Adaptable(
        module,
        example=torch.zeros(1, *shape),
        preprocessing=preprocessing,
        _parts=parts,
        _saved=Saved(tuple(heads), old=header.version < 3, classes=header.classes),
        **saved | meaning,
    )
    same_output = "output" not in meaning or saved.get("output", model.backbone.output) == model.backbone.output
    # A binary model's two names mean nothing to another task of the same one output.
    fits = len(header.classes) <= len(model.classes) or model.backbone.width > 1
    if fits and (same_output or len(header.classes) == len(model.classes)):
        model.classes = model.task.class_names(header.classes, model.backbone.width)
    trained_on_them = header.version < 3 and bool(header.training)  # later files have the reading
    if "classes" in readings or trained_on_them or model.classes != numerals(len(model.classes)):
        model.know("classes", list(model.classes), "declared", "the model's file")
    anew = {*meaning, *(["input size"] if given.size else [])}
    for name in {*PREPROCESSING, *saved} & model.readings.keys() - anew:
        if model.readings[name].origin == "given":
            model.know(name, model.readings[name].value, "declared", "the model's file")
    _recall(model, {name: reading for name, reading in readings.items() if name not in anew})
    kept, now = (own.get("threshold") for own in (readings, model.readings))
    if kept and now and kept.origin == "given" and now.origin != "given":
        model.set_threshold(kept.value)
    model.origin = Origin(header.net, header.config, factory or header.factory, header.headless, header.headless)
    # A profile describes the input size, the features and the classes that it was measured with.
    same_task = name_of(model.task) == header.task or "task" not in meaning
    same_input = preprocessing == header.preprocessing
    same = same_task and same_output and same_input and model.backbone.feature_layer == header.features
    source = Domain(None, header.training, header.signature)
    model.put(SOURCE, replace(source, profile=header.profile, appearance=header.appearance) if same else source)
    return model


def _named(saved: Sequence[str], names: Sequence[str], path: str) -> tuple[str, ...]:
    """Names for a saved model's outputs, which only have numbers."""
    if tuple(saved) != numerals(len(saved)):
        raise InputError(f"{path} names its classes already: {listing(saved, 3)}. Leave out --classes.")
    if len(names) != len(saved):
        raise InputError(f"{path} has {len(saved)} classes, and --classes names {len(names)}.")
    return tuple(names)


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
