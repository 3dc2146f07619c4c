"""What each publisher's networks are known to be, so that nothing has to be found by trial."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from acclimate.backbones.layers import WEIGHTED
from acclimate.backbones.outputs import Key


class Parts(NamedTuple):
    """All these networks return logits, and keep their images along the first axis of every layer."""

    output: Key
    heads: tuple[str, ...]  # empty where the publisher has no rule


def stated(net: nn.Module) -> Parts:
    """For a network that was built from its name, and so is as its publisher made it."""
    return PUBLISHERS[type(net).__module__.partition(".")[0]](net)


def _timm(net: Any) -> Parts:
    classifiers = net.get_classifier()
    classifiers = classifiers if isinstance(classifiers, tuple) else (classifiers,)
    inside = {layer for classifier in classifiers for layer in classifier.modules()}
    return Parts(None, _heads(net, (path for path, layer in net.named_modules() if layer in inside)))


def _torchvision(net: nn.Module) -> Parts:
    segments = ".segmentation." in type(net).__module__
    paths = [path for path, layer in net.named_modules() if isinstance(layer, WEIGHTED)]
    sums_two_heads = type(net).__name__ == "LRASPP"
    return Parts("out" if segments else None, () if sums_two_heads else (paths[-1],))


def _transformers(net: nn.Module) -> Parts:
    paths = (path for path, _ in net.named_modules() if "classifier" in path and "auxiliary" not in path)
    return Parts("logits", _heads(net, paths))


def _built_in(net: nn.Module) -> Parts:
    return Parts(None, ("classifier",))


def _heads(net: nn.Module, paths: Iterable[str]) -> tuple[str, ...]:
    """The last weighted layer among `paths`, after its twin in a distilled network."""
    layers = {path: net.get_submodule(path) for path in paths}
    shapes = {path: layer.weight.shape for path, layer in layers.items() if isinstance(layer, WEIGHTED)}
    last_two = list(shapes)[-2:]
    return tuple(path for path in last_two if shapes[path] == shapes[last_two[-1]])


# By the package that defines a network's class. Our own are stock `Sequential`s, but for the segmenter.
PUBLISHERS: dict[str, Callable[[Any], Parts]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
    "torch": _built_in,
    "acclimate": _built_in,
}
