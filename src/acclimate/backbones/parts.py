"""The known output key and heads of each library's networks, so that they need not be found by probing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from acclimate.backbones.layers import weighted_layers
from acclimate.backbones.outputs import Key


class Parts(NamedTuple):
    """A known network's output key and heads. It returns logits, and has the batch on axis 0 in every layer."""

    output: Key
    heads: tuple[str, ...]  # empty where the publisher has no rule


def known_parts(net: Any) -> Parts:
    """Return the `Parts` of a network that was built from its name, and so is unmodified."""
    library = type(net).__module__.partition(".")[0]
    layers = weighted_layers(net)
    if library == "timm":
        classifiers = net.get_classifier()
        classifiers = classifiers if isinstance(classifiers, tuple) else (classifiers,)
        inside = {layer for classifier in classifiers for layer in classifier.modules()}
        return Parts(None, last_heads({path: layer for path, layer in layers.items() if layer in inside}))
    if library == "torchvision":
        segments = ".segmentation." in type(net).__module__
        sums_two_heads = type(net).__name__ == "LRASPP"
        return Parts("out" if segments else None, () if sums_two_heads else (list(layers)[-1],))
    if library == "transformers":
        named = {path: layer for path, layer in layers.items() if "classifier" in path and "auxiliary" not in path}
        return Parts("logits", last_heads(named))
    return Parts(None, ("classifier",))  # one of our own


def last_heads(layers: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the path of the last of these layers, preceded by a distillation head of the same shape, if any."""
    last_two = list(layers)[-2:]
    return tuple(path for path in last_two if layers[path].weight.shape == layers[last_two[-1]].weight.shape)
