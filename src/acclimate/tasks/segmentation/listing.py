"""Images with masks. Each pair is checked when it is listed, and read again whenever it is needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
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
from acclimate.data.loading import Data, Listing, Request, read_files
from acclimate.data.preprocessing import at_own_size
from acclimate.data.ranges import scaled
from acclimate.data.raw import Raw, Unreadable, pass_over, row_numbers
from acclimate.data.readers.arrays import rows_of
from acclimate.data.readers.decode import REDUCED_PIXELS, from_pil, open_image
from acclimate.data.readers.memory import samples_of
from acclimate.data.store import ArrayFile
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation import pairing, reading
from acclimate.tasks.segmentation.deciding import Claim, Question
from acclimate.tasks.segmentation.legend import Legend
from acclimate.tasks.segmentation.tables import Table, parse_values
from acclimate.tasks.segmentation.values import Stored, Survey
from acclimate.tasks.segmentation.windows import GRID, VOID, Masked, Windows, on_grid

KEPT = 6  # decoded images, so that training on a handful of large ones does not decode each at every step


class Pairs(NamedTuple):
    """Where the images and masks of one DATA argument come from, by row."""

    items: Sequence[str]
    image: Callable[[int], Tensor | Unreadable]
    has_mask: Sequence[bool]
    mask: Callable[[int, tuple[int, int]], Stored]  # given its image's size
    folder: Path | None = None  # of the masks


class Said(NamedTuple):
    """What the user says that the values of the masks mean."""

    values: dict[int, str | None] | None = None
    table: Table | None = None

    @classmethod
    def about(cls, data: Data) -> "Said":
        values = None if data.mask_values is None else parse_values(data.mask_values)
        return cls(values, Table.read(Path(data.labels)) if data.labels else None)


def list_pairs(data: Data, request: Request, window: tuple[int, int]) -> Listing:
    said = Said.about(data) if request.reads_labels else Said()
    pairs = _from_files(data, request) if data.in_files else _from_memory(data, request, said)
    no_masks = f"{data.name} has no masks. Put a folder masks beside its folder images, or give --masks DIR or GLOB."
    known = torch.tensor(pairs.has_mask, dtype=torch.bool)
    return Listing(known, partial(_windows, pairs, said, data, request, window), no_masks)


def _windows(pairs: Pairs, said: Said, data: Data, request: Request, window: tuple[int, int], chosen: Tensor) -> Images:
    """The window shrinks to the usual image, if that is smaller."""
    sizes, survey = _survey(pairs, chosen.tolist(), data.name, data.skip_unreadable)
    legend = Legend(tuple(request.classes or ()), {})
    if survey.masks:
        nearby = Table.near(pairs.folder) if pairs.folder and said == Said() else []
        legend = Question(data.name, survey, request.classes, request.remembered).decide(*said, nearby)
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
    if not survey.masks:
        return windows.without_labels()
    predicted = set()
    all_void = True
    for position in windows.masked.nonzero()[:, 0].tolist():
        row = rows[position]
        stored = pairs.mask(row, sizes[row])
        mask = torch.from_numpy(legend.read(stored))
        windows.labels[position] = on_grid(windows.cut_mask(mask, windows.corner(sizes[row], position)))
        all_void = all_void and bool((mask == VOID).all())
        if stored.predicted:
            predicted.add(pairs.items[row])
    if all_void:
        raise InputError(f"{data.name}: every pixel of its masks is void.")
    return replace(windows, predicted=frozenset(predicted))


def _survey(pairs: Pairs, rows: list[int], name: str, skip: bool) -> tuple[dict[int, tuple[int, int]], Survey]:
    """The size of each readable image, and the values of their masks."""
    sizes: dict[int, tuple[int, int]] = {}
    survey = Survey()
    with progress.bar("Reading images", len(rows)) as advance:
        for row in rows:
            if isinstance(image := pairs.image(row), Unreadable):
                pass_over(image, skip)
                continue
            check_finite(image[None], name, [pairs.items[row]])
            sizes[row] = image.shape[1], image.shape[2]
            if pairs.has_mask[row]:
                survey.add(pairs.mask(row, sizes[row]))
            advance()
    if not sizes:
        raise InputError(f"{name} holds no readable images.")
    return sizes, survey


def _from_files(data: Data, request: Request) -> Pairs:
    wanted = request.wanted
    assert wanted is not None
    found = find(data.name, data.skip_unreadable)
    if not found.images:
        raise InputError(f"Segmentation reads image files, and {data.source} has none. From Python, arrays work too.")
    files = pairing.Files(found.root, list(found.images))
    photos, masks = pairing.sort_out(files, data.masks, request.reads_labels, data.skip_unreadable)
    raw = read_files(replace(found, root=photos.root, images=tuple(photos.files), listed=None), data, request)
    pages = reading.pages_of(masks.files)
    items = pairing.Files(photos.root, [photos.root / item for item in raw.items])
    paths = pairing.paired(items, pairing.Files(masks.root, list(pages)), data.skip_unreadable)

    def image(row: int) -> Tensor | Unreadable:
        if isinstance(pixels := raw.image(row), Unreadable):
            return pixels
        if math.prod(pixels.shape[2:]) > REDUCED_PIXELS // 4:
            with suppress(Image.UnidentifiedImageError), open_image(raw.files[row]) as file:
                if file.width * file.height > REDUCED_PIXELS:
                    return Unreadable(f"{raw.files[row]} is over segmentation's limit of {REDUCED_PIXELS:,} pixels")
        return at_own_size(pixels, wanted)[0]

    def mask(row: int, size: tuple[int, int]) -> Stored:
        file, page = pages[paths[row] or Path()]
        return reading.check_size(reading.read_mask(file, page, raw.files[row]), size)

    return Pairs(raw.items, image, [path is not None for path in paths], mask, masks.root)


def _from_memory(data: Data, request: Request, said: Said) -> Pairs:
    """A mask that is void throughout stands for an image without one."""
    images = ArrayFile()
    given = ArrayFile()
    has_mask: list[bool] = []
    remembered = Claim.remembered(request.remembered)
    names = said.values or (remembered.names if remembered else {})
    void = -1 if names.get(VOID) else VOID
    for image, mask in _in_range(data, request):
        pixels = from_pil(image) if isinstance(image, Image.Image) else as_array(image)[None]
        images.add(as_inputs(pixels, request.wanted, at_own_size)[0].numpy())
        values = as_array(mask if mask is not None and request.reads_labels else [])
        given.add(values)
        has_mask.append(bool(values.size and ((values >= 0) & (values != void)).any()))

    def read(row: int, size: tuple[int, int]) -> Stored:
        return reading.check_size(reading.from_array(given[row], size, f"of image {row}"), size)

    return Pairs(row_numbers(len(has_mask)), lambda row: torch.from_numpy(images[row]), has_mask, read)


def _in_range(data: Data, request: Request) -> Iterator[tuple[Any, Any]]:
    """An array of counts is read as a file's is. Other values in memory are taken as they are."""
    array = data.source[0] if isinstance(data.source, tuple) else data.source
    in_one_array = isinstance(array, Tensor | np.ndarray)
    if data.range and not in_one_array:
        raise InputError("A range goes with images in files or in one array. Scale others from 0 to 1 yourself.")
    if not data.range and not (in_one_array and array.dtype in (np.uint16, torch.uint16)):
        yield from _pairs(data.source)
        return
    raw = scaled(Raw(row_numbers(len(array)), list, rows_of(as_array(array), WHERE)), data.range, request.remembered)
    for row, (_, mask) in enumerate(_pairs(data.source)):
        yield raw.image(row)[0], mask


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
