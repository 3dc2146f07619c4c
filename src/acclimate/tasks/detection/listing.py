"""Photos with boxes, from files or from memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.labels import UNLABELLED
from acclimate.data.loading import Data, Listing, Request, read_files
from acclimate.data.originals import Originals
from acclimate.data.readers.decode import REDUCED_PIXELS
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.tasks.detection import labels
from acclimate.tasks.detection.finding import PhotoFinder, check_one_split, find_photos
from acclimate.tasks.detection.formats import Ids, PhotoLabels, read_export
from acclimate.tasks.detection.framing import Framing
from acclimate.tasks.detection.pairing import find_labels
from acclimate.tasks.detection.photos import Photos
from acclimate.tasks.detection.writing import BACKGROUNDS

SIZED = 8  # how many photos are sampled to choose the window size


class Listed(NamedTuple):
    originals: Originals
    labels: Mapping[int, PhotoLabels]  # by row
    classes: Sequence[str] = ()  # that the label files declare
    ids: Ids | None = None  # if the data is a COCO file


def list_photos(data: Data, request: Request, framing: Framing) -> Listing:
    if data.masks or data.mask_values:
        raise InputError("Masks need the task 'segmentation', and the model has another task.")
    listed = _from_files(data, request) if data.in_files else _from_memory(data, request)
    if not listed.originals.items:
        raise InputError(f"{data.name} holds no images.")
    known = torch.tensor([row in listed.labels for row in range(len(listed.originals.items))])
    remedy = "Put COCO, YOLO or Pascal VOC files with the photos, or give them as --labels."
    return Listing(known, partial(_photos, listed, data, request, framing), f"{data.name} has no labels. {remedy}")


def _from_files(data: Data, request: Request) -> Listed:
    found, named = find_photos(data.name, request.split, data.skip_unreadable)
    raw = read_files(replace(found, most_pixels=REDUCED_PIXELS), data, request)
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
    annotated: list[PhotoLabels | None] = []

    def take(target: object) -> None:
        annotated.append(labels.from_memory(target, len(annotated)))

    originals = Originals.from_memory(data, request, "targets", take)
    return Listed(originals, {row: own for row, own in enumerate(annotated) if own is not None})


def _photos(listed: Listed, data: Data, request: Request, framing: Framing, chosen: Tensor) -> Images:
    """Return the `chosen` rows as `Photos`.

    Labels need every photo's size, and unreadable photos must be known to be skipped. Other runs, such as `predict`,
    open only a sample at first.
    """
    rows = chosen.tolist()
    tries_all = request.reads_labels or data.skip_unreadable
    sizes = listed.originals.sizes(rows if tries_all else rows[:: math.ceil(len(rows) / SIZED)], data, request)
    rows = list(sizes) if tries_all else rows
    # The window must not depend on whether labels were read.
    window = framing.window_for([sizes[row] for row in rows[:: math.ceil(len(rows) / SIZED)]])

    items, files = listed.originals.items, listed.originals.files
    labelled = {
        position: labels.Photo(items[row], sizes[row], listed.originals.header(row).turn, own)
        for position, row in enumerate(rows)
        if (own := listed.labels.get(row))
    }
    photos = list(labelled.values())
    classes = tuple(request.classes or labels.own_classes(photos, listed.classes, data.name))
    remembered = None if request.classes is None else request.remembered
    family = framing.family
    skips_zero = family.has_background and (not family.sigmoids or classes[0].startswith(BACKGROUNDS))
    table = labels.match_classes(photos, classes, remembered, skips_zero)
    boxes, problems = labels.placed(photos, table, data.boxes)
    for problem in problems:
        progress.note(f"Note: {problem}")
    if request.classes:
        boxes = labels.with_unlisted(photos, boxes, classes)
    unlabelled = Photos(
        name=data.name,
        pixels=torch.empty(0),
        rows=torch.arange(len(rows)),
        names=[items[row] for row in rows],
        labels=torch.full((len(rows),), UNLABELLED),
        classes=classes,
        predicted=frozenset(photo.item for photo in photos if photo.labels.predicted),
        problems=tuple(problems),
        window=window,
        reread=lambda positions: listed.originals.images([rows[position] for position in positions]),
        framing=framing,
        files=[files[row] for row in rows] if files else (),
        ids=listed.ids,
        sizes={position: photo.size for position, photo in labelled.items()},
    )
    return unlabelled.with_boxes(dict(zip(labelled, boxes, strict=True))) if photos else unlabelled
