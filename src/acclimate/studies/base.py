"""What every study does: list its cells, run those that its folder lacks, and report."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby
from typing import Any, ClassVar

from acclimate.studies.analysis import Runs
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
        manifest = stored or asked.model_copy(update={"grids": self.layout(asked.config)[1]})
        todo = self._missing(manifest, seeds, folder.records(), patterns)
        if todo or not stored:  # so a finished study's report can be rebuilt without its data
            run_all(self._list_jobs(folder, manifest, todo, run), folder)

        manifest = folder.manifest()
        records = folder.records()
        report = self.report(manifest, records, seeds)
        if parallel.rank() == 0:
            write_report(folder.path, manifest, records, report)
        return report

    def report(self, manifest: Manifest, records: Sequence[Record], seeds: Iterable[int]) -> Report:
        """The study's own report of as much as it can judge, then a table of the other cells."""
        left = self._missing(manifest, seeds, records)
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

    def _list_jobs(self, folder: Folder, manifest: Manifest, todo: list[Cell], run: dict[str, Any]) -> Iterator[Job]:
        """Load the data and save the manifest, then list the jobs that give the records of `todo`."""
        config = manifest.config
        domains, _ = self.layout(config)
        first = manifest.grids[0].source

        @cache
        def workspace(net: str) -> Workspace:
            return Workspace(folder.path, config.model_copy(update={"net": net}), domains, first, run)

        summaries = {name: workspace(config.net).summary(name) for name in domains}
        began_with = {name: domain.digest for name, domain in manifest.domains.items()}
        if not began_with:
            folder.save(manifest.model_copy(update={"domains": summaries}))
        elif began_with != {name: domain.digest for name, domain in summaries.items()}:
            raise InputError(f"The data has changed since the study in {folder.path} began. {ELSEWHERE}")
        grids = {grid.name: grid for grid in manifest.grids}
        groups = groupby(todo, lambda cell: (cell.seed, grids[cell.grid]))
        return (
            job
            for (seed, grid), cells in groups
            for job in self.jobs(workspace(grid.net or config.net), grid, seed, list(cells))
        )

    def _missing(
        self, manifest: Manifest, seeds: Iterable[int], records: Sequence[Record], patterns: Sequence[str] = ()
    ) -> list[Cell]:
        """Return the planned cells that have no record, in order. If there are `patterns`, they must match one."""
        cells = [cell for seed in seeds for cell in self.cells(manifest, seed)]
        names = {self.name_of(cell) for cell in cells}
        chosen = set() if patterns else names
        for pattern in patterns:
            found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
            if not found:
                nearest = get_close_matches(pattern, names, cutoff=0)
                raise InputError(f"No cell matches '{pattern}'. The nearest are: {listing(nearest)}.")
            chosen |= found
        done = {record.cell for record in records}
        return [cell for cell in cells if self.name_of(cell) in chosen and cell not in done]

    def _finished_cells(self, records: Sequence[Record], left: int) -> Section:
        cells: dict[str, Runs] = defaultdict(Runs)
        for record in records:
            cells[self.name_of(record)].append(record)
        rows = [[name, runs.text, str(len(runs)), f"{runs[0].images:,}"] for name, runs in sorted(cells.items())]
        table = Table("The finished cells.", ["Cell", "Accuracy", "Seeds", "Test images"], rows)
        text = f"Cells left: {left:,}. Run the study without --cells to finish it, for all its figures and claims."
        return Section("Cells", text, tables=[table] if rows else [])
