"""The names that users give to a mask's values: by `--mask-values`, or in a class table."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.class_tables import ClassTable, Colour, colour_in
from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.text import read_text
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation.values import as_text, packed

FLAG = "--mask-values"
STEMS = (
    *("colors", "colours", "class_dict", "labelmap", "label_colors", "label_colours"),
    *("classes", "_classes", "class_names", "label_names", "labels"),
)
HOLDS_FILE = re.compile(rf"\w(?:{'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
FLAG_ENTRY = re.compile(r"(?:^|[,;])\s*(#[0-9a-fA-F]{6}|\(?\d+[ ,:]+\d+[ ,:]+\d+\)?|-?\d+)\s*=")

Names = dict[int, str | None]  # by value, in the order of the classes; None is void


def tables_near(folder: Path) -> list[ClassTable]:
    """Return the class tables of the nearest folder with any: `folder` or up to three above (as in SET/TIME/SPLIT)."""
    for place in [folder.resolve(), *folder.resolve().parents][:4]:
        files = [path for path in sorted(place.glob("*.??[tvTV]")) if path.stem.lower() in STEMS]
        files = [path for path in files if path.suffix.lower() in (".csv", ".tsv", ".txt")]
        # A list that names image files labels whole images.
        if tables := [ClassTable.read(path) for path in files if not HOLDS_FILE.search(read_text(path, quiet=True))]:
            return tables
    return []


def names_by_colour(table: ClassTable) -> Names:
    return _distinct(((_packed(entry.colour), entry.name) for entry in table.entries if entry.colour), table.path)


def names_by_number(table: ClassTable, first: int) -> Names:
    """Return the table's class names by mask value. Entries without a number are counted from `first`."""
    if table.rivals:
        either = "', or '".join(table.rivals)
        raise InputError(
            f"{table.path}: a mask's value could be '{either}'. Give that column the heading 'Pixel Value'."
        )
    entries = enumerate(table.entries, first)
    return _distinct(((place if own.number is None else own.number, own.name) for place, own in entries), table.path)


def parse_values(given: str | Mapping[Any, Any]) -> Names:
    """Parse `--mask-values`, or an equivalent mapping, into class names by mask value."""
    if isinstance(given, Mapping):
        entries = list(given.items())
    else:
        before, *parts = FLAG_ENTRY.split(str(given).strip(" ,;"))
        entries = list(zip(parts[::2], parts[1::2], strict=True))
        if before or any("=" in name for _, name in entries):
            entries = []
    names = ["void" if name is None else str(name).strip() for _, name in entries]
    if not names or not all(names):
        raise InputError(f"Cannot read {FLAG} {given!r:.80}. Write such as 0=background,255=void,#ff0000=car.")
    named = _distinct(zip((parse_value(value) for value, _ in entries), names, strict=True), FLAG)
    return {value: None if str(name).casefold() == "void" else name for value, name in named.items()}


def parse_value(value: Any) -> int:
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value).strip()
    if re.fullmatch(r"-?\d{1,7}", text):
        return int(text)
    if colour := colour_in(text, FLAG):
        return _packed(colour)
    raise InputError(f"{FLAG}: {value!r:.40} is neither a whole number nor a colour such as #ff0000.")


def _packed(colour: Colour) -> int:
    return int(packed(np.array([colour], np.uint8))[0])


def _distinct(entries: Iterable[tuple[int, str]], where: object) -> Names:
    names: Names = {}
    for value, name in entries:
        if names.setdefault(value, name) != name:
            raise InputError(f"{where}: {as_text(value)} stands for both '{names[value]}' and '{name}'.")
    return names
