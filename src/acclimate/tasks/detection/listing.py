"""Photos with boxes, from files or from memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import filled
from acclimate.data.images import Images
from acclimate.data.loading import Data, Listing, Request, read_files
from acclimate.data.originals import Originals
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.tasks.detection import labels
from acclimate.tasks.detection.finding import PhotoFinder, check_one_split, find_photos
from acclimate.tasks.detection.formats import Annotated, Ids, read_export
from acclimate.tasks.detection.framing import Framing, Size
from acclimate.tasks.detection.pairing import find_labels
from acclimate.tasks.detection.photos import Cuts, Photos
from acclimate.tasks.detection.writing import BACKGROUNDS

SIZED = 8  # how many photos are sampled to choose the window size


class Listed(NamedTuple):
    originals: Originals
    labels: Mapping[int, Annotated]  # by row
    classes: Sequence[str] = ()  # that the label files declare
    ids: Ids | None = None  # if the data is a COCO file


def list_photos(data: Data, request: Request, framing: Framing) -> Listing:
    if data.masks or data.mask_values:
        raise InputError("Masks go with the task 'segmentation', and the model has another.")
    listed = _from_files(data, request) if data.in_files else _from_memory(data, request)
    if not listed.originals.items:
        raise InputError(f"{data.name} holds no images.")
    known = torch.tensor([row in listed.labels for row in range(len(listed.originals.items))])
    remedy = "Put COCO, YOLO or Pascal VOC files with the photos, or give them as --labels."
    return Listing(known, partial(_photos, listed, data, request, framing), f"{data.name} has no labels. {remedy}")


def _from_files(data: Data, request: Request) -> Listed:
    found, named = find_photos(data.name, request.split, data.skip_unreadable)
    raw = read_files(found, data, request)
    given = None if data.labels is None else str(data.labels)
    sources = find_labels(raw, found.root, given, named, data.empty) if request.reads_labels else []
    if sources and named is None and Path(data.name).is_dir():
        check_one_split(found)
    annotated = {row: replace(own, classes=source.classes) for source in sources for row, own in source.photos.items()}
    classes = [name for source in sources for name in source.classes]
    return Listed(Originals.of_files(raw, request), annotated, classes, _ids(named, raw.items))


def _ids(named: Path | None, items: Sequence[str]) -> Ids | None:
    export = read_export(named) if named and named.suffix.lower() == ".json" else None
    if export is None or export.ids is None:
        return None
    find = PhotoFinder(items)
    photos = {items[row]: number for name, number in export.ids.photos.items() for row in find(name)}
    return export.ids._replace(photos=photos)


def _from_memory(data: Data, request: Request) -> Listed:
    if data.labels:
        raise InputError("A label file goes with photos in files. In memory, give (images, targets).")
    annotated: list[Annotated | None] = []

    def take(target: object) -> None:
        annotated.append(labels.from_memory(target, len(annotated)))

    originals = Originals.from_memory(data, request, "targets", take)
    return Listed(originals, {row: own for row, own in enumerate(annotated) if own is not None})


def _photos(listed: Listed, data: Data, request: Request, framing: Framing, chosen: Tensor) -> Images:
    """Return the `chosen` rows as `Photos`.

    A run that reads labels or skips unreadable files tries every photo first, so that none fails halfway. Others,
    such as `predict`, try only a sample, to avoid decoding each photo twice.
    """
    rows = chosen.tolist()
    tries_all = request.reads_labels or data.skip_unreadable
    sizes = listed.originals.sizes(rows if tries_all else rows[:: math.ceil(len(rows) / SIZED)], data)
    rows = list(sizes) if tries_all else rows
    # The window must not depend on whether labels were read.
    window = framing.window_for([sizes[row] for row in rows[:: math.ceil(len(rows) / SIZED)]])

    def read(positions: Sequence[int]) -> Iterator[Tensor]:
        return listed.originals.images([rows[position] for position in positions])

    labelled = {position: _photo(listed, row, sizes[row]) for position, row in enumerate(rows) if row in listed.labels}
    photos = list(labelled.values())
    classes = tuple(request.classes or labels.own_classes(photos, listed.classes, data.name))
    remembered = None if request.classes is None else request.remembered
    family = framing.family
    skips_zero = family.has_background and (not family.sigmoids or classes[0].startswith(BACKGROUNDS))
    table = labels.match_classes(photos, classes, remembered, skips_zero)
    placed, problems = labels.placed(photos, table, data.boxes)
    for problem in problems:
        progress.note(f"Note: {problem}")
    unlisted = [labels.unlisted(photo, classes) if request.classes else [] for photo in photos]
    if names := [classes[number] for number in sorted(set().union(*unlisted))]:
        progress.note(f"Note: the labels do not list {listing(map(repr, names), 5)}, so those classes are not judged.")
    placed = list(map(labels.with_unlisted, placed, unlisted))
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
        names=[listed.originals.items[row] for row in rows],
        labels=in_windows,
        classes=classes,
        blank=math.nan,
        predicted=frozenset(photo.item for photo in photos if photo.labels.predicted),
        problems=tuple(problems),
        window=window,
        read=read,
        cuts=Cuts(read, framing, window),
        boxes=[boxes.get(position) for position in range(len(rows))],
        files=[listed.originals.files[row] for row in rows] if listed.originals.files else (),
        ids=listed.ids,
    )
    return found if photos else found.without_labels()


def _photo(listed: Listed, row: int, size: Size) -> labels.Photo:
    turn = labels.turn_in(listed.originals.files[row]) if listed.originals.files else None
    return labels.Photo(listed.originals.items[row], size, turn, listed.labels[row])
