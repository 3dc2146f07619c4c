"""Running some cells of a study. The choice is no part of its settings, so a later run can add others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from types import ModuleType

from acclimate.studies.analysis import mean_and_spread
from acclimate.studies.config import Config
from acclimate.studies.records import Cell, Grid, Manifest, Record
from acclimate.studies.report import Report, Section, Table
from acclimate.studies.trials import Trials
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


def planned(module: ModuleType, config: Config, grids: Sequence[Grid], seeds: Iterable[int]) -> list[Cell]:
    return [cell for seed in seeds for grid in grids for cell in module.RUNS.cells(config, grid, seed)]


def describe(module: ModuleType, manifest: Manifest, records: Sequence[Record], seeds: Iterable[int]) -> Report:
    """The study's own report of as much as it can judge, then a table of the other cells.

    Trials are judged task by task. A matrix's claims compare its grids, so they wait for the last cell.
    """
    left = set(planned(module, manifest.config, manifest.grids, seeds)) - {record.cell for record in records}
    own: Callable[[Manifest, Sequence[Record]], Report] = module.describe
    if not left:
        return own(manifest, records)
    whole = {r.grid for r in records} - {cell.grid for cell in left} if isinstance(module.RUNS, Trials) else set()
    judged = [record for record in records if record.grid in whole]
    report = own(manifest, judged) if judged else Report(f"Part of the {manifest.study} study", [], [])
    rest = _cells([record for record in records if record.grid not in whole], len(left), module.RUNS.name)
    return replace(report, sections=[*report.sections, rest])


def _cells(records: Sequence[Record], left: int, name_of: Namer) -> Section:
    cells = defaultdict(list)
    for record in records:
        cells[name_of(record.cell)].append(record)
    rows = [
        [name, mean_and_spread(runs), str(len(runs)), f"{runs[0].images:,}"] for name, runs in sorted(cells.items())
    ]
    table = Table("The finished cells.", ["Cell", "Accuracy", "Seeds", "Test images"], rows)
    text = f"Cells left: {left:,}. Run the study without --cells to finish it, for all its figures and claims."
    return Section("Cells", text, tables=[table] if rows else [])
