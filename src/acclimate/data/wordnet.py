"""ImageNet's folders are named by WordNet id, such as n01440764, and its models' classes by words."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from acclimate.data.labels import Label, numerals, positions
from acclimate.support.errors import require

ID = r"n\d{8}"
AGREEING = 0.9  # of the names; hubs reword a few, such as "crane bird"


def is_id(label: Label) -> bool:
    return re.fullmatch(ID, str(label)) is not None


def positions_of(labels: Collection[Label], classes: Sequence[str], where: str) -> dict[Label, int]:
    """Map each label that is the WordNet id of one of `classes` to that class's index."""
    ids = [label for label in labels if is_id(label)]
    nameless = tuple(classes) == numerals(len(classes))
    if not ids or any(map(is_id, classes)) or (nameless and len(classes) != 1000):
        return {}
    data = require("timm", "timm", f"Reading the WordNet ids of {where}").data
    subset = data.infer_imagenet_subset({"num_classes": len(classes)})
    info = data.ImageNetInfo(subset or "imagenet-1k")
    # ImageNet's order is that of the sorted ids, which every loader gives to outputs without names.
    if nameless or (subset and _in_imagenets_order(classes, info.label_descriptions())):
        order = {name: position for position, name in enumerate(info.label_names())}
        return {label: order[label] for label in ids if label in order}
    return _by_words(ids, info, classes, where)


def _in_imagenets_order(classes: Sequence[str], descriptions: Sequence[str]) -> bool:
    agreeing = sum(_first_word(name) == _first_word(words) for name, words in zip(classes, descriptions, strict=True))
    return agreeing >= AGREEING * len(classes)


def _first_word(name: str) -> str:
    return re.split(r"[\s,_-]", name.casefold())[0]


def _by_words(ids: Sequence[Label], info: Any, classes: Sequence[str], where: str) -> dict[Label, int]:
    """Match ids to a subset of ImageNet's classes by name. A name with two ids, such as "crane", matches neither."""
    descriptions = info.label_descriptions(as_dict=True)
    words = {name: [description, description.partition(",")[0]] for name, description in descriptions.items()}
    named = positions({word for both in words.values() for word in both}, classes, where, strict=False)
    claims: dict[int, set[Label]] = {}
    for name, (whole, first) in words.items():
        if (position := named.get(whole, named.get(first))) is not None:
            claims.setdefault(position, set()).add(name)
    table = {names.pop(): position for position, names in claims.items() if len(names) == 1}
    return {label: table[label] for label in ids if label in table}
