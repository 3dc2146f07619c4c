"""What the values of masks mean: class indices, 0 and 255 for two classes, or colours with a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acclimate.data.labels import numerals, positions
from acclimate.data.text import read_lines, read_text, rows_of
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.tasks.segmentation.windows import VOID

TABLES = ("colors", "colours", "class_dict", "labelmap", "label_colors", "label_colours", "classes")
NO_CLASS = {"void", "unlabelled", "unlabeled", "ignore"}
HEADINGS = {"name", "class", "label"}
COLUMNS = (HEADINGS, {"r", "red"}, {"g", "green"}, {"b", "blue"})
COLOUR = 1 << 24  # added to 0xRRGGBB, which sets a colour apart from an index
GAP = r'[\s,;:"]'


@dataclass(frozen=True)
class Table:
    """Class names in the order of their indices, and their colours if it has any."""

    path: Path
    names: list[str]
    colours: list[int]

    @classmethod
    def read(cls, path: Path) -> "Table":
        if headed := _by_header(path):
            return cls(path, [name for name, _ in headed], [colour for _, colour in headed])
        lines = [line for line in read_lines(path) if re.sub(GAP, "", line) and not line.startswith("# ")]
        if coloured := [entry for line in lines if (entry := _coloured(line, path))]:
            first = next(number for number, line in enumerate(lines) if _coloured(line, path))
            if bare := [line for line in lines[first:] if not _coloured(line, path)]:
                raise InputError(f"{path}: the line '{bare[0]}' has no colour. Write such as road,128,64,128.")
            return cls(path, [name for name, _ in coloured], [colour for _, colour in coloured])
        return cls(path, lines[bool(lines) and lines[0].casefold() in HEADINGS :], [])

    @classmethod
    def near(cls, folder: Path) -> "Table | None":
        """In the masks' folder or up to three above it, as in SET/TIME/SPLIT/masks."""
        for place in [folder.resolve(), *folder.resolve().parents][:4]:
            files = {path.stem.lower(): path for path in place.glob("*.???") if path.suffix.lower() in (".csv", ".txt")}
            if path := next((files[stem] for stem in TABLES if stem in files), None):
                return cls.read(path)
        return None


def _by_header(path: Path) -> list[tuple[str, int]]:
    """Names and colours from a table whose header has a column for each, in any order and among others."""
    text = read_text(path, quiet=True)
    for separator in ",;\t|":
        rows = [(line, cells) for line, cells in rows_of(text, separator, path) if any(cells)]
        for number, (_, cells) in enumerate(rows):
            columns = [next((i for i, cell in enumerate(cells) if cell.casefold() in names), -1) for names in COLUMNS]
            if min(columns) >= 0:
                return [
                    _entry([row[i] if i < len(row) else "" for i in columns], line, path)
                    for line, row in rows[number + 1 :]
                ]
    return []


def _entry(cells: list[str], line: int, path: Path) -> tuple[str, int]:
    name, *channels = cells
    if not name or not all(re.fullmatch(r"\d{1,3}([.,]0*)?", cell) and _whole(cell) <= 255 for cell in channels):
        raise InputError(f"{path}, line {line}: a row needs a name, and three whole numbers from 0 to 255.")
    return name, COLOUR + int.from_bytes(bytes(map(_whole, channels)), "big")


def _whole(text: str) -> int:
    return int(re.split("[.,]", text)[0])


def _coloured(line: str, path: Path) -> tuple[str, int] | None:
    match = re.search(
        rf"#([0-9a-fA-F]{{6}})|(?:^|{GAP})(\d+){GAP}+(\d+){GAP}+(\d+)(?!{GAP}+\d+({GAP}|$))(?={GAP}|$)", line
    )
    if not match:
        return None
    channels = list(bytes.fromhex(match[1])) if match[1] else [int(part) for part in match.groups()[1:4]]
    if max(channels) > 255:
        raise InputError(f"{path}: the line '{line}' has a colour beyond 255.")
    name = re.sub(rf"^{GAP}*(\d+{GAP}+(?=[^\s,;:]))?|{GAP}+$", "", f"{line[: match.start()]} {line[match.end() :]}")
    return name, COLOUR + int.from_bytes(bytes(channels), "big")


def packed(rgb: np.ndarray) -> np.ndarray:
    """…×3 bytes as one number a colour."""
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return COLOUR + (red << 16) + (green << 8) + blue


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...]
    meanings: dict[int, int]  # a mask's value, and its class or VOID

    @classmethod
    def of(cls, found: dict[int, str], table: Table | None, classes: Sequence[str] | None) -> "Legend":
        """`found` has every value in the masks, with the first mask that holds it."""
        named = [name for name in table.names if name.casefold() not in NO_CLASS] if table else []
        count = len(classes or named) or max([value + 1 for value in found if 0 <= value < VOID], default=0)
        two_tone = count <= 2 and VOID in found and found.keys() <= {0, VOID}
        classes = tuple(classes or dict.fromkeys(named)) or numerals(max(2, count))
        if len(classes) > VOID:
            raise InputError(f"Segmentation takes at most {VOID} classes, not {len(classes)}.")
        meanings = {value: VOID for value in found if value < 0} | {index: index for index in range(len(classes))}
        meanings[VOID] = 1 if two_tone else VOID
        if two_tone:
            progress.note(f"Note: the masks hold only 0 and 255, so 255 is read as the class '{classes[1]}'.")
        elif table and (listed := _positions(table, classes)):
            meanings |= dict(enumerate(listed)) | dict(zip(table.colours, listed, strict=False))
        for value, where in found.items():
            if value not in meanings:
                raise InputError(f"{where} {_unknown(value, table, classes)}")
        return cls(classes, meanings)

    def read(self, values: np.ndarray) -> np.ndarray:
        known = np.array(sorted(self.meanings))
        meanings = np.array([self.meanings[value] for value in known.tolist()], dtype=np.uint8)
        lookup = meanings[np.searchsorted(known, np.arange(256)).clip(max=len(known) - 1)]
        return lookup[values] if values.dtype == np.uint8 else meanings[np.searchsorted(known, values)]


def _positions(table: Table, classes: Sequence[str]) -> list[int] | None:
    """Each row's class: by name, or by order if the model's classes are bare numbers."""
    real = [name for name in table.names if name.casefold() not in NO_CLASS or name in classes]
    found = positions(real, classes, str(table.path), strict=False)
    if tuple(classes) == numerals(len(classes)) and len(found) < len(set(real)):
        rows = table.names if len(table.names) == len(classes) else real
        found = {name: row for row, name in enumerate(rows)} if len(rows) <= len(classes) else {}
    if any(name not in found for name in real):
        if table.colours:
            positions(real, classes, str(table.path))  # names the classes that the model lacks
        return None
    return [found.get(name, VOID) for name in table.names]


def _unknown(value: int, table: Table | None, classes: Sequence[str]) -> str:
    if value < COLOUR:
        return (
            f"has the unknown value {value}. The classes are 0 to {len(classes) - 1} ({listing(classes, 4)}), and "
            f"{VOID} is void. A mask that was resized smoothly or saved as JPEG has such values."
        )
    colour = ",".join(map(str, (value - COLOUR).to_bytes(3, "big")))
    if table and table.colours:
        return f"has the colour {colour}, which is not in {table.path}. Add it, as void if it is no class."
    return f"has colours, such as {colour}, and there is no table of them. Give --labels FILE with rows of name,R,G,B."
