"""Label lists: a table that names each image's file and its label, however a spreadsheet saved it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from acclimate.data.columns import LABEL_HEADINGS, NAME_HEADINGS, POSITION_HEADINGS, RANKS, folded
from acclimate.data.labels import Cell, Means, Written, distinct, is_missing, whole_number
from acclimate.data.raw import Raw, skip_or_raise
from acclimate.data.readers.arrays import is_label_array, read_label_array
from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.text import SEPARATORS, Row, read_text, rows_of, tables_in, unescaped
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle

SAMPLE = 200  # rows from which the separator and the column of files are judged
# Headings of the file column, from weakest to strongest evidence. An "id" may be only a row number.
FILE_HEADINGS = (("id",), ("file", "filename", "file name", "filepath", "file path", "path", "image"), ("item",))
ENDINGS = tuple(SUFFIXES)
ANY_ENDING = "|".join(map(re.escape, SUFFIXES))
# Spaces separate too, but a file's name may hold some.
SPACED = re.compile(rf"\s*(.*?(?:{ANY_ENDING})(?!\S)|\S*)\s*(.*)", re.IGNORECASE)
HOLDS_FILE = re.compile(rf"(?:{ANY_ENDING})\b", re.IGNORECASE)
DRAW = re.compile(r"\w+ seed \d+\b.*", re.IGNORECASE)  # what `label` writes under "sample"
ITEM_HEADER = re.compile(r"(^|[,;\t|])\W*item\W*[,;\t|]|[,;\t|]\W*item\W*$", re.IGNORECASE)
LIKE_A_FILE = re.compile(r"\w\.[a-z]\w{0,4}$", re.IGNORECASE)


def labels_from(path: Path, raw: Raw, skip_missing: bool) -> list[Cell]:
    """Read a label, or None, for each item. A row for a whole video or stack labels its frames that have no row."""
    items = raw.items
    if is_label_array(path):
        return read_label_array(path, len(items))
    if not raw.files and items[0].rpartition(":")[2].isdecimal():  # the rows of an array
        lines = _filled_lines(read_text(path, quiet=True))
        if not any(ITEM_HEADER.search(line.strip()) for line in lines[:SAMPLE]):
            return _in_order(path, len(items))
    stack_of = {}
    for row, file in enumerate(raw.files):
        stack, _, last = items[row].rpartition("/")
        if last != file.name:
            stack_of[row] = stack
    stacks = list(dict.fromkeys(stack_of.values()))
    listed = read_list(path, [*items, *stacks], skip_missing)
    by_stack = {stack: listed.get(row) for row, stack in enumerate(stacks, len(items))}
    for row, stack in stack_of.items():
        if listed.get(row) is None:
            listed[row] = by_stack[stack]
    return [listed.get(row) for row in range(len(items))]


def _filled_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip(f"{SEPARATORS} ")]


class Finder:
    """Finds an image by its path, by the end of it, or by a longer path; with or without the suffix."""

    def __init__(self, items: Sequence[str]) -> None:
        self._exact = {item: row for row, item in enumerate(items)}

    def __call__(self, name: str) -> list[int]:
        # Our own CSV files put an apostrophe before a name that a spreadsheet would run as a formula.
        for exact in (name, unescaped(name)):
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
    return tuple(_without_padding(part.strip()) for part in parts if part not in ("", "."))


def _without_padding(part: str) -> str:
    """Normalise a numeric path component, since spreadsheets drop leading zeros and may add decimals."""
    number = whole_number(part) if "," not in part else None
    return part if number is None else str(number)


def read_list(path: Path, items: Sequence[str], skip_missing: bool) -> dict[int, Cell]:
    """The label of each listed image, by its position in `items`, in the list's order."""
    find = Finder(items)
    text = read_text(path)
    layout = _layout(text, find, path)
    if layout is None:
        raise InputError(f"{path} needs rows of a file and its label, for images such as {listing(items, most=2)}.")
    column = layout.files
    table = rows_of(text, layout.separator, path) if layout.separator else _spaced_rows(text)
    rows = [(line, cells + [""] * (column + 1 - len(cells))) for line, cells in table if any(cells)]
    # What stands above the first file is a title or the header.
    names = [cells[column] for _, cells in rows]
    first = next(i for i, name in enumerate(names) if name and (_is_file(name) or find(name)))
    suffixed = _is_file(names[first])
    headed = [i + 1 for i, (_, cells) in enumerate(rows[:first]) if _rank_of(cells[column]) and any(cells[1:])]
    first = max(headed, default=first)
    header = rows[first - 1][1] if first else []
    rows = rows[first:]
    entries = [(line, cells) for line, cells in rows if cells[column] and cells != header]
    entries = [(line, cells) for line, cells in entries if _is_file(cells[column]) == suffixed]
    for line, cells in rows:
        _check_quotes(cells, column, f"{path}, line {line}")
    label_in = _label_reader(header, entries, column, path)

    labels: dict[int, Cell] = {}
    for line, cells in rows:
        if cells == header:
            continue
        name = cells[column]
        where = f"{path}, line {line}"
        found = find(name) if name else []
        is_note = not name or (suffixed and not _is_file(name) and (not found or name.isdecimal()))
        if is_note and any(HOLDS_FILE.search(cell) for cell in cells):
            raise InputError(f"{where} has another separator or order than the rows around it. Make them alike.")
        if is_note and not LIKE_A_FILE.search(name):
            continue
        if not found:
            skip_or_raise(f"{where}: there is no image '{name}'", skip_missing, "Correct it")
            continue
        if len(found) > 1:
            raise InputError(f"{where}: '{name}' could be {listing((items[i] for i in found), 3)}. Give its folder.")
        label = label_in(cells)
        earlier = labels.setdefault(found[0], label)
        if (both := _conflict(earlier, label)) is not None:
            raise InputError(f"{where}: '{name}' is labelled both '{both[0]}' and '{both[1]}'.")
    return labels


class Layout(NamedTuple):
    """One way to parse a label list: how to split it into cells, and which column holds the file names."""

    separator: str | None  # None for `_spaced_rows`
    files: int
    score: tuple[int, int, int]  # images named with their suffix; the heading's rank; images named
    images: dict[int, list[int]]  # by line number, the images that the line names
    example: str


def _layout(text: str, find: Finder, path: Path) -> Layout | None:
    """Return the separator and file column that match the most images, or None. Raise if two layouts tie."""
    sample = "\n".join(_filled_lines(text[: 2**22])[:SAMPLE])
    layouts = []
    for separator, table in [*tables_in(sample, path), (None, _spaced_rows(sample)), *tables_in(sample, path, " ")]:
        rows = [(line, cells) for line, cells in table if len(cells) > 1]
        width = max((len(cells) for _, cells in rows), default=0)
        layouts += [_with_files_in(column, separator, rows, find) for column in range(width)]
    best = max((layout for layout in layouts if layout.images), key=lambda layout: layout.score, default=None)
    if best is None:
        return None
    for other in layouts:
        if other.score == best.score and other.images != best.images:
            first, second = (f"the column that starts with '{layout.example}'" for layout in (best, other))
            raise ambiguous(f"{path}: the images' names", first, second, "Give the right column the heading 'file'.")
    settle("file column", best.files + 1, "proven", f"it names the images in {path.name}")
    return best


def _with_files_in(column: int, separator: str | None, rows: list[Row], find: Finder) -> Layout:
    cells = {line: cells[column] for line, cells in rows if column < len(cells) and cells[column]}
    found = {cell: find(cell) for cell in set(cells.values())}
    images = {line: found[cell] for line, cell in cells.items() if found[cell]}
    first = min(images, default=0)
    above = {folded(cell) for line, cell in cells.items() if line < first}
    rank = max(map(_rank_of, above), default=0)
    if not rank and above & set(LABEL_HEADINGS):
        rank = -1
    names = [cell for cell in found if found[cell]]
    return Layout(separator, column, (sum(map(_is_file, names)), rank, len(names)), images, cells.get(first, ""))


def _rank_of(heading: str) -> int:
    """Return how strongly a heading suggests the file column, from 0 (not at all) to 3."""
    return next((rank for rank, headings in enumerate(FILE_HEADINGS, 1) if folded(heading) in headings), 0)


def _spaced_rows(text: str) -> list[Row]:
    """Split each line into a file name, which may contain spaces, and the rest of the line as its label."""
    matches = enumerate(map(SPACED.match, text.splitlines()), start=1)
    return [(line, [cell.strip() for cell in match.groups() if cell]) for line, match in matches if match]


def _label_reader(header: list[str], entries: list[Row], files: int, path: Path) -> Callable[[list[str]], Cell]:
    """Return a function from a row to its label cells: a dict by heading, or without a header a value or a list."""
    used = {column for _, cells in entries for column, cell in enumerate(cells) if cell} - {files}
    headings = {column: unescaped(heading) for column, heading in enumerate(header) if heading and column != files}
    if not headings.keys() & used and not set(map(folded, headings.values())) & set(LABEL_HEADINGS):
        headings = {}  # that row is a title
    draws = {column for column, heading in headings.items() if _is_sample_column(heading, column, entries)}
    by_acclimate = bool(draws) or [folded(cell) for cell in header[:4]] == ["item", "domain", "label", "confidence"]
    if headings:
        _check_width(headings, entries, files, path)
    columns = sorted((used | headings.keys()) - draws)
    names = distinct([headings.get(column, "") for column in columns])
    written = [cache(partial(_parse_cell, heading=folded(name), by_acclimate=by_acclimate)) for name in names]

    def label_in(cells: list[str]) -> Cell:
        texts = [cells[column] if column < len(cells) else "" for column in columns]
        values = [read(text) for read, text in zip(written, texts, strict=True)]
        if not values:
            return None
        if headings:
            return dict(zip(names, values, strict=True))
        return values if len(values) > 1 else values[0]

    return label_in


def _is_sample_column(heading: str, column: int, entries: list[Row]) -> bool:
    """Return whether this is the "sample" column that `label` writes, and not a class called "sample"."""
    cells = (cells[column] for _, cells in entries if column < len(cells))
    return folded(heading) == "sample" and any(map(DRAW.fullmatch, cells))


def typed(cell: str) -> Written | None:
    """Parse a cell of a sheet's `label` column. Return None if it is empty."""
    return _parse_cell(cell, by_acclimate=True)


def _parse_cell(text: str, heading: str = "", by_acclimate: bool = False) -> Written | None:
    means: Means = None
    if heading in POSITION_HEADINGS:
        means = "position"
    elif heading in NAME_HEADINGS or (by_acclimate and not is_missing(text)):
        means = "name"
    return Written(unescaped(text), means) if text else None


def _conflict(first: Cell, second: Cell) -> tuple[Cell, Cell] | None:
    """Return the conflicting values of two rows for one image, or None. If there is a label column, only it counts."""
    if not isinstance(first, dict):
        return None if first == second else (first, second)
    headings = [heading for heading in first if folded(heading) in (*RANKS[0], *RANKS[1])] or list(first)
    return next(((first[name], second[name]) for name in headings if first[name] != second[name]), None)


def _check_quotes(cells: list[str], files: int, where: str) -> None:
    """Refuse a row in which an unclosed quote runs on over the following rows."""
    if any("\n" in cell and (column == files or re.search(r"\n.*[,;\t|]", cell)) for column, cell in enumerate(cells)):
        raise InputError(f"{where}: a quote is opened and runs on over the next rows. Close or remove it.")


def _check_width(headings: dict[int, str], entries: list[Row], files: int, path: Path) -> None:
    """Refuse cells beyond the last heading, which may be the rest of an unquoted label that holds the separator."""
    last = max(headings)
    if last < files or (len(headings) > 1 and folded(headings[last]) not in LABEL_HEADINGS):
        return
    for line, cells in entries:
        if extra := next(filter(None, cells[last + 1 :]), None):
            remedy = "Put the whole label in quotes, or give that column a heading."
            raise ambiguous(f"{path}, line {line}: '{extra}'", "a part of the label", "a remark", remedy)


def _in_order(path: Path, count: int) -> list[Cell]:
    """Labels for an array's rows: one a line, under an optional title and header."""
    lines = [line.strip().rstrip(f"{SEPARATORS} ").strip('"').strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line]
    headings = list(map(folded, lines[: max(1, len(lines) - count)]))
    # If one label is missing, the header must not be taken for the first label.
    headed = len(lines) > count or (headings and headings[0] in RANKS[0] and lines.count(lines[0]) == 1)
    heading = headings[-1] if headed and headings[-1] in LABEL_HEADINGS else ""
    if heading:
        lines = lines[len(headings) :]
    if len(lines) != count:
        raise InputError(f"{path} has {len(lines)} lines for {count} images. Give one label per line.")
    return list(map(cache(partial(_parse_cell, heading=heading)), lines))


def _is_file(cell: str) -> bool:
    return cell.casefold().endswith(ENDINGS)
