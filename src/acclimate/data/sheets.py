"""The sheets that `label` and `predict` write. Every command reads them here, and checks each label's digest."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acclimate.data.images import Images, Sample
from acclimate.data.lists import Finder
from acclimate.data.readers.arrays import is_label_array
from acclimate.data.text import read_text, records_in, unescaped
from acclimate.support import progress
from acclimate.support.errors import InputError, listing

TRAIN, MEASURE, DISAGREEMENTS = "train", "measure", "disagreements"
DRAW = re.compile(r"\b(disagreements|varied|train|measure) seed (\d+)((?: of-[0-9a-f]{8})*)", re.IGNORECASE)
DIGEST = re.compile(r"\bpx[0-9a-f]{16}\b")
PREDICTED = {"domain", "confidence"}  # the columns that `predict` writes beside "item" and "label"
NO = {"", "no", "n", "false", "0", "-", "?", "na", "n/a", "nan"}
HOW_TO_CONFIRM = (
    "Add a column 'confirmed' with yes in each row that you have checked, or save each checked file again from your "
    "labelling tool."
)


@dataclass(frozen=True)
class Row:
    item: str
    label: str = ""
    sample: str = ""  # how the image was drawn
    digest: str = ""  # of the photo, since a file name may be reused for another
    answered: str = ""  # the time of the answer, if it was given on the labelling page
    predicted: bool = False  # whether `predict` wrote the row
    confirmed: bool = False
    stray: str = ""  # a cell that has no heading

    @property
    def time(self) -> int:
        """Milliseconds since 1970, or 0 if unknown."""
        try:
            return round(1000 * datetime.fromisoformat(self.answered).timestamp())
        except ValueError:
            return 0

    @property
    def part(self) -> str:
        return self.sample.partition(" ")[0]


COLUMNS = [column.name for column in fields(Row)][:5]


def digest_of(content: Tensor | str) -> str:
    """Return a digest of a photo or a text. Its letters keep a spreadsheet from taking it for a number."""
    if isinstance(content, str):
        data: Any = content.encode(errors="replace")
    else:
        data = torch.atleast_1d(content.cpu()).movedim(0, -1).contiguous().flatten().view(torch.uint8).numpy().data
    return f"px{hashlib.sha256(data).hexdigest()[:16]}"


def read_sheet(path: Path | None) -> list[Row] | None:
    """Return the rows, or None unless the file is a table with the columns "item" and "label"."""
    if path is None or is_label_array(path):
        return None
    text = read_text(path, quiet=True)
    records = records_in(text, path, {"item", "label"}) if "item" in text.casefold() else None
    if records is None and DRAW.search(text):
        records = records_in(text, path, {"sample", "label"})
    if records is None:
        return None
    rows = []
    for record in records:
        cells = dict(record)
        draw = DRAW.search(cells.get("sample", ""))
        # A blank sheet has no "digest" column, and holds the digest at the end of the "sample" cell.
        digest = DIGEST.search(f"{cells.get('digest', '')} {cells.get('sample', '')}".lower())
        row = Row(
            item=unescaped(cells.get("item", record[0][1])),  # its heading may have been renamed
            label=cells["label"],
            sample=draw[0].lower() if draw else "",
            digest=digest[0] if digest else "",
            answered=cells.get("answered", ""),
            predicted=cells.keys() >= PREDICTED and bool(cells["domain"]),
            confirmed=cells.get("confirmed", "").casefold() not in NO,
            stray=next((cell for heading, cell in record if cell and not heading), ""),
        )
        rows += [row] if row.item or row.digest else []
    return rows


def sample_in(rows: Sequence[Row]) -> Sample:
    """Return how the rows were sampled. Among draws, disagreements win, then "measure", then that with most rows."""
    draws = Counter(match.groups() for row in rows if (match := DRAW.match(row.sample)))
    if not draws:
        return Sample()
    kind, seed, adapters = max(draws, key=lambda draw: (draw[0] == DISAGREEMENTS, draw[0] == MEASURE, draws[draw]))
    kind = {DISAGREEMENTS: DISAGREEMENTS, MEASURE: "two-part"}.get(kind, "varied")
    return Sample(kind, int(seed), tuple(adapters.replace("of-", "").split()))


def photo_digests(images: Images, positions: Iterable[int]) -> dict[int, str]:
    """Return the digest of the photo at each of these positions."""
    wanted = list(set(positions))
    digests = {}
    with progress.bar("Checking the labelled photos", len(wanted)) as advance:
        for number, photo in images[torch.tensor(wanted, dtype=torch.long)].photos():
            digests[wanted[number]] = digest_of(photo)
            advance()
    return digests


def outdated(found: Mapping[Row, str], where: Path) -> list[Row]:
    """Return the rows whose digest is not the one `found` from today's pixels. Refuse a sheet that fits no photo."""
    changed = [row for row, digest in found.items() if digest != row.digest]
    if changed and len(changed) == len(found):
        raise InputError(
            f"{where} has labels for other photos with the same names, such as {changed[0].item}. Is it of another "
            "site or day? Give the folder and the reading options that `label` was given."
        )
    if changed:
        names = listing((row.item for row in changed), 3)
        progress.note(f"Note: {len(changed):,} labels are ignored, as their photos have changed since: {names}.")
    return changed


def apply_sheet(images: Images, rows: Sequence[Row]) -> Images:
    """Return the images with what their sheet says of each label, and without the labels of changed photos."""
    assert images.label_file is not None
    items = images.items
    find = Finder(items)
    positions = {row: found[0] for row in rows if row.item and len(found := find(row.item)) == 1}
    answered = {row: position for row, position in positions.items() if row.label and row.digest}
    digests = photo_digests(images, answered.values())
    changed = outdated({row: digests[position] for row, position in answered.items()}, images.label_file)
    labels = images.labels.clone()
    labels[[positions[row] for row in changed]] = images.blank
    measured = (MEASURE, DISAGREEMENTS) if any(row.part == MEASURE for row in rows) else ()
    return replace(
        images,
        labels=labels,
        drawn=sample_in(rows),
        measuring=frozenset(items[position] for row, position in positions.items() if row.part in measured),
        predicted=frozenset(items[position] for row, position in positions.items() if row.predicted),
        confirmed=frozenset(items[position] for row, position in positions.items() if row.confirmed),
    )
