"""Images with masks. Each pair is checked when it is listed, and read again whenever it is needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.data.batches import as_array
from acclimate.data.class_tables import ClassTable
from acclimate.data.finding import find
from acclimate.data.images import Images
from acclimate.data.loading import Data, Listing, Request, read_files
from acclimate.data.originals import Originals, Size
from acclimate.data.preprocessing import Preprocessing
from acclimate.data.readers.decode import REDUCED_PIXELS
from acclimate.data.store import ArrayFile
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation import pairing, reading
from acclimate.tasks.segmentation.legend import Legend
from acclimate.tasks.segmentation.meanings import Resolver, ValueMap
from acclimate.tasks.segmentation.naming import Names, parse_values, tables_near
from acclimate.tasks.segmentation.tiling import resized_sides
from acclimate.tasks.segmentation.values import MaskStats, RawMask
from acclimate.tasks.segmentation.windows import GRID, VOID, Windows

KEPT = 6  # decoded images, so that training on a handful of large ones does not decode each at every step


class Pairs(NamedTuple):
    """Where the images and masks of one DATA argument come from, by row."""

    originals: Originals
    has_mask: Sequence[bool]
    mask: Callable[[int, Size], RawMask]  # given its image's size
    folder: Path | None = None  # of the masks


def list_pairs(data: Data, request: Request, window: Size) -> Listing:
    given = parse_values(data.mask_values) if request.reads_labels and data.mask_values is not None else None
    table = ClassTable.read(Path(data.labels)) if request.reads_labels and data.labels else None
    pairs = _from_files(data, request) if data.in_files else _from_memory(data, request, given)

    def decode(chosen: Tensor) -> Images:
        sizes = pairs.originals.sizes(chosen.tolist(), data, request)
        if not (masked := [row for row in sizes if pairs.has_mask[row]]):
            return _windows(data.name, pairs, sizes, Legend(tuple(request.classes or ()), {}), request.wanted, window)
        stats = MaskStats()
        for row in masked:
            stats.add(pairs.mask(row, sizes[row]))
        nearby = tables_near(pairs.folder) if pairs.folder and given is None and table is None else []
        legend = Resolver(data.name, stats, request.classes, request.remembered).decide(given, table, nearby)
        return _windows(data.name, pairs, sizes, legend, request.wanted, window)

    no_masks = f"{data.name} has no masks. Put a folder masks beside its folder images, or give --masks DIR or GLOB."
    return Listing(torch.tensor(pairs.has_mask, dtype=torch.bool), decode, no_masks)


def _windows(
    name: str, pairs: Pairs, sizes: dict[int, Size], legend: Legend, wanted: Preprocessing | None, window: Size
) -> Images:
    """Return the rows in `sizes` as `Windows`. Unless images are resized, the window is at most their median size."""
    rows = list(sizes)
    few = len(rows) <= KEPT
    kept = lru_cache(KEPT if few else 0)

    def raw_mask(position: int) -> RawMask:
        return pairs.mask(rows[position], sizes[rows[position]])

    def read(positions: Sequence[int]) -> Iterator[Tensor]:
        return pairs.originals.images([rows[position] for position in positions])

    padded_pixels = math.prod(window)
    sides = torch.tensor(list(sizes.values()))
    usual = sides.median(0).values.tolist()
    shrink = wanted if wanted and not wanted.tile else None
    if shrink is None:
        window = min(usual[0], window[0]), min(usual[1], window[1])
    elif shrink.keep_aspect:  # give the window the median image's aspect ratio
        window = resized_sides(usual, shrink.model_copy(update={"size": window}))
        shrink = shrink.model_copy(update={"size": window})
    windows = Windows(
        name=name,
        pixels=torch.empty(0),
        rows=torch.arange(len(rows)),
        names=[pairs.originals.items[row] for row in rows],
        labels=torch.full((len(rows), GRID, GRID), VOID, dtype=torch.uint8),
        classes=legend.classes,
        blank=VOID,
        reread=partial(map, kept(lambda position: next(read([position])))) if few else read,
        read_mask=kept(lambda position: torch.from_numpy(legend.read(raw_mask(position)))),
        sizes=sides,
        masked=torch.tensor([pairs.has_mask[row] for row in rows]),
        window=window,
        padded_pixels=padded_pixels,
        shrink=shrink,
    )
    if not windows.masked.any():
        return windows.without_labels()
    predicted = set()
    all_void = True
    for position in windows.masked.nonzero()[:, 0].tolist():
        raw = raw_mask(position)
        mask = torch.from_numpy(legend.read(raw))
        windows.labels[position] = windows.label_of(mask, position)
        all_void = all_void and bool((mask == VOID).all())
        if raw.predicted:
            predicted.add(windows.names[position])
    if all_void:
        raise InputError(f"{name}: every pixel of its masks is void.")
    return replace(windows, predicted=frozenset(predicted))


def _from_files(data: Data, request: Request) -> Pairs:
    found = find(data.name, data.skip_unreadable)
    if not found.images:
        raise InputError(f"Segmentation reads image files, and {data.source} has none. From Python, arrays work too.")
    files = pairing.Files(found.root, list(found.images))
    photos, masks = pairing.split_files(files, data.masks, request.reads_labels, data.skip_unreadable)
    found = replace(found, root=photos.root, images=tuple(photos.files), listed=None, most_pixels=REDUCED_PIXELS)
    raw = read_files(found, data, request)
    originals = Originals.of_files(raw, request)
    pages = reading.pages_of(masks.files)
    items = pairing.Files(photos.root, [photos.root / item for item in raw.items])
    paths = pairing.paired(items, pairing.Files(masks.root, list(pages)), data.skip_unreadable)

    def mask(row: int, size: Size) -> RawMask:
        file, page = pages[paths[row] or Path()]
        return reading.read_mask(file, page, originals.header(row), size)

    return Pairs(originals, [path is not None for path in paths], mask, masks.root)


def _from_memory(data: Data, request: Request, given: Names | None) -> Pairs:
    """Return the pairs of in-memory data. An image whose mask is all void counts as unlabelled."""
    masks = ArrayFile()
    has_mask: list[bool] = []
    remembered = ValueMap.remembered(request.remembered)
    names = given or (remembered.names if remembered else {})
    void = -1 if names.get(VOID) else VOID

    def take(mask: object) -> None:
        values = as_array([] if mask is None else mask)
        masks.add(values)
        has_mask.append(bool(values.size and ((values >= 0) & (values != void)).any()))

    def read(row: int, size: Size) -> RawMask:
        return reading.from_array(masks[row], size, f"of image {row}")

    return Pairs(Originals.from_memory(data, request, "masks", take), has_mask, read)
