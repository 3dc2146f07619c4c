"""The classes and the preprocessing that a trainer recorded in its checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

# Where timm's and torchvision's scripts, Lightning and OpenMMLab keep their settings.
SETTINGS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta")
CLASSES = ("classes", "class_names", "CLASSES", "class_to_idx", "id2label")
SIZES = ("val_crop_size", "img_size", "image_size")
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")


def recorded_in(checkpoint: Mapping[str, Any]) -> tuple[Sequence[str], dict[str, Any]]:
    """Return a checkpoint's classes and preprocessing. Values of an unexpected type (`classes=10`) are ignored."""
    values: dict[str, Any] = {}
    for own in (*(getattr(part, "state", part) for part in map(checkpoint.get, SETTINGS)), checkpoint):
        values |= {name: value for name, value in own.items() if value is not None} if isinstance(own, Mapping) else {}
    classes = next(filter(None, (_names(values.get(key)) for key in CLASSES)), ())
    fields: dict[str, Any] = {}
    shape = _numbers(values.get("input_size"))[1:]  # timm's C, H and W. A single number would count features.
    if size := next(filter(None, (shape, *(_numbers(values.get(key)) for key in SIZES))), None):
        fields["size"] = (2 * size)[-2:]
    constants = {key: values.get(key) for key in ("mean", "std")}
    if all(map(_is_by_channel, constants.values())):
        fields |= constants
    if crop := _numbers(values.get("crop_pct")):
        fields["crop"] = crop[0]
    if size and (resized := _numbers(values.get("val_resize_size"))):
        fields["crop"] = size[0] / resized[0]
    if isinstance(kind := values.get("interpolation"), str) and kind in INTERPOLATIONS:
        fields["interpolation"] = kind
    return classes, fields


def _names(value: Any) -> list[str]:
    """Return class names from a list, or from a mapping between names and indices in either direction."""
    if isinstance(value, Mapping):
        numbered = {str(own): key for key, own in value.items()} | {str(key): own for key, own in value.items()}
        value = [numbered.get(str(number)) for number in range(len(value))]
    return list(value) if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value) else []


def _is_by_channel(value: Any) -> bool:
    """Whether it is a per-channel image mean or std. A scalar or a large value may describe regression targets."""
    return isinstance(value, list | tuple) and len(_numbers(value)) in (1, 3) and max(value) <= 1


def _numbers(value: Any) -> list[float]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values if all(isinstance(own, int | float) for own in values) else []
