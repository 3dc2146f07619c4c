"""The file that names a network's outputs, as `--classes` takes it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acclimate.data import wordnet
from acclimate.data.columns import NAME_HEADINGS, POSITION_HEADINGS, folded
from acclimate.data.labels import distinct, whole_number
from acclimate.data.text import SEPARATORS, read_text, rows_of, unescaped
from acclimate.support.errors import InputError, brief, listing

NAMES = (*NAME_HEADINGS, "name", "names", "display name", "class names", "class", "classes", "label", "labels")
HEADINGS = (*NAMES, "category", "categories")
NUMBERS = (*POSITION_HEADINGS, "index", "idx", "id", "class id", "classid", "label id", "pixel value", "value")
NUMBERED = re.compile(r"(\d+)(?:\s*:|\s+-|[.)](?=\s))?\s+(\S.*)|(\d+):([^\W\d].*)")
SYNSET = re.compile(rf"{wordnet.ID}[\s,;|]+(\S.*)")


def read_classes(path: Path) -> list[str]:
    """The names in the outputs' order: one a line, or beside their numbers or WordNet ids, or as JSON."""
    text = read_text(path)
    names = _from_json(text, path) if path.suffix.lower() == ".json" else _from_text(text, path)
    if not names:
        raise InputError(f"{path} names no classes. Give one a line.")
    return [unescaped(name) for name in names]


def _from_text(text: str, path: Path) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if not re.fullmatch(r"([,;\t]\s*){2,}|[,;]?|# .*|sep=.", line)]
    for separator in SEPARATORS:
        rows = [cells for _, cells in rows_of("\n".join(lines), separator, path) if any(cells)]
        if (names := _from_table(rows, path)) is not None:
            return names
    names = [_unquoted(line) for line in lines]
    if len(names) > 1 and folded(names[0]).rstrip(":") in HEADINGS:
        names = names[1:]
    synsets = [SYNSET.fullmatch(name) for name in names]
    if all(synsets):
        return distinct([_unquoted(synset[1]) for synset in synsets if synset])
    matches = [NUMBERED.fullmatch(name) for name in names]
    pairs = [[part for part in match.groups() if part] for match in matches if match]
    # Names may start with numbers, as "1 euro" and "2 euro" do.
    if len({name for _, name in pairs}) == len(names) and _count_up([number for number, _ in pairs]):
        return _in_order([(number, _unquoted(name)) for number, name in pairs], path)
    return names


def _from_table(rows: list[list[str]], path: Path) -> list[str] | None:
    """None unless a header, or a column of numbers, shows that these are cells. Names may hold commas."""
    wide = [row for row, cells in enumerate(rows) if sum(map(bool, cells)) > 1 or (cells[-1] and not cells[0])]
    if not wide:
        return None
    if len(rows) == 1:
        return list(filter(None, rows[0]))
    header = [folded(cell) for cell in rows[wide[0]]]
    headed = _is_header(header, [rows[row] for row in wide[1:]])
    body = [cells for cells in rows[wide[0] :] if not headed or cells != rows[wide[0]]]
    width = max(map(len, body), default=0)
    columns = list(zip(*([*cells, *[""] * (width - len(cells))] for cells in body), strict=True))
    numbers = [c for c, cells in enumerate(columns) if all(map(_is_number, cells))]
    if not headed and (not numbers or len(body) < 2):
        return None
    headings = dict(enumerate(header[:width])) if headed else {}
    words = [c for c, cells in enumerate(columns) if any(cells) and c not in numbers]
    words = [c for c in words if not all(map(wordnet.is_id, columns[c]))] or words
    name = _headed(headings, HEADINGS, words) or (words if len(words) == 1 else _headed(headings, HEADINGS, numbers))
    numbers = [c for c in numbers if c not in name]
    if len(name) != 1 or not all(columns[name[0]]) or (headed and any(c >= len(header) for c in words)):
        raise InputError(f"{path}: cannot tell which cells are the names. Give one name a line, and nothing else.")
    ids = _headed(headings, NUMBERS, numbers) or [c for c in numbers if _count_up(columns[c])]
    if not ids and headed:
        return list(columns[name[0]])
    orders = {tuple(_in_order(list(zip(columns[c], columns[name[0]], strict=True)), path)) for c in ids or numbers}
    if len(orders) > 1:
        raise InputError(f"{path} numbers the classes in two orders. Head the outputs' numbers 'index'.")
    return list(orders.pop())


def _is_header(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """It has a known heading, or is the one row without a number. pandas leaves its first cell empty."""
    if not cells[0] and any(row[0] for row in below):
        return True
    if any(map(_is_number, cells)):
        return False
    known = any(cell in (*HEADINGS, *NUMBERS) for cell in cells)
    return known or (len(below) > 1 and all(any(map(_is_number, row)) for row in below))


def _is_number(cell: str) -> bool:
    return whole_number(cell) is not None


def _headed(headings: dict[int, str], wanted: Sequence[str], among: Sequence[int]) -> list[int]:
    """The column with the first of the wanted headings, if there is one."""
    return [c for heading in wanted for c in among if headings.get(c) == heading][:1]


def _from_json(text: str, path: Path) -> list[str]:
    """A list of names, names by number, numbers by name, or a config with `id2label`."""
    try:
        value: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {brief(error)}.") from error
    if isinstance(value, dict):
        value = value.get("id2label", value)
    if isinstance(value, list) and all(isinstance(name, str | int) for name in value):
        return list(map(str, value))
    if isinstance(value, dict) and all(isinstance(number, int) for number in value.values()):
        return _in_order([(str(number), name) for name, number in value.items()], path)
    if isinstance(value, dict):
        # Keras' index of ImageNet has each name after its WordNet id.
        pairs = [(key, name[-1] if isinstance(name, list) and name else name) for key, name in value.items()]
        if all(isinstance(name, str) for _, name in pairs):
            return _in_order(pairs, path)
    raise InputError(f"{path} needs a list of names, or an object of numbers and names.")


def _count_up(numbers: Sequence[str]) -> bool:
    """From 0 or from 1, in any order."""
    found = set(map(whole_number, numbers))
    return any(found == set(range(first, first + len(numbers))) for first in (0, 1))


def _in_order(pairs: Sequence[tuple[str, str]], path: Path) -> list[str]:
    numbers = [number for number, _ in pairs]
    if not _count_up(numbers):
        raise InputError(
            f"{path}: the numbers {listing(numbers, 6)} do not count the outputs from 0 or 1. "
            "Give one name a line, in the outputs' order."
        )
    return distinct([name for _, name in sorted(pairs, key=lambda pair: whole_number(pair[0]) or 0)])


def _unquoted(line: str) -> str:
    """Without the empty cells that a spreadsheet leaves after a name, or the quotes around it."""
    name = line.rstrip(",;\t ") or line
    quoted = re.fullmatch(r"""(["'])(.+)\1""", name)
    return quoted[2].replace('""', '"').strip() if quoted else name
