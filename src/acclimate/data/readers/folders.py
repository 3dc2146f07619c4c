"""Image files, with their pages and frames. An image's class is the name of a folder that it lies in."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from acclimate.data.labels import NO_CLASS, Cell
from acclimate.data.raw import Deep, Found, Raw, Unreadable, file_version
from acclimate.data.readers.decode import part_numbers, stored
from acclimate.data.readers.video import is_video
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle

WRAPPERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "data"}  # as in amazon/images/CLASS
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
PHOTOS = {".jpg", ".jpeg", ".png", ".webp", ".heic"}  # each holds one image, and is decoded without the GIL
WORTH_A_THREAD = 30_000  # bytes; a smaller file's time goes into Python
MOST_THREADS = 8  # each holds a decoded photo

T = TypeVar("T")


def read_images(found: Found, every: float | None, classes: Sequence[str] | None) -> Raw:
    """Read image files as a data set. A page or frame is the item FILE/NUMBER, as if its file were a folder."""
    files = found.images
    relative = [file.relative_to(found.root) for file in files]
    owners: list[int] = []  # each item's position in `files`
    numbers: list[int | None] = []
    items: list[str] = []
    for position, file in enumerate(files):
        name = relative[position].as_posix()
        for number in part_numbers(file, every):
            owners.append(position)
            numbers.append(number)
            items.append(name if number is None else f"{name}/{number:06}")
    _settle_frames(found, every)
    are_photos = all(file.suffix.lower() in PHOTOS for file in files) and _typical_bytes(files) >= WORTH_A_THREAD

    def labels() -> list[Cell]:
        cells = found.listed or _labels(relative, found.root, _class_depth(found, relative, classes))
        return [cells[position] for position in owners]

    def read(rows: np.ndarray) -> Iterator[Tensor | Deep | Unreadable]:
        each = (
            stored(files[position], str(files[position]), [numbers[row] for row in own], found.most_pixels)
            for position, own in itertools.groupby(rows.tolist(), owners.__getitem__)
        )
        threads = min(torch.get_num_threads(), MOST_THREADS) if are_photos and len(rows) > 1 else 1
        return _read_ahead(each, threads) if threads > 1 else itertools.chain.from_iterable(each)

    # The cache key includes the frame numbers, since a file that briefly failed to open is listed as one image.
    version = [file_version(file) for file in files], numbers
    return Raw(items, labels, read, version, [files[position] for position in owners])


def _typical_bytes(files: Sequence[Path]) -> int:
    with suppress(OSError):  # decoding will name the fault
        return files[len(files) // 2].stat().st_size
    return 0


def _read_ahead(files: Iterator[Iterator[T]], threads: int) -> Iterator[T]:
    """Yield each file's images in order, while threads decode the next few files."""
    with ThreadPoolExecutor(threads) as pool:
        started = (pool.submit(list, file) for file in files)
        waiting = deque(itertools.islice(started, threads))
        while waiting:
            waiting.extend(itertools.islice(started, 1))
            yield from waiting.popleft().result()


def _settle_frames(found: Found, every: float | None) -> None:
    videos = list(filter(is_video, found.images))
    if not videos:
        return
    if every is not None:
        settle("seconds between frames", every, "given", "--every")
    elif len(videos) < len(found.images):  # one clip has more frames than most folders have photos
        raise ambiguous(
            f"{found.root} holds videos ({listing((file.name for file in videos), 3)}) among its photos, so the data",
            "the photos and the videos' frames",
            "the photos alone",
            "Give --every SECONDS for the first, or a quoted glob of the photos.",
        )


def _class_depth(found: Found, relative: list[Path], classes: Sequence[str] | None) -> int:
    """Return the depth of the glob's wildcard folder that names the class."""
    last = found.class_depths[-1]
    if len(found.class_depths) == 1:
        return last
    columns = {depth: _folders(relative, depth) for depth in found.class_depths}
    names = {depth: set(filter(None, column)) for depth, column in columns.items()}
    known = {name.casefold() for name in classes or ()}
    matching = [depth for depth in names if names[depth] and {name.casefold() for name in names[depth]} <= known]
    varying = [depth for depth in names if len({name.lower() for name in names[depth]} - SPLITS) > 1]
    *outer, inner = matching or varying or [last]
    outer = [depth for depth in outer if columns[depth] != columns[inner]]
    # Class folders repeat under each site's folder. A class's own subfolders, such as its patients, do not repeat.
    nested = outer and len(set(zip(columns[outer[-1]], columns[inner], strict=True))) == len(set(columns[inner]))
    if outer and (matching or nested):
        row = next(row for row, name in enumerate(columns[inner]) if name != columns[outer[-1]][row])
        first, second = (f"'{columns[depth][row]}'" for depth in (outer[-1], inner))
        raise ambiguous(f"The class of {relative[row]}", first, second, "Give --labels FILE, or one wildcard folder.")
    example = next((f"{name}, for {path}" for name, path in zip(columns[inner], relative, strict=True) if name), None)
    if matching:
        settle("class folder", example, "proven", "only these folders have the names of the model's classes")
    else:
        settle("class folder", example, "given", "the glob's last wildcard that tells images apart")
    return inner


def _folders(relative: list[Path], depth: int) -> list[str | None]:
    names = [path.parent.parts[depth] if len(path.parent.parts) > max(depth, 0) else None for path in relative]
    return [None if name is None or name.lower() in NO_CLASS else name for name in names]


def _labels(relative: list[Path], root: Path, depth: int) -> list[Cell]:
    folders = _folders(relative, depth)
    found = sorted({folder for folder in folders if folder})
    splits = [folder for folder in found if folder.lower() in SPLITS]
    if len(found) == 1 and found[0].lower() in SPLITS | WRAPPERS and all(folders) and not depth:
        return _labels([path.relative_to(found[0]) for path in relative], root / found[0], 0)
    # A class may be called "train", but it would hardly stand beside one called "test".
    if len(splits) > 1 or (splits and splits == found):
        raise InputError(f"{root} holds splits, not classes. Name one of them, such as {root / splits[0]}.")
    return list(folders)
