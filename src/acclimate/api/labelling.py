"""`label`: choose the images that are worth labelling."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.lists import Finder
from acclimate.data.text import write_table
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation import disputes
from acclimate.evaluation.sampling import Draw, draw
from acclimate.model import Adaptable
from acclimate.reports.labelling.page import MAX_PICTURE_BYTES, Picture, write_labelling_page
from acclimate.reports.labelling.sheet import Row, check_unfilled, read_answers, with_answers, write_sheet
from acclimate.reports.labelling.spelling import Spelling
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable
from acclimate.tasks.questions import Question

MAX_COUNT = 2000
ARCHIVE = ".zip"


def label(
    model: Adaptable,
    data: Any,
    out: PathLike,
    domains: Sequence[str] | str | None = None,
    *,
    count: int = 100,
    labels: PathLike | None = None,
    group: str | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Choose the images that are worth labelling, and write a sheet or a page for them.

    They are a random sample of the images on which an adapter disagrees with the base. Without adapters, they are a
    varied set to train on.

    Args:
        data: The site's images.
        out: A .csv to fill in, or an .html page. For masks, the .csv only lists the images. For boxes, a .zip holds the
            images for CVAT or Label Studio, and the page asks about disputed boxes.
        domains: The default is all added domains.
        count: The most images to choose. With the same seed, a higher count starts with the same images.
        labels: An earlier sheet, whose answers are taken over.
        group: A regular expression that finds a patient, video or camera in each image's name.

    Returns:
        The "file", the kind of "sample", whether labels are "typed" into the file, and the numbers of images that are
        "chosen", "answered" already, "disagreements" and in all ("images").

    Example:
        >>> acclimate.label(model, "photos/field", "label.html", count=40)
    """
    out = check_writable(out)
    runtime = Runtime.choose(device, precision)
    names = model.adapted(domains)
    labelling = model.task.annotations.labelling
    asks = labelling is not None and bool(names) and _is_page(out)
    _check_request(model, out, count, labels, asks)
    spelling = Spelling.yes_or_no() if asks else None
    if model.task.codec.form:
        spelling = Spelling.of(model.task.codec, model.classes, model.readings)
    answers = read_answers(Path(labels), spelling) if spelling and labels is not None else []
    images = load_inputs(model, data, labelled=False, seed=seed, split="test")
    asked = disputes.questions_for(model, names, images, runtime, seed) if asks else {}
    bounds = {name: disputes.counts_of(own) for name, own in asked.items()}
    drawn = draw(model, names, images, count, runtime, seed, group, bounds or None)

    answered = 0
    if asks:
        drawn, answered = _write_questions(out, images, drawn, asked, answers, labels)
    elif labelling is not None and out.suffix.lower() == ARCHIVE:
        labelling.write_archive(out, drawn.images, model.classes)
    elif spelling is None:
        write_table(out, ["item", "sample"], ([item, str(drawn.sample)] for item in drawn.images.items))
    else:
        photos = _Photos(images)
        pictures = photos.read(drawn.images, for_page=_is_page(out))
        rows = [replace(photos.rows[item], sample=str(drawn.sample)) for item in drawn.images.items]
        rows = with_answers(rows, answers, photos.identify, str(labels))
        answered = sum(bool(row.label and row.sample) for row in rows)
        if _is_page(out):
            write_labelling_page(out, rows, pictures, spelling, labels)
            _note_reduced(pictures)
        else:
            write_sheet(out, rows)
    return {
        "file": str(out),
        "sample": drawn.sample.kind,
        "typed": spelling is not None,
        "chosen": len(drawn.images),
        "answered": answered,
        "disagreements": drawn.disagreements,
        "images": len(images),
    }


def _is_page(out: Path) -> bool:
    return out.suffix.lower() == ".html"


def _check_request(model: Adaptable, out: Path, count: int, labels: PathLike | None, asks: bool) -> None:
    endings = (".csv", ".html", ARCHIVE) if model.task.annotations.labelling else (".csv", ".html")
    if out.suffix.lower() not in endings:
        raise InputError(f"Cannot tell the format of {out}. End its name with {' or '.join(endings)}.")
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"The count must lie between 1 and {MAX_COUNT:,}, not {count}.")
    if model.task.annotations.labelling and not asks and (_is_page(out) or labels is not None):
        raise InputError(
            "The page and its --labels are about what an adapter and the base dispute, so give --adapter and an .html. "
            f"For labels to train on, write a {ARCHIVE} and import it into your labelling tool."
        )
    if model.task.codec.form is None and not asks and (_is_page(out) or labels is not None):
        raise InputError(
            f"The labels of {model.task.name} are drawn in a labelling tool, so there is no page and no --labels. "
            "Write a .csv, which lists the images for that tool."
        )
    if _is_page(out) and model.preprocessing is None:
        raise InputError("This model's inputs are not images, so no page can show them. Write a .csv.")
    if out.suffix.lower() == ARCHIVE and out.exists():
        raise InputError(f"{out} exists, and may be an export with labels. Remove it, or write to another file.")
    if out.suffix.lower() == ".csv":
        check_unfilled(out)


def _write_questions(
    out: Path,
    images: Images,
    drawn: Draw,
    asked: Mapping[str, disputes.Asked],
    answers: list[Row],
    earlier: PathLike | None,
) -> tuple[Draw, int]:
    """Returns the images whose questions fit on the page, and the number of those that have all their answers."""
    positions = {item: position for position, item in enumerate(images.items)}
    each: list[dict[str, Question]] = []
    total = 0
    for item in drawn.images.items:
        questions = {disputes.row_name(item, one): one for own in asked.values() for one in own[positions[item]]}
        if each and total + len(questions) > MAX_COUNT:
            break
        each.append(questions)
        total += len(questions)
    rows = {}
    pictures = []
    with progress.bar("Reading photos", len(each)) as advance:
        for position, questions in enumerate(each):
            photo = drawn.images.photo(position)
            digest = _digest(photo)
            for name, question in questions.items():
                rows[name] = Row(name, sample=str(drawn.sample), digest=_digest(f"{digest} {question.name}"))
                pictures.append(Picture.of(question.picture(photo), total)._replace(question=question.text))
            advance()
    filled = with_answers(list(rows.values()), answers, rows.get, str(earlier))
    write_labelling_page(out, filled, pictures, Spelling.yes_or_no(), earlier)
    done = {row.item for row in filled if row.label}
    return drawn._replace(images=drawn.images[: len(each)]), sum(questions.keys() <= done for questions in each)


def _digest(content: Tensor | str) -> str:
    """Its letters keep a spreadsheet from taking it for a number."""
    if isinstance(content, str):
        data: Any = content.encode(errors="replace")
    else:
        data = torch.atleast_1d(content.cpu()).movedim(0, -1).contiguous().flatten().view(torch.uint8).numpy().data
    return f"px{hashlib.sha256(data).hexdigest()[:16]}"


class _Photos:
    """Reads each photo once, and holds only one at a time."""

    def __init__(self, images: Images) -> None:
        self.rows: dict[str, Row] = {}  # the name and digest of those that were read
        self._images = images
        self._items = images.items
        self._find = Finder(self._items)

    def read(self, drawn: Images, for_page: bool) -> list[Picture]:
        pictures = []
        with progress.bar("Reading photos", len(drawn)) as advance:
            for position, item in enumerate(drawn.items):
                photo = self._open(drawn, position, item)
                if for_page:
                    pictures.append(Picture.of(photo, len(drawn)))
                advance()
        return pictures

    def identify(self, name: str) -> Row | None:
        found = self._find(name)
        if len(found) != 1:
            return None
        item = self._items[found[0]]
        if item not in self.rows:
            self._open(self._images, found[0], item)
        return self.rows[item]

    def _open(self, images: Images, position: int, item: str) -> Tensor:
        photo = images.photo(position).cpu()
        self.rows[item] = Row(item, digest=_digest(photo))
        return photo


def _note_reduced(pictures: Sequence[Picture]) -> None:
    if reduced := sum(picture.size != picture.own_size for picture in pictures):
        progress.note(
            f"{reduced:,} photos were reduced, as a page holds {MAX_PICTURE_BYTES // 10**6} MB of them. "
            "A lower --count shows more detail."
        )
