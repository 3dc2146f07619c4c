"""Running some cells of a study. The choice is no part of its settings, so a later run can add others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from acclimate.studies.analysis import mean_and_spread
from acclimate.studies.records import Cell, Record
from acclimate.studies.report import Report, Section, Table
from acclimate.support.errors import InputError, listing

Namer = Callable[[Cell], str]


def matching(cells: Sequence[Cell], patterns: Sequence[str], name_of: Namer) -> list[Cell]:
    """In their own order. Without patterns, all of them."""
    if not patterns:
        return list(cells)
    names, chosen = {cell: name_of(cell) for cell in cells}, set[Cell]()
    for pattern in patterns:
        found = {cell for cell, name in names.items() if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            nearest = get_close_matches(pattern, set(names.values()), cutoff=0)
            raise InputError(f"No cell matches '{pattern}'. The nearest are: {listing(nearest)}.")
        chosen |= found
    return [cell for cell in cells if cell in chosen]


def describe(study: str, records: Sequence[Record], left: int, name_of: Namer) -> Report:
    """The claims and figures need whole grids, so until then the report is one table."""
    cells = defaultdict(list)
    for record in records:
        cells[name_of(record.cell)].append(record)
    rows = [
        [name, mean_and_spread(runs), str(len(runs)), f"{runs[0].images:,}"] for name, runs in sorted(cells.items())
    ]
    table = Table("The finished cells.", ["Cell", "Accuracy", "Seeds", "Test images"], rows)
    text = f"{left:,} cells are left. Run the study without --cells to finish them, for its figures and claims."
    return Report(f"Part of the {study} study", [], [Section("Cells", text, tables=[table])])
