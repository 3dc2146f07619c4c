"""Class tables: names alone, or with each class's number or colour. `--classes`, masks and YOLO all read them here."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from acclimate.data import wordnet
from acclimate.data.labels import distinct, whole_number
from acclimate.data.text import SEPARATORS, Row, read_text, rows_of, tables_in, unescaped
from acclimate.support.errors import InputError, brief, listing

HEADINGS = {
    "name": (
        *("class name", "classname", "label name", "name", "names", "display name", "category name", "class names"),
        *("class", "classes", "label", "labels", "category", "categories"),
    ),
    "number": (
        *("pixel value", "class index", "class idx", "label index", "label idx", "index", "idx", "id", "class id"),
        *("classid", "label id", "category id", "value", "grey", "gray", "train id", "trainid"),
    ),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
    "colour": ("color", "colour", "rgb", "hex", "color rgb"),
}
CHANNELS = ("red", "green", "blue")
LABELME_FIRST = {"__ignore__": -1, "_background_": 0}  # labelme's lists start with one of these, at that number
ONE_A_LINE = "Give one name per line, in the classes' order."

GAP = r'[\s,;:"|=()\[\]]'
WHOLE = r"-?\d{1,5}(?:[.,]0+)?"
CHANNEL = r"(\d+)(?:\.0+)?"
COLOUR_TEXT = re.compile(
    rf"#([0-9a-fA-F]{{6}})\b|(?:^|{GAP}){CHANNEL}{GAP}+{CHANNEL}{GAP}+{CHANNEL}(?!{GAP}+\d+({GAP}|$))(?={GAP}|$)"
)
NUMBER_FIRST = re.compile(rf"(?P<number>{WHOLE})(?P<gap>(?:\.\s|\s+-\s|{GAP})(?:\s|[,;:|=)])*)(?P<name>.+)")
NUMBER_LAST = re.compile(rf"(?P<name>.+?)(?P<gap>{GAP}+)(?P<number>{WHOLE})")
SYNSET = re.compile(rf"{wordnet.ID}[\s,;|]+(?=\S)")
REMARK = re.compile(r'"?#[ \t].*|"?sep=.*|```.*')

Colour = tuple[int, ...]  # red, green and blue


class Entry(NamedTuple):
    name: str
    number: int | None = None
    colour: Colour | None = None


@dataclass(frozen=True)
class ClassTable:
    path: Path
    entries: list[Entry]  # in the order of their numbers
    unnumbered: Sequence[str] = ()  # fallback names, in case the numbers are counts or parts of the names
    rivals: Sequence[str] = ()  # the headings of columns that number the classes differently

    @classmethod
    def read(cls, path: Path) -> "ClassTable":
        text = read_text(path)
        table = cls(path, _from_json(text, path)) if path.suffix.lower() == ".json" else _from_text(text, path)
        if not table.entries:
            raise InputError(f"{path} names no classes. {ONE_A_LINE}")
        table.entries.sort(key=lambda entry: entry.number or 0)
        return table

    @property
    def is_plain(self) -> bool:
        """Whether the table is a plain list of names, without numbers or colours."""
        return self.entries[0].number is None and self.entries[0].colour is None

    def by_output(self) -> dict[int, str]:
        """Return the class names by number. The numbers must count from 0 or 1 without a gap."""
        names = [entry.name for entry in self.entries]
        numbers = [entry.number for entry in self.entries if entry.number is not None]
        if not numbers:
            return dict(enumerate(names))
        if _count_up(numbers):
            return dict(zip(numbers, distinct(names), strict=True))
        if self.unnumbered:
            return dict(enumerate(self.unnumbered))
        raise InputError(f"{self.path}: the numbers {listing(numbers, 6)} do not count from 0 or 1. {ONE_A_LINE}")


def read_classes(path: Path) -> list[str]:
    """The class names in a table, in the order of the network's outputs."""
    return list(ClassTable.read(path).by_output().values())


def colour_in(text: str, where: str) -> Colour | None:
    """The colour that the text holds, as #rrggbb or as three numbers."""
    if not (match := COLOUR_TEXT.search(text)):
        return None
    colour = tuple(bytes.fromhex(match[1]) if match[1] else map(int, match.groups()[1:4]))
    if max(colour) > 255:
        raise InputError(f"{where}: a colour's three numbers run from 0 to 255.")
    return colour


def _from_json(text: str, path: Path) -> list[Entry]:
    """Parse JSON that holds a list of names, names by number, numbers by name, or a config with `id2label`."""
    try:
        value: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {brief(error)}.") from error
    if isinstance(value, dict):
        value = value.get("id2label", value)
    if isinstance(value, list) and all(isinstance(name, str | int) for name in value):
        return [Entry(str(name)) for name in value]
    if isinstance(value, dict) and all(isinstance(number, int) for number in value.values()):
        return [Entry(*pair) for pair in value.items()]
    if isinstance(value, dict):
        # Keras' index of ImageNet has each name after its WordNet id.
        pairs = [(key, name[-1] if isinstance(name, list) and name else name) for key, name in value.items()]
        if all(isinstance(name, str) for _, name in pairs):
            return [Entry(name, _number(key, str(path))) for key, name in pairs]
    raise InputError(f"{path} needs a list of names, or an object of numbers and names.")


def _from_text(text: str, path: Path) -> ClassTable:
    # A header may be written as a comment.
    lines = [line for line in text.splitlines() if not REMARK.fullmatch(line) or len(_columns(line.split(","))) > 1]
    filled = [line.strip() for line in lines if re.sub(GAP, "", line)]
    if unclosed := [line for line in filled if line.startswith('"') and line.count('"') % 2]:
        raise InputError(f"{path}: the quote in the line {unclosed[0]} is not closed on that line.")
    if table := _with_header(lines, path):
        return table
    if all(map(SYNSET.match, filled)):
        return ClassTable(path, _named(distinct([SYNSET.sub("", line, count=1) for line in filled])))
    if table := _coloured(filled, path):
        return table
    if len(filled) == 1 and (separator := next((mark for mark in SEPARATORS if mark in filled[0]), None)):
        return ClassTable(path, _named(rows_of(filled[0], separator, path)[0][1]))
    if table := _without_header(filled, path) or _numbered(filled, path):
        return table
    headings = [number for number, line in enumerate(lines) if _heading(_trimmed(line)) in HEADINGS["name"]]
    # A class may be called "label", so a lone heading counts only on line 1, or between an empty row and a name.
    for number in headings:
        if len(filled) > 1 and (number == 0 or (not _trimmed(lines[number - 1]) and all(lines[number : number + 2]))):
            return ClassTable(path, _named([line for line in lines[number:] if line != lines[number]]))
    if filled and _heading(filled[0]) in HEADINGS["number"] and all(map(_is_number, filled[1:])):
        raise InputError(
            f"{path} has the heading '{filled[0]}', and no column of names. Give that column the heading 'name'."
        )
    return ClassTable(path, _named(filled))


def _named(lines: Sequence[str]) -> list[Entry]:
    names = list(filter(None, map(_trimmed, lines)))
    first = LABELME_FIRST.get(names[0]) if names else None
    return [Entry(name, None if first is None else first + number) for number, name in enumerate(names)]


def _with_header(lines: list[str], path: Path) -> ClassTable | None:
    """Parse a table whose header has a known heading for the class names, in any column. Otherwise return None."""
    for separator, rows in tables_in("\n".join(lines), path, f"{SEPARATORS} "):
        for place, (_, header) in enumerate(rows):
            columns = _columns(header)
            body = [row for row in rows[place + 1 :] if row[1] != header]
            if "name" not in columns or not any(header[1:]) or any(map(_is_number, header)) or not body:
                continue
            # Names can contain spaces, so splitting on spaces needs equal row widths and a number or colour column.
            ragged = {len(cells) for _, cells in body} != {len(header)}
            if separator != " " or not (ragged or columns.keys().isdisjoint({"number", "colour", "red"})):
                return _from_cells(header, body, path)
    return None


def _without_header(lines: list[str], path: Path) -> ClassTable | None:
    """Parse a table without known headings, or return None. It needs a column of numbers, as names may hold commas."""
    for _, rows in tables_in("\n".join(lines), path):
        fits = [sum(map(bool, cells)) > 1 and any(map(_is_number, cells)) for _, cells in rows]
        if len(rows) > 1 and fits[-1] and all(fits[fits.index(True) :]) and not all(map(_is_number, rows[-1][1])):
            body = rows[fits.index(True) :]
            above = rows[fits.index(True) - 1][1] if not fits[0] else []
            width = max(len(cells) for _, cells in body)
            return _from_cells(above if len(above) == width else [""] * width, body, path)
    return None


def _from_cells(header: list[str], body: list[Row], path: Path) -> ClassTable:
    texts = list(zip(*([*cells, *[""] * len(header)][: len(header)] for _, cells in body), strict=True))
    numbers = {column: list(map(whole_number, own)) for column, own in enumerate(texts) if all(map(_is_number, own))}
    ids = {column for column, own in enumerate(texts) if all(map(wordnet.is_id, own))}
    columns = {role: column for role, column in _columns(header).items() if column not in ids or role == "name"}
    spare = [column for column in numbers if column not in columns.values()]
    if "name" not in columns:
        words = [column for column, own in enumerate(texts) if any(own) and column not in {*numbers, *ids}]
        if len(words or ids) != 1:
            raise InputError(f"{path}: cannot tell which cells are the names. {ONE_A_LINE}")
        (columns["name"],) = words or ids
    may_be_counts = "number" not in columns and any(header)
    if "number" not in columns and (found := [own for own in spare if _count_up(numbers[own])] or spare):
        columns["number"] = found[0]
    entries = [_from_row(row, columns, len(header), path) for row in body]
    if len({entry.colour is None for entry in entries}) > 1 and "number" not in columns:
        raise InputError(f"{path}: every row needs a colour, such as #804080.")
    headed = {header[own]: tuple(numbers[own]) for own in numbers if _heading(header[own]) in HEADINGS["number"]}
    rivals = list(headed) if len(set(headed.values())) > 1 and "pixel value" not in map(_heading, header) else []
    return ClassTable(path, entries, [entry.name for entry in entries] if may_be_counts else (), rivals)


def _from_row(row: Row, columns: dict[str, int], width: int, path: Path) -> Entry:
    line, texts = row
    where = f"{path}, line {line}"
    cells = {role: texts[column] if column < len(texts) else "" for role, column in columns.items()}
    if not cells["name"] or any("\n" in cell for cell in cells.values()):
        raise InputError(f"{where}: a row needs a name, on one line.")
    if any(texts[width:]):
        raise InputError(f"{where} has more cells than the header. Put quotes around a cell with a separator.")
    if all(role in cells for role in CHANNELS):
        cells["colour"] = " ".join(str(_number(cells[role], where)) for role in CHANNELS)
    colour = colour_in(re.sub(r"^(?=[0-9a-fA-F]{6}$)", "#", cells.get("colour", "")), where)
    return Entry(unescaped(cells["name"]), _number(cells["number"], where) if "number" in cells else None, colour)


def _coloured(lines: list[str], path: Path) -> ClassTable | None:
    """Parse lines of a name and a colour, optionally after a number. Return None if most lines are not such."""

    def entry(line: str) -> Entry | None:
        if not (match := COLOUR_TEXT.search(line)):
            return None
        name = _trimmed(f"{line[: match.start()]} {line[match.end() :].lstrip(')]')}")
        return Entry(name, None, colour_in(line, f"{path}, the line '{line}'")) if name else None

    found = list(map(entry, lines))
    if 2 * sum(map(bool, found)) < len(lines) or not lines:
        return None
    entries = _below_title(lines, found, path, "name and colour. Write such as road,128,64,128")
    numbered = [_entry(NUMBER_FIRST.fullmatch(own.name), own.colour) for own in entries]
    return ClassTable(path, list(filter(None, numbered)) if all(numbered) else entries)


def _numbered(lines: list[str], path: Path) -> ClassTable | None:
    """Parse lines of a number and a name, or return None. In "grade 1, grade 2" the number is part of the name."""
    for form in (NUMBER_FIRST, NUMBER_LAST) if lines else ():
        matches = [form.fullmatch(line.strip(',;|" \t')) for line in lines]
        found = [match for match in matches if match]
        by_spaces = all(set(match["gap"]) == {" "} for match in found)
        repeats = len({match["name"] for match in found}) < len(found)
        alone = len(found) == 1 and (form is NUMBER_LAST or found[0]["number"] not in ("0", "1") or len(lines) > 2)
        if alone or 2 * len(found) < len(lines) or (by_spaces and (repeats or not all(matches[-len(found) :]))):
            continue
        entries = _below_title(lines, list(map(_entry, matches)), path, "number. Write such as 0,road")
        return ClassTable(path, entries, list(map(_trimmed, lines)) if by_spaces else ())
    return None


def _entry(match: re.Match[str] | None, colour: Colour | None = None) -> Entry | None:
    return Entry(_trimmed(match["name"]), whole_number(match["number"]), colour) if match else None


def _below_title(lines: list[str], entries: list[Entry | None], path: Path, lack: str) -> list[Entry]:
    """Return the entries, skipping a title or header above the first. Raise for any other line without an entry."""
    first = next(number for number, entry in enumerate(entries) if entry)
    for line, entry in zip(lines[first:], entries[first:], strict=True):
        if entry is None and line not in lines[:first]:
            raise InputError(f"{path}: the line '{line}' has no {lack}.")
    return list(filter(None, entries))


def _columns(header: list[str]) -> dict[str, int]:
    """Return the column index for each role (name, number, colour), preferring earlier entries of `HEADINGS`."""
    headings = list(map(_heading, header))
    found = {role: [headings.index(name) for name in names if name in headings] for role, names in HEADINGS.items()}
    return {role: columns[0] for role, columns in found.items() if columns}


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]+", " ", cell.casefold()).strip("#: ")


def _number(text: str, where: str) -> int:
    if (number := whole_number(text)) is None:
        raise InputError(f"{where}: a row needs a whole number where it has '{text}'.")
    return number


def _is_number(cell: str) -> bool:
    return whole_number(cell) is not None


def _count_up(numbers: Sequence[int | None]) -> bool:
    """Return whether the numbers are consecutive from 0 or from 1, in any order."""
    return any(set(numbers) == set(range(first, first + len(numbers))) for first in (0, 1))


def _trimmed(text: str) -> str:
    """A name without the quotes around it, or the empty cells that a spreadsheet leaves beside it."""
    name = re.sub(r"^[\s,;:|]+|[\s,;:|]+$", "", text)
    if quoted := re.fullmatch(r"""(["'])(.+)\1""", name):
        return unescaped(quoted[2].replace('""', '"').strip())
    return unescaped(name.strip('"') if name.count('"') == 1 and not name[-2:-1].isdigit() else name)
