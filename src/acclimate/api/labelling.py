"""`label`: choose the images that are worth labelling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from acclimate.data.images import Images
from acclimate.data.lists import Finder
from acclimate.data.sheets import MEASURE, Row, digest_of, photo_digests, sample_in
from acclimate.data.text import write_table
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.evaluation import disputes
from acclimate.evaluation.baseline import Against, Baseline
from acclimate.evaluation.sampling import Draw, draw_to_compare, draw_two_parts
from acclimate.model import Adaptable, formats
from acclimate.reports.labelling.page import Page, Picture, write_labelling_page
from acclimate.reports.labelling.sheet import BLANK_SHEET, read_answers, with_answers, write_sheet
from acclimate.reports.labelling.spelling import Spelling
from acclimate.summaries.duplicates import keeping_looks
from acclimate.support import MAX_COUNT, progress
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.support.outputs import PAGE, Output
from acclimate.tasks.questions import Disputes, Question

ARCHIVE = ".zip"
OUTPUTS = {".csv": BLANK_SHEET, ".html": PAGE, ARCHIVE: Output("may be an export with labels", lambda path: False)}


def label(
    model: Adaptable,
    data: Any,
    out: PathLike,
    domains: Sequence[str] | str | None = None,
    *,
    count: int = 100,
    labels: PathLike | None = None,
    against: Against = None,
    random: bool = False,
    group: str | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Choose the images that are worth labelling, and write a sheet or a page for them.

    Without adapters, a third of them are varied images for `adapt` to train on, and the rest are a random sample to
    measure with. With adapters, they are a random sample of the images on which one disagrees with the base.

    Args:
        data: The site's images.
        out: A .csv to fill in, or an .html page. For masks, the .csv only lists the images. For boxes, a .zip holds the
            images for CVAT or Label Studio, and the page asks about disputed boxes.
        domains: The default is all added domains.
        count: The most images to choose. With the same seed, a higher count starts with the same images.
        labels: An earlier sheet, whose answers are taken over.
        against: What the adapters will be compared with, as for `compare`.
        random: Whether to draw among all images, as floors need, and not only among the disagreements.
        group: A regular expression that finds a patient or camera in each image's name.

    Returns:
        The "file", the kind of "sample", whether labels are "typed" into the file, and the numbers of images that are
        "chosen", for "measuring", "answered" already, "disagreements" and in all ("images"). If there is nothing to
        label, no file is written, and "file" is None.

    Example:
        >>> acclimate.label(model, "photos/field", "label.html", count=40)
    """
    out = Path(out)
    runtime = Runtime.choose(device, precision)
    names = [name for name in model.adapted(domains) if name != against]
    if not names and (random or against is not None):
        raise InputError("--random and --against draw images for comparing an adapter. Give it as --adapter.")
    labelling = model.task.annotations.labelling
    asks = labelling is not None and bool(names) and _is_page(out)
    _check_request(model, out, count, labels, asks)
    if asks and random:
        raise InputError(f"The page asks about disputed boxes only. For --random, write a {ARCHIVE}.")
    spelling = Spelling.yes_or_no() if asks else None
    if model.task.codec.form:
        spelling = Spelling.of(model.task.codec, model.classes, model.readings)
    answers = read_answers(Path(labels), spelling) if spelling and labels is not None else []
    images = load_inputs(model, data, labelled=False, seed=seed, split="test" if names else "train")
    if measuring := [row for row in answers if row.part == MEASURE]:  # continue the earlier sheet's random order
        images = replace(images, drawn=sample_in(measuring))
        seed = seed if names else images.drawn.seed

    if names:
        baseline = Baseline.of(model, against, data, seed)
        if any(baseline.memories_with(model, name) for name in names):
            images = keeping_looks(images)
        found = disputes.disputes_for(baseline, model, names, images, runtime, seed) if asks else {}
        bounds = {name: disputes.counts_of(own) for name, own in found.items()} or None
        drawn = draw_to_compare(baseline, model, names, images, count, runtime, seed, group, bounds, random)
    else:
        drawn = draw_two_parts(model, images, count, runtime, seed, group)

    answered = 0
    page = Page(out, formats.fingerprint(model.net), labels)
    if not len(drawn.images):
        pass
    elif asks:
        drawn, answered = _write_questions(page, images, drawn, found, answers)
    elif labelling is not None and out.suffix.lower() == ARCHIVE:
        labelling.write_archive(out, drawn.images, model.classes)
    elif spelling is None:
        write_table(out, ["item", "sample"], zip(drawn.images.items, map(str, drawn.samples), strict=True))
    else:
        answered = _write_images(page, images, drawn, spelling, answers)
    return {
        "file": str(out) if len(drawn.images) else None,
        "sample": "two-part" if not names else "random" if random else "disagreements",
        "typed": spelling is not None,
        "chosen": len(drawn.images),
        "measuring": sum(sample.kind == MEASURE for sample in drawn.samples) if not names else len(drawn.images),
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
            "A detector's page asks about boxes that an adapter and the base dispute, so give --adapter and an .html. "
            f"For labels to train on, write a {ARCHIVE} and import it into your labelling tool."
        )
    if model.task.codec.form is None and not asks and (_is_page(out) or labels is not None):
        raise InputError(
            f"The labels of {model.task.name} are drawn in a labelling tool, so there is no page and no --labels. "
            "Write a .csv, which lists the images for that tool."
        )
    if _is_page(out) and model.preprocessing is None:
        raise InputError("This model's inputs are not images, so no page can show them. Write a .csv.")
    OUTPUTS[out.suffix.lower()].check(out)


def _write_images(page: Page, images: Images, drawn: Draw, spelling: Spelling, answers: list[Row]) -> int:
    """Write a sheet or a page with a row for each image, and return how many have an answer already."""
    photos, pictures = _read_photos(drawn.images, for_page=_is_page(page.path))
    items = images.items
    find = Finder(items)
    positions = {row.item: found[0] for row in answers if row.item and len(found := find(row.item)) == 1}
    read = {photo.item: photo for photo in photos}
    unread = photo_digests(images, (position for position in positions.values() if items[position] not in read))
    read |= {items[position]: Row(items[position], digest=digest) for position, digest in unread.items()}
    earlier = {name: read[items[position]] for name, position in positions.items()}
    rows = [replace(photo, sample=str(sample)) for photo, sample in zip(photos, drawn.samples, strict=True)]
    rows = with_answers(rows, answers, earlier.get, str(page.earlier))
    if _is_page(page.path):
        write_labelling_page(page, rows, pictures, spelling)
    else:
        write_sheet(page.path, rows)
    return sum(bool(row.label) for row in rows[: len(drawn.images)])


def _write_questions(
    page: Page, images: Images, drawn: Draw, found: Mapping[str, list[Disputes]], answers: list[Row]
) -> tuple[Draw, int]:
    """Write the page of disputed boxes. Return the photos that fit on it, and how many are fully answered."""
    positions = {item: position for position, item in enumerate(images.items)}
    each: list[list[Question]] = []
    for item in drawn.images.items:
        questions = {one.name: one for own in found.values() for one in own[positions[item]].questions}
        if each and sum(map(len, each)) + len(questions) > MAX_COUNT:
            break
        each.append(sorted(questions.values()))
    drawn = drawn._replace(images=drawn.images[: len(each)])
    photos, pictures = _read_photos(drawn.images, for_page=True)
    asked = [[disputes.row_for(photo, one) for one in own] for photo, own in zip(photos, each, strict=True)]
    rows = {row.item: replace(row, sample=str(drawn.samples[0])) for own in asked for row in own}
    filled = with_answers(list(rows.values()), answers, rows.get, str(page.earlier))
    write_labelling_page(page, filled, pictures, Spelling.yes_or_no(), each)
    done = {row.item for row in filled if row.label}
    return drawn, sum(all(row.item in done for row in own) for own in asked)


def _read_photos(images: Images, for_page: bool) -> tuple[list[Row], list[Picture]]:
    """Return each photo's name and digest, and for a page its picture. Only one photo is held at a time."""
    items = images.items
    rows = {}
    pictures = {}
    with progress.bar("Reading photos", len(images)) as advance:
        for position, photo in images.photos():
            rows[position] = Row(items[position], digest=digest_of(photo))
            if for_page:
                pictures[position] = Picture.of(photo.cpu(), len(images))
            advance()
    return [rows[position] for position in sorted(rows)], [pictures[position] for position in sorted(pictures)]
