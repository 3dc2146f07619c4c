"""From a DATA argument to `Scenes`. Every image and mask is checked now, and read again whenever it is needed."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from acclimate.data import readers
from acclimate.data.batches import WHERE, as_array, as_inputs, check_finite
from acclimate.data.finding import find
from acclimate.data.images import Images
from acclimate.data.legend import Legend, Table
from acclimate.data.loading import Data
from acclimate.data.noise import Noise
from acclimate.data.preprocessing import Preprocessing, at_own_size
from acclimate.data.raw import Unreadable, pass_over, row_numbers
from acclimate.data.readers import masks
from acclimate.data.readers.decode import REDUCED_PIXELS, decode, from_pil, open_image
from acclimate.data.readers.memory import samples_of
from acclimate.data.scenes import GRID, VOID, Scene, Scenes, on_grid
from acclimate.data.store import Shelf
from acclimate.support import progress
from acclimate.support.errors import InputError

KEPT = 6  # decoded images, so that training on a handful of large ones does not decode each at every step


class Stock(NamedTuple):
    """Where the images and masks of one DATA argument come from, by row."""

    items: Sequence[str]
    image: Callable[[int], Tensor | Unreadable]
    has_mask: Sequence[bool]
    mask: Callable[[int, tuple[int, int]], np.ndarray]  # given its image's size
    mask_names: Sequence[object]
    table: Table | None = None


def load_scenes(
    data: Any,
    wanted: Preprocessing | None,
    window: tuple[int, int],
    classes: Sequence[str] | None,
    *,
    labelled: bool | None,
    seed: int = 0,
) -> Images:
    """As `load_images`. The window shrinks to the usual image, if that is smaller."""
    if isinstance(data, Images):
        return data.labelled() if labelled else data if labelled is None else data.without_labels()
    data = data if isinstance(data, Data) else Data(data)
    name = os.fspath(data.source) if isinstance(data.source, str | os.PathLike) else WHERE
    stock = _from_memory(data, wanted, labelled) if name == WHERE else _from_files(data, wanted, labelled)
    rows = [row for row in range(len(stock.items)) if stock.has_mask[row] or not labelled]
    if labelled and not rows:
        raise InputError(f"{name} has no masks. Put a folder masks beside its folder images, or give --masks DIR.")
    if data.limit is not None and data.limit < len(rows):
        rows = sorted(np.random.default_rng(seed).choice(rows, data.limit, replace=False).tolist())
    sizes, values = _survey(stock, rows, name, data.skip_unreadable)
    legend, rows = Legend.of(values, stock.table, classes), list(sizes)

    @lru_cache(KEPT if len(rows) <= KEPT else 0)
    def read(position: int, with_mask: bool) -> Scene:
        row, image = rows[position], stock.image(rows[position])
        if isinstance(image, Unreadable):
            raise InputError(f"{image}. It has changed since the run began.")
        return Scene(image, torch.from_numpy(legend.read(stock.mask(row, sizes[row]))) if with_mask else None)

    sides, shrink = torch.tensor(list(sizes.values())), wanted if wanted and not wanted.tile else None
    high, wide = window if shrink else sides.median(0).values.minimum(torch.tensor(window)).tolist()
    scenes = Scenes(
        name,
        torch.empty(0),
        torch.arange(len(rows)),
        [stock.items[row] for row in rows],
        torch.full((len(rows), GRID, GRID), VOID, dtype=torch.uint8),
        legend.classes,
        Noise.parse(data.noise) if data.noise else None,
        VOID,
        read=read,
        sizes=sides,
        masked=torch.tensor([stock.has_mask[row] for row in rows]),
        window=(high, wide),
        shrink=shrink,
    )
    for position in scenes.masked.nonzero()[:, 0].tolist():
        if (mask := scenes.cut(read(position, True), position).mask) is not None:
            scenes.labels[position] = on_grid(mask)
    return scenes if values else replace(scenes, classes=tuple(classes or ())).without_labels()


def _survey(stock: Stock, rows: list[int], name: str, skip: bool) -> tuple[dict[int, tuple[int, int]], dict[int, str]]:
    """The size of each readable image, and each value of the masks with the first mask that has it."""
    sizes, values = dict[int, tuple[int, int]](), dict[int, str]()
    with progress.bar("Reading images", len(rows)) as advance:
        for row in rows:
            if isinstance(image := stock.image(row), Unreadable):
                pass_over(image, skip)
                continue
            check_finite(image[None], name, [stock.items[row]])
            sizes[row] = image.shape[1], image.shape[2]
            for value in np.unique(stock.mask(row, sizes[row])).tolist() if stock.has_mask[row] else ():
                values.setdefault(value, f"The mask {stock.mask_names[row]}")
            advance()
    if not sizes:
        raise InputError(f"{name} holds no readable images.")
    return sizes, values


def _from_files(data: Data, wanted: Preprocessing | None, labelled: bool | None) -> Stock:
    if wanted is None:
        raise InputError(f"Cannot feed {data.source} to a model that does not take images; pass tensors.")
    found, folder = find(os.fspath(data.source), data.skip_unreadable), None
    if found.images:
        inside, folder = masks.folders_of(found.root)
        found = replace(found, root=inside, images=tuple(f for f in found.images if f.is_relative_to(inside)))
    folder = Path(data.masks) if data.masks else folder
    if not found.images:
        raise InputError(f"Segmentation reads image files, and {data.source} has none. From Python, arrays work too.")
    files = [file for file in found.images if not (folder and file.resolve().is_relative_to(folder.resolve()))]
    items = readers.read(replace(found, images=tuple(files or found.images)), "train").items
    paths: list[Path | None] = [None] * len(files)
    table = None
    if folder and labelled is not False:
        paths = masks.paired(items, folder, data.skip_unreadable)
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
        return masks.read_mask(paths[row] or Path(), files[row], size, table)

    return Stock(items[: len(files)], image, [path is not None for path in paths], mask, paths, table)


def _from_memory(data: Data, wanted: Preprocessing | None, labelled: bool | None) -> Stock:
    images, given, has_mask = Shelf(), Shelf(), list[bool]()
    table = Table.read(Path(data.labels)) if data.labels else None
    for image, mask in _pairs(data.source):
        pixels = from_pil(image) if isinstance(image, Image.Image) else as_array(image)[None]
        images.add(as_inputs(pixels, wanted, resize=False)[0].numpy())
        values = as_array([] if mask is None or labelled is False else mask)
        given.add(values)
        has_mask.append(bool(values.size and ((values >= 0) & (values != VOID)).any()))

    def read(row: int, size: tuple[int, int]) -> np.ndarray:
        return masks.as_values(given[row], size, f"The mask of image {row}", set(table.colours if table else ()))

    items = row_numbers(len(has_mask))
    return Stock(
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
