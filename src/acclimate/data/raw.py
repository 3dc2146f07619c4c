"""What a reader returns: names and labels at once, pixels on request."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from acclimate.data.labels import Cell
from acclimate.support import progress
from acclimate.support.errors import InputError

MARK = ("Software", "acclimate")  # in the text of a PNG that `predict` wrote


class Unreadable(str):
    """Stands for one image that cannot be decoded, and says why."""


Range = tuple[float, float]  # the stored values that stand for 0 and 1


@dataclass(frozen=True)
class Deep:
    """Unscaled images, usually of more than 8 bits. Their black and white levels are chosen for the whole data set."""

    values: np.ndarray  # N×C×H×W
    where: str
    declared: Range | None = None
    basis: str = ""  # what declares it
    physical: bool = False  # in units that are the same at every site, as CT's are
    inverted: bool = False  # whether the least value is white
    opacity: np.ndarray | None = None  # N×1×H×W from 0 to 1
    from_array: bool = False
    window: Callable[[np.ndarray], np.ndarray] | None = None  # from the values to 0..1, as the file says to show them


# A file's number of pages or frames, and a function from one's number, and its name for messages, to its pixels.
Frames = tuple[int, Callable[[int, str], Tensor | Deep]]


@dataclass(frozen=True)
class Found:
    """The files of a DATA argument: `images` (one file each), `tables` (many images each), or a `rendered` split."""

    root: Path
    images: tuple[Path, ...] = ()
    tables: tuple[Path, ...] = ()
    rendered: str | None = None
    group: str | None = None  # within an HDF5 file
    named: str | None = None  # the NAME of NAME:SPLIT
    class_depths: tuple[int, ...] = (0,)  # which folders below `root` may name an image's class
    label_list: Path | None = None  # lies beside the images, or named them
    listed: tuple[Cell, ...] | None = None  # the labels of `images`, if a list named them
    most_pixels: int | None = None  # refuses a larger image, which would be shrunk and no longer fit its labels


@dataclass(frozen=True)
class Raw:
    items: Sequence[str]
    # Called only for labelled runs, so that labels can neither reach nor stop a run without them.
    labels: Callable[[], list[Cell]]
    # Ascending row numbers to N×C×H×W batches, uint8 or float32. After `ranges.scaled`, none is `Deep`.
    read: Callable[[np.ndarray], Iterator[Tensor | Deep | Unreadable]]
    # Set when decoding is slow enough to cache. It changes whenever the pixels may have.
    version: object | None = None
    files: Sequence[Path] = ()  # each item's, if they are image files. Pages and frames share theirs.


def skip_or_raise(problem: str, skip: bool, remedy: str = "Repair or remove it") -> None:
    """Report an unreadable item: print a note if `skip`, and otherwise raise `InputError`."""
    if not skip:
        raise InputError(f"{problem}. {remedy}, or add --skip-unreadable.")
    progress.note(f"Skipped: {problem}.")


def file_version(path: Path) -> tuple[object, ...]:
    try:
        status = path.stat()
    except OSError:
        return (str(path),)  # decoding will name the fault
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def with_distinct_items(raw: Raw) -> Raw:
    """Put its row number in front of each repeated item, as in 7/a.jpg, since labels find their images by name."""
    counts = Counter(raw.items)
    return replace(raw, items=[item if counts[item] == 1 else f"{row}/{item}" for row, item in enumerate(raw.items)])


def concatenate(parts: dict[str, Raw]) -> Raw:
    """Join several files into one data set. Items that are bare row numbers get their file's name as a prefix."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    starts = np.cumsum([0, *(len(part.items) for part in parts.values())])

    def read(rows: np.ndarray) -> Iterator[Tensor | Deep | Unreadable]:
        for part, start, end in zip(parts.values(), starts, starts[1:], strict=False):
            yield from part.read(rows[(rows >= start) & (rows < end)] - start)

    versions = [part.version for part in parts.values()]
    return Raw(
        items=[f"{name}:{i}" if i.isdecimal() else i for name, part in parts.items() for i in part.items],
        labels=lambda: [label for part in parts.values() for label in part.labels()],
        read=read,
        version=None if None in versions else versions,
    )
