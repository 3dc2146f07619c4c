"""Photos with boxes, from files or from memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import filled
from acclimate.data.batches import check_finite
from acclimate.data.images import Images
from acclimate.data.loading import Data, Listing, Request, read_files
from acclimate.data.raw import Unreadable, pass_over, row_numbers
from acclimate.data.store import ArrayFile
from acclimate.data.wholes import read_wholes, wholes_in_memory
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.tasks.detection import labels
from acclimate.tasks.detection.finding import check_one_split, find_photos
from acclimate.tasks.detection.formats import Annotated
from acclimate.tasks.detection.framing import Framing, Size
from acclimate.tasks.detection.pairing import find_labels
from acclimate.tasks.detection.photos import Cuts, Photos

SIZED = 8  # photos that give the window, where no label needs the size of each


class Listed(NamedTuple):
    items: Sequence[str]
    read: Callable[[Sequence[int]], Iterator[Tensor | Unreadable]]
    labels: Mapping[int, Annotated]  # by row
    classes: Sequence[str] = ()  # that the label files declare
    files: Sequence[Path] = ()


def list_photos(data: Data, request: Request, framing: Framing) -> Listing:
    if data.masks or data.mask_values:
        raise InputError("Masks go with the task 'segmentation', and the model has another.")
    listed = _from_files(data, request) if data.in_files else _from_memory(data, request)
    if not listed.items:
        raise InputError(f"{data.name} holds no images.")
    known = torch.tensor([row in listed.labels for row in range(len(listed.items))])
    remedy = "Put COCO, YOLO or Pascal VOC files with the photos, or give them as --labels."
    return Listing(known, partial(_photos, listed, data, request, framing), f"{data.name} has no labels. {remedy}")


def _from_files(data: Data, request: Request) -> Listed:
    assert request.wanted is not None
    found, named = find_photos(data.name, request.split, data.skip_unreadable)
    raw = read_files(found, data, request)
    given = None if data.labels is None else str(data.labels)
    sources = find_labels(raw, found.root, given, named) if request.reads_labels else []
    if sources and named is None and Path(data.name).is_dir():
        check_one_split(found)
    annotated = {row: photo for source in sources for row, photo in source.photos.items()}
    classes = [name for source in sources for name in source.classes]
    return Listed(raw.items, partial(read_wholes, raw, wanted=request.wanted), annotated, classes, raw.files)


def _from_memory(data: Data, request: Request) -> Listed:
    if data.labels:
        raise InputError("A label file goes with photos in files. In memory, give (images, targets).")
    images = ArrayFile()
    annotated = []
    for row, (image, target) in enumerate(wholes_in_memory(data, request, "targets")):
        check_finite(image[None], data.name, [row])
        images.add(image.contiguous().numpy())
        annotated.append(labels.from_memory(target, row) if request.reads_labels else None)
    by_row = {row: own for row, own in enumerate(annotated) if own is not None}
    return Listed(row_numbers(len(annotated)), lambda rows: (torch.from_numpy(images[row]) for row in rows), by_row)


def _photos(listed: Listed, data: Data, request: Request, framing: Framing, chosen: Tensor) -> Images:
    """`predict` decodes each photo once only. Other runs try them all first, so that none fails halfway."""
    rows = chosen.tolist()
    tries_all = request.reads_labels or data.skip_unreadable
    sizes = _sizes(listed, rows if tries_all else rows[:: math.ceil(len(rows) / SIZED)], data.skip_unreadable)
    if not sizes:
        raise InputError(f"{data.name} holds no readable images.")
    rows = list(sizes) if tries_all else rows
    # The window must not depend on whether labels were read.
    window = framing.window_for([sizes[row] for row in rows[:: math.ceil(len(rows) / SIZED)]])

    def read(positions: Sequence[int]) -> Iterator[Tensor]:
        for image in listed.read([rows[position] for position in positions]):
            if isinstance(image, Unreadable):
                pass_over(image, skip=False)
            else:
                yield image

    labelled = {position: _photo(listed, row, sizes[row]) for position, row in enumerate(rows) if row in listed.labels}
    photos = list(labelled.values())
    classes = tuple(request.classes or labels.own_classes(photos, listed.classes, data.name))
    remembered = None if request.classes is None else request.remembered
    table = labels.match_classes(photos, classes, remembered, framing.family.has_background)
    placed, problems = labels.placed(photos, table, data.boxes)
    for problem in problems:
        progress.note(f"Note: {problem}")
    boxes = dict(zip(labelled, placed, strict=True))
    in_windows = torch.full((len(rows), max([1, *map(len, placed)]), 6), math.nan)
    for position, own in boxes.items():
        in_windows[position] = filled(
            [framing.cut_labels(own, sizes[rows[position]], window, position)], in_windows.shape[1]
        )
    found = Photos(
        name=data.name,
        pixels=torch.empty(0),
        rows=torch.arange(len(rows)),
        names=[listed.items[row] for row in rows],
        labels=in_windows,
        classes=classes,
        blank=math.nan,
        predicted=frozenset(photo.item for photo in photos if photo.labels.predicted),
        problems=tuple(problems),
        read=read,
        cuts=Cuts(read, framing, window),
        boxes=[boxes.get(position) for position in range(len(rows))],
        files=[listed.files[row] for row in rows] if listed.files else (),
    )
    return found if photos else found.without_labels()


def _sizes(listed: Listed, rows: list[int], skip: bool) -> dict[int, Size]:
    """Of those that can be read."""
    sizes = {}
    with progress.bar("Reading images", len(rows)) as advance:
        for row, image in zip(rows, listed.read(rows), strict=True):
            if isinstance(image, Unreadable):
                pass_over(image, skip)
            else:
                sizes[row] = image.shape[1], image.shape[2]
            advance()
    return sizes


def _photo(listed: Listed, row: int, size: Size) -> labels.Photo:
    turn = labels.turn_in(listed.files[row]) if listed.files else None
    return labels.Photo(listed.items[row], size, turn, listed.labels[row])
