"""Matching a data set's labels to a model's classes, by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from acclimate.errors import InputError, listing

UNLABELLED = -1

# A name, a number whose name the data set does not give, or nothing.
Label = str | int | None


def as_label(value: object, where: str) -> Label:
    """Negative numbers, NaN and empty text mark an unlabelled image."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value.strip() or None
    if value is None or value != value:
        return None
    if not isinstance(value, int | float) or value % 1:
        raise InputError(f"{where}: the label {value!r:.40} is neither a class name nor a whole number.")
    return int(value) if value >= 0 else None


def with_names(labels: list[Label], names: Sequence[str], where: str) -> list[Label]:
    """Replace numbers by the names that the data set declares for them."""
    for label in set(labels):
        if isinstance(label, int) and label >= len(names):
            raise InputError(f"{where}: has the label {label}, but names only {len(names)} classes.")
    return [names[label] if isinstance(label, int) else label for label in labels]


def numerals(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))


def classes_of(labels: Iterable[Label]) -> tuple[str, ...]:
    """The classes for a new model: numbers in numeric order, then names in code-point order."""
    names = {_composed(str(label)) for label in set(labels) if label is not None}
    return tuple(sorted(names, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name)))


def encode(labels: Sequence[Label], classes: Sequence[str], where: str) -> Tensor:
    """Each label's position in `classes`. Bare numbers count as positions unless the classes are numbers."""
    exact = {_composed(name): position for position, name in enumerate(classes)}
    loose = _by_spelling(classes)
    numbered = all(name.isdecimal() for name in classes)

    def find(label: Label) -> int | None:
        if label is None:
            return UNLABELLED
        if isinstance(label, int) and not numbered:
            return label if label < len(classes) else None
        near = loose.get(_loose(str(label)), [])
        return exact.get(_composed(str(label)), near[0] if len(near) == 1 else None)

    table = {label: find(label) for label in set(labels)}
    unknown = classes_of(label for label, position in table.items() if position is None)
    if unknown:
        hint = ", or name your own net's outputs with --classes" * numbered
        raise InputError(
            f"{where}: unknown class {listing(repr(name) for name in unknown)}. The model's classes are "
            f"{listing(classes)}. Rename or remove the others{hint}."
        )
    return torch.tensor([table[label] for label in labels], dtype=torch.int64)


def lookalikes(classes: Sequence[str]) -> list[list[str]]:
    """Groups of names that may be one class, typed in several ways. They may also be two, as "a" and "A" are."""
    return [[classes[position] for position in group] for group in _by_spelling(classes).values() if len(group) > 1]


def _by_spelling(classes: Sequence[str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for position, name in enumerate(classes):
        groups.setdefault(_loose(name), []).append(position)
    return groups


def _composed(name: str) -> str:
    """macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _loose(name: str) -> str:
    name = unicodedata.normalize("NFKC", name)
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_-]+", " ", name.casefold()).strip()
