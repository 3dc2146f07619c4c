"""Labels as files and arrays hold them, and the names of classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from types import MappingProxyType
from typing import Any, Literal, Self

from torch import Tensor

from acclimate.support.errors import InputError, listing
from acclimate.support.readings import Reading

UNLABELLED = -1
MISSING = {"na", "n/a", "#n/a", "nan", "null"}  # how R, spreadsheets and databases write an empty cell
NO_CLASS = {"unlabelled", "unlabeled"}  # a folder, or a one-hot column as Roboflow heads it, that is no class
WHOLE = re.compile(r"([-+]?\d{1,15})(?:\.0+|,00?)?")
EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE]\+0?\d")  # as numpy.savetxt writes every number

# An image's label as its file has it: text, a number, a list of them, named columns, or None.
Cell = Any
# A name, a number whose name the data set does not give, or nothing.
Label = str | int | None
# The readings saved with the model. None if there is no model yet, in which case the data defines the classes.
Remembered = Mapping[str, Reading] | None
NOTHING: Mapping[str, Reading] = MappingProxyType({})
Means = Literal["name", "position"] | None

AS_IN_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}  # VOC's names
EMPTY_REMEDY = "Say which: --empty none if there is nothing to find, or --empty unlabelled if nobody has looked."


class Written(str):
    """The text of a label list's cell. Unlike a folder name, it may also be a number or mark a missing label."""

    means: Means  # whether it is a class name or a class index, if the list says

    def __new__(cls, text: str, means: Means = None) -> Self:
        cell = super().__new__(cls, text)
        cell.means = means
        return cell


class Numbered(str):
    """A class's name, from a data set that numbers its classes itself."""

    number: int
    table: tuple[str, ...]  # all of its names, by number


class UnknownClassError(InputError):
    names: tuple[str, ...] = ()


class Codec:
    """How a task turns cells into a tensor with a row an image."""

    blank: float = UNLABELLED  # the value in that tensor for a missing label
    form: Literal["one", "many", "numbers"] | None = None  # how a person enters a label, if it can be typed
    holds_classes = False  # whether each value of a label is a class
    names_classes = True  # whether labels say which outputs a new head needs

    def with_blanks(self, cells: Sequence[Cell], empty: str | None, where: str) -> Sequence[Cell]:
        """Return the cells with their blanks read as `empty` says, where a blank could be a label."""
        return cells

    def classes_in(self, cells: Sequence[Cell], where: str) -> tuple[str, ...]:
        """Return the class names, or output names, that a new model gets from these cells."""
        raise NotImplementedError

    def encode(
        self, cells: Sequence[Cell], classes: Sequence[str], where: str, remembered: Remembered = NOTHING
    ) -> Tensor:
        raise NotImplementedError

    def renumber(self, labels: Tensor, old: Sequence[str], new: Sequence[str], where: str) -> Tensor | None:
        """Map labels from the `old` classes to the `new`, or return None if they must be read again."""
        return None


def as_label(value: object, where: str) -> Label:
    """Convert a cell to a class name or number. NaN and empty text give None, which means unlabelled."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list) and all(is_flag(part) for part in value):
        flags = [flag_in(part) for part in value]
        if sum(flags) != 1:
            raise InputError(f"{where}: the label {value!r:.40} is not one-hot. Is the task multi-label?")
        return Written(str(flags.index(True)), "position")
    if isinstance(value, list | dict):
        raise InputError(
            f"{where}: cannot tell which column of {value!r:.60} holds the class. Name it 'label', or set the task."
        )
    if isinstance(value, Written | Numbered):
        return value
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
    return int(value)


def whole_number(label: object) -> int | None:
    """Return the label as an integer, or None. Spreadsheet and script formats such as "3.0" and "3e+00" count."""
    return _whole_number(str(label))


@lru_cache(maxsize=4096)  # a list repeats a few cells many times
def _whole_number(text: str) -> int | None:
    if EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    number = WHOLE.fullmatch(text)
    return int(number[1]) if number else None


def bare_number(label: Label) -> int | None:
    """Return the integer in an array's or a label list's cell, or None. Other text is a name, even if all digits."""
    return whole_number(label) if isinstance(label, int | Written) else None


def is_missing(cell: Cell) -> bool:
    if isinstance(cell, str):
        text = cell.strip().casefold()
        return not text or text in MISSING
    return cell is None or cell != cell


def is_flag(cell: Cell) -> bool:
    return whole_number(cell) in (0, 1) or str(cell).casefold() in ("true", "false", "yes", "no")


def flag_in(cell: Cell) -> bool:
    return whole_number(cell) == 1 or str(cell).casefold() in ("true", "yes")


def numbered(names: Sequence[str]) -> list[Numbered]:
    table = tuple(names)
    labels = [Numbered(name) for name in table]
    for number, label in enumerate(labels):
        label.number = number
        label.table = table
    return labels


def with_names(cells: list[Cell], names: Sequence[str], where: str) -> list[Cell]:
    """Replace class indices by the data set's class names. A multi-hot row becomes the names of its set flags."""
    labels = numbered(names)

    def named(cell: Cell) -> Cell:
        if isinstance(cell, list):
            if len(cell) == len(names) and all(value in (0, 1) for value in cell):
                return [name for name, flag in zip(labels, cell, strict=True) if flag]
            return cell if any(isinstance(value, float) for value in cell) else [named(value) for value in cell]
        label = as_label(cell, where)
        if not isinstance(label, int):
            return label
        if label >= len(names):
            raise InputError(f"{where}: has the label {label}, but names only {len(names)} classes.")
        return labels[label] if label >= 0 else None

    return [named(cell) for cell in cells]


def distinct(names: Sequence[str]) -> list[str]:
    """Make names unique by appending the index to each duplicate. ImageNet has two classes called crane."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({row})" for row, name in enumerate(names)]


def numerals(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))


def are_numbers(classes: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in classes)


def classes_of(labels: Iterable[Label]) -> tuple[str, ...]:
    """The classes for a new model: numbers in numeric order, then names in code-point order."""
    names = set()
    for label in set(labels) - {None}:
        number = bare_number(label)
        if number is None:
            names.add(_composed(str(label)))
        elif number >= 0:
            names.add(str(number))
    return tuple(sorted(names, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name)))


class NameFinder:
    """Finds a label's class index: by exact name, or else by a unique match that ignores case and spacing."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact = {_composed(name): position for position, name in enumerate(classes)}
        self._by_spelling = cache(partial(_by_spelling, classes))  # most labels are exact, and never need it

    def __call__(self, label: object) -> int | None:
        text = _composed(str(label))
        if text in self._exact:
            return self._exact[text]
        near = self._by_spelling(_loose).get(_loose(text)) or self._by_spelling(_joined).get(_joined(text), [])
        return near[0] if len(near) == 1 else None


def positions(labels: Collection[Any], classes: Sequence[str], where: str, strict: bool = True) -> dict[Any, int]:
    """Map each label to its index in `classes`. `NA` and the like map to UNLABELLED, unless a class has that name."""
    find = NameFinder(classes)
    table = {}
    for label in labels:
        if label is not None and (position := find(label)) is not None:
            table[label] = position
        elif is_missing(label):
            table[label] = UNLABELLED
    if strict:
        check_known([label for label in labels if label not in table], classes, where)
    return table


def check_known(unknown: Collection[Label], classes: Sequence[str], where: str) -> None:
    if not unknown:
        return
    names = classes_of(map(str, unknown))
    hint = ", or name your own net's outputs with --classes" if are_numbers(classes) else ""
    error = UnknownClassError(
        f"{where}: unknown class {listing(map(repr, names))}. The model's classes are {listing(classes)}. "
        f"Rename or remove the others{hint}. To teach a classifier new classes, run `train --head-only`."
    )
    error.names = names
    raise error


def lookalikes(classes: Sequence[str]) -> list[list[str]]:
    """Groups of names that may be one class, typed in several ways. Single letters, as "a" and "A", are not."""
    groups = [[classes[position] for position in group] for group in _by_spelling(classes, _loose).values()]
    return [names for names in groups if len(names) > 1 and any(len(name) > 1 for name in names)]


def _by_spelling(classes: Sequence[str], spelling: Callable[[str], str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for position, name in enumerate(classes):
        groups.setdefault(spelling(name), []).append(position)
    return groups


def _composed(name: str) -> str:
    """Return the name in Unicode NFC, since macOS stores an accent as a separate character."""
    return unicodedata.normalize("NFC", name)


def _loose(name: str) -> str:
    """Normalise a name's case, separators and number format. End hyphens stay, as the grades "A" and "A-" differ."""
    name = unicodedata.normalize("NFKC", name)
    if (number := whole_number(name)) is not None:
        return str(number)
    return re.sub(r"(?<=\S)[\s_-]+(?=\S)", " ", name.casefold().replace("\u2019", "'").strip().strip("_"))


def _joined(name: str) -> str:
    """Return `_loose(name)` without spaces between letters, so that VOC's "pottedplant" is COCO's "potted plant"."""
    letters = re.sub(r"(?<=[^\W\d]) (?=[^\W\d])", "", _loose(name))
    return AS_IN_COCO.get(letters, letters)
