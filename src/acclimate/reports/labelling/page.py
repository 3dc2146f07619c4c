"""The page on which images are labelled. It works offline, and shows nothing that a model said."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from acclimate.data.sheets import Row
from acclimate.reports.labelling.spelling import Spelling
from acclimate.reports.pages import data_url, templates_in, to_pil
from acclimate.support import progress
from acclimate.support.files import PathLike, atomic
from acclimate.tasks.questions import Question

MAX_PICTURE_BYTES = 200 * 10**6  # in one page, as text
LOWER_QUALITY = 65  # of JPEG, which costs less detail than fewer pixels do
THUMBNAIL = 160  # pixels
MAX_LOSSLESS = 512  # pixels on the longer side
MAX_SIDE = 16_000  # browsers and JPEG draw nothing much larger
TEMPLATES = templates_in("acclimate.reports.labelling")


class Page(NamedTuple):
    path: Path
    model: str  # its fingerprint, as two models may name their outputs alike and mean different things
    earlier: PathLike | None  # the sheet whose answers it takes over


class Picture(NamedTuple):
    photo: str  # a data URL
    thumbnail: str  # empty if the photo is as small
    size: tuple[int, int]  # as shown
    own_size: tuple[int, int]

    @classmethod
    def of(cls, pixels: Tensor, count: int) -> "Picture":
        """Encode a photo at full resolution, or reduced to fit its share of a page of `count` photos."""
        photo = to_pil(pixels)
        thumbnail = ""
        if max(photo.size) > THUMBNAIL:
            thumbnail = data_url(_scaled(photo, THUMBNAIL / max(photo.size)), "jpeg")
        room = MAX_PICTURE_BYTES // count - len(thumbnail)
        if max(photo.size) <= MAX_LOSSLESS and len(url := data_url(photo, "png")) <= room:
            return cls(url, thumbnail, photo.size, photo.size)
        scale = min(1, MAX_SIDE / max(photo.size))
        shown = _scaled(photo, scale)
        url = data_url(shown, "jpeg")
        if len(url) > room:
            url = data_url(shown, "jpeg", LOWER_QUALITY)
        while len(url) > room:
            scale *= 0.9 * math.sqrt(room / len(url))
            shown = _scaled(photo, scale)
            url = data_url(shown, "jpeg", LOWER_QUALITY)
        return cls(url, thumbnail, shown.size, photo.size)

    @property
    def caption(self) -> str:
        shown, own = (f"{width} × {height}" for width, height in (self.size, self.own_size))
        return shown if shown == own else f"{shown}, reduced from {own}"


def _scaled(photo: Image.Image, scale: float) -> Image.Image:
    if scale == 1:
        return photo
    width, height = (max(1, round(side * scale)) for side in photo.size)
    return photo.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=1.5)


def write_labelling_page(
    page: Page,
    rows: Sequence[Row],
    pictures: Sequence[Picture],
    spelling: Spelling,
    questions: Sequence[Sequence[Question]] = (),
) -> None:
    """Write the page. `rows` has a row for each picture, or for each of the `questions`, then earlier answers."""
    shown: list[dict[str, Any]] = [{"photo": number} for number in range(len(pictures))]
    if questions:
        shown = [
            {"photo": number, "box": one.corners, "thing": one.label, "settled": one.settled}
            for number, own in enumerate(questions)
            for one in own
        ]
    drawn, carried = rows[: len(shown)], rows[len(shown) :]
    question = (page.model, spelling.codec.form, list(spelling.classes), list(spelling.cells), spelling.flags)
    job = {
        "form": "boxes" if questions else spelling.codec.form,
        "classes": list(spelling.classes),
        "cells": list(spelling.cells),
        "flags": spelling.flags,
        "sized": spelling.codec.names_classes,
        "photos": [{"size": picture.size, "caption": picture.caption} for picture in pictures],
        "images": [_answer(row) | own | {"key": key} for row, own, key in zip(drawn, shown, _keys(drawn), strict=True)],
        "carried": [_answer(row) for row in carried],
        "saved": 0 if page.earlier is None else Path(page.earlier).stat().st_mtime_ns // 10**6,
        # The browser keys its stored answers by the first digest, and its other state by the second.
        "question": _digest(question),
        "page": _digest((question, [(row.item, row.digest) for row in drawn])),
    }
    with atomic(page.path) as partial:
        TEMPLATES.get_template("page.html").stream(job=job, pictures=pictures).dump(str(partial), "utf-8")
    if reduced := sum(picture.size != picture.own_size for picture in pictures):
        progress.note(
            f"{reduced:,} photos were reduced, as a page holds {MAX_PICTURE_BYTES // 10**6} MB of them. "
            "A lower --count shows more detail."
        )


def _answer(row: Row) -> dict[str, Any]:
    return {"item": row.item, "digest": row.digest, "label": row.label, "time": row.time, "sample": row.sample}


def _keys(rows: Sequence[Row]) -> list[str]:
    """Return the browser's storage key for each row's answer. Copies of one photo are numbered."""
    copies: Counter[str] = Counter()
    keys = []
    for row in rows:
        keys.append(f"{row.digest}/{copies[row.digest]}")
        copies[row.digest] += 1
    return keys


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
