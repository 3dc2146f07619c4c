"""Images as rows of numbers: CSV, spaced text and LIBSVM, plain or compressed."""

import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from acclimate.data.labels import Cell
from acclimate.data.raw import Raw
from acclimate.data.readers.arrays import (
    CHUNK_VALUES,
    LABEL_KEYS,
    check_size,
    from_array,
    label_array,
    opened,
    pick,
    reading,
    roughness,
    unique_key,
)
from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.text import SEPARATORS
from acclimate.support.errors import InputError
from acclimate.support.readings import ambiguous, settle

MIN_PIXELS = 16
SAMPLE = 1024  # rows sampled to infer the layout
MAX_LINE = 2**24
NUMBER = r'"?[-+]?[\d.][\d.,e+-]*"?'
NOT_PIXELS = {"", "id", "index", "unnamed: 0", "__index_level_0__"}


class Layout(NamedTuple):
    first: int  # the number of the first line of pixels
    separator: str | None  # None for any white space
    width: int
    kept: list[int]  # the columns of pixels and of the label
    names: list[str]  # of those, if there is a header
    sparse: bool = False  # LIBSVM's index:value


def holds_pixels(path: Path) -> bool:
    return _layout(path) is not None


def read_pixels(path: Path, from_one: bool) -> Raw:
    """Read a text file with one image in each row. With `from_one`, LIBSVM's labels are the digit + 1, as in USPS."""
    layout = _layout(path)
    assert layout is not None
    with reading(path):
        if layout.sparse:
            return _read_libsvm(path, from_one)
        values = _values(path, layout)
        pixels, label = split_columns(values, layout.names, path)
        found = np.full(len(values), -1) if label is None else values[:, label].copy()
        return from_array(values[:, pixels], path, lambda: label_array(found, len(found), path))


def _layout(path: Path) -> Layout | None:
    """Detect the file's separator and columns, or return None if it does not start with rows of pixels."""
    import clevercsv

    with reading(path):
        lines = list(itertools.islice(_lines(path), 20))
    # A few long lines show the separator, free of any title.
    sample = [line[:2000].strip() for _, line in lines if len(line) >= 2 * MIN_PIXELS - 1][-5:]
    dialect = clevercsv.Sniffer().sniff("\n".join(sample), delimiters=f"{SEPARATORS} ")
    separator = ((dialect and dialect.delimiter) or ",").strip(" ") or None
    header: list[str] = []
    for number, line in lines:
        if len(re.findall(r" \d+:\S", line)) >= MIN_PIXELS:
            return Layout(number, None, 0, [], [], sparse=True)
        cells = _cells(line, separator)
        numbers = [cell for cell in cells if _is_number(cell)]
        if len(numbers) >= MIN_PIXELS and (header or not _counts_up(numbers)):
            if any(cell.lower().endswith(tuple(SUFFIXES)) for cell in cells) and not _are_pixels(numbers):
                return None  # a label list with a column for each of many classes
            names = header if len(header) == len(cells) else []
            # Under a header, text that is not the label is a name or a remark.
            label = pick(names, LABEL_KEYS)
            kept = [c for c, cell in enumerate(cells) if not names or names[c] == label or _is_number(cell)]
            return Layout(number, separator, len(cells), kept, names and [names[column] for column in kept])
        if len(cells) >= MIN_PIXELS:
            header = cells
    return None


def _are_pixels(numbers: list[str]) -> bool:
    return not set(numbers) <= {"0", "1", "-1"} and (_square(len(numbers)) or _square(len(numbers) - 1))


def split_columns(values: np.ndarray, names: Sequence[str], path: Path) -> tuple[list[int], int | None]:
    """Return the pixel columns and the label column, if any. Each row must hold a square grey image."""
    pixels = [c for c in range(values.shape[1]) if not names or names[c].casefold() not in NOT_PIXELS]
    label = names.index(name) if (name := unique_key(names, LABEL_KEYS, "label", path)) else None
    if label is None and len(pixels) > MIN_PIXELS and _square(len(pixels) - 1):
        label = _label_column(values[:SAMPLE], names, pixels, path)
    pixels = [column for column in pixels if column != label]
    if not _square(len(pixels)):
        raise InputError(f"{path}: rows of {values.shape[1]} values are not a square image with or without a label.")
    return pixels, label


def _label_column(values: np.ndarray, names: Sequence[str], columns: list[int], path: Path) -> int:
    """Return the label column: the only one with an odd heading, or else the first or last, if unlike a pixel."""
    stems = {column: re.sub(r"\d+", "", names[column]) for column in columns if names}
    counts = Counter(stems.values())
    odd = [column for column, stem in stems.items() if counts[stem] == 1]
    if len(odd) == 1:
        settle("labels from", names[odd[0]], "declared", "the only heading that is unlike the pixels'")
        return odd[0]
    first = _unlike_a_pixel(values[:, columns])
    last = _unlike_a_pixel(values[:, columns[::-1]])
    if first != last:
        settle("labels from", "the first column" if first > last else "the last column", "proven", "it is no pixel")
        return columns[0] if first > last else columns[-1]
    raise ambiguous(f"{path}: the label", "the first column", "the last", "Add a header that calls it 'label'.")


def _unlike_a_pixel(rows: np.ndarray) -> int:
    """Score from 0 to 3 how unlike a corner pixel the first column is.

    3 means that it cannot be a pixel, 2 that it looks like class indices, and 1 that it differs from its neighbour.
    """
    end, beside, further = rows[:, :3].T
    pixels = rows[:, 1:-1]
    is_whole = (end == end.round()).all()
    margin = np.ptp(pixels) / 2
    in_range = pixels.min() - margin <= end.min() and end.max() <= pixels.max() + margin  # False for an empty cell
    if not in_range or (not is_whole and (pixels == pixels.round()).all()):
        return 3
    gaps = np.abs(end - beside)
    is_small = is_whole and end.max() < max(10, 2 * len(np.unique(end)))
    # On a plain ground, a corner is nearly always black, as is the pixel beside it.
    if is_small and (end != pixels.min()).mean() > 0.1 and (gaps > 0).mean() > 0.1:
        return 2
    return int((gaps > 0).mean() > 0.9 and gaps.mean() > 3 * np.abs(beside - further).mean())


def _read_libsvm(path: Path, from_one: bool) -> Raw:
    from sklearn.datasets import load_svmlight_file

    with opened(path) as file:
        sparse, y = load_svmlight_file(file, dtype=np.float32, zero_based=False)
    # LIBSVM omits zeros, so an image's last rows may be missing. The true width makes vertical neighbours most alike.
    least = math.isqrt(sparse.shape[1] - 1) + 1
    check_size(path, 4 * len(y) * least**2)
    sample = sparse[: max(1, min(SAMPLE, CHUNK_VALUES // least**2))].toarray()
    steps = {side: roughness(sample, side) for side in range(least, min(2 * least, sample.shape[1]))}
    side = min(steps, key=steps.__getitem__, default=least)
    if steps and steps[side] > 0.9 * steps[least]:
        side = least
    sparse.resize(len(y), side**2)

    def labels() -> list[Cell]:
        if from_one and y.min() >= 1:
            settle("digit labels", "the digit + 1", "declared", "as in USPS's files")
            return label_array(y - 1, len(y), path)
        return label_array(y, len(y), path)

    return from_array(sparse.toarray(), path, labels)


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
    """Return whether the cells are 0, 1, 2… or 1, 2, 3…, as in a header whose columns pandas has numbered."""
    return any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))


def _values(path: Path, layout: Layout) -> np.ndarray:
    separator, width, kept = layout.separator, layout.width, layout.kept
    rows = []
    for number, line in itertools.dropwhile(lambda line: line[0] < layout.first, _lines(path)):
        # Where commas do not separate, they are decimal marks.
        cells = _cells(line if separator == "," else line.replace(",", "."), separator)
        try:
            if not kept[-1] < len(cells) <= width:
                raise ValueError(f"it has {len(cells)} values, not {width}")
            rows.append(np.array([cells[kept[0]] or "nan", *(cells[c] for c in kept[1:])], dtype=np.float32))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from error
        check_size(path, 4 * width * len(rows))
    return np.stack(rows)


def _square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count
