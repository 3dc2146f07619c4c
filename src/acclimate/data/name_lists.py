"""Cells that name several classes, such as "crack;rust"."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from acclimate.data.labels import Cell, Label, NameFinder, Numbered, Written, as_label
from acclimate.data.text import unescaped
from acclimate.support.readings import ambiguous

NONE = "none"  # an image that has none of the classes; an empty cell is one without a label
BETWEEN_NAMES = re.compile(r"([;|,])")
USE_COLUMNS = "Give a column for each class, with zeros and ones."


def listed(cell: Cell, where: str) -> list[Label]:
    """The names in a row of cells."""
    labels = (as_label(part, where) for part in np.ravel(np.array(cell, dtype=object)).tolist())
    return [label for label in labels if label is not None]


def _stripped(text: str, cell: str) -> str:
    """Strip the quotes and brackets of a printed list from a name. The result keeps the cell's `means`."""
    name = unescaped(text.strip()).strip("[]'\" ")
    return Written(name, cell.means if isinstance(cell, Written) else None)


class Splitter:
    """Cuts a cell into the names of classes, which may themselves hold commas and the like."""

    def __init__(self, classes: Sequence[str], where: str) -> None:
        self._where = where
        self._longest = max((len(BETWEEN_NAMES.split(name)) for name in classes), default=1)
        self._finder = NameFinder(classes)

    def __call__(self, cell: str) -> list[Label]:
        if isinstance(cell, Numbered):
            return [cell]
        tokens = BETWEEN_NAMES.split(cell)  # names at even places, and marks between them
        names: list[Label] = []
        start = 0
        while start < len(tokens):
            end, name = self._longest_name(tokens, start, cell)
            names += self._words(name, cell)
            start = end + 1
        return [name for name in names if name and not self.means_none(name)]

    def means_none(self, name: Label) -> bool:
        return str(name).casefold() == NONE and not self._knows(str(name))

    def _knows(self, name: str) -> bool:
        return self._finder(name) is not None

    def _longest_name(self, tokens: list[str], start: int, cell: str) -> tuple[int, str]:
        for end in range(min(len(tokens), start + self._longest), start, -2):
            text = "".join(tokens[start:end])
            whole = Written(unescaped(text.strip()), cell.means if isinstance(cell, Written) else None)
            name = next(filter(self._knows, (whole, _stripped(text, cell))), None)
            if name is None:
                continue
            if ";" in name and all(self._knows(part.strip()) for part in name.split(";")):
                raise ambiguous(f"{self._where}: '{name}'", "one class", "several", USE_COLUMNS)
            return end, name
        return start + 1, _stripped(tokens[start], cell)

    def _words(self, name: str, cell: str) -> list[str]:
        """Split an unknown name on spaces if every word is a class or a number, and otherwise keep it whole."""
        if self._knows(name):
            return [name]
        words = [_stripped(word, cell) for word in name.split()]
        return words if all(self._knows(word) or word.isdecimal() for word in words) else [name]


def new_names(cells: Collection[str], where: str) -> list[Label]:
    """The names in these cells, where no classes are known yet. Commas separate unless semicolons or bars do."""
    declared: list[Label] = [cell for cell in cells if isinstance(cell, Numbered)]
    cells = [cell for cell in cells if not isinstance(cell, Numbered)]
    marks = "[;|]" if any(re.search("[;|]", cell) for cell in cells) else ","
    names = {_stripped(part, cell) for cell in cells for part in re.split(marks, cell)} - {""}
    if all(word.isdecimal() for name in names for word in name.split()):
        return [*declared, *(Written(word) for name in names for word in name.split())]
    for name in sorted(names):
        if "," in name and any(part.strip() in names for part in name.split(",")):
            raise ambiguous(f"{where}: '{name}'", "one class", "several", "Put semicolons between all classes.")
    if not any(BETWEEN_NAMES.search(cell) for cell in cells):
        words = Counter(word for name in names for word in set(name.split()))
        for name in sorted(names):
            if " " in name and any(words[word] > 1 for word in name.split()):
                remedy = "Put semicolons between classes, or give a column for each."
                raise ambiguous(f"{where}: '{name}'", "one class", "several", remedy)
    return [*declared, *names]
