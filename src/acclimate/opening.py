"""Models from a net's name, a saved file or the user's factory."""

import pkgutil
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from acclimate import formats, nets
from acclimate.core import SOURCE
from acclimate.data.images import CPU
from acclimate.data.preprocessing import Preprocessing
from acclimate.errors import InputError, brief, listing
from acclimate.files import PathLike
from acclimate.model import Adaptable
from acclimate.seeds import seeded

FACTORY = re.compile(r"[\w.]+:\w+")


def open_model(name: str) -> Adaptable:
    """A MODEL argument: a saved file, or `package.module:factory` for a function that returns an Adaptable."""
    if not FACTORY.fullmatch(name) or Path(name).is_file():
        return load(name)
    if "" not in sys.path:
        sys.path.append("")  # unlike `python`, an installed command does not look in the current folder
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the factory {name}: {brief(error)}.") from error
    with seeded(CPU, "factory"):  # so that random weights are the same in every command
        model = factory()
    if not isinstance(model, Adaptable):
        raise InputError(f"{name} must return acclimate.Adaptable(net, ...), not a {type(model).__name__}.")
    return model


def resolve_net(name: str) -> str | Adaptable:
    """A NET argument: a model if it names one, else the name of a net to train from scratch."""
    is_model = name.endswith(".safetensors") or Path(name).is_file() or FACTORY.fullmatch(name)
    return open_model(name) if is_model else name


def create(name: str, classes: Sequence[str]) -> Adaptable:
    """A freshly initialised model from a net's name."""
    model = Adaptable(nets.build(name, len(classes)), classes=classes, preprocessing=preprocessing_of(name))
    model._net_name = name
    return model


def preprocessing_of(name: str) -> Preprocessing:
    return Preprocessing.parse(nets.input_of(name), name)


def load(path: PathLike, net: nn.Module | None = None) -> Adaptable:
    """Open a saved model. One made from your own module needs a fresh `net` to take the weights."""
    header, tensors = formats.read(path, formats.ModelHeader)
    if net is None:
        if header.net is None:
            raise InputError(f"{path} holds the weights of a custom module. Open it with acclimate.load(path, net).")
        with torch.random.fork_rng(devices=[]):
            net = nets.build(header.net, len(header.classes))
    shapes, saved = ({k: t.shape for k, t in state.items()} for state in (net.state_dict(), tensors))
    if wrong := sorted({key for key, _ in shapes.items() ^ saved.items()}):
        raise InputError(f"{path} does not fit this network: they differ in {listing(wrong, most=3)}.")
    net.load_state_dict(tensors)
    example = torch.zeros(2, *header.input_shape)
    model = Adaptable(net, example=example, classes=header.classes, preprocessing=header.preprocessing)
    model._net_name, model._training[SOURCE] = header.net, header.training
    return model
