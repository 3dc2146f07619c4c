"""Deciding which photos are labelled. A photo without boxes may be a background, or not labelled yet."""

import math
from statistics import fmean

from acclimate.data.labels import EMPTY_REMEDY
from acclimate.support.readings import ambiguous, settle
from acclimate.tasks.detection.formats import LabelSet, PhotoLabels

LEAST_EMPTY = 3
USUAL_EMPTY = 0.2  # of the photos. Data sets add about a tenth on purpose.
MANY_OBJECTS = 3  # per photo: at this mean, an empty photo is rarely chance
CHANCE = 1e-3
PER_PHOTO = ("YOLO", "Pascal VOC")


def labelled_photos(sources: list[LabelSet], count: int, empty: str | None, declared: bool) -> list[LabelSet]:
    """Return the sources, each with those of the `count` photos that count as labelled by it.

    Under a `declared` data.yaml, a photo without a file is a background. Otherwise it is not labelled.
    """
    if empty == "unlabelled":
        settle("photos without boxes", empty, "given", "--empty")
        return [own._replace(photos={row: one for row, one in own.photos.items() if one.boxes}) for own in sources]
    for source in sources:
        counts = [len(photo.boxes) for photo in source.photos.values()]
        if empty is None and not source.finished and _looks_unfinished(counts):
            what = f"In {source.where}, {counts.count(0):,} of {len(counts):,} photos have no boxes. They"
            raise ambiguous(what, "backgrounds", "not labelled yet", EMPTY_REMEDY)
    absent = set(range(count)).difference(*(own.photos for own in sources))
    if not sources or not absent or not (declared or (empty and sources[-1].kind in PER_PHOTO)):
        return sources
    basis = "--empty" if empty else "data.yaml"
    settle("photos without a file", "backgrounds", "given" if empty else "declared", basis)
    *others, last = sources
    return [*others, last._replace(photos=last.photos | dict.fromkeys(absent, PhotoLabels(last.where)))]


def _looks_unfinished(counts: list[int]) -> bool:
    """Whether labelling seems unfinished: empty photos are the majority, too many beside crowded ones, or come last."""
    drawn = [count for count in counts if count]
    empty = len(counts) - len(drawn)
    if empty < LEAST_EMPTY:
        return False
    if empty > len(drawn) or (empty > USUAL_EMPTY * len(counts) and fmean(drawn) >= MANY_OBJECTS):
        return True
    last = next(place for place, count in enumerate(reversed(counts)) if count)
    return math.prod((empty - place) / (len(counts) - place) for place in range(last)) < CHANCE
