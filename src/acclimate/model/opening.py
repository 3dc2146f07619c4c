"""Models from a net's name, the user's factory or a saved file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acclimate.backbones import builtin, hubs
from acclimate.backbones.detectors.yolo import unwrapped
from acclimate.backbones.outputs import Key
from acclimate.backbones.parts import known_parts
from acclimate.backbones.positions import fit_positions
from acclimate.backbones.weights import (
    Weights,
    load_weights,
    read_weights,
    resize_heads,
    select_state_dict,
    with_plain_head,
)
from acclimate.backbones.zero_shot import PROMPT, Prompts
from acclimate.data.images import CPU
from acclimate.data.preprocessing import Preprocessing
from acclimate.model import preparing
from acclimate.model.adaptable import Adaptable
from acclimate.model.description import Description, Given, Origin, Size
from acclimate.model.factories import FACTORY, call_factory, task_named
from acclimate.model.model_file import read_model
from acclimate.model.preparing import Layer
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.support.readings import Readings, readings_of, recording, settle
from acclimate.support.seeds import seeded
from acclimate.tasks import Inputs, Task, task_for, task_of_module, task_of_net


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
    if given.task is not None:
        given = replace(given, task=task_named(given.task))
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
            raise InputError(f"--weights and --preprocessing apply only to a network's name, and {name} is not one.")
        return read_model(name, net, given)
    if net is not None:
        raise InputError(f"{name} already names a network. Give --net only with a model's file.")
    weights = Weights({})
    if given.weights:
        hubs.check_takes_weights(name)
        weights = read_weights(given.weights)
    if hubs.is_named(name) or builtin.is_named(name):
        return _from_name(name, given, weights)
    return _from_factory(name, given, weights, first_shape)


def _from_name(name: str, given: Given, weights: Weights) -> Adaptable:
    """Open a hub's network or a built-in one, and wrap it as an `Adaptable`."""
    keywords = given.keywords
    with recording() as readings:
        if given.task is None and (own := task_of_net(name) or hubs.declared_task(name)):
            keywords["task"] = task_for(own)
            settle("task", keywords["task"].name, "declared", name)
        task = task_for(keywords.get("task"))
        with seeded(CPU, "hub"):  # a new decoder or head is random, and must not differ between runs
            module, steps, known, config, headless, generic = _fetched(name, given, weights, task)
        declared = preparing.published(steps, given.preprocessing)
        if "inputs" not in keywords and "size" in declared:
            keywords["inputs"] = settle("inputs", usual_inputs(declared["size"]), "default", f"the size of {name}")
        states = {key: hubs.under_module_names(module, state) for key, state in weights.states.items()}
        if _load_and_resize(module, given, weights._replace(states=states)):
            generic = headless = True
        # The publisher's preprocessing is known to fit its own weights. For the user's, it is only a default.
        layers = [Layer(declared, "default" if given.weights else "declared", name), *_overrides(given, weights)]
        preprocessing = preparing.merge(layers, module, name)
    if generic and (width := task.wrapping.fixed_width()) and (headless or len(known) not in (1, 2)):
        resize_heads(module, width)
        known = ()
        headless = True
    if known and given.classes is None:
        readings |= readings_of({"classes": list(known)}, "declared", name)
    readings |= _recorded_classes(given, weights)
    origin = Origin(name, config, generic=generic, headless=headless)
    description = Description(origin, readings, known_parts(module), given.threshold)
    return Adaptable(module, classes=given.classes, preprocessing=preprocessing, _description=description, **keywords)


def _overrides(given: Given, weights: Weights) -> list[Layer]:
    """Return what the checkpoint says of the preprocessing, and over it what the user says."""
    recorded = Layer(weights.preprocessing, "declared", "the checkpoint")
    return [recorded, Layer(given.fields, "given", "--size or --preprocessing")]


def _recorded_classes(given: Given, weights: Weights) -> Readings:
    names = list(weights.classes)
    if given.classes is not None and sorted(given.classes) == sorted(names) and list(given.classes) != names:
        raise InputError(
            f"--classes gives the order {listing(given.classes)}, but {given.weights} was trained with the order "
            f"{listing(names)}. Leave out --classes."
        )
    return readings_of({"classes": names}, "declared", "the checkpoint") if names and given.classes is None else {}


def _fetched(name: str, given: Given, weights: Weights, task: Task) -> hubs.HubNetwork:
    if builtin.is_named(name):
        return hubs.HubNetwork(builtin.build(name, 2), partial(builtin.input_of, name), ())
    role = task.defaults.role
    if given.task is not None:
        hubs.check_role(name, role)
    if role == hubs.DETECTOR and given.weights and name.startswith("torchvision:"):
        return hubs.fetch_detector_for(name, max(weights.states.values(), key=len))  # not a loss or an optimiser's
    if role != hubs.CLASSIFIER or not _is_zero_shot(name, given):
        return hubs.fetch(name, not given.weights, role)
    if not given.classes:
        return hubs.fetch_zero_shot(name, None)
    if task.codec.form not in ("one", "many"):
        raise InputError(f"{name} has no zero-shot head for '{task.name}'. Leave out --classes, and train one.")
    if task.codec.form == "one" and len(given.classes) < 2:
        raise InputError(f"{name} chooses among the classes that it is given, so it needs at least two.")
    if given.prompt is None:
        template = settle("prompt", PROMPT, "default")
    else:
        template = settle("prompt", given.prompt, "given", "--prompt")
    return hubs.fetch_zero_shot(name, Prompts(given.classes, template, task.codec.form == "many"))


def _is_zero_shot(name: str, given: Given) -> bool:
    return not given.weights and hubs.reads_text(name)


def _from_factory(name: str, given: Given, weights: Weights, first_shape: preparing.FirstShape | None) -> Adaptable:
    made = call_factory(name)
    headless = isinstance(made, Adaptable) and made.origin.headless and not given.weights
    if isinstance(made, Adaptable) and given == Given():
        made.origin = Origin(factory=name, generic=headless, headless=headless)
        return made
    module = made.net if isinstance(made, Adaptable) else unwrapped(made)
    keywords = given.keywords
    example = preprocessing = None
    with recording() as readings:
        headless |= _load_and_resize(module, given, weights)
        layers = _overrides(given, weights)
        if not isinstance(made, Adaptable):
            task = task_for(task_of_module(module, keywords.get("task")))
            preprocessing = preparing.for_plain_module(module, name, given.preprocessing, layers, first_shape, task)
        elif made.preprocessing or given.fields:
            declared = made.preprocessing.model_dump() if made.preprocessing else {}
            # The user's own code says how to prepare images, and a checkpoint's settings may not have been used.
            preprocessing = preparing.merge([Layer(declared, "declared", name), layers[-1]], module, name)
        else:
            example = torch.zeros(1, *made.inputs.shape)
    dtypes = made.dtypes if isinstance(made, Adaptable) else {}
    if isinstance(made, Adaptable):
        keywords = _keywords(made) | keywords
        readings = {**made.readings, **readings}
    if "classes" not in readings:
        readings |= _recorded_classes(given, weights)
    origin = Origin(factory=name, generic=headless, headless=headless)
    description = Description(origin, readings, threshold=given.threshold, dtypes=dtypes)
    keywords |= {"example": example, "classes": given.classes, "preprocessing": preprocessing}
    model = Adaptable(module, _description=description, **keywords)
    if isinstance(made, Adaptable) and given == Given(threshold=given.threshold):  # its profile and adapters still fit
        for domain in made.domains:
            model.put(domain, made.domain(domain))
    return model


def _load_and_resize(module: nn.Module, given: Given, weights: Weights) -> bool:
    """Load the checkpoint, fit the network to the input size, and return whether its trained head was lost."""
    headless = False
    fields = {**weights.preprocessing, **given.fields}
    size = Preprocessing.parse({"size": fields["size"]}, "The size").size if "size" in fields else ()
    if given.weights:
        state = select_state_dict(module, weights.states, given.weights, given.weights_key)
        state, headless = with_plain_head(module, state)
        try:
            load_weights(module, state, given.weights, True)
        except InputError:
            if not fit_positions(module, size):  # they may have been trained at that size
                raise
            load_weights(module, state, given.weights, True)
    fit_positions(module, size)
    return headless


def resolve_net(name: str) -> str | Adaptable:
    """A NET argument: a model if it names one, else the name of a net to train from scratch."""
    return load(name) if names_model(name) else name


def names_model(name: str) -> bool:
    return name.endswith(".safetensors") or Path(name).is_file() or _is_code(name)


def usual_inputs(size: Size) -> str:
    """Return the default kind of inputs for a net that was made for this size. Resizing the net does not change it."""
    return Inputs.of((3, *Preprocessing(size=size).size)).kind  # type: ignore[arg-type]


def with_output(model: Adaptable, output: Key, basis: str) -> Adaptable:
    """Wrap the same network again, with `output` selected as its prediction."""
    readings = {**model.readings, **readings_of({"output": output}, "proven", basis)}
    description = Description(model.origin, readings, dtypes=model.dtypes)
    keywords: dict[str, Any] = _keywords(model) | {"output": output, "example": torch.zeros(1, *model.inputs.shape)}
    return Adaptable(model.net, preprocessing=model.preprocessing, _description=description, **keywords)


def _keywords(model: Adaptable) -> dict[str, Any]:
    """Return the arguments with which `Adaptable` wraps this model's network in the same way again."""
    keywords: dict[str, Any] = {"inputs": model.inputs.kind, "features": model.backbone.feature_layer}
    if not model.backbone.rivals:
        return keywords | {"task": model.task, "output": model.backbone.output}
    return keywords | ({"task": model.task} if model.readings["task"].origin == "given" else {})


def _is_code(name: str) -> bool:
    return hubs.is_named(name) or bool(FACTORY.fullmatch(name))
