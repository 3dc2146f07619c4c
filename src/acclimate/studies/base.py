"""What every study does: list its cells, run those that its folder lacks, and report."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any, ClassVar

from acclimate.studies.analysis import mean_and_spread
from acclimate.studies.config import Config, Domain, Profiles
from acclimate.studies.jobs import Job, run_all
from acclimate.studies.records import ELSEWHERE, Cell, Folder, Grid, Manifest, Record
from acclimate.studies.report import Report, Section, Table, write_report
from acclimate.studies.workspace import Workspace
from acclimate.support import parallel
from acclimate.support.errors import InputError, listing

Layout = tuple[dict[str, Domain], tuple[Grid, ...]]
SMOKE_TEST = "The quick profile trains too briefly to judge a claim. "


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    """A cell is one result that the study plans, and a record is a finished cell.

    `describe` reports on whole grids. `run`, in the methods, holds the device and precision.
    """

    profiles: Profiles
    layout: Callable[[Config], Layout]
    describe: Callable[[Manifest, Sequence[Record]], Report]
    compares_grids: ClassVar[bool] = False  # if so, its claims wait for the last cell

    @abstractmethod
    def cells(self, manifest: Manifest, seed: int) -> Iterable[Cell]: ...

    @abstractmethod
    def name_of(self, cell: Cell) -> str: ...

    @abstractmethod
    def jobs(self, space: Workspace, grid: Grid, seed: int, todo: Sequence[Cell]) -> Iterator[Job]: ...

    def complete(
        self, folder: Folder, asked: Manifest, seeds: range, patterns: Sequence[str], run: dict[str, Any]
    ) -> Report:
        """Run the missing cells that match `patterns`, and write the report. A later run may add other cells."""
        stored = folder.resumed(asked)
        manifest = stored or asked.model_copy(update={"grids": self.layout(asked.config)[1], "seconds": 0.0})
        todo = self._left(self._matching(self._planned(manifest, seeds), patterns), folder.records())
        if todo or not stored:  # so a finished study's report can be rebuilt without its data
            run_all(self._prepared(folder, manifest, todo, run), folder)

        manifest = folder.manifest()
        records = folder.records()
        report = self.report(manifest, records, seeds)
        if parallel.rank() == 0:
            write_report(folder.path, manifest, records, report)
        return report

    def report(self, manifest: Manifest, records: Sequence[Record], seeds: Iterable[int]) -> Report:
        """The study's own report of as much as it can judge, then a table of the other cells."""
        left = self._left(self._planned(manifest, seeds), records)
        waiting = {cell.grid for cell in left}
        if left and self.compares_grids:
            waiting |= {record.grid for record in records}
        judged = [record for record in records if record.grid not in waiting]
        rest = [record for record in records if record.grid in waiting]
        report = self.describe(manifest, judged) if judged else Report(f"Part of the {manifest.study} study", [], [])
        if manifest.profile == "quick":
            claims = [own._replace(verdict="inconclusive", evidence=SMOKE_TEST + own.evidence) for own in report.claims]
            report = replace(report, claims=claims)
        return replace(report, sections=[*report.sections, self._finished_cells(rest, len(left))]) if left else report

    def _prepared(self, folder: Folder, manifest: Manifest, todo: list[Cell], run: dict[str, Any]) -> Iterator[Job]:
        """Load the data and save the manifest, then list the jobs that give the records of `todo`."""
        domains, _ = self.layout(manifest.config)
        space = Workspace(folder.path, manifest.config, domains, run)
        facts = space.load(manifest.grids[0].source)
        began_with = {name: domain.digest for name, domain in manifest.domains.items()}
        if not began_with:
            folder.save(manifest.model_copy(update={"domains": facts}))
        elif began_with != {name: domain.digest for name, domain in facts.items()}:
            raise InputError(f"The data has changed since the study in {folder.path} began. {ELSEWHERE}")
        grids = {grid.name: grid for grid in manifest.grids}
        groups = groupby(todo, lambda cell: (cell.seed, cell.grid))
        return (job for (seed, name), cells in groups for job in self.jobs(space, grids[name], seed, list(cells)))

    def _planned(self, manifest: Manifest, seeds: Iterable[int]) -> list[Cell]:
        return [cell for seed in seeds for cell in self.cells(manifest, seed)]

    def _left(self, cells: Sequence[Cell], records: Sequence[Record]) -> list[Cell]:
        done = {record.cell for record in records}
        return [cell for cell in cells if cell not in done]

    def _matching(self, cells: list[Cell], patterns: Sequence[str]) -> list[Cell]:
        """Return the cells that match a pattern, in their own order, or all of them if there is no pattern."""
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

    def _finished_cells(self, records: Sequence[Record], left: int) -> Section:
        cells = defaultdict(list)
        for record in records:
            cells[self.name_of(record)].append(record)
        rows = [
            [name, mean_and_spread(runs), str(len(runs)), f"{runs[0].images:,}"] for name, runs in sorted(cells.items())
        ]
        table = Table("The finished cells.", ["Cell", "Accuracy", "Seeds", "Test images"], rows)
        text = f"Cells left: {left:,}. Run the study without --cells to finish it, for all its figures and claims."
        return Section("Cells", text, tables=[table] if rows else [])
