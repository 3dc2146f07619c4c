"""The sheet: a row for each image to label, and the answers that it takes over from an earlier one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from datetime import datetime
from pathlib import Path

from acclimate.data.text import read_text, records_in, unescaped, write_table
from acclimate.reports.labelling.spelling import Spelling
from acclimate.support import progress
from acclimate.support.errors import InputError, listing


@dataclass(frozen=True)
class Row:
    item: str
    label: str = ""
    sample: str = ""  # empty for an answer that is kept although its image was not drawn
    digest: str = ""  # of the photo, since a name can pass to another
    answered: str = ""  # when, if it was on the page

    @property
    def time(self) -> int:
        """Milliseconds since 1970, or 0 if unknown."""
        try:
            return round(1000 * datetime.fromisoformat(self.answered).timestamp())
        except ValueError:
            return 0


COLUMNS = [column.name for column in fields(Row)]


def write_sheet(path: Path, rows: Sequence[Row]) -> None:
    """A sheet to fill in has the first three columns. The others say whose and how old an earlier answer is."""
    width = len(COLUMNS) if any(row.label for row in rows) else 3
    write_table(path, COLUMNS[:width], (astuple(row)[:width] for row in rows))


def check_unfilled(path: Path) -> None:
    """Labels are somebody's work, and running the command again must not wipe them."""
    if not path.is_file() or not path.stat().st_size:
        return
    records = records_in(read_text(path, quiet=True), path, {"item", "sample"})
    ours = ("item", "sample", "digest")
    if records is None or any(cell and name not in ours for row in records for name, cell in row):
        raise InputError(f"{path} already holds labels or other data. Write to another file.")


def read_answers(path: Path, spelling: Spelling) -> list[Row]:
    """The rows of a sheet that have a label."""
    records = records_in(read_text(path, quiet=True), path, {"item", "label"})
    if records is None:
        raise InputError(f"{path} is not a sheet from `label`: it needs the columns 'item' and 'label'.")
    if any("confidence" in dict(row) for row in records):
        raise InputError(f"{path} holds a model's predictions. Go on from answers that a person gave.")
    if stray := next((cell for row in records for name, cell in row if cell and not name), None):
        raise InputError(f"{path}: '{stray}' has no heading. If it is a part of a label, put that in quotes.")
    rows = [Row(**{name: cell for name, cell in row if name in COLUMNS}) for row in records]
    rows = [replace(row, item=unescaped(row.item)) for row in rows if row.item or row.digest]
    labels = spelling.respell([row.label for row in rows], str(path))
    return [replace(row, label=label, sample="") for row, label in zip(rows, labels, strict=True) if label]


def with_answers(
    drawn: Sequence[Row], answers: Sequence[Row], identify: Callable[[str], Row | None], where: str
) -> list[Row]:
    """The `drawn` rows with their answers, and after them every other answer.

    `identify` gives the name and digest of the image that a name stands for today. An answer whose name now stands
    for another image is kept under its digest alone, where no reader takes it for a label.
    """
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
        rows.append(replace(row, label=found.label, answered=found.answered) if found else row)
    if answers and not confirmed and not any(row.label for row in rows):
        raise InputError(f"None of the answers in {where} is for one of these images. Is it of another site?")
    _note_strays(named, absent, [answer.item for answer in replaced if answer.item and answer.digest in unnamed], where)
    return [*rows, *named.values(), *unnamed.values()]


def _add(known: dict[str, Row], item: str, answer: Row, where: str) -> None:
    """Answers come oldest first. Of two for one image the later stands, if both say when they were given."""
    earlier = known.get(item, answer)
    if earlier.label != answer.label and not 0 < earlier.time < answer.time:
        raise InputError(f"{where}: '{item}' is labelled both '{earlier.label}' and '{answer.label}'.")
    known[item] = answer


def _note_strays(kept: Mapping[str, Row], absent: list[str], replaced: list[str], where: str) -> None:
    if absent := [item for item in absent if item in kept]:
        progress.note(f"{where} has answers for {listing(absent, 3)}, which the data lacks. Their rows are kept.")
    if replaced:
        progress.note(f"Changed since they were labelled, and so without a label again: {listing(replaced, 3)}.")
