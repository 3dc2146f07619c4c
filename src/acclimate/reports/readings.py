"""Readings as `check` shows them, in the terminal and on its page."""

from collections.abc import Mapping
from typing import Any

from acclimate.support.errors import listing

TITLES = {
    "activation": "final activation",
    "features": "features come from",
    "head": "head (last layer)",
    "inputs": "kind of input",
    "output": "output used",
}
# What a reading without a value means.
UNSET = {"activation": "none, so the outputs are logits", "output": "the network's only output"}


def reading_in_words(reading: Mapping[str, Any]) -> tuple[str, str, str]:
    """Return the title, the value and the origin of a `Reading`, given as a dictionary."""
    name, value, basis = reading["name"], reading["value"], reading["basis"]
    if name == "features" and value is None:
        value, basis = basis, "running the network"
    elif value is None:
        value = UNSET.get(name)
    elif name in DESCRIBERS:
        value = DESCRIBERS[name](value)
    title = TITLES.get(name, name)
    return title[0].upper() + title[1:], plain(value), ": ".join(filter(None, (reading["origin"], basis)))


def _normalisation(fields: Mapping[str, Any]) -> str:
    mean, std = (" ".join(map(plain, fields[name])) for name in ("mean", "std"))
    values = "none: pixels from 0 to 1" if (mean, std) == ("0", "1") else f"mean {mean}, std {std}"
    return f"{values}, in {'BGR' if fields['bgr'] else 'RGB'} order"


def _resizing(fields: Mapping[str, Any]) -> str:
    parts = [fields["interpolation"], f"centre crop of {plain(fields['crop'])}" if fields["crop"] else "no crop"]
    parts += [f"order '{fields['order']}'"] * bool(fields["crop"])
    parts += ["keeps the aspect ratio"] * fields["keep_aspect"] + ["whole images, not tiles"] * (not fields["tile"])
    if fields["longest"]:
        parts.append(f"longer side at most {plain(fields['longest'])} times the shorter")
    return ", ".join(parts)


DESCRIBERS = {
    "input size": lambda sides: "×".join(map(str, sides)),
    "normalisation": _normalisation,
    "resizing": _resizing,
}


def plain(value: object) -> str:
    """Format a reading's JSON value as plain text."""
    if isinstance(value, Mapping):
        return listing(f"{name}: {plain(entry)}" for name, entry in value.items())
    if isinstance(value, list | tuple):
        return listing(map(plain, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else str(value)
