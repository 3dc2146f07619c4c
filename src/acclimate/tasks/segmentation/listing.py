"""Images with masks. Each pair is checked when it is listed, and read again whenever it is needed."""

from collections.abc import Callable, Sequence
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
from acclimate.data.originals import Originals
from acclimate.data.store import ArrayFile
from acclimate.support.errors import InputError
from acclimate.tasks.segmentation import pairing, reading
from acclimate.tasks.segmentation.legend import Legend
from acclimate.tasks.segmentation.meanings import Claim, Question
from acclimate.tasks.segmentation.naming import parse_values, tables_near
from acclimate.tasks.segmentation.tiling import MAX_ASPECT
from acclimate.tasks.segmentation.values import MaskStats, Stored
from acclimate.tasks.segmentation.windows import GRID, VOID, Masked, Windows, on_grid

KEPT = 6  # decoded images, so that training on a handful of large ones does not decode each at every step


class Pairs(NamedTuple):
    """Where the images and masks of one DATA argument come from, by row."""

    originals: Originals
    has_mask: Sequence[bool]
    mask: Callable[[int, tuple[int, int]], Stored]  # given its image's size
    folder: Path | None = None  # of the masks


class MaskOptions(NamedTuple):
    """What the user says that the values of the masks mean."""

    values: dict[int, str | None] | None = None
    table: ClassTable | None = None

    @classmethod
    def about(cls, data: Data) -> "MaskOptions":
        values = None if data.mask_values is None else parse_values(data.mask_values)
        return cls(values, ClassTable.read(Path(data.labels)) if data.labels else None)


def list_pairs(data: Data, request: Request, window: tuple[int, int]) -> Listing:
    options = MaskOptions.about(data) if request.reads_labels else MaskOptions()
    pairs = _from_files(data, request) if data.in_files else _from_memory(data, request, options)
    no_masks = f"{data.name} has no masks. Put a folder masks beside its folder images, or give --masks DIR or GLOB."
    known = torch.tensor(pairs.has_mask, dtype=torch.bool)
    return Listing(known, partial(_windows, pairs, options, data, request, window), no_masks)


def _windows(
    pairs: Pairs, options: MaskOptions, data: Data, request: Request, window: tuple[int, int], chosen: Tensor
) -> Images:
    """Return the `chosen` rows as `Windows`. Unless images are resized, the window is at most their median size."""
    sizes = pairs.originals.sizes(chosen.tolist(), data)
    stats = MaskStats()
    for row in filter(pairs.has_mask.__getitem__, sizes):
        stats.add(pairs.mask(row, sizes[row]))
    legend = Legend(tuple(request.classes or ()), {})
    if stats.masks:
        nearby = tables_near(pairs.folder) if pairs.folder and options == MaskOptions() else []
        legend = Question(data.name, stats, request.classes, request.remembered).decide(*options, nearby)
    rows = list(sizes)

    @lru_cache(KEPT if len(rows) <= KEPT else 0)
    def read(position: int, with_mask: bool) -> Masked:
        row = rows[position]
        image = next(pairs.originals.images([row]))
        return Masked(image, torch.from_numpy(legend.read(pairs.mask(row, sizes[row]))) if with_mask else None)

    sides = torch.tensor(list(sizes.values()))
    shrink = request.wanted if request.wanted and not request.wanted.tile else None
    high, wide = window if shrink else sides.median(0).values.minimum(torch.tensor(window)).tolist()
    if shrink and shrink.keep_aspect:  # give the window the median image's aspect ratio
        usual = sides.median(0).values
        high, wide = (min(window) * usual // usual.min()).clamp(max=MAX_ASPECT * min(window)).tolist()
        shrink = shrink.model_copy(update={"size": (high, wide)})
    windows = Windows(
        name=data.name,
        pixels=torch.empty(0),
        rows=torch.arange(len(rows)),
        names=[pairs.originals.items[row] for row in rows],
        labels=torch.full((len(rows), GRID, GRID), VOID, dtype=torch.uint8),
        classes=legend.classes,
        blank=VOID,
        read=read,
        sizes=sides,
        masked=torch.tensor([pairs.has_mask[row] for row in rows]),
        window=(high, wide),
        shrink=shrink,
    )
    if not stats.masks:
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
            predicted.add(pairs.originals.items[row])
    if all_void:
        raise InputError(f"{data.name}: every pixel of its masks is void.")
    return replace(windows, predicted=frozenset(predicted))


def _from_files(data: Data, request: Request) -> Pairs:
    found = find(data.name, data.skip_unreadable)
    if not found.images:
        raise InputError(f"Segmentation reads image files, and {data.source} has none. From Python, arrays work too.")
    files = pairing.Files(found.root, list(found.images))
    photos, masks = pairing.sort_out(files, data.masks, request.reads_labels, data.skip_unreadable)
    raw = read_files(replace(found, root=photos.root, images=tuple(photos.files), listed=None), data, request)
    pages = reading.pages_of(masks.files)
    items = pairing.Files(photos.root, [photos.root / item for item in raw.items])
    paths = pairing.paired(items, pairing.Files(masks.root, list(pages)), data.skip_unreadable)

    def mask(row: int, size: tuple[int, int]) -> Stored:
        file, page = pages[paths[row] or Path()]
        return reading.check_size(reading.read_mask(file, page, raw.files[row]), size)

    return Pairs(Originals.of_files(raw, request), [path is not None for path in paths], mask, masks.root)


def _from_memory(data: Data, request: Request, options: MaskOptions) -> Pairs:
    """Return the pairs of in-memory data. An image whose mask is all void counts as unlabelled."""
    given = ArrayFile()
    has_mask: list[bool] = []
    remembered = Claim.remembered(request.remembered)
    names = options.values or (remembered.names if remembered else {})
    void = -1 if names.get(VOID) else VOID

    def take(mask: object) -> None:
        values = as_array([] if mask is None else mask)
        given.add(values)
        has_mask.append(bool(values.size and ((values >= 0) & (values != void)).any()))

    def read(row: int, size: tuple[int, int]) -> Stored:
        return reading.check_size(reading.from_array(given[row], size, f"of image {row}"), size)

    return Pairs(Originals.from_memory(data, request, "masks", take), has_mask, read)
