"""Building torchvision's detectors as their weights need them.

Its functions freeze the batch norms, and for some weights set their ε to zero, only when they download those weights.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from acclimate.backbones.detectors.vision import Torchvision
from acclimate.backbones.layers import is_frozen
from acclimate.support.errors import InputError, require

KEY = "torchvision"  # of the config that a model's file keeps
EPSILON = 1e-5


def is_detector(name: str) -> bool:
    models = require("torchvision.models", "torchvision")
    return name in models.list_models(models.detection)


def build(name: str, classes: int | None = None, frozen_eps: float | None = None) -> nn.Module:
    """Untrained. With `frozen_eps`, the batch norms of its backbone are frozen."""
    if not is_detector(name):
        raise InputError(f"torchvision has no detector '{name}'.")
    models = require("torchvision.models", "torchvision")
    net = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    for path, layer in list(net.backbone.named_modules()) if frozen_eps is not None else ():
        if isinstance(layer, nn.BatchNorm2d):
            frozen = require("torchvision.ops", "torchvision").FrozenBatchNorm2d(layer.num_features, frozen_eps)
            net.backbone.set_submodule(path, frozen)
    return net


def build_for(name: str, state: Mapping[str, Tensor]) -> nn.Module:
    """With the classes that the user's weights have. Frozen batch norms count no batches."""
    usual = build(name)
    classes = Torchvision(usual).width
    for key, tensor in usual.state_dict().items():
        if "cls_" in key or "classification_head" in key:
            theirs = next((own for full, own in state.items() if full.endswith(key)), tensor)
            if theirs.shape != tensor.shape and theirs.shape[1:] == tensor.shape[1:]:
                classes = classes * len(theirs) // len(tensor)
                break
    frozen = not any(key.endswith("num_batches_tracked") for key in state)
    return build(name, classes, EPSILON if frozen else None)


def config_of(name: str, net: nn.Module) -> dict[str, Any]:
    """The arguments of `build`."""
    frozen_eps = next((layer.eps for layer in net.modules() if is_frozen(layer)), None)
    return {KEY: {"name": name, "classes": Torchvision(net).width, "frozen_eps": frozen_eps}}
