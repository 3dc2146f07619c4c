"""The jobs of a grid: train a backbone, fit each domain's adapter, and score every adapter on every domain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from acclimate.api.adapting import adapt
from acclimate.api.inspecting import angles_between
from acclimate.api.training import train
from acclimate.api.untrained import untrained
from acclimate.engine.loop import fit
from acclimate.objectives import Supervised
from acclimate.studies.base import Study
from acclimate.studies.jobs import Job
from acclimate.studies.records import FINE_TUNE, LAST_LAYER, REFERENCE, SUPERVISED, Cell, Grid, Manifest, Record
from acclimate.studies.workspace import ADAPTER, FORWARD, FULL, Workspace, images_seen
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

OVERHEAD_IMAGES = 4000  # that `adapt` passes forward, for statistics and its summary


@dataclass(frozen=True, kw_only=True)
class MatrixStudy(Study):
    statistics: tuple[str, ...] = ("stored",)
    compares_grids = True

    def cells(self, manifest: Manifest, seed: int) -> Iterator[Cell]:
        config = manifest.config
        if config.tasks or config.methods or config.backbones or config.repeated:
            raise InputError("tasks, methods, backbones and repeated belong to the unsupervised and transfer studies.")
        for grid in manifest.grids:
            cell = partial(Cell, grid=grid.name, source=grid.source, seed=seed, method=SUPERVISED)
            if grid.name == REFERENCE:
                yield from (cell(adapted=name, tested=name) for name in grid.targets)
                continue
            for adapted, tested, statistics in product(grid.domains, grid.domains, self.statistics):
                yield cell(adapted=adapted, tested=tested, statistics=statistics)
            if config.compare:
                for name, method in product(grid.targets, (LAST_LAYER, FINE_TUNE)):
                    yield cell(adapted=name, tested=name, method=method)

    def name_of(self, cell: Cell) -> str:
        unusual = [part for part in (cell.method, cell.statistics) if part not in (SUPERVISED, "stored")]
        return "/".join([cell.grid, cell.adapted, cell.tested, *unusual])

    def jobs(self, space: Workspace, grid: Grid, seed: int, todo: Sequence[Cell]) -> Iterator[Job]:
        return GridRun(space, grid, seed).jobs(todo)


@dataclass(frozen=True)
class GridRun:
    space: Workspace
    grid: Grid
    seed: int

    def jobs(self, todo: Sequence[Cell]) -> Iterator[Job]:
        config = self.space.config
        unit = self.space.pass_seconds
        source = self.grid.source
        tuning = images_seen(config.adapt)
        scored = [cell for cell in todo if cell.method == SUPERVISED]

        if config.joint:
            seconds = unit * images_seen(config.train) * (FULL + ADAPTER * len(self.grid.targets))
            yield Job(f"train on {source}", self._train_jointly, seconds, file=self._file())
        else:
            yield self.space.source_job(source, config.train, self.seed, self._file())
            seconds = unit * (tuning * ADAPTER + OVERHEAD_IMAGES)
            for name in self.grid.targets:
                if name in _domains_of(scored):
                    yield Job(f"adapt {source} to {name}", partial(self._adapt, name), seconds, 1, self._file(name))
        for name in self.grid.domains:
            if row := [cell for cell in scored if cell.adapted == name]:
                seconds = unit * sum(len(self.space.test[cell.tested]) for cell in row)
                yield Job(f"score {source} adapted to {name}", partial(self._score, row), seconds, 2)
        for cell in todo:
            if cell.method != SUPERVISED:
                seconds = unit * tuning * (FULL if cell.method == FINE_TUNE else FORWARD)
                seconds += unit * len(self.space.test[cell.tested])
                yield Job(f"{cell.method} {source} to {cell.adapted}", partial(self._tune, cell), seconds, 1)

    def _file(self, *target: str) -> Path:
        # A joint run makes a grid's backbone and adapters together, so grids cannot share them.
        owner = [self.grid.name] if self.space.config.joint else []
        return self.space.file(self.seed, *owner, self.grid.source, *(f"to {name}" for name in target))

    def _train_jointly(self) -> None:
        """Train the backbone and all adapters together: the paper's Eq. 1, with plain cross-entropy and no hold-out."""
        model, images = untrained(self.space.train[self.grid.source], self.space.net, self.seed)
        data = {SOURCE: images}
        for number, name in enumerate(self.grid.targets):
            model.add(str(number))
            data[str(number)] = self.space.train[name]
        options = self.space.options(self.space.config.train, self.seed, self._file())
        fit(model, data, [Supervised(domain) for domain in data], backbone="source", **options)
        for number, name in enumerate(self.grid.targets):
            model.save_adapter(str(number), self._file(name))
        model.save(self._file())  # last, as its presence marks the run finished

    def _adapt(self, name: str) -> None:
        model = self.space.open(self._file())
        file = self._file(name)
        options = {"method": "supervised", **self.space.options(self.space.config.adapt, self.seed, file)}
        adapt(model, self.space.train[name], "target", **options)
        model.save_adapter("target", file)

    def _score(self, row: Sequence[Cell]) -> Iterator[Record]:
        model = self.space.open(self._file())
        # Domains go by position here, since users' names may be ones that a model reserves.
        names = _domains_of(row)
        for number, name in enumerate(names):
            if name == self.grid.source:
                model.add(str(number))
            else:
                model.load_adapter(self._file(name), str(number))
        adapters = [model.domain(domain).tensors() for domain in model.domains[1:]]
        angles = angles_between(adapters)
        for cell in row:
            i = names.index(cell.adapted)
            j = names.index(cell.tested)
            size = sum(tensor.numel() for tensor in adapters[i].values())
            between = {part: matrix[i][j] for part, matrix in angles.items()}
            yield self.space.score(cell, model, str(i), parameters=size, angles=between)

    def _tune(self, cell: Cell) -> Iterator[Record]:
        base = self.space.open(self._file())
        head_only = cell.method == LAST_LAYER
        options = self.space.options(self.space.config.adapt, self.seed, self._file(cell.adapted, cell.method))
        model = train(self.space.train[cell.adapted], base, head_only=head_only, **options)
        changed = model.net.get_submodule(model.backbone.head or "") if head_only else model.net
        size = sum(tensor.numel() for tensor in changed.state_dict().values() if tensor.is_floating_point())
        yield self.space.score(cell, model, SOURCE, parameters=size)


def _domains_of(cells: Sequence[Cell]) -> list[str]:
    """Return the cells' adapted and tested domains. Both adapters are needed, for the angle between them."""
    return list(dict.fromkeys(name for cell in cells for name in (cell.adapted, cell.tested)))
