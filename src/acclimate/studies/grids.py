"""What the papers' studies share: named domains, and grids of cells over them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

from acclimate.studies.base import Study
from acclimate.studies.config import Config, Domain
from acclimate.studies.jobs import Job
from acclimate.studies.records import ELSEWHERE, Cell, Folder, Grid, Manifest, Record
from acclimate.studies.report import Report
from acclimate.studies.workspace import Workspace
from acclimate.support.errors import InputError

Layout = tuple[dict[str, Domain], tuple[Grid, ...]]


@dataclass(frozen=True, kw_only=True)
class GridStudy(Study[Cell, Record]):
    layout: Callable[[Config], Layout]
    record: type[Record] = Record

    @abstractmethod
    def jobs(self, space: Workspace, grid: Grid, seed: int, todo: Sequence[Cell]) -> Iterator[Job[Record]]: ...

    def laid_out(self, manifest: Manifest) -> Manifest:
        _, grids = self.layout(manifest.config)
        return manifest.model_copy(update={"grids": grids, "seconds": 0.0})

    def prepare(
        self, folder: Folder[Record], manifest: Manifest, todo: list[Cell], run: dict[str, Any]
    ) -> Iterable[Job[Record]]:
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
        return chain.from_iterable(self.jobs(space, grids[name], seed, list(cells)) for (seed, name), cells in groups)

    def report(self, manifest: Manifest, records: Sequence[Record], seeds: Iterable[int]) -> Report:
        report = super().report(manifest, records, seeds)
        if manifest.profile != "quick":
            return report
        smoke = "The quick profile trains too briefly to judge a claim. "
        claims = [claim._replace(verdict="inconclusive", evidence=smoke + claim.evidence) for claim in report.claims]
        return replace(report, claims=claims)
