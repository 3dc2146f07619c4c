"""Matching a data set's labels to a model's classes, by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from acclimate.support import progress
from acclimate.support.errors import InputError, listing

UNLABELLED = -1
MISSING = {"na", "n/a", "#n/a", "nan", "null"}  # how R, spreadsheets and databases write an empty cell

# An image's label as its file has it: text, a number, a list of them, named columns, or None.
Cell = Any
# A name, a number whose name the data set does not give, or nothing.
Label = str | int | None


class UnknownClassError(InputError):
    names: tuple[str, ...] = ()


class Codec:
    """How a task turns cells into a tensor with a row an image."""

    blank: float = UNLABELLED  # what stands in that tensor where there is no label
    form: Literal["one", "many", "numbers"] | None = None  # how a person enters a label, if it can be typed
    holds_classes = False  # whether each value of a label is a class
    names_classes = True  # whether labels say which outputs a new head needs

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        """The classes, or names of outputs, for a new model."""
        raise NotImplementedError

    def encode(self, cells: Sequence[Cell], classes: Sequence[str], where: str) -> Tensor:
        raise NotImplementedError

    def renumber(self, labels: Tensor, old: Sequence[str], new: Sequence[str], where: str) -> Tensor | None:
        """Labels of the `old` classes as those of the `new`, or None if only reading them again can tell."""
        return None


class OneClass(Codec):
    """A class an image: its name, its number or a one-hot row."""

    form = "one"
    holds_classes = True

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        classes = classes_of(as_label(cell, where) for cell in cells)
        named = tuple(name for name in classes if name.casefold() not in MISSING)
        if are_numbers(named):
            return named
        for name in set(classes) - set(named):
            progress.note(f"Note: '{name}' is taken for a class. If it means no label, empty those cells.")
        return classes

    def encode(self, cells: Sequence[Cell], classes: Sequence[str], where: str) -> Tensor:
        return encode([as_label(cell, where) for cell in cells], classes, where)

    def renumber(self, labels: Tensor, old: Sequence[str], new: Sequence[str], where: str) -> Tensor | None:
        return None if are_numbers(old) else encode(old, new, where)[labels]


def as_label(value: object, where: str) -> Label:
    """Negative numbers, NaN and empty text mark an unlabelled image."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list) and set(map(repr, value)) <= {"0", "1", "0.0", "1.0", "False", "True"}:
        if sum(value) != 1:
            raise InputError(f"{where}: the label {value!r:.40} is not one-hot. Is the task multi-label?")
        return value.index(1)
    if isinstance(value, list | dict):
        raise InputError(
            f"{where}: cannot tell which column of {value!r:.60} holds the class. Head it 'label', or set the task."
        )
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value.strip() or None
    if value is None or value != value:
        return None
    if not isinstance(value, int | float) or value % 1:
        raise InputError(
            f"{where}: the label {value!r:.40} is neither a class name nor a whole number. Is it regression?"
        )
    return int(value) if value >= 0 else None


def with_names(cells: list[Cell], names: Sequence[str], where: str) -> list[Cell]:
    """Replace numbers by the names that the data set declares for them. A row of flags gives those that are set."""

    def named(cell: Cell) -> Cell:
        if isinstance(cell, list):
            if len(cell) == len(names) and all(value in (0, 1) for value in cell):
                return [name for name, flag in zip(names, cell, strict=True) if flag]
            return cell if any(isinstance(value, float) for value in cell) else [named(value) for value in cell]
        label = as_label(cell, where)
        if isinstance(label, int) and label >= len(names):
            raise InputError(f"{where}: has the label {label}, but names only {len(names)} classes.")
        return names[label] if isinstance(label, int) else label

    return [named(cell) for cell in cells]


def distinct(names: Sequence[str]) -> list[str]:
    """A name that several classes share gets each one's number. ImageNet has two called crane."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({row})" for row, name in enumerate(names)]


def numerals(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))


def are_numbers(classes: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in classes)


def classes_of(labels: Iterable[Label]) -> tuple[str, ...]:
    """The classes for a new model: numbers in numeric order, then names in code-point order."""
    names = {_composed(str(label)) for label in set(labels) if label is not None}
    return tuple(sorted(names, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name)))


def encode(labels: Sequence[Label], classes: Sequence[str], where: str) -> Tensor:
    table = positions(set(labels), classes, where)
    return torch.tensor([table[label] for label in labels], dtype=torch.int64)


def positions(labels: Collection[Any], classes: Sequence[str], where: str, strict: bool = True) -> dict[Any, int]:
    """Each label's position in `classes`. Bare numbers count as positions unless the classes are numbers."""
    exact = {_composed(name): position for position, name in enumerate(classes)}
    loose = _by_spelling(classes)
    numbered = are_numbers(classes)

    def find(label: Label) -> int | None:
        if label is None:
            return UNLABELLED
        if isinstance(label, int) and not numbered:
            return label if 0 <= label < len(classes) else None
        near = loose.get(_loose(str(label)), [])
        fallback = near[0] if len(near) == 1 else UNLABELLED if str(label).casefold() in MISSING else None
        return exact.get(_composed(str(label)), fallback)

    table = {label: find(label) for label in labels}
    if strict and (unknown := classes_of(label for label, position in table.items() if position is None)):
        hint = ", or name your own net's outputs with --classes" * numbered
        error = UnknownClassError(
            f"{where}: unknown class {listing(repr(name) for name in unknown)}. The model's classes are "
            f"{listing(classes)}. Rename or remove the others{hint}."
        )
        error.names = unknown
        raise error
    return {label: position for label, position in table.items() if position is not None}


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
