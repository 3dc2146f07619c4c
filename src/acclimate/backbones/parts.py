"""The known output key and heads of each library's networks, so that they need not be found by probing."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from acclimate.backbones.layers import WEIGHTED
from acclimate.backbones.outputs import Key


class Parts(NamedTuple):
    """A known network's output key and heads. It returns logits, and has the batch on axis 0 in every layer."""

    output: Key
    heads: tuple[str, ...]  # empty where the publisher has no rule


def stated(net: nn.Module) -> Parts:
    """Return the `Parts` of a network that was built from its name, and so is unmodified."""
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
    """Return the last weighted layer among `paths`, preceded by a distillation head of the same shape, if any."""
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
