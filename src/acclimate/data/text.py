"""Text files as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from acclimate.support import progress
from acclimate.support.errors import InputError, brief
from acclimate.support.files import PathLike, write_text

MAX_BYTES = 2**28
LEGACY = ("cp1252", "cp1251", "cp932")
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", *LEGACY)
SEPARATORS = ",;\t|"
FORMULA = r"'*(?:\s*[=+@-]|[\t\r])"

Row = tuple[int, list[str]]  # a line number, and cells
Record = list[tuple[str, str]]  # each cell after its heading, which is in lower case, and empty beyond the header


def read_text(path: Path, quiet: bool = False) -> str:
    import chardet

    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a label list.")
    content = path.read_bytes()
    # Deduplicate the cells: chardet takes a few Japanese names, repeated on every row, for another encoding.
    cells = b",".join(dict.fromkeys(re.split(rb"(?<=[^\0])[,;\t\r\n](?=[^\0])", content)))
    encoding = chardet.detect(cells, include_encodings=ENCODINGS, max_bytes=MAX_BYTES, compat_names=False)["encoding"]
    try:
        text = content.decode(encoding) if encoding else None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid {encoding} at byte {error.start}. Save it as CSV in UTF-8.") from error
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as CSV in UTF-8.")
    if encoding in LEGACY and not quiet:
        progress.note(f"{path} is not UTF-8, and is read as {encoding}. If names come out garbled, save it as UTF-8.")
    return text


def rows_of(text: str, separator: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read {path}, line {line}: {brief(error)}. Is a quote left open?") from error
    return rows


def tables_in(text: str, path: Path, separators: str = SEPARATORS) -> Iterator[tuple[str, list[Row]]]:
    """Yield each separator with the rows that it gives, without the empty ones."""
    for separator in separators:
        try:
            rows = rows_of(text, separator, path)
        except InputError:  # under another separator, a quote may never close
            continue
        yield separator, [row for row in rows if any(row[1])]


def records_in(text: str, path: Path, headings: set[str]) -> list[Record] | None:
    """Return the rows below a header that has these headings, or None if no separator gives such a header.

    Tables may have been joined, so each row belongs to the nearest header above it.
    """
    for _, rows in tables_in(text, path):
        header: list[str] = []
        records = []
        for _, cells in rows:
            if headings <= set(folded := [cell.casefold() for cell in cells]):
                header = [heading or "unnamed" for heading in folded]
            elif header:
                records.append(list(zip_longest(header, cells, fillvalue="")))
        if header:
            return records
    return None


def write_table(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) for cell in row] for row in (header, *rows))
    write_text(path, text.getvalue())


def as_text(cell: str) -> str:
    """Escape a cell with a leading apostrophe if a spreadsheet would run it as a formula."""
    is_number = re.fullmatch(r"[+-][\d.]+(e[+-]\d+)?", cell)
    return f"'{cell}" if re.match(FORMULA, cell) and not is_number else cell


def unescaped(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and re.match(FORMULA, cell) else cell
