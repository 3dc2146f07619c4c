"""Label lists: a table that names each image's file and its label, however a spreadsheet saved it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from acclimate.data.labels import Cell
from acclimate.data.raw import pass_over
from acclimate.data.readers import binary
from acclimate.data.readers.arrays import LABEL_KEYS, label_array, pick, reading
from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.text import Row, read_lines, read_text, rows_of, separator_of
from acclimate.support.errors import InputError, listing

SAMPLE = 200  # rows from which the column of files is judged
LABEL_HEADINGS = (*LABEL_KEYS, "class name", "class_name", "classname", "category", "digit", "tags", "value")
FILE_HEADINGS = ("item", "file", "filename", "file name", "file_name", "filepath", "file_path", "path", "image", "id")
ENDINGS = tuple(SUFFIXES)
ANY_ENDING = "|".join(map(re.escape, SUFFIXES))
# Spaces separate too, but a file's name may hold some.
SPACED = re.compile(rf"\s*(.*?(?:{ANY_ENDING})(?!\S)|\S*)\s*(.*)", re.IGNORECASE)
HOLDS_FILE = re.compile(rf"(?:{ANY_ENDING})\b", re.IGNORECASE)
LIKE_A_FILE = re.compile(r"\w\.[a-z]\w{0,4}$", re.IGNORECASE)


def labels_from(path: Path, items: Sequence[str], skip_missing: bool) -> list[Cell]:
    """A label, or None, for each of `items`."""
    if path.suffix.lower() == ".npy":
        with reading(path):
            return label_array(np.load(path, allow_pickle=False), len(items), str(path))
    if binary.IDX.search(path.name):
        return label_array(binary.idx_array(path), len(items), str(path))
    numbered = items[0].rpartition(":")[2] == "0"
    if numbered and not any(re.search(r"(^|[,;\t|])\W*item\b", line, re.I) for line in read_lines(path)[:SAMPLE]):
        return _in_order(path, len(items))
    listed = read_list(path, items, skip_missing)
    return [listed.get(row) for row in range(len(items))]


class Finder:
    """Finds an image by its path, by the end of it, or by a longer path; with or without the suffix."""

    def __init__(self, items: Sequence[str]) -> None:
        self._exact = {item: row for row, item in enumerate(items)}

    def __call__(self, name: str) -> list[int]:
        # Our own CSV files put an apostrophe before a name that a spreadsheet would run as a formula.
        for exact in (name, name.removeprefix("'")):
            if exact in self._exact:
                return [self._exact[exact]]
        (whole, ends), parts = self._index, _parts(name)
        longer = (whole.get(parts[start:]) for start in range(1, len(parts)))
        return whole.get(parts) or ends.get(parts) or next(filter(None, longer), [])

    @cached_property
    def _index(self) -> tuple[dict[tuple[str, ...], list[int]], dict[tuple[str, ...], list[int]]]:
        whole, ends = defaultdict(list), defaultdict(list)
        for item, row in self._exact.items():
            for parts in {_parts(item), _parts(item.rpartition(".")[0] if _is_file(item) else item)}:
                whole[parts].append(row)
                for start in range(len(parts)):
                    ends[parts[start:]].append(row)
        return whole, ends


def _parts(name: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    # Spreadsheets drop leading zeros.
    return tuple(part.lstrip("0") if part.isdecimal() else part for part in parts if part not in ("", "."))


def read_list(path: Path, items: Sequence[str], skip_missing: bool) -> dict[int, Cell]:
    """The label of each listed image, by its position in `items`, in the list's order."""
    find, rows = Finder(items), _table(path)
    column = _file_column(rows[:SAMPLE], find)
    if column is None:
        raise InputError(f"{path} needs rows of a file and its label, for images such as {listing(items, most=2)}.")
    rows = [(line, cells + [""] * (column + 1 - len(cells))) for line, cells in rows]
    # What stands above the first file is a title or the header.
    first = next(i for i, (_, cells) in enumerate(rows) if cells[column] and _names_image(cells[column], find))
    header, rows = rows[first - 1][1] if first else [], rows[first:]
    suffixed = _is_file(rows[0][1][column])
    entries = [cells for _, cells in rows if cells[column] and _is_file(cells[column]) == suffixed]
    columns = _label_columns(header, entries, column)

    labels: dict[int, Cell] = {}
    for line, cells in rows:
        name, where = cells[column], f"{path}, line {line}"
        found = find(name) if name else []
        # A repeated header, or a note below the table.
        aside = cells == header or not name or (suffixed and not _is_file(name) and (not found or name.isdecimal()))
        _check_whole(cells, column, aside and cells != header, where)
        if aside and not LIKE_A_FILE.search(name):
            continue
        if not found:
            pass_over(f"{where}: there is no image '{name}'", skip_missing, "Correct it")
            continue
        if len(found) > 1:
            raise InputError(f"{where}: '{name}' could be {listing((items[i] for i in found), 3)}. Give its folder.")
        label = _cell(cells, columns, header)
        if labels.setdefault(found[0], label) != label:
            raise InputError(f"{where}: '{name}' is labelled both '{labels[found[0]]}' and '{label}'.")
    return labels


def _table(path: Path) -> list[Row]:
    text = read_text(path)
    if (separator := separator_of(text)) != " ":
        rows = rows_of(text, separator, path)
    else:
        matches = enumerate(map(SPACED.match, text.splitlines()), start=1)
        rows = [(line, [cell.strip() for cell in match.groups()]) for line, match in matches if match]
    return [(line, cells) for line, cells in rows if any(cells)]


def _file_column(rows: list[Row], find: Finder) -> int | None:
    """The column that names most images. Row numbers and classes can both look like names, so a heading counts."""

    def merit(column: int) -> tuple[bool, int, bool]:
        cells = {cells[column] for _, cells in rows if column < len(cells) and cells[column]}
        found, folded = sum(bool(find(cell)) for cell in cells), set(map(str.casefold, cells))
        return found > 0 and "item" in folded, found, any(cell in FILE_HEADINGS or _is_file(cell) for cell in folded)

    width = max((len(cells) for _, cells in rows), default=0)
    best = max(range(width), key=merit, default=0)
    return best if width > 1 and merit(best)[1] else None


def _label_columns(header: list[str], entries: list[list[str]], files: int) -> list[int]:
    if (name := pick(header, LABEL_HEADINGS)) and header.index(name) != files:
        return [header.index(name)]
    return sorted({column for cells in entries for column, cell in enumerate(cells) if cell} - {files})


def _cell(cells: list[str], columns: list[int], header: list[str]) -> Cell:
    """One column gives its value. Several give all of theirs, for the task to make sense of."""
    values = [typed(cells[column]) if column < len(cells) else None for column in columns]
    if len(values) <= 1:
        return values[0] if values else None
    if len(header) > columns[-1]:
        return {header[column]: value for column, value in zip(columns, values, strict=True)}
    return values


def _check_whole(cells: list[str], files: int, aside: bool, where: str) -> None:
    """Refuse a row that has swallowed others, or that would pass for a note although it names an image."""
    if any("\n" in cell and (column == files or re.search(r"\n.*[,;\t|]", cell)) for column, cell in enumerate(cells)):
        raise InputError(f"{where}: a quote is opened and runs on over the next rows. Close or remove it.")
    if aside and any(HOLDS_FILE.search(cell) for cell in cells):
        raise InputError(f"{where} has another separator or order than the rows around it. Make them alike.")


def _in_order(path: Path, count: int) -> list[Cell]:
    """Labels for an array's rows: one a line, under an optional header."""
    lines = read_lines(path)
    if len(lines) == count + 1 and lines[0].casefold() in LABEL_HEADINGS:
        lines = lines[1:]
    if len(lines) != count:
        raise InputError(f"{path} has {len(lines)} lines for {count} images. Give one label a line.")
    return [typed(line) for line in lines]


def typed(cell: str) -> Cell:
    """A whole number, however a spreadsheet formats it, or else the text."""
    number = re.fullmatch(r"(-?\d{1,15})(?:[.,]0+)?", cell)
    return int(number[1]) if number else re.sub(r"^'(?=\s*[=+@-])", "", cell) or None


def _names_image(cell: str, find: Finder) -> bool:
    return _is_file(cell) or bool(find(cell))


def _is_file(cell: str) -> bool:
    return cell.casefold().endswith(ENDINGS)
