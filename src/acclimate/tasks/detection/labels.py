"""Converting parsed label files to boxes on the upright photo, with the model's class indices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CROWD, OBJECT, rows_of, scale_of
from acclimate.data.batches import WHERE, as_array
from acclimate.data.labels import UNLABELLED, Remembered, UnknownClassError, check_known, classes_of, positions
from acclimate.data.matching import NAME_THE_OUTPUTS, is_nameless
from acclimate.data.originals import Size
from acclimate.data.readers.decode import AXES
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle
from acclimate.tasks.detection.formats import Box, Category, PhotoLabels
from acclimate.tasks.detection.writing import BACKGROUNDS

ASPECT = 0.02  # by which rounding may change the proportions of a photo that was resized
INSIDE = 0.5  # the share of a box that must lie within its photo
MOST_OUTSIDE = 0.2  # the share of invalid boxes above which the labels are for other photos, or in other units


class Photo(NamedTuple):
    item: str
    size: Size  # upright
    turn: Image.Transpose | None  # the EXIF rotation or flip that made it upright
    labels: PhotoLabels


def from_memory(target: Any, row: int) -> PhotoLabels | None:
    """Parse an in-memory target: a dictionary of `boxes` in pixels and `labels`, which are class indices or names."""
    if target is None:
        return None
    form = f"{WHERE}: the label of image {row} must be a dictionary of boxes (M×4, x1 y1 x2 y2) and labels (M), or None"
    if not isinstance(target, Mapping) or not target.keys() >= {"boxes", "labels"}:
        raise InputError(f"{form}.")
    layout = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")  # as torchvision's boxes declare
    try:
        corners = as_array(target["boxes"]).astype(float)
        labels = as_array(target["labels"]).tolist()
        crowds = as_array(target.get("iscrowd", [0] * len(labels))).tolist()
        if layout != "XYXY" or (corners.size and corners.shape[1:] != (4,)) or not (abs(corners) < 1e9).all():
            raise ValueError(layout)
        named = [Category(label) if isinstance(label, str) else Category(None, int(label)) for label in labels]
        scores = [CROWD if crowd else OBJECT for crowd in crowds]
        return PhotoLabels(WHERE, list(map(Box._make, zip(corners.tolist(), named, scores, strict=True))))
    except (ValueError, TypeError) as error:
        raise InputError(f"{form}.") from error


def own_classes(photos: Sequence[Photo], declared: Sequence[str], where: str) -> tuple[str, ...]:
    """Return a new model's classes: those that have an object, in the order that the label files declare."""
    used = {box.label for photo in photos for box in photo.labels.boxes if box.score == OBJECT}
    if not used:
        raise InputError(f"{where} has no boxes to train on.")
    names = {label.name for label in used if label.name is not None}
    if not names:
        return classes_of(range(1 + max(label.number or 0 for label in used)))
    return tuple(dict.fromkeys([*(name for name in declared if name in names), *classes_of(names)]))


def match_classes(
    photos: Sequence[Photo], classes: Sequence[str], remembered: Remembered, skips_zero: bool
) -> dict[Category, int]:
    """Return each label's class index, matched by name, or by number where the labels or the model have no names.

    With `skips_zero`, output 0 is the background.
    """
    first = {box.label: photo for photo in reversed(photos) for box in photo.labels.boxes}
    nameless = remembered is not None and is_nameless(classes, remembered)
    by_number = {label for label in first if label.name is None or (nameless and not label.name.isdecimal())}
    found = positions({label.name for label in first.keys() - by_number}, classes, "", strict=False)
    table = {label: found.get(label.name, UNLABELLED) for label in first.keys() - by_number}
    for label in by_number:
        where = first[label].labels.where
        if label.number is None:
            raise UnknownClassError(f"{where} has the class '{label.name}', and no number for it. {NAME_THE_OUTPUTS}")
        if skips_zero and label.number == 0:
            remedy = f"{NAME_THE_OUTPUTS} Give the labels names too, or number them from 1."
            raise ambiguous(f"{where}: the class 0", "the first object", "the detector's background", remedy)
        table[label] = label.number if 0 <= label.number < len(classes) else UNLABELLED
    if unknown := [label for label, position in table.items() if position == UNLABELLED]:
        photo = first[unknown[0]]
        names = [label.number if label.name is None else label.name for label in unknown]
        check_known(names, classes, f"{photo.labels.where}, for {photo.item}")
    if by_number:
        settle("labels", "positions", "declared", "the labels' own numbers, as one side has no names")
    elif table:
        settle("labels", "class names", "proven", "each label names a class")
    return table


def placed(photos: Sequence[Photo], table: Mapping[Category, int], frame: str | None) -> tuple[list[Tensor], list[str]]:
    """Return each photo's label tensor, and a message for each kind of box that was dropped. `frame` is --boxes."""
    labels = []
    flat: list[str] = []
    outside: list[str] = []
    for photo, turns in zip(photos, _need_turning(photos, frame), strict=True):
        boxes = photo.labels.boxes
        corners = _fractions(photo, turns)
        sides = corners[:, 2:] - corners[:, :2]
        inside = corners.clamp(0, 1)
        has_size = (sides > 0).all(1)
        within = (inside[:, 2:] - inside[:, :2]).prod(1) >= INSIDE * sides.prod(1)
        for faults, wrong in ((flat, ~has_size), (outside, has_size & ~within)):
            faults += [_described(photo, boxes[row]) for row in wrong.nonzero()[:, 0].tolist()]
        scores = torch.tensor([box.score for box in boxes])
        rows = rows_of(inside, scores, torch.tensor([table[box.label] for box in boxes]))
        labels.append(rows[has_size & within])
    total = sum(len(photo.labels.boxes) for photo in photos)
    if len(flat) + len(outside) > max(2, MOST_OUTSIDE * total):
        raise InputError(
            f"Of {total:,} boxes, {len(outside):,} lie outside their photos and {len(flat):,} have no size, such as "
            f"{[*outside, *flat][0]}. YOLO has a centre and a size from 0 to 1, COCO a corner and a size in pixels, "
            "and Pascal VOC and Python two corners in pixels."
        )
    kinds = {"of no size": flat, "outside their photo": outside}
    return labels, [f"Boxes {kind} are left out: {listing(boxes, 5)}." for kind, boxes in kinds.items() if boxes]


def with_unlisted(photos: Sequence[Photo], labels: Sequence[Tensor], classes: Sequence[str]) -> list[Tensor]:
    """Add a whole-photo crowd box for each of the model's classes that a photo's label file does not list.

    Such a class was not annotated, so its detections are neither right nor wrong.
    """
    objects = [number for number, name in enumerate(classes) if not name.startswith(BACKGROUNDS)]
    crowds = {}
    for listed in {photo.labels.classes for photo in photos}:
        named = set(positions(listed, classes, "", strict=False).values()) - {UNLABELLED}
        crowds[listed] = [[0, 0, 1, 1, CROWD, number] for number in objects if named and number not in named]
    if unlisted := sorted({int(row[CLASS]) for rows in crowds.values() for row in rows}):
        names = listing((repr(classes[number]) for number in unlisted), 5)
        progress.note(f"Note: the labels do not list {names}, so those classes are not judged.")
    added = (torch.tensor(crowds[photo.labels.classes]).view(-1, 6) for photo in photos)
    return [torch.cat(pair) for pair in zip(labels, added, strict=True)]


def _described(photo: Photo, box: Box) -> str:
    name = box.label.number if box.label.name is None else box.label.name
    return f"'{name}' in {photo.item} at ({', '.join(f'{value:.4g}' for value in box.corners)})"


def _fractions(photo: Photo, turns: bool) -> Tensor:
    """Return M×4 corners as fractions of the upright photo. Labels may be for a resized copy of equal aspect."""
    corners = torch.tensor([box.corners for box in photo.labels.boxes]).float().view(-1, 4)
    exchanged, down, across = AXES[photo.turn if turns else None]
    size = photo.size[::-1] if exchanged else photo.size
    stated = photo.labels.size or size
    if not turns and AXES[photo.turn][0] and not _alike(stated, size):
        stated = stated[::-1]  # Label Studio states the stored size, and has its boxes on the upright photo
    if len(corners) and not _alike(stated, size):
        raise InputError(
            f"{photo.labels.where} has boxes for a photo of {stated[1]}×{stated[0]}, and {photo.item} is "
            f"{size[1]}×{size[0]}. Has it been turned or cropped since it was labelled?"
        )
    if not photo.labels.fractions:
        corners = corners / scale_of(corners, *stated)
    spans = [corners[:, 1::2], corners[:, ::2]] if exchanged else [corners[:, ::2], corners[:, 1::2]]
    spans = [1 - span.flip(1) if step < 0 else span for span, step in zip(spans, (across, down), strict=True)]
    return torch.stack(spans, dim=2).flatten(1)


def _alike(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= ASPECT


def _need_turning(photos: Sequence[Photo], frame: str | None) -> list[bool]:
    """Return, for each photo, whether its boxes were drawn before EXIF rotation, and so must be rotated too.

    Some tools apply the EXIF tag, and others do not. For a 90° rotation, the size in the label file tells which.
    """
    tagged = [photo for photo in photos if photo.turn is not None and photo.labels.boxes]
    if not tagged:
        return [False] * len(photos)
    own = [_drawn_on_stored(photo) for photo in photos]
    proofs = set(own) - {None}
    usual = frame == "stored"
    if frame is not None:
        settle("boxes", frame, "given", "--boxes")
    elif len(proofs) == 1:
        usual = bool(proofs.pop())
        settle("boxes", "stored" if usual else "upright", "proven", "the sizes and the format of the label files")
    elif unsure := [photo for photo in tagged if _drawn_on_stored(photo) is None]:
        what = f"{unsure[0].item} is turned by its EXIF tag, so its boxes"
        raise ambiguous(what, "drawn on the upright photo", "on the stored one", "Give --boxes upright or stored.")
    return [usual if proof is None or frame is not None else proof for proof in own]


def _drawn_on_stored(photo: Photo) -> bool | None:
    """Whether the label file shows that its boxes were drawn before EXIF rotation; None if it does not tell."""
    if photo.turn is None:
        return None
    if photo.labels.upright:
        return False
    if photo.labels.size is None or not AXES[photo.turn][0] or _alike(photo.size, photo.size[::-1]):
        return None
    return not _alike(photo.labels.size, photo.size)
