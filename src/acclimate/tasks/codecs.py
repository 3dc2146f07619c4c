"""Labels that are not one class: sets of classes, and numbers."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from acclimate.data.labels import (
    MISSING,
    Cell,
    Codec,
    UnknownClassError,
    are_numbers,
    classes_of,
    encode,
    numerals,
    positions,
)
from acclimate.support.errors import InputError, listing

NONE = "none"  # an image that has none of the classes; an empty cell is one without a label
WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Numbers(Codec):
    """K numbers an image: in a row, in columns named as the outputs, or in one cell with semicolons between."""

    blank = math.nan
    form: Literal["many", "numbers"] = "numbers"

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        first = next((cell for cell in cells if cell is not None), 0)
        return tuple(first) if isinstance(first, dict) else numerals(len(_parts(first)))

    def encode(self, cells: Sequence[Cell], classes: Sequence[str], where: str) -> Tensor:
        headings = next((list(cell) for cell in cells if isinstance(cell, dict)), [])
        columns = headings and _columns(headings, classes, where)
        rows = [[cell[name] for name in columns] if isinstance(cell, dict) else cell for cell in cells]
        _check_texts(
            [p for row in rows for p in (row if isinstance(row, list) else [row]) if isinstance(p, str)], where
        )
        return torch.tensor([self.row(cell, classes, where) for cell in rows], dtype=torch.float32)

    def renumber(self, labels: Tensor, old: Sequence[str], new: Sequence[str], where: str) -> Tensor | None:
        if are_numbers(old) and len(old) != len(new):
            raise UnknownClassError(f"{where} has {len(old)} values an image, for {len(new)} outputs.")
        if are_numbers(old):
            return None
        return labels.new_full((len(labels), len(new)), math.nan).index_copy_(1, encode(old, new, where), labels)

    def row(self, cell: Cell, classes: Sequence[str], where: str) -> list[float]:
        if _is_missing(cell):
            return [math.nan] * len(classes)
        values = [as_number(part, where) for part in _parts(cell)]
        if len(values) != len(classes):
            raise InputError(f"{where}: the label {cell!r:.40} has {len(values)} values for {len(classes)} outputs.")
        return values


class ClassSets(Numbers):
    """K zeros and ones an image, given as `Numbers` are, or the names of its classes."""

    form = "many"

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        given = [cell for cell in cells if not _is_missing(cell)]
        rows = [_parts(cell) for cell in given if not isinstance(cell, dict)]
        if not rows or (len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and all(map(_are_flags, rows))):
            return super().classes_in(given, where)
        return classes_of(name for cell in given for name in _names(cell))

    def encode(self, cells: Sequence[Cell], classes: Sequence[str], where: str) -> Tensor:
        named = {name for cell in cells for name in _names(cell) if not _is_row(cell, len(classes))}
        table = positions(named, classes, where)

        def flags(cell: Cell) -> Cell:
            if _is_missing(cell) or _is_row(cell, len(classes)):
                return cell
            present = {table[name] for name in _names(cell)}
            return [float(position in present) for position in range(len(classes))]

        labels = super().encode([flags(cell) for cell in cells], classes, where)
        labels[labels == -1] = math.nan
        if wrong := labels[(labels != 0) & (labels != 1) & ~labels.isnan()].tolist():
            raise InputError(f"{where}: multi-label labels are zeros and ones, not {wrong[0]:g}.")
        return labels


class AsGiven(Codec):
    """For the user's own task: numbers keep their shape and stay whole if they are, and names become positions."""

    blank = torch.iinfo(torch.int64).min  # −1 may well be a label
    form = "numbers"
    names_classes = False

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        raise InputError("The data cannot tell how many outputs your own task needs. Train a network that has them.")

    def encode(self, cells: Sequence[Cell], classes: Sequence[str], where: str) -> Tensor:
        table = positions({c for c in cells if isinstance(c, str) and not _reads_as_numbers(c)}, classes, where)

        def value(cell: Cell) -> Any:
            if isinstance(cell, str):
                return table[cell] if cell in table else np.squeeze([as_number(part, where) for part in _parts(cell)])
            return [as_number(part, where) for part in cell.values()] if isinstance(cell, dict) else cell

        known = np.array([not _is_missing(cell) for cell in cells])
        try:
            values = np.array([value(cell) for cell in cells if not _is_missing(cell)])
            whole = values.dtype.kind in "bui"
            labels = np.full((len(cells), *values.shape[1:]), self.blank if whole else np.nan, "i8" if whole else "f4")
            labels[known] = values
        except (ValueError, TypeError) as error:
            raise InputError(f"{where}: the labels must be numbers, of one shape for all images.") from error
        return torch.from_numpy(labels)


def as_number(value: Any, where: str) -> float:
    """Text may have a decimal comma."""
    if _is_missing(value):
        return math.nan
    try:
        number = (
            WORDS.get(value.casefold(), value.replace(",", ".").replace("−", "-")) if isinstance(value, str) else value
        )
        if math.isfinite(number := float(number)):
            return number
    except (ValueError, TypeError):
        pass
    raise InputError(f"{where}: the label {value!r:.40} is not a finite number.")


def _check_texts(texts: list[str], where: str) -> None:
    """Spreadsheets write some numbers in ways that have two readings."""
    if bracketed := next((text for text in texts if re.fullmatch(r"\(\s*[\d.,]*\d\s*\)", text)), None):
        raise InputError(f"{where}: the label {bracketed} may be negative. Write it with a minus sign, or bare.")
    commas = [text for text in texts if re.fullmatch(r"[-+−]?\d+,\d+", text)]
    if commas and all(re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", text) for text in commas):
        raise InputError(f"{where}: the comma in {commas[0]} may mark thousands or decimals. Write a point, or none.")


def _columns(headings: list[str], classes: Sequence[str], where: str) -> list[str]:
    """The heading of each output's column: by name, or in order if the outputs have no names."""
    table = positions(headings, classes, where, strict=False)
    if len(set(table.values())) == len(classes):
        return sorted(table, key=table.__getitem__)
    if tuple(classes) == numerals(len(classes)) and len(headings) == len(classes):
        return headings
    raise InputError(f"{where}: needs a column for each of {listing(classes)}, or one headed 'label'.")


def _parts(cell: Cell) -> list[Any]:
    if isinstance(cell, str):
        return [part for part in re.split(r"[;|\s]+|, ", cell.strip("[]() ")) if part]
    return np.ravel(np.array(cell, dtype=object)).tolist()


def _names(cell: Cell) -> list[Any]:
    if _is_missing(cell) or isinstance(cell, dict):
        return []
    parts = [part.strip(" '\"") for part in re.split(r"[;|,]", cell.strip("[] "))] if isinstance(cell, str) else None
    names = _parts(cell) if parts is None else parts
    return [name for name in names if name not in (None, "") and str(name).casefold() != NONE]


def _is_row(cell: Cell, count: int) -> bool:
    """Whether the cell has a number for every class, and so does not name some of them."""
    if isinstance(cell, dict):
        return True
    parts = _parts(cell)
    return len(parts) == count and (_are_flags(parts) or any(isinstance(part, float) for part in parts))


def _are_flags(parts: list[Any]) -> bool:
    return all(_is_missing(part) or part in (0, 1, -1, "0", "1") for part in parts)


def _reads_as_numbers(text: str) -> bool:
    return _is_missing(text) or all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", part, re.I) for part in _parts(text))


def _is_missing(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and cell.strip().casefold() in {"", *MISSING})
