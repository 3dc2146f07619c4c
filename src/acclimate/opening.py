"""Models from a net's name, a saved file or the user's factory."""

import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acclimate import formats, nets, progress
from acclimate.core import SOURCE
from acclimate.data.images import CPU
from acclimate.data.loading import first_shape
from acclimate.data.preprocessing import Preprocessing
from acclimate.errors import InputError, brief
from acclimate.files import PathLike
from acclimate.model import Adaptable
from acclimate.nets import hubs
from acclimate.nets.weights import load_weights, read_weights
from acclimate.seeds import seeded

FACTORY = re.compile(r"[\w.]+:\w+")
MAX_GUESSED_SIDE = 224


def load(
    path: PathLike,
    net: nn.Module | str | None = None,
    *,
    weights: PathLike | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> Adaptable:
    """Open a saved model, or a net by name, such as "timm:resnet18.a1_in1k" or "package.module:factory".

    A file made from your own module needs `net`: a fresh module, or its factory's name. A named net takes your own
    `weights`, and `classes` and `preprocessing` in place of those that come with it.
    """
    return open_model(os.fspath(path), net, weights, classes, preprocessing)


def open_model(
    name: str,
    net: nn.Module | str | None = None,
    weights: PathLike | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    like: Any = None,
) -> Adaptable:
    """As `load`. A factory's bare module takes its input size from the data `like`, if nothing else gives it."""
    if Path(name).is_file() or not (_is_code(name) or (weights and nets.is_named(name))):
        if weights or classes or preprocessing:
            raise InputError(f"Weights, classes and preprocessing go with a net's name, and {name} is not one.")
        return _read(name, net)
    if net is not None:
        raise InputError(f"{name} is a net already. A second one goes with a model's file only.")

    config, known = None, list[str]()
    if hubs.is_named(name):
        module, wanted, known, config = hubs.fetch(name, pretrained=weights is None)  # type: ignore[assignment]
        preprocessing = preprocessing or Preprocessing.parse(wanted, name)
    elif nets.is_named(name):
        module, preprocessing = nets.build(name, 2), preprocessing or preprocessing_of(name)
    else:
        made = _call(name)
        if isinstance(made, Adaptable) and not (weights or classes or preprocessing):
            made._factory = name
            return made
        module = made.net if isinstance(made, Adaptable) else made
        if isinstance(made, Adaptable):
            known, preprocessing = list(made.classes), preprocessing or made.preprocessing
    if weights:
        state = read_weights(weights)
        load_weights(module, hubs.under_module_names(module, state) if config else state, weights, resize_head=True)

    if preprocessing is None:
        model = _sized_by_data(module, name, classes, like)
    else:
        model = Adaptable(module, classes=classes, preprocessing=preprocessing)
    if classes is None and len(known) == len(model.classes):
        model.classes = tuple(known)
    if hubs.is_named(name) or nets.is_named(name):
        model._net_name, model._net_config, model._generic = name, config, weights is None
    else:
        model._factory = name
    return model


def resolve_net(name: str) -> str | Adaptable:
    """A NET argument: a model if it names one, else the name of a net to train from scratch."""
    return load(name) if names_model(name) else name


def names_model(name: str) -> bool:
    return name.endswith(".safetensors") or Path(name).is_file() or _is_code(name)


def create(name: str, classes: Sequence[str]) -> Adaptable:
    """A freshly initialised model from a net's name."""
    model = Adaptable(nets.build(name, len(classes)), classes=classes, preprocessing=preprocessing_of(name))
    model._net_name = name
    return model


def preprocessing_of(name: str) -> Preprocessing:
    return Preprocessing.parse(nets.input_of(name), name)


def _is_code(name: str) -> bool:
    return hubs.is_named(name) or bool(FACTORY.fullmatch(name))


def _call(name: str) -> nn.Module | Adaptable:
    if "" not in sys.path:
        sys.path.append("")  # unlike `python`, an installed command does not look in the current folder
    try:
        with seeded(CPU, "factory"):  # so that random weights are the same in every command
            made = pkgutil.resolve_name(name)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot import the factory {name}, or call it without arguments: {brief(error)}.") from error
    if not isinstance(made, nn.Module | Adaptable):
        raise InputError(f"{name} must return a torch.nn.Module or an Adaptable, not a {type(made).__name__}.")
    return made


def _sized_by_data(net: nn.Module, name: str, classes: Sequence[str] | None, like: Any) -> Adaptable:
    if like is None:
        raise InputError(f"{name} does not say what input it takes. Give its preprocessing.")
    size = first_shape(like)
    size = (MAX_GUESSED_SIDE, MAX_GUESSED_SIDE) if max(size) > MAX_GUESSED_SIDE else size
    first = next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)
    wanted = Preprocessing(size=size, channels=1 if first is None or first.in_channels == 1 else 3)
    shape = f"{wanted.channels}×{size[0]}×{size[1]}"
    progress.console.print(f"Feeding {name} {shape} images from 0 to 1. If it needs others, give --preprocessing.")
    return Adaptable(net, classes=classes, preprocessing=wanted)


def _read(path: str, net: nn.Module | str | None) -> Adaptable:
    header, tensors = formats.read(path, formats.ModelHeader)
    factory = net if isinstance(net, str) and net != header.net else None
    with torch.random.fork_rng(devices=[]):
        if factory:
            made = _call(factory)
            module = made.net if isinstance(made, Adaptable) else made
        elif isinstance(net, nn.Module):
            module = net
        elif header.net is None:
            raise InputError(
                f"{path} holds the weights of a custom module, and no file may have code imported. Add --net "
                f"{header.factory or 'package.module:factory'}, or open it with acclimate.load(path, net)."
            )
        elif header.config is not None:
            module = hubs.from_config(header.config, len(header.classes))
        elif header.net.startswith(("timm:", "torchvision:")):
            module = hubs.fetch(header.net, pretrained=False).net
        else:
            module = nets.build(header.net, len(header.classes))
    load_weights(module, tensors, path, resize_head=module is not net)
    example = torch.zeros(2, *header.input_shape)
    model = Adaptable(module, example=example, classes=header.classes, preprocessing=header.preprocessing)
    model._net_name, model._net_config, model._factory = header.net, header.config, factory or header.factory
    model._training[SOURCE] = header.training
    if header.signature:
        model._signatures[SOURCE] = header.signature
    return model
