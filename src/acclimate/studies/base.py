"""What every study does: list its cells, run those that its folder lacks, and report."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Generic, TypeVar, cast

from acclimate.studies.analysis import mean_and_spread
from acclimate.studies.config import Profiles
from acclimate.studies.jobs import Job, run_all
from acclimate.studies.records import Cell, Folder, Manifest, R, SiteCell
from acclimate.studies.report import Report, Section, Table, write_report
from acclimate.support import parallel
from acclimate.support.errors import InputError, listing

C = TypeVar("C", bound=Cell | SiteCell)


@dataclass(frozen=True, kw_only=True)
class Study(ABC, Generic[C, R]):
    """A cell is one result that the study plans, and a record is a finished cell.

    `describe` reports on whole grids. `run`, in the methods, holds the device and precision.
    """

    record: type[R]
    profiles: Profiles
    describe: Callable[[Manifest, Sequence[R]], Report]
    compares_grids: ClassVar[bool] = False  # if so, its claims wait for the last cell

    @abstractmethod
    def cells(self, manifest: Manifest, seed: int) -> Iterable[C]: ...

    @abstractmethod
    def name_of(self, cell: C) -> str: ...

    @abstractmethod
    def prepare(self, folder: Folder[R], manifest: Manifest, todo: list[C], run: dict[str, Any]) -> Iterable[Job[R]]:
        """Save the manifest, and list the jobs that give the records of `todo`."""

    def laid_out(self, manifest: Manifest) -> Manifest:
        """The manifest of a new folder."""
        return manifest

    def complete(
        self, folder: Folder[R], asked: Manifest, seeds: range, patterns: Sequence[str], run: dict[str, Any]
    ) -> Report:
        """Patterns are no part of a folder's settings, so a later run can add other cells."""
        stored = folder.resumed(asked)
        manifest = stored or self.laid_out(asked)
        todo = self._left(self._matching(self._planned(manifest, seeds), patterns), folder.records())
        if todo or not stored:  # so a finished study's report can be rebuilt without its data
            run_all(self.prepare(folder, manifest, todo, run), folder)

        manifest = folder.manifest()
        records = folder.records()
        report = self.report(manifest, records, seeds)
        if parallel.rank() == 0:
            write_report(folder.path, manifest, records, report)
        return report

    def report(self, manifest: Manifest, records: Sequence[R], seeds: Iterable[int]) -> Report:
        """The study's own report of as much as it can judge, then a table of the other cells."""
        left = self._left(self._planned(manifest, seeds), records)
        if not left:
            return self.describe(manifest, records)
        waiting = {cell.grid for cell in left}
        if self.compares_grids:
            waiting |= {record.cell.grid for record in records}
        judged = [record for record in records if record.cell.grid not in waiting]
        rest = [record for record in records if record.cell.grid in waiting]
        report = self.describe(manifest, judged) if judged else Report(f"Part of the {manifest.study} study", [], [])
        return replace(report, sections=[*report.sections, self._finished_cells(rest, len(left))])

    def _planned(self, manifest: Manifest, seeds: Iterable[int]) -> list[C]:
        return [cell for seed in seeds for cell in self.cells(manifest, seed)]

    def _left(self, cells: Sequence[C], records: Sequence[R]) -> list[C]:
        done = {record.cell for record in records}
        return [cell for cell in cells if cell not in done]

    def _matching(self, cells: list[C], patterns: Sequence[str]) -> list[C]:
        """In their own order. Without patterns, all of them."""
        if not patterns:
            return cells
        names = {self.name_of(cell) for cell in cells}
        chosen: set[str] = set()
        for pattern in patterns:
            found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
            if not found:
                nearest = get_close_matches(pattern, names, cutoff=0)
                raise InputError(f"No cell matches '{pattern}'. The nearest are: {listing(nearest)}.")
            chosen |= found
        return [cell for cell in cells if self.name_of(cell) in chosen]

    def _finished_cells(self, records: Sequence[R], left: int) -> Section:
        cells = defaultdict(list)
        for record in records:
            cells[self.name_of(cast(C, record.cell))].append(record)
        rows = [
            [name, mean_and_spread(runs), str(len(runs)), f"{runs[0].images:,}"] for name, runs in sorted(cells.items())
        ]
        table = Table("The finished cells.", ["Cell", "Accuracy", "Seeds", self.record.IMAGES], rows)
        text = f"Cells left: {left:,}. Run the study without --cells to finish it, for all its figures and claims."
        return Section("Cells", text, tables=[table] if rows else [])
