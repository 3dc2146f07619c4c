"""Label lists: a table that names each image's file and class, however a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import charset_normalizer

from acclimate import progress
from acclimate.data.labels import Label, as_label
from acclimate.data.readers.arrays import LABEL_KEYS, pick
from acclimate.data.readers.decode import SUFFIXES
from acclimate.errors import InputError, brief, listing

MAX_BYTES = 2**28
SAMPLE = 200  # rows from which the layout is judged
LABEL_HEADINGS = (*LABEL_KEYS, "class name", "class_name", "classname", "category", "digit")
FILE_HEADINGS = ("file", "filename", "file name", "file_name", "filepath", "file_path", "path", "image", "item", "id")
MISSING = {"na", "n/a", "#n/a", "nan", "null"}
# Spaces separate too, but a file's name may hold some.
SPACED = re.compile(rf"\s*(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})(?!\S)|\S*)\s*(.*)", re.IGNORECASE)

Row = tuple[int, list[str]]  # a line number, and cells


class Finder:
    """Finds an image by its path, by the end of it, or by a longer path; with or without the suffix."""

    def __init__(self, items: Sequence[str]) -> None:
        self._exact = {item: row for row, item in enumerate(items)}
        self._whole: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._ends: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row, item in enumerate(items):
            for parts in {_parts(item), _parts(item.removesuffix(PurePosixPath(item).suffix))}:
                self._whole[parts].append(row)
                for start in range(len(parts)):
                    self._ends[parts[start:]].append(row)

    def __call__(self, name: str) -> list[int]:
        if name in self._exact:
            return [self._exact[name]]
        parts = _parts(name)
        longer = (self._whole.get(parts[start:]) for start in range(1, len(parts)))
        return self._whole.get(parts) or self._ends.get(parts) or next(filter(None, longer), [])


def _parts(name: str) -> tuple[str, ...]:
    parts = PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/")).parts
    return tuple(part.lstrip("0") if part.isdecimal() else part for part in parts)  # spreadsheets drop the zeros


def read_list(path: Path, items: Sequence[str], skip_missing: bool) -> dict[int, Label]:
    """The label of each listed image, by its position in `items`, in the list's order."""
    find, text = Finder(items), _text(path)

    def score(row_sample: list[Row], column: int) -> int:
        return len({cells[column] for _, cells in row_sample if column < len(cells) and find(cells[column])})

    start = "".join(text.splitlines(keepends=True)[:SAMPLE])
    samples = {separator: _rows(start, separator, path) for separator in (",", ";", "\t", "|", " ")}
    layouts = [(s, c) for s, rows in samples.items() for c in range(max((len(r) for _, r in rows), default=0))]
    layouts = [(s, c) for s, c in layouts if any(len(cells) > 1 for _, cells in samples[s])]

    def merit(layout: tuple[str, int]) -> tuple[int, bool]:
        rows, column = samples[layout[0]], layout[1]
        cells = [cells[column].casefold() for _, cells in rows if column < len(cells)]
        return score(rows, column), any(cell in FILE_HEADINGS or cell.endswith(tuple(SUFFIXES)) for cell in cells)

    separator, column = max(layouts, key=merit, default=(",", 0))
    if not layouts or not score(samples[separator], column):
        raise InputError(f"{path} needs rows of a file and its label, for images such as {listing(items, most=2)}.")
    rows = [(line, cells) for line, cells in _rows(text, separator, path) if column < len(cells) and cells[column]]
    # What stands above the first file is a title or the header.
    first = next(i for i, (_, cells) in enumerate(rows) if find(cells[column]) or _is_file(cells[column]))
    header, rows = rows[first - 1][1] if first else [], rows[first:]
    label_column = _label_column(path, header, rows, column)
    suffixed = _is_file(rows[0][1][column])

    labels: dict[int, Label] = {}
    for line, cells in rows:
        name, where = cells[column], f"{path}, line {line}"
        found = find(name)
        if cells == header or (suffixed and not _is_file(name) and (not found or name.isdecimal())):
            continue  # a repeated header, or a note below the table
        if not found and skip_missing:
            progress.console.print(f"Skipped: {where}: there is no image '{name}'.")
            continue
        if not found:
            raise InputError(f"{where}: there is no image '{name}'. Correct it, or add --skip-unreadable.")
        if len(found) > 1:
            raise InputError(f"{where}: '{name}' could be {listing((items[i] for i in found), 3)}. Give its folder.")
        label = cell_label(cells[label_column] if label_column < len(cells) else "", where)
        if labels.setdefault(found[0], label) != label:
            raise InputError(f"{where}: '{name}' is labelled both '{labels[found[0]]}' and '{label}'.")
    return labels


def read_lines(path: Path) -> list[str]:
    return [line.strip().strip('"') for line in _text(path).splitlines() if line.strip()]


def read_column(path: Path, count: int) -> list[Label]:
    """Labels for an array's rows: one a line, under an optional header."""
    lines = read_lines(path)
    if len(lines) == count + 1 and lines[0].casefold() in LABEL_HEADINGS:
        lines = lines[1:]
    if len(lines) != count:
        raise InputError(f"{path} has {len(lines)} lines for {count} images. Give one label a line.")
    return [cell_label(line, str(path)) for line in lines]


def cell_label(cell: str, where: str) -> Label:
    number = re.fullmatch(r"(-?\d{1,15})(?:[.,]0+)?", cell)
    return as_label(int(number[1]) if number else None if cell.casefold() in MISSING else cell, where)


def _is_file(cell: str) -> bool:
    return cell.casefold().endswith(tuple(SUFFIXES))


def _label_column(path: Path, header: list[str], rows: list[Row], files: int) -> int:
    if (name := pick(header, LABEL_HEADINGS)) and header.index(name) != files:
        return header.index(name)
    others = {c for _, cells in rows if _is_file(cells[files]) == _is_file(rows[0][1][files]) for c in _filled(cells)}
    if len(others - {files}) != 1:
        raise InputError(f"{path}: cannot tell which column holds the labels. Head it 'label'.")
    return (others - {files}).pop()


def _filled(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell]


def _rows(text: str, separator: str, path: Path) -> list[Row]:
    if separator == " ":
        matches = enumerate(map(SPACED.match, text.splitlines()), start=1)
        return [(line, [cell.strip() for cell in match.groups()]) for line, match in matches if match]
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"Cannot read {path}, line {reader.line_num}: {brief(error)}.") from None


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a label list.")
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise InputError(f"{path} is not a text file. Save it as CSV.")
    return str(text)
