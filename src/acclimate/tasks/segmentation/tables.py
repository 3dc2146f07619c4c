"""Tables of classes: names alone, or with the value or the colour that stands for each in a mask."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.text import read_text, rows_of
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation.values import packed, spelt

STEMS = (
    *("colors", "colours", "class_dict", "labelmap", "label_colors", "label_colours"),
    *("classes", "_classes", "class_names", "label_names", "labels"),
)
HEADINGS = {
    "name": ("name", "names", "class name", "label name", "category name", "class", "classes", "label", "category"),
    "value": (
        *("pixel value", "value", "id", "index", "idx", "grey", "gray", "class id", "label id", "category id"),
        *("class index", "train id", "trainid"),
    ),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
    "colour": ("color", "colour", "rgb", "hex", "color rgb"),
}
CHANNELS = ("red", "green", "blue")
HOLDS_FILE = re.compile(rf"\w(?:{'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
LABELME_VOID = "__ignore__"
LABELME_BACKGROUND = "_background_"
GAP = r'[\s,;:"|=()\[\]]'
WHOLE = r"-?\d{1,5}(?:[.,]0+)?"
CHANNEL = r"(\d+)(?:\.0+)?"
COLOUR_TEXT = re.compile(
    rf"#([0-9a-fA-F]{{6}})\b|(?:^|{GAP}){CHANNEL}{GAP}+{CHANNEL}{GAP}+{CHANNEL}(?!{GAP}+\d+({GAP}|$))(?={GAP}|$)"
)
VALUE_FIRST = re.compile(rf"(?P<value>{WHOLE})(?P<gap>{GAP}+)(?P<name>.+)")
VALUE_LAST = re.compile(rf"(?P<name>.+?)(?P<gap>{GAP}+)(?P<value>{WHOLE})")
REMARK = re.compile(r'^("?#[ \t].*|"?sep=.*|```.*)', re.MULTILINE)
FLAG_ENTRY = re.compile(r"(?:^|[,;])\s*(#[0-9a-fA-F]{6}|\(?\d+[ ,:]+\d+[ ,:]+\d+\)?|-?\d+)\s*=")


class Row(NamedTuple):
    name: str
    value: int | None = None
    colour: int | None = None


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Table":
        return cls._parse(read_text(path), path)

    @classmethod
    def near(cls, folder: Path) -> list["Table"]:
        """Those of the nearest folder that has any: the masks' own or up to three above it, as in SET/TIME/SPLIT."""
        for place in [folder.resolve(), *folder.resolve().parents][:4]:
            files = [path for path in sorted(place.glob("*.??[tvTV]")) if path.stem.lower() in STEMS]
            texts = {path: read_text(path) for path in files if path.suffix.lower() in (".csv", ".tsv", ".txt")}
            # A list that names image files labels whole images.
            if tables := [cls._parse(text, path) for path, text in texts.items() if not HOLDS_FILE.search(text)]:
                return tables
        return []

    @classmethod
    def _parse(cls, text: str, path: Path) -> "Table":
        text = "\n".join(text.splitlines())
        # A header may be written as a comment.
        text = REMARK.sub(lambda remark: remark[0] if _columns(remark[0].split(","), path) else "", text)
        lines = [line.strip() for line in text.splitlines() if re.sub(GAP, "", line)]
        if unclosed := [line for line in lines if line.startswith('"') and line.count('"') % 2]:
            raise InputError(f"{path}: the quote in the line {unclosed[0]} is not closed on that line.")
        rows = _by_header(text, path) or _coloured(lines, path) or _numbered(lines, path) or _names(text, lines, path)
        if not rows:
            raise InputError(f"{path} names no classes.")
        if rows[0].value is not None:
            rows.sort(key=lambda row: row.value or 0)
        return cls(path, rows)

    @property
    def plain(self) -> bool:
        """Whether only their order ties the names to values."""
        return self.rows[0].value is None and self.rows[0].colour is None

    def by_colour(self) -> dict[int, str | None]:
        return _distinct([(row.colour, row.name) for row in self.rows if row.colour is not None], self.path)

    def by_value(self, first: int) -> dict[int, str | None]:
        """Rows without a value are counted from `first`."""
        rows = enumerate(self.rows, first)
        return _distinct([(number if row.value is None else row.value, row.name) for number, row in rows], self.path)


def parse_values(given: str | Mapping[Any, Any]) -> dict[int, str | None]:
    """`--mask-values`, or a mapping like it. None stands for void."""
    if isinstance(given, Mapping):
        entries = list(given.items())
    else:
        before, *parts = FLAG_ENTRY.split(str(given).strip(" ,;"))
        entries = list(zip(parts[::2], parts[1::2], strict=True))
        if before or any("=" in name for _, name in entries):
            entries = []
    names = ["void" if name is None else str(name).strip() for _, name in entries]
    if not names or not all(names):
        raise InputError(f"Cannot read --mask-values {given!r:.80}. Write such as 0=background,255=void,#ff0000=car.")
    values = [parse_value(value) for value, _ in entries]
    named = _distinct(list(zip(values, names, strict=True)), "--mask-values")
    return {value: None if str(name).casefold() == "void" else name for value, name in named.items()}


def parse_value(value: Any) -> int:
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value).strip()
    if re.fullmatch(r"-?\d{1,7}", text):
        return int(text)
    if match := COLOUR_TEXT.search(text):
        return _colour(match, "--mask-values")
    raise InputError(f"--mask-values: {value!r:.40} is neither a whole number nor a colour such as #ff0000.")


def _distinct(entries: list[tuple[int, str]], where: object) -> dict[int, str | None]:
    names: dict[int, str | None] = {}
    for value, name in entries:
        if names.setdefault(value, name) != name:
            raise InputError(f"{where}: {spelt(value)} stands for both '{names[value]}' and '{name}'.")
    return names


def _by_header(text: str, path: Path) -> list[Row]:
    """A table whose header has a column of names and one of values or colours, in any order and among others."""
    for separator in ",;\t| ":
        rows = [(line, cells) for line, cells in rows_of(text, separator, path) if any(cells)]
        for number, (_, header) in enumerate(rows):
            if columns := _columns(header, path):
                body = [(line, cells) for line, cells in rows[number + 1 :] if cells != header]
                if separator == " " and any(len(cells) != len(header) for _, cells in body):
                    return []  # names hold spaces too
                return list(_rows(body, columns, len(header), path))
    return []


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]+", " ", cell.casefold()).strip("# ")


def _columns(header: list[str], path: Path) -> dict[str, int]:
    headings = [_heading(cell) for cell in header]
    found = {role: [headings.index(name) for name in names if name in headings] for role, names in HEADINGS.items()}
    if not found["name"] or not (found["value"] or found["colour"] or all(found[role] for role in CHANNELS)):
        return {}
    if len(found["value"]) > 1 and "pixel value" not in headings:
        first, second = (header[column] for column in found["value"][:2])
        raise InputError(f"{path}: a mask's value could be '{first}', or '{second}'. Head that column 'Pixel Value'.")
    return {role: columns[0] for role, columns in found.items() if columns}


def _rows(body: list[tuple[int, list[str]]], columns: dict[str, int], width: int, path: Path) -> Iterator[Row]:
    for line, row in body:
        where = f"{path}, line {line}"
        cells = {role: row[column] if column < len(row) else "" for role, column in columns.items()}
        if not cells["name"] or any("\n" in cell for cell in cells.values()):
            raise InputError(f"{where}: a row needs a name, on one line.")
        if any(row[width:]):
            raise InputError(f"{where} has more cells than the header. Put quotes around a cell with a separator.")
        value = _whole(cells["value"], where) if "value" in cells else None
        yield Row(cells["name"], value, _colour_in(cells, where))


def _colour_in(cells: dict[str, str], where: str) -> int | None:
    if all(role in cells for role in CHANNELS):
        return _packed([_whole(cells[role], where) for role in CHANNELS], where)
    if match := COLOUR_TEXT.search(re.sub(r"^(?=[0-9a-fA-F]{6}$)", "#", cells.get("colour", ""))):
        return _colour(match, where)
    if "value" not in cells:
        raise InputError(f"{where}: a row needs a colour, such as #804080.")
    return None


def _whole(text: str, where: str) -> int:
    if not re.fullmatch(WHOLE, text):
        raise InputError(f"{where}: a row needs a whole number where it has '{text}'.")
    return int(re.split("[.,]", text)[0])


def _colour(match: re.Match[str], where: str) -> int:
    return _packed(list(bytes.fromhex(match[1])) if match[1] else [int(part) for part in match.groups()[1:4]], where)


def _packed(channels: list[int], where: str) -> int:
    if not all(0 <= channel <= 255 for channel in channels):
        raise InputError(f"{where}: a colour's three numbers run from 0 to 255.")
    return int(packed(np.array([channels], np.uint8))[0])


def _trimmed(text: str) -> str:
    return re.sub(r'^[\s,;:"|=]+|[\s,;:"|=]+$', "", text)


def _below_title(lines: list[str], rows: list[Row | None], path: Path, lack: str) -> list[Row]:
    """What stands above the first row is a title or a header."""
    first = next((number for number, row in enumerate(rows) if row), len(rows))
    for line, row in zip(lines[first:], rows[first:], strict=True):
        if row is None and line not in lines[:first]:
            raise InputError(f"{path}: the line '{line}' has no {lack}.")
    return [row for row in rows if row]


def _coloured(lines: list[str], path: Path) -> list[Row]:
    def row(line: str) -> Row | None:
        if not (match := COLOUR_TEXT.search(line)):
            return None
        where = f"{path}, the line '{line}'"
        name = _trimmed(f"{line[: match.start()]} {line[match.end() :].lstrip(')]')}")
        if not name:
            raise InputError(f"{where}: a row needs a name.")
        return Row(name, None, _colour(match, where))

    rows = _below_title(lines, list(map(row, lines)), path, "colour. Write such as road,128,64,128")
    numbered = [_with_value(row.name, VALUE_FIRST, path) for row in rows]
    if all(numbered):
        return [new._replace(colour=old.colour) for old, new in zip(rows, numbered, strict=True) if new]
    return rows


def _with_value(line: str, form: re.Pattern[str], path: Path) -> Row | None:
    match = form.fullmatch(_trimmed(line))
    return Row(_trimmed(match["name"]), _whole(match["value"], str(path))) if match else None


def _numbered(lines: list[str], path: Path) -> list[Row]:
    """Lines of a value and a name. In "class 1, class 2" the number is part of the name."""
    for form in (VALUE_FIRST, VALUE_LAST):
        rows = [_with_value(line, form, path) for line in lines]
        names = [row.name for row in rows if row]
        by_spaces = all(match["gap"].isspace() for line in lines if (match := form.fullmatch(_trimmed(line))))
        if len(names) > 1 and 2 * len(names) >= len(lines) and not (by_spaces and len(set(names)) < len(names)):
            return _below_title(lines, rows, path, "value. Write such as 0,road")
    return []


def _names(text: str, lines: list[str], path: Path) -> list[Row]:
    names = _column_of_names(text, path)
    if names is None:
        names = [_trimmed(line) for line in lines]
    if names and _heading(names[0]) in HEADINGS["value"]:
        raise InputError(f"{path} has the heading '{names[0]}', and no column of names. Head that 'name'.")
    if names[:1] == [LABELME_VOID]:
        return [Row(name, value) for value, name in enumerate(names, -1)]
    if names[:1] == [LABELME_BACKGROUND]:
        return [Row(name, value) for value, name in enumerate(names)]
    return [Row(name) for name in names]


def _column_of_names(text: str, path: Path) -> list[str] | None:
    """A class may be called "label", so a heading on its own stands first, or below an empty row."""
    for separator in ",;\t|":
        rows = [cells for _, cells in rows_of(text, separator, path)]
        for number, header in enumerate(rows):
            columns = [column for column, cell in enumerate(header) if _heading(cell) in HEADINGS["name"]]
            if columns and (number == 0 or not any(rows[number - 1]) or sum(map(bool, header)) > 1):
                body = [cells for cells in rows[number + 1 :] if any(cells) and cells != header]
                if len(header) == 1:
                    return [_trimmed(separator.join(cells)) for cells in body]
                if bare := [cells for cells in body if not any(cells[columns[0] : columns[0] + 1])]:
                    raise InputError(f"{path}: the row '{separator.join(bare[0])}' needs a name.")
                return [cells[columns[0]] for cells in body]
    return None
