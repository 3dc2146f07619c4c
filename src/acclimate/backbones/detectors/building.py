"""Building torchvision's detectors as their weights need them.

Its functions freeze the batch norms, and for some weights set their ε to zero, only when they download those weights.
"""

from collections.abc import Mapping
from typing import Any
from unittest import mock

from torch import Tensor, nn

from acclimate.backbones.detectors.vision import Torchvision
from acclimate.backbones.layers import is_frozen
from acclimate.support.errors import InputError, require

KEY = "torchvision"  # of the config that a model's file keeps
EPSILON = 1e-5
FULL_TAIL = 960  # channels


def is_detector(name: str) -> bool:
    models = require("torchvision.models", "torchvision")
    return name in models.list_models(models.detection)


def build(name: str, classes: int | None = None, frozen_eps: float | None = None, full_tail: bool = False) -> nn.Module:
    """Build an untrained detector. `frozen_eps` freezes its backbone's batch norms; `full_tail` is for SSDLite."""
    if not is_detector(name):
        raise InputError(f"torchvision has no detector '{name}'.")
    models = require("torchvision.models", "torchvision")

    # SSDLite halves its backbone's last layers unless it downloads ImageNet's weights, and has no argument for that.
    def backbone(**options: Any) -> nn.Module:
        return models.mobilenet_v3_large(**options | {"reduced_tail": not full_tail})

    with mock.patch.object(models.detection.ssdlite, "mobilenet_v3_large", backbone):
        net = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    for path, layer in list(net.backbone.named_modules()) if frozen_eps is not None else ():
        if isinstance(layer, nn.BatchNorm2d):
            frozen = require("torchvision.ops", "torchvision").FrozenBatchNorm2d(layer.num_features, frozen_eps)
            net.backbone.set_submodule(path, frozen)
    return net


def build_for(name: str, state: Mapping[str, Tensor]) -> nn.Module:
    """Build a detector that fits `state`: its class count, and frozen batch norms if it has no batch counters."""
    full_tail = _has_full_tail(state)
    usual = build(name, full_tail=full_tail)
    classes = Torchvision(usual).width
    for key, tensor in usual.state_dict().items():
        if "cls_" in key or "classification_head" in key:
            theirs = next((own for full, own in state.items() if full.endswith(key)), tensor)
            if theirs.shape != tensor.shape and theirs.shape[1:] == tensor.shape[1:]:
                classes = classes * len(theirs) // len(tensor)
                break
    frozen = not any(key.endswith("num_batches_tracked") for key in state)
    return build(name, classes, EPSILON if frozen else None, full_tail)


def config_of(name: str, net: nn.Module) -> dict[str, Any]:
    """Return the config with the arguments that `build` needs to rebuild this network."""
    frozen_eps = next((layer.eps for layer in net.modules() if is_frozen(layer)), None)
    tail = {"full_tail": True} if _has_full_tail(net.state_dict()) else {}
    return {KEY: {"name": name, "classes": Torchvision(net).width, "frozen_eps": frozen_eps, **tail}}


def _has_full_tail(state: Mapping[str, Tensor]) -> bool:
    return any(key.endswith("backbone.extra.0.0.0.weight") and own.shape[1] == FULL_TAIL for key, own in state.items())
