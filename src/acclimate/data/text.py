"""Text files as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from acclimate.support import progress
from acclimate.support.errors import InputError, brief
from acclimate.support.files import PathLike, write_text

MAX_BYTES = 2**28
ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251", "cp932"]
SEPARATORS = ",;\t|"
FORMULA = r"'*(?:\s*[=+@-]|[\t\r])"
SAMPLE = 20_000  # characters from which the separator is judged

Row = tuple[int, list[str]]  # a line number, and cells


def read_text(path: Path, quiet: bool = False) -> str:
    import charset_normalizer

    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a label list.")
    readings = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False)
    # Other text is next to never valid UTF-8 by chance, however odd its words look.
    best = min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset, default=None)
    if best is None or "\0" in str(best):
        raise InputError(f"{path} is not a text file. Save it as CSV in UTF-8.")
    if best.encoding.startswith("cp") and not (quiet or best.raw.isascii()):
        progress.note(f"{path} is not UTF-8, and is read as {best.encoding}. If names are garbled, save it as UTF-8.")
    return str(best)


def read_lines(path: Path) -> list[str]:
    return [line.strip().strip('"') for line in read_text(path).splitlines() if line.strip()]


def separator_of(text: str) -> str:
    """A comma, semicolon, tab, bar or space."""
    import clevercsv

    sample = text if len(text) <= SAMPLE else text[:SAMPLE].rpartition("\n")[0] or text[:SAMPLE]
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=f"{SEPARATORS} ")
    return (dialect and dialect.delimiter) or ","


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


def write_table(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) for cell in row] for row in (header, *rows))
    write_text(path, text.getvalue())


def as_text(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a file or class name as a formula."""
    is_number = re.fullmatch(r"[+-][\d.]+(e[+-]\d+)?", cell)
    return f"'{cell}" if re.match(FORMULA, cell) and not is_number else cell


def unescaped(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and re.match(FORMULA, cell) else cell
