"""The sheet: a row for each image to label, and the answers that it takes over from an earlier one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from datetime import datetime
from pathlib import Path

from acclimate.data.text import read_text, rows_of, separator_of, write_table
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
    write_table(path, COLUMNS, map(astuple, rows))


def check_unfilled(path: Path) -> None:
    """Labels are somebody's work, and running the command again must not wipe them."""
    if not path.is_file() or not path.stat().st_size:
        return
    lines = _lines(path)
    header = lines[0] if lines else ["item"]
    ours = [name in ("item", "sample", "digest") for name in header]
    filled = any(cell and ours[column : column + 1] != [True] for line in lines[1:] for column, cell in enumerate(line))
    if filled or (lines and "sample" not in header):
        raise InputError(f"{path} already holds labels or other data. Write to another file.")


def _lines(path: Path) -> list[list[str]]:
    text = read_text(path)
    return [cells for _, cells in rows_of(text, separator_of(text), path) if any(cells)]


def read_answers(path: Path, spelling: Spelling) -> list[Row]:
    """The rows of a sheet that have a label."""
    lines = _lines(path)
    folded = [[cell.casefold() for cell in line] for line in lines]
    header = next((line for line in folded if {"item", "label"} <= set(line)), None)
    if header is None:
        raise InputError(f"{path} is not a sheet from `label`: it needs the columns 'item' and 'label'.")
    if "confidence" in header:
        raise InputError(f"{path} holds a model's predictions. Go on from answers that a person gave.")
    below = [lines[line] for line in range(folded.index(header), len(lines)) if folded[line] != header]
    if wide := next((line for line in below if any(line[len(header) :])), None):
        raise InputError(f"{path}: the row of '{wide[0]}' has more cells than the header. Put its label in quotes.")
    records = [dict(zip(header, line, strict=False)) for line in below]
    rows = [Row(**{name: record.get(name, "") for name in COLUMNS}) for record in records]
    rows = [row for row in rows if row.item or row.digest]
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
