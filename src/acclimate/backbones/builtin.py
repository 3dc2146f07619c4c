"""Networks by name."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from acclimate.backbones.detectors.centernet import CenterNet
from acclimate.backbones.digit import digit_net, lenet, svhnet
from acclimate.backbones.unet import UNet
from acclimate.support.errors import InputError

MAX_WIDTH = 512
DIGIT = re.compile(r"digit(?:-(printed)|-([1-9][0-9]{0,2}))?")
CLASSIC: dict[str, Callable[[int], nn.Module]] = {
    "lenet": lenet,
    "svhnet": svhnet,
    "unet": UNet,
    "centernet": CenterNet,
}


def is_named(name: str) -> bool:
    return name in CLASSIC or bool(DIGIT.fullmatch(name))


def input_of(name: str) -> dict[str, Any]:
    """The preprocessing that the net needs."""
    if name not in CLASSIC:
        _digit_options(name)
    if name in ("unet", "centernet"):
        return {"size": 256, "channels": 3}
    return {"size": 28, "channels": 1} if name == "lenet" else {"size": 32, "channels": 3}


def build(name: str, classes: int) -> nn.Module:
    return CLASSIC[name](classes) if name in CLASSIC else digit_net(classes, **_digit_options(name))


def _digit_options(name: str) -> dict[str, Any]:
    match = DIGIT.fullmatch(name)
    if not match or int(match[2] or 0) > MAX_WIDTH:
        raise InputError(
            f"Unknown net '{name}'. The nets are digit, digit-printed, digit-WIDTH up to {MAX_WIDTH} "
            "(such as digit-32), lenet, svhnet, unet, centernet, timm:NAME, torchvision:NAME, hf:REPO and "
            "package.module:factory."
        )
    return {"width": int(match[2] or 128), "printed": bool(match[1])}
