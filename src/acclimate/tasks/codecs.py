"""Labels that are not one class: sets of classes, and numbers."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from acclimate.data import columns as table
from acclimate.data.columns import Columns
from acclimate.data.labels import (
    EMPTY_REMEDY,
    NOTHING,
    UNLABELLED,
    Cell,
    Codec,
    Label,
    Numbered,
    Remembered,
    UnknownClassError,
    Written,
    are_numbers,
    classes_of,
    is_flag,
    is_missing,
    numbered,
    numerals,
    positions,
    whole_number,
)
from acclimate.data.matching import match
from acclimate.data.name_lists import NONE, USE_COLUMNS, Splitter, listed, new_names
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle

WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Numbers(Codec):
    """K numbers an image: in a row, in columns named as the outputs, or in one cell with semicolons between."""

    blank = math.nan
    form: Literal["many", "numbers"] = "numbers"

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        first = next((cell for cell in _chosen(cells, (), where) if not is_missing(cell)), 0)
        return tuple(first) if isinstance(first, dict) else numerals(len(_parts(first)))

    def encode(
        self, cells: Sequence[Cell], classes: Sequence[str], where: str, remembered: Remembered = NOTHING
    ) -> Tensor:
        rows = _in_output_order(_chosen(_unnamed(cells, classes), classes, where), classes, where, remembered)
        return _as_tensor(rows, len(classes), where)

    def renumber(self, labels: Tensor, old: Sequence[str], new: Sequence[str], where: str) -> Tensor | None:
        if are_numbers(old) and len(old) != len(new):
            raise UnknownClassError(f"{where} has {len(old)} values per image, for {len(new)} outputs.")
        if are_numbers(old):
            return None
        outputs = positions(old, new, where)
        wider = labels.new_full((len(labels), len(new)), math.nan)
        return wider.index_copy_(1, torch.tensor([outputs[name] for name in old]), labels)


class ClassSets(Numbers):
    """K zeros and ones an image, given as `Numbers` are, or the names of its classes."""

    form = "many"

    def with_blanks(self, cells: Sequence[Cell], empty: str | None, where: str) -> Sequence[Cell]:
        def read(columns: Columns) -> Iterable[Cell]:
            columns = dict(columns)
            for heading, own in columns.items() if table.label_heading(columns, where) is None else ():
                given = (cell for cell in set(own) if not is_missing(cell))
                flags = {as_number(cell, where) if _is_value(cell) else math.inf for cell in given}
                if None not in own or not flags <= {0, 1, -1}:
                    continue
                if empty == "none":
                    columns[heading] = ["0" if cell is None else cell for cell in own]
                elif empty is None and 1 in flags and 0 not in flags:
                    what = f"{where}: the column '{heading}' has ones and blanks. A blank"
                    raise ambiguous(what, "a zero", "not labelled", EMPTY_REMEDY)
            return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

        return table.from_columns(cells, read)

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        given = [cell for cell in _chosen(cells, (), where) if not is_missing(cell)]
        rows = [_parts(cell) for cell in given if not isinstance(cell, dict)]
        if not rows or (len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and all(map(_are_flags, rows))):
            return super().classes_in(cells, where)
        texts = {cell for cell in given if isinstance(cell, str)}
        names = new_names(texts, where)
        names += [name for cell in given if isinstance(cell, list | int) for name in listed(cell, where)]
        return classes_of(name for name in names if str(name).casefold() != NONE)

    def encode(
        self, cells: Sequence[Cell], classes: Sequence[str], where: str, remembered: Remembered = NOTHING
    ) -> Tensor:
        cells = _in_output_order(_chosen(cells, classes, where), classes, where, remembered)
        texts = {cell for cell in cells if isinstance(cell, str)}
        names_in = Splitter(classes, where)
        sets = {text: names_in(text) for text in texts - _flag_rows(texts, classes, where)}

        def names(cell: Cell) -> list[Label] | None:
            """Return the class names that a cell lists, or None for a row of 0/1 flags or a missing label."""
            if isinstance(cell, str):
                return sets.get(cell)
            if is_missing(cell) or _is_row(cell, len(classes)):
                return None
            return [name for name in listed(cell, where) if not names_in.means_none(name)]

        named = list(map(names, cells))
        outputs = match([name for row in named for name in row or ()], classes, where, remembered)

        def flags(row: list[Label]) -> list[float]:
            present = {outputs[name] for name in row}
            if present == {UNLABELLED}:
                return [math.nan] * len(classes)
            return [float(position in present) for position in range(len(classes))]

        rows = [cell if row is None else flags(row) for cell, row in zip(cells, named, strict=True)]
        labels = _as_tensor(rows, len(classes), where)
        labels[labels == -1] = math.nan
        if wrong := labels[(labels != 0) & (labels != 1) & ~labels.isnan()].tolist():
            raise InputError(f"{where}: multi-label labels are zeros and ones, not {wrong[0]:g}.")
        return labels


class AsGiven(Codec):
    """Labels of a custom task: numbers keep their shape, integers stay integers, and names become class indices."""

    blank = torch.iinfo(torch.int64).min  # −1 may well be a label
    form = "numbers"
    names_classes = False

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        raise InputError("The data cannot tell how many outputs your own task needs. Train a network that has them.")

    def encode(
        self, cells: Sequence[Cell], classes: Sequence[str], where: str, remembered: Remembered = NOTHING
    ) -> Tensor:
        cells = _chosen(_unnamed(cells, classes), classes, where)
        cells = [list(cell.values()) if isinstance(cell, dict) else cell for cell in cells]
        words = {cell for cell in cells if isinstance(cell, str) and not _reads_as_numbers(cell)}
        outputs = positions(words, classes, where)
        _check_texts(cells, where)

        def value(cell: Cell) -> Any:
            if isinstance(cell, Written) and (number := whole_number(cell)) is not None:
                return number
            if isinstance(cell, str):
                return outputs[cell] if cell in outputs else np.squeeze([as_number(p, where) for p in _parts(cell)])
            if isinstance(cell, list) and any(isinstance(part, str) for part in cell):
                return [as_number(part, where) for part in cell]
            return cell

        known = np.array([not is_missing(cell) for cell in cells])
        try:
            values = np.array([value(cell) for cell in cells if not is_missing(cell)])
            whole = values.dtype.kind in "bui"
            labels = np.full((len(cells), *values.shape[1:]), self.blank if whole else np.nan, "i8" if whole else "f4")
            labels[known] = values
        except (ValueError, TypeError) as error:
            raise InputError(f"{where}: the labels must be numbers, of one shape for all images.") from error
        return torch.from_numpy(labels)


# Columns


def _chosen(cells: Sequence[Cell], classes: Sequence[str], where: str) -> list[Cell]:
    """Select the label columns: those named as the outputs, or else the one headed as the label, or else all."""

    def choose(columns: Columns) -> Iterable[Cell]:
        named = _named_columns(columns, classes, where)
        if classes and len(named) == len(classes):
            return table.rows(columns, named, where)
        if (heading := table.label_heading(columns, where)) is not None:
            return table.column(columns, heading, where)
        headings = table.filled(columns) or list(columns)[:1]
        if len(headings) == 1 and not named:
            return table.column(columns, headings[0], where)
        numeric = [heading for heading in headings if any(map(_is_value, columns[heading]))]
        return table.rows(columns, numeric if len(numeric) > 1 else headings, where)  # the others are free text

    return table.from_columns(cells, choose)


def _is_value(cell: Cell) -> bool:
    return not is_missing(cell) and (is_flag(cell) or _reads_as_numbers(str(cell)))


def _named_columns(columns: Iterable[str], classes: Sequence[str], where: str) -> list[str]:
    named = positions(list(columns), classes, where, strict=False)
    return [heading for heading, position in named.items() if position != UNLABELLED]


def _in_output_order(cells: Sequence[Cell], classes: Sequence[str], where: str, remembered: Remembered) -> list[Cell]:
    """Return each image's values in output order. Columns match by name, or by position if outputs have no names."""

    def ordered(columns: Columns) -> Iterable[Cell]:
        refusal = InputError(f"{where}: needs a column for each of {listing(classes)}, or one headed 'label'.")
        if len(columns) != len(classes):
            raise refusal
        try:
            outputs = match(numbered(list(columns)), classes, where, remembered)
        except UnknownClassError as error:
            raise refusal from error
        if set(outputs.values()) != set(range(len(classes))):
            raise refusal
        return map(list, zip(*(columns[heading] for heading in sorted(columns, key=outputs.__getitem__)), strict=True))

    return table.from_columns(cells, ordered)


def _unnamed(cells: Sequence[Cell], classes: Sequence[str]) -> Sequence[Cell]:
    """Replace a Dataset's class names by its own numeric labels, if the outputs have no names."""
    if tuple(classes) != numerals(len(classes)):
        return cells
    return [cell.number if isinstance(cell, Numbered) and not _reads_as_numbers(cell) else cell for cell in cells]


# Numbers


def as_number(value: Any, where: str) -> float:
    """Parse a label as a finite float, or NaN if it is missing. Text may have a decimal comma."""
    if is_missing(value):
        return math.nan
    number = value
    if isinstance(value, str):
        number = WORDS.get(value.casefold(), value.replace(",", ".").replace("−", "-"))
    try:
        if math.isfinite(number := float(number)):
            return number
    except (ValueError, TypeError):
        pass
    raise InputError(f"{where}: the label {value!r:.40} is not a finite number.")


def _as_tensor(cells: Sequence[Cell], count: int, where: str) -> Tensor:
    _check_texts(cells, where)
    rows = []
    for cell in cells:
        row = [math.nan] * count if is_missing(cell) else [as_number(part, where) for part in _parts(cell)]
        if len(row) != count:
            raise InputError(f"{where}: the label {cell!r:.40} has {len(row)} values for {count} outputs.")
        rows.append(row)
    return torch.tensor(rows, dtype=torch.float32)


def _check_texts(cells: Sequence[Cell], where: str) -> None:
    """Refuse ambiguous numbers: "(5)", which may be negative, and "1,234" unless others show the decimal mark."""
    values = (value for cell in cells for value in (cell if isinstance(cell, list) else [cell]))
    texts = sorted({value for value in values if isinstance(value, str)})
    if bracketed := next((text for text in texts if re.fullmatch(r"\(\s*[\d.,]*\d\s*\)", text)), None):
        raise InputError(f"{where}: the label {bracketed} may be negative. Write it with a minus sign, or bare.")
    numbers = [part.lstrip("-+−") for text in texts for part in _parts(text)]
    grouped = [number for number in numbers if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number)]
    decimal_marks = {mark for number in set(numbers) - set(grouped) for mark in re.findall(r"\d([.,])\d", number)}
    for number in grouped:
        mark = number[-4]
        # A point is a decimal mark, unless the list shows that it uses commas.
        if mark not in decimal_marks and (mark == "," or "," in decimal_marks):
            remedy = "Write no mark between thousands, and a point before all decimals."
            raise ambiguous(f"{where}: the mark in {number}", "between thousands", "before decimals", remedy)
    if "," in decimal_marks:
        settle("decimal mark", ",", "proven", "it cannot stand between thousands")


def _parts(cell: Cell) -> list[Any]:
    if isinstance(cell, str):
        return [part for part in re.split(r"[;|\s]+|, ", cell.strip("[]() ")) if part]
    return np.ravel(np.array(cell, dtype=object)).tolist()


def _reads_as_numbers(text: str) -> bool:
    return is_missing(text) or all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", part, re.I) for part in _parts(text))


# Sets of classes


def _is_row(cell: Cell, count: int) -> bool:
    """Whether the cell has a number for every class, and so does not name some of them."""
    parts = _parts(cell)
    if len(parts) != count:
        return False
    return _are_flags(parts) or any(isinstance(part, float) for part in parts)


def _are_flags(parts: list[Any]) -> bool:
    return all(is_missing(part) or is_flag(part) or whole_number(part) == -1 for part in parts)


def _flag_rows(texts: Collection[str], classes: Sequence[str], where: str) -> set[str]:
    """Return the cells that are rows of 0/1 flags. "0;1" could also list two classes, so the other cells decide."""
    count = len(classes)
    rows = {text for text in texts if _is_row(text, count) and not is_missing(text)}
    rows -= {text for text in rows if text in classes and whole_number(text) is None}
    twofold = {text for text in rows if sorted(_parts(text)) == list(numerals(count))}
    if not twofold:
        return rows
    as_lists = {text for text in texts if text not in rows and whole_number(text) is not None}
    if are_numbers(classes):
        as_lists |= {text for text in texts if text.casefold() == NONE}
    as_flags = rows - twofold
    if as_lists and not as_flags:
        settle("several classes", "listed", "proven", f"the cell '{min(as_lists)}'")
        return set()
    in_a_sheet = all(isinstance(text, Written) and text.means == "name" for text in twofold)
    if as_lists or (set(classes) == {"0", "1"} and not as_flags and not in_a_sheet):
        raise ambiguous(f"{where}: '{min(twofold)}'", "a list of classes", "a flag for each class", USE_COLUMNS)
    settle("several classes", "flags", "proven", "no cell lists classes by number")
    return rows
