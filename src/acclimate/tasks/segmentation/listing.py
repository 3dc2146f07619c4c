"""Images with masks. Each pair is checked when it is listed, and read again whenever it is needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from acclimate.data.batches import WHERE, as_array, as_inputs, check_finite
from acclimate.data.finding import find
from acclimate.data.images import Images
from acclimate.data.loading import Data, Listing, Request
from acclimate.data.preprocessing import at_own_size
from acclimate.data.raw import Unreadable, pass_over, row_numbers
from acclimate.data.readers.decode import REDUCED_PIXELS, decode, from_pil, open_image
from acclimate.data.readers.memory import samples_of
from acclimate.data.store import ArrayFile
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation import reading
from acclimate.tasks.segmentation.legend import Legend, Table
from acclimate.tasks.segmentation.windows import GRID, VOID, Masked, Windows, on_grid

KEPT = 6  # decoded images, so that training on a handful of large ones does not decode each at every step


class Pairs(NamedTuple):
    """Where the images and masks of one DATA argument come from, by row."""

    items: Sequence[str]
    image: Callable[[int], Tensor | Unreadable]
    has_mask: Sequence[bool]
    mask: Callable[[int, tuple[int, int]], np.ndarray]  # given its image's size
    mask_names: Sequence[object]
    table: Table | None = None


def list_pairs(data: Data, request: Request, window: tuple[int, int]) -> Listing:
    pairs = _from_files(data, request) if data.in_files else _from_memory(data, request)
    no_masks = f"{data.name} has no masks. Put a folder masks beside its folder images, or give --masks DIR."
    known = torch.tensor(pairs.has_mask, dtype=torch.bool)
    return Listing(known, partial(_windows, pairs, data, request, window), no_masks)


def _windows(pairs: Pairs, data: Data, request: Request, window: tuple[int, int], chosen: Tensor) -> Images:
    """The window shrinks to the usual image, if that is smaller."""
    sizes, values = _survey(pairs, chosen.tolist(), data.name, data.skip_unreadable)
    legend = Legend.of(values, pairs.table, request.classes)
    if values and all(legend.meanings[value] == VOID for value in values):
        raise InputError(f"{data.name}: every pixel of its masks is void.")
    rows = list(sizes)

    @lru_cache(KEPT if len(rows) <= KEPT else 0)
    def read(position: int, with_mask: bool) -> Masked:
        row = rows[position]
        if isinstance(image := pairs.image(row), Unreadable):
            raise InputError(f"{image}. It has changed since the run began.")
        return Masked(image, torch.from_numpy(legend.read(pairs.mask(row, sizes[row]))) if with_mask else None)

    sides = torch.tensor(list(sizes.values()))
    shrink = request.wanted if request.wanted and not request.wanted.tile else None
    high, wide = window if shrink else sides.median(0).values.minimum(torch.tensor(window)).tolist()
    windows = Windows(
        name=data.name,
        pixels=torch.empty(0),
        rows=torch.arange(len(rows)),
        names=[pairs.items[row] for row in rows],
        labels=torch.full((len(rows), GRID, GRID), VOID, dtype=torch.uint8),
        classes=legend.classes,
        blank=VOID,
        read=read,
        sizes=sides,
        masked=torch.tensor([pairs.has_mask[row] for row in rows]),
        window=(high, wide),
        shrink=shrink,
    )
    for position in windows.masked.nonzero()[:, 0].tolist():
        if (mask := windows.cut(read(position, True), position).mask) is not None:
            windows.labels[position] = on_grid(mask)
    return windows if values else replace(windows, classes=tuple(request.classes or ())).without_labels()


def _survey(pairs: Pairs, rows: list[int], name: str, skip: bool) -> tuple[dict[int, tuple[int, int]], dict[int, str]]:
    """The size of each readable image, and each value of the masks with the first mask that has it."""
    sizes: dict[int, tuple[int, int]] = {}
    values: dict[int, str] = {}
    with progress.bar("Reading images", len(rows)) as advance:
        for row in rows:
            if isinstance(image := pairs.image(row), Unreadable):
                pass_over(image, skip)
                continue
            check_finite(image[None], name, [pairs.items[row]])
            sizes[row] = image.shape[1], image.shape[2]
            for value in np.unique(pairs.mask(row, sizes[row])).tolist() if pairs.has_mask[row] else ():
                values.setdefault(value, f"The mask {pairs.mask_names[row]}")
            advance()
    if not sizes:
        raise InputError(f"{name} holds no readable images.")
    return sizes, values


def _from_files(data: Data, request: Request) -> Pairs:
    wanted = request.wanted
    assert wanted is not None
    found = find(data.name, data.skip_unreadable)
    folder = None
    if found.images:
        inside, folder = reading.folders_of(found.root)
        found = replace(found, root=inside, images=tuple(f for f in found.images if f.is_relative_to(inside)))
    folder = Path(data.masks) if data.masks else folder
    if not found.images:
        raise InputError(f"Segmentation reads image files, and {data.source} has none. From Python, arrays work too.")
    files = [file for file in found.images if not (folder and file.resolve().is_relative_to(folder.resolve()))]
    items = [file.relative_to(found.root).as_posix() for file in files]
    paths: list[Path | None] = [None] * len(files)
    table = None
    if folder and request.reads_labels:
        paths = reading.paired(items, folder, data.skip_unreadable)
        table = Table.read(Path(data.labels)) if data.labels else Table.near(folder)

    def image(row: int) -> Tensor | Unreadable:
        if isinstance(pixels := decode(files[row], str(files[row])), Unreadable):
            return pixels
        if math.prod(pixels.shape[2:]) > REDUCED_PIXELS // 4:
            with open_image(files[row]) as file:
                if file.width * file.height > REDUCED_PIXELS:
                    return Unreadable(f"{files[row]} is over segmentation's limit of {REDUCED_PIXELS:,} pixels")
        return at_own_size(pixels, wanted)[0]

    def mask(row: int, size: tuple[int, int]) -> np.ndarray:
        return reading.read_mask(paths[row] or Path(), files[row], size, table)

    return Pairs(items, image, [path is not None for path in paths], mask, paths, table)


def _from_memory(data: Data, request: Request) -> Pairs:
    images = ArrayFile()
    given = ArrayFile()
    has_mask: list[bool] = []
    table = Table.read(Path(data.labels)) if data.labels else None
    for image, mask in _pairs(data.source):
        pixels = from_pil(image) if isinstance(image, Image.Image) else as_array(image)[None]
        images.add(as_inputs(pixels, request.wanted, at_own_size)[0].numpy())
        values = as_array(mask if mask is not None and request.reads_labels else [])
        given.add(values)
        has_mask.append(bool(values.size and ((values >= 0) & (values != VOID)).any()))

    def read(row: int, size: tuple[int, int]) -> np.ndarray:
        return reading.as_values(given[row], size, f"The mask of image {row}", set(table.colours if table else ()))

    items = row_numbers(len(has_mask))
    return Pairs(
        items, lambda row: torch.from_numpy(images[row]), has_mask, read, [f"of image {i}" for i in items], table
    )


def _pairs(source: Any) -> Iterator[tuple[Any, Any]]:
    """Two parallel arrays or lists, images alone, or whatever yields pairs."""
    arrays = Tensor | np.ndarray
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], arrays | list):
        if source[1] is not None and len(source[1]) != len(source[0]):
            raise InputError(f"{WHERE} has {len(source[0])} images and {len(source[1])} masks.")
        yield from zip(source[0], [None] * len(source[0]) if source[1] is None else source[1], strict=True)
    elif isinstance(source, arrays):
        if source.ndim == 3 and source.shape[2] in (1, 3, 4):
            raise InputError(f"{WHERE} of shape {tuple(source.shape)} is one image. Make it a batch, as image[None].")
        yield from ((image, None) for image in source)
    else:
        for image, mask, batched in samples_of(source):
            yield from _pairs((image, mask)) if batched else [(image, mask)]
