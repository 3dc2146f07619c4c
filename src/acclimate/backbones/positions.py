"""Running vision transformers at another input size, by their library's own position embedding interpolation."""

import inspect
from typing import Any

from torch import nn

from acclimate.backbones.views import FAILURES, accepts
from acclimate.backbones.weights import input_channels
from acclimate.support.errors import InputError, brief

INTERPOLATE = "interpolate_pos_encoding"  # Hugging Face's keyword, and the method of its embeddings


def fit_positions(net: Any, size: tuple[int, ...]) -> bool:
    """Let a network take images of this height and width, and say whether that changed it.

    One that takes them already is left as it is. timm's get new tensors, as `create_model(img_size=)` would make.
    Hugging Face's keep theirs, and interpolate them in each pass.
    """
    if len(size) != 2 or not _tied_to_another_size(net, size):
        return False
    if not hasattr(net, "set_input_size"):
        net.register_forward_pre_hook(_interpolating, with_kwargs=True)
        return True
    try:
        net.set_input_size(img_size=tuple(size))
    except (*FAILURES, ZeroDivisionError) as error:
        raise InputError(f"The network cannot take images of {size[0]}×{size[1]}: {brief(error)}") from error
    return True


def _tied_to_another_size(net: Any, size: tuple[int, ...]) -> bool:
    if hasattr(net, "set_input_size"):
        own = getattr(getattr(net, "patch_embed", None), "img_size", None)
    elif _can_interpolate(net):
        own = next((layer.image_size for layer in net.modules() if hasattr(layer, "image_size")), None)
    else:
        return False
    is_own = own in (tuple(size), size[0] if size[0] == size[1] else ())
    return not is_own and not accepts(net, (1, input_channels(net) or 3, *size))


def _can_interpolate(net: nn.Module) -> bool:
    keywords = inspect.signature(net.forward).parameters
    passed_on = INTERPOLATE in keywords or any(own.kind is own.VAR_KEYWORD for own in keywords.values())
    return passed_on and any(hasattr(layer, INTERPOLATE) for layer in net.modules())


def _interpolating(net: nn.Module, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {INTERPOLATE: True, **keywords}
