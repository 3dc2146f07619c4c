"""The sheet: a row for each image to label, and the answers that it takes over from an earlier one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

from acclimate.data.sheets import COLUMNS, DISAGREEMENTS, MEASURE, TRAIN, Row, read_sheet
from acclimate.data.text import read_text, records_in, write_table
from acclimate.reports.labelling.spelling import Spelling
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.support.outputs import Output


def write_sheet(path: Path, rows: Sequence[Row]) -> None:
    """Write the sheet: three columns if it is blank, or also each answer's image digest and time if it is not."""
    if any(row.label for row in rows):
        write_table(path, COLUMNS, (astuple(row)[: len(COLUMNS)] for row in rows))
    else:
        write_table(path, COLUMNS[:3], ([row.item, "", f"{row.sample} {row.digest}"] for row in rows))


def _is_blank(path: Path) -> bool:
    records = records_in(read_text(path, quiet=True), path, {"item", "sample"})
    ours = ("item", "sample", "digest")
    return records is not None and not any(cell and name not in ours for row in records for name, cell in row)


BLANK_SHEET = Output("already holds labels or other data", _is_blank)


def read_answers(path: Path, spelling: Spelling) -> list[Row]:
    """Return the rows of a sheet, with each label in the sheet's own spelling."""
    rows = read_sheet(path)
    if rows is None:
        raise InputError(f"{path} is not a sheet from `label`: it needs the columns 'item' and 'label'.")
    if any(row.predicted for row in rows):
        raise InputError(f"{path} holds a model's predictions. Go on from answers that a person gave.")
    if stray := next((row.stray for row in rows if row.stray), None):
        raise InputError(f"{path}: '{stray}' has no heading. If it is a part of a label, put that in quotes.")
    labels = spelling.respell([row.label for row in rows], str(path))
    return [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]


def with_answers(
    drawn: Sequence[Row], answers: Sequence[Row], identify: Callable[[str], Row | None], where: str
) -> list[Row]:
    """Return the `drawn` rows with their earlier answers filled in, followed by every other answer.

    `identify` gives the name and digest of the image that a name stands for today. An answer whose name now stands
    for another image is kept under its digest alone, where no reader takes it for a label.
    """
    cleared = {row.digest: row.answered for row in answers if not row.label}  # so that the page forgets them too
    two_parts = any(row.part == MEASURE for row in answers)
    answers = [row for row in answers if row.label]
    named: dict[str, Row] = {}
    unnamed: dict[str, Row] = {}
    confirmed, absent, replaced = set(), [], []
    for answer in sorted(answers, key=lambda answer: answer.time):
        image = identify(answer.item) if answer.item else None
        if image and answer.digest in ("", image.digest):
            _add(named, image.item, replace(answer, item=image.item, digest=image.digest), where)
            confirmed.add(image.item)
        elif answer.item and not image:
            _add(named, answer.item, answer, where)
            absent.append(answer.item)
        else:
            unnamed[answer.digest] = replace(answer, item="")
            replaced.append(answer)

    moved = {named[item].digest: item for item in absent}
    rows = []
    for row in drawn:
        found = named.pop(row.item, None) or unnamed.pop(row.digest, None) or named.pop(moved.get(row.digest, ""), None)
        if found and found.part == MEASURE and row.part == DISAGREEMENTS:
            row = replace(row, sample=found.sample)
        answered = found.answered if found else cleared.get(row.digest, "")
        rows.append(replace(row, label=found.label if found else "", answered=answered))
    if answers and not confirmed and not any(row.label for row in rows):
        raise InputError(f"None of the answers in {where} is for one of these images. Is it of another site?")
    _note_strays(named, absent, [answer.item for answer in replaced if answer.item and answer.digest in unnamed], where)
    others = [*named.values(), *unnamed.values()]
    return rows + [row if two_parts and row.part in (TRAIN, MEASURE) else replace(row, sample="") for row in others]


def _add(known: dict[str, Row], item: str, answer: Row, where: str) -> None:
    """Record an answer, oldest first. Of two that conflict the later wins; without timestamps, that is an error."""
    earlier = known.get(item, answer)
    if earlier.label != answer.label and not 0 < earlier.time < answer.time:
        raise InputError(f"{where}: '{item}' is labelled both '{earlier.label}' and '{answer.label}'.")
    known[item] = answer


def _note_strays(kept: Mapping[str, Row], absent: list[str], replaced: list[str], where: str) -> None:
    if absent := [item for item in absent if item in kept]:
        progress.note(f"{where} has answers for {listing(absent, 3)}, which the data lacks. Their rows are kept.")
    if replaced:
        progress.note(f"Changed since they were labelled, and so without a label again: {listing(replaced, 3)}.")
