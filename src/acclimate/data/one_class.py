"""The labels of a classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor

from acclimate.data import columns as table
from acclimate.data.columns import Columns
from acclimate.data.labels import (
    NO_CLASS,
    NOTHING,
    Cell,
    Codec,
    Label,
    Remembered,
    Written,
    are_numbers,
    as_label,
    classes_of,
    flag_in,
    is_flag,
    is_missing,
    numbered,
    numerals,
    positions,
)
from acclimate.data.matching import match
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle


class OneClass(Codec):
    """Encodes one class for each image, given as a name, a number or a one-hot row."""

    form = "one"
    holds_classes = True

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        labels = set(_labels(cells, (), where)) - {None}
        missing = {label for label in labels if _may_be_missing(label)}
        classes = classes_of(labels - missing)
        if classes and are_numbers(classes):
            are_positions = all(isinstance(label, Written) and label.means == "position" for label in labels - missing)
            return numerals(int(classes[-1]) + 1) if are_positions else classes
        if missing and len(classes) > 1:
            remedy = "Empty those cells. If it is a class, give its column the heading 'class name', or rename it."
            raise ambiguous(f"{where}: '{min(map(str, missing))}'", "a class", "an image without a label", remedy)
        return classes_of(labels)  # with under two other classes, "NA" and the like count as a class

    def encode(
        self, cells: Sequence[Cell], classes: Sequence[str], where: str, remembered: Remembered = NOTHING
    ) -> Tensor:
        labels = _labels(cells, classes, where)
        outputs = match(labels, classes, where, remembered)
        return torch.tensor([outputs[label] for label in labels], dtype=torch.int64)

    def renumber(self, labels: Tensor, old: Sequence[str], new: Sequence[str], where: str) -> Tensor | None:
        return None if are_numbers(old) else self.encode(old, new, where)[labels]


def _may_be_missing(label: Label) -> bool:
    """Return whether a label may mark a missing value, such as NA in a list or "nan" in an array of text."""
    if isinstance(label, Written):
        return label.means != "name" and is_missing(label)
    return label == "nan"


def _labels(cells: Sequence[Cell], classes: Sequence[str], where: str) -> list[Label]:
    chosen = table.from_columns(cells, lambda columns: _label_column(columns, classes, where))
    return [as_label(cell, where) for cell in chosen]


def _label_column(columns: Columns, classes: Sequence[str], where: str) -> Sequence[Cell]:
    """Return the labels from the column headed as the label, or the only column, or else from one-hot columns."""
    headings = table.filled(columns)
    flags = [heading for heading in headings if table.are_flags(columns[heading])]
    named = list(positions(flags, classes, where, strict=False))
    # Classes may have any name, "y" and "value" among them.
    are_classes = len(named) > 1 or (len(flags) > 2 and _counts(columns, flags) == {1})
    others = {heading: cells for heading, cells in columns.items() if not (are_classes and heading in flags)}
    if (heading := table.label_heading(others, where)) is not None:
        return table.column(columns, heading, where)
    if len(headings) < 2 and not (named and len(classes) > 1):
        return table.column(columns, headings[0] if headings else next(iter(columns)), where)
    naming = [heading for heading in headings if heading not in flags and _name_classes(columns[heading], classes)]
    if len(naming) == 1:
        return table.column(columns, naming[0], where)
    for heading in headings:
        stray = [cell for cell in columns[heading] if not table.are_flags([cell])] if heading not in flags else []
        # Raise, or a single typo would silently drop a class's one-hot column.
        if flags and 0 < len(stray) <= sum(map(is_flag, columns[heading])) and 0 in _counts(columns, flags):
            raise InputError(f"{where}: the column '{heading}' has {stray[0]!r:.40} among its zeros and ones.")
    if len(flags) < 2:
        raise InputError(
            f"{where}: cannot tell which column of {listing(map(repr, headings))} holds the class. "
            "Name it 'label', or set the task."
        )
    return _one_hot(columns, named if len(named) > 1 and max(_counts(columns, flags)) > 1 else flags, where)


def _name_classes(cells: Sequence[Cell], classes: Sequence[str]) -> bool:
    """Return whether most cells are class names, which allows for typos. Numbers never count: they may be ages."""
    given = [cell for cell in cells if not is_missing(cell)]
    known = positions(set(given), classes, "", strict=False)
    return not are_numbers(classes) and 2 * sum(cell in known for cell in given) > len(given)


def _set_flags(columns: Columns, headings: Sequence[str]) -> list[list[int]]:
    """For each row, which of these columns are set."""
    rows: list[list[int]] = [[] for _ in columns[headings[0]]]
    for position, heading in enumerate(headings):
        ones = set(filter(flag_in, set(columns[heading])))
        for row, cell in zip(rows, columns[heading], strict=True):
            if cell in ones:
                row.append(position)
    return rows


def _counts(columns: Columns, headings: Sequence[str]) -> set[int]:
    return set(map(len, _set_flags(columns, headings)))


def _one_hot(columns: Columns, headings: Sequence[str], where: str) -> list[Label]:
    """Return each row's class from one-hot columns, or None for a row with no flag set."""
    headings = [heading for heading in headings if heading.casefold() not in NO_CLASS]
    settle(table.READING, list(headings), "proven", "a flag for each class")
    names = numbered(headings)
    labels: list[Label] = []
    for row in _set_flags(columns, headings):
        if len(row) > 1:
            both = listing(repr(headings[position]) for position in row)
            raise InputError(
                f"{where}: an image has the classes {both}, which is not one-hot. Is the task multi-label? "
                "If one column holds the class, give it the heading 'label'."
            )
        labels.append(names[row[0]] if row else None)
    return labels
