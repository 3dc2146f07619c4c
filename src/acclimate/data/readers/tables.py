"""Images as rows of numbers: CSV, spaced text and LIBSVM, plain or compressed."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from acclimate.data.labels import Label
from acclimate.data.raw import Raw
from acclimate.data.readers.arrays import LABEL_KEYS, check_size, from_array, label_array, opened, pick, reading
from acclimate.errors import InputError

MIN_PIXELS = 16
MAX_LINE = 2**24
NUMBER = r'"?[-+]?[\d.][\d.,e+-]*"?'
NOT_PIXELS = {"", "id", "index", "unnamed: 0", "__index_level_0__"}


def read_text(path: Path) -> Raw | None:
    """None if the file does not start with rows of pixels."""
    with reading(path):
        header: list[str] = []
        lines = _lines(path)
        for number, line in itertools.islice(lines, 20):
            if len(re.findall(r" \d+:\S", line)) >= MIN_PIXELS:
                return _read_libsvm(path)
            separator = next((s for s in ";\t|," if line.count(s) >= MIN_PIXELS - 1), None)
            cells = _cells(line, separator)
            numbers = [cell for cell in cells if _is_number(cell)]
            if len(numbers) >= MIN_PIXELS and (header or not _counts_up(numbers)):
                names = header if len(header) == len(cells) else []
                # Under a header, text that is not the label is a name or a remark.
                label = pick(names, LABEL_KEYS)
                kept = [c for c, cell in enumerate(cells) if not names or names[c] == label or _is_number(cell)]
                values = _values(path, itertools.chain([(number, line)], lines), separator, len(cells), kept)
                return from_columns(values, names and [names[column] for column in kept], path)
            if len(cells) >= MIN_PIXELS:
                header = cells
    return None


def from_columns(values: np.ndarray, names: Sequence[str], path: Path) -> Raw:
    """A row is a square grey image, and perhaps its label."""
    pixels = [c for c in range(values.shape[1]) if not names or names[c].casefold() not in NOT_PIXELS]
    label = names.index(name) if (name := pick(names, LABEL_KEYS)) else None
    if label is None and not _square(len(pixels)):
        # The label comes first, unless that column never varies while the last one does.
        first, last = (np.ptp(values[:, c]) > 0 for c in (pixels[0], pixels[-1]))
        label = pixels[-1] if last and not first else pixels[0]
    pixels = [column for column in pixels if column != label]
    if not _square(len(pixels)):
        raise InputError(f"{path}: rows of {values.shape[1]} values are not a square image with or without a label.")
    found = np.full(len(values), -1) if label is None else values[:, label].copy()
    return from_array(values[:, pixels], lambda: label_array(found, len(found), str(path)), path)


def _read_libsvm(path: Path) -> Raw:
    from sklearn.datasets import load_svmlight_file

    with opened(path) as file:
        sparse, y = load_svmlight_file(file, dtype=np.float32, zero_based=False)
    side = math.isqrt(sparse.shape[1] - 1) + 1  # pixels of zero are left out, the last ones too
    check_size(path, 4 * len(y) * side**2)
    sparse.resize(len(y), side**2)

    def labels() -> list[Label]:
        is_usps = side == 16 and y.min() >= 1 and y.max() <= 10  # it stores the digit + 1
        return label_array(y - is_usps, len(y), str(path))

    return from_array(sparse.toarray(), labels, path)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with opened(path) as binary, io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
            if line.strip(' \t\n,;|"'):
                yield number, line


def _cells(line: str, separator: str | None) -> list[str]:
    return [cell.strip().strip('"') for cell in line.rstrip(" \t\n,;|").split(separator)]


def _is_number(cell: str) -> bool:
    return re.fullmatch(NUMBER, cell, re.IGNORECASE) is not None


def _counts_up(numbers: list[str]) -> bool:
    """As a header does whose columns pandas has numbered."""
    return any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))


def _values(
    path: Path, lines: Iterator[tuple[int, str]], separator: str | None, width: int, kept: list[int]
) -> np.ndarray:
    rows = []
    for number, line in lines:
        # Where commas do not separate, they are decimal marks.
        cells = _cells(line if separator == "," else line.replace(",", "."), separator)
        try:
            if not kept[-1] < len(cells) <= width:
                raise ValueError(f"it has {len(cells)} values, not {width}")
            rows.append(np.array([cells[kept[0]] or "nan", *(cells[c] for c in kept[1:])], dtype=np.float32))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        check_size(path, 4 * width * len(rows))
    return np.stack(rows)


def _square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count
