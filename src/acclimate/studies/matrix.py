"""The jobs of a grid: train a backbone, fit each domain's adapter, and score every adapter on every domain."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from acclimate.api.adapting import adapt
from acclimate.api.inspecting import angles_between
from acclimate.api.scoring import evaluate
from acclimate.api.training import train, untrained
from acclimate.engine.loop import fit
from acclimate.engine.settings import Settings
from acclimate.model import Adaptable
from acclimate.model.opening import load
from acclimate.objectives import Supervised
from acclimate.studies.config import Config
from acclimate.studies.jobs import ADAPTER, FORWARD, FULL, Job
from acclimate.studies.records import REFERENCE, Cell, Grid, Record
from acclimate.studies.workspace import Workspace
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

SUPERVISED, LAST_LAYER, FINE_TUNE = "supervised", "last-layer", "fine-tune"
# The paper's code normalised test batches of this size by their own statistics.
BATCH_STATISTICS_SIZE = 128


@dataclass(frozen=True)
class Matrix:
    statistics: tuple[str, ...]

    def cells(self, config: Config, grid: Grid, seed: int) -> list[Cell]:
        if config.tasks or config.methods or config.backbones or config.repeated:
            raise InputError("tasks, methods, backbones and repeated belong to the unsupervised and transfer studies.")
        cell = partial(Cell, grid.name, grid.source, seed=seed)
        others = [name for name in grid.domains if name != grid.source]
        if grid.name == REFERENCE:
            return [cell(name, name, SUPERVISED, "stored") for name in others]
        matrix = [cell(i, j, SUPERVISED, kind) for i in grid.domains for j in grid.domains for kind in self.statistics]
        tuned = [cell(i, i, method, "stored") for i in others for method in (LAST_LAYER, FINE_TUNE)]
        return matrix + tuned * config.compare

    def name(self, cell: Cell) -> str:
        unusual = [part for part in (cell.method, cell.statistics) if part not in (SUPERVISED, "stored")]
        return "/".join([cell.grid, cell.adapted, cell.tested, *unusual])

    def jobs(self, space: Workspace, grid: Grid, seed: int, todo: Sequence[Cell], planned: set[Path]) -> Iterator[Job]:
        return GridRun(space, grid, seed).jobs(todo, planned)


@dataclass(frozen=True)
class GridRun:
    space: Workspace
    grid: Grid
    seed: int

    def jobs(self, todo: Sequence[Cell], planned: set[Path]) -> Iterator[Job]:
        """`planned` gathers the files that earlier jobs will write: grids share backbones and adapters."""
        if not todo:
            return
        config, source = self.space.config, self.grid.source
        training, tuning = _images_seen(config.train), _images_seen(config.adapt)

        def missing(file: Path) -> bool:
            new = not file.exists() and file not in planned
            planned.add(file)
            return new

        def job(title: str, work: dict[str, int], action: Callable[[], None], stage: int) -> Job:
            def run() -> Iterator[Record]:
                action()
                yield from ()

            return Job(title, Counter(work), run, self.space, stage)

        if missing(self._file()):
            work = {FULL: training, ADAPTER: training * len(self._targets) * config.joint}
            yield job(f"train on {source}", work, self._train_jointly if config.joint else self._train, 0)
        needed = _domains_of([cell for cell in todo if cell.method == SUPERVISED])
        for name in self._targets:
            if name in needed and not config.joint and missing(self._file(name)):
                yield job(f"adapt {source} to {name}", {ADAPTER: tuning, FORWARD: 4000}, partial(self._adapt, name), 1)
        for name in self.grid.domains:
            if row := [cell for cell in todo if cell.adapted == name and cell.method == SUPERVISED]:
                tests = sum(len(self.space.test[cell.tested]) for cell in row)
                yield Job(
                    f"score {source} adapted to {name}",
                    Counter({FORWARD: tests}),
                    partial(self._score, row),
                    self.space,
                    2,
                )
        for cell in todo:
            if cell.method != SUPERVISED:
                counted = Counter({FULL if cell.method == FINE_TUNE else FORWARD: tuning})
                counted[FORWARD] += len(self.space.test[cell.tested])
                yield Job(
                    f"{cell.method} {source} to {cell.adapted}", counted, partial(self._tune, cell), self.space, 1
                )

    @property
    def _targets(self) -> list[str]:
        return [name for name in self.grid.domains if name != self.grid.source]

    def _file(self, *target: str) -> Path:
        # A joint run makes a grid's backbone and adapters together, so grids cannot share them.
        owner = [self.grid.name] if self.space.config.joint else []
        return self.space.file(self.seed, *owner, self.grid.source, *(f"to {name}" for name in target))

    def _open(self) -> Adaptable:
        return load(self._file(), self.space.scratch_model().net)

    def _train(self) -> None:
        options = self.space.options(self.space.config.train, self.seed, self._file())
        train(self.space.train[self.grid.source], self.space.net, **options).save(self._file())

    def _train_jointly(self) -> None:
        """The paper's Eq. 1, with plain cross-entropy and nothing held out."""
        model, images = untrained(self.space.train[self.grid.source], self.space.net, self.seed)
        data = {SOURCE: images}
        for number, name in enumerate(self._targets):
            model.add(str(number))
            data[str(number)] = self.space.train[name]
        options = self.space.options(self.space.config.train, self.seed, self._file())
        fit(model, data, [Supervised(domain) for domain in data], backbone="source", **options)
        for number, name in enumerate(self._targets):
            model.save_adapter(str(number), self._file(name))
        model.save(self._file())  # last, as its presence marks the run finished

    def _adapt(self, name: str) -> None:
        model, file = self._open(), self._file(name)
        adapt(
            model,
            self.space.train[name],
            "target",
            **self.space.options(self.space.config.adapt, self.seed, file),
        )
        model.save_adapter("target", file)

    def _score(self, row: Sequence[Cell]) -> Iterator[Record]:
        model = self._open()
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
            i, j = names.index(cell.adapted), names.index(cell.tested)
            size = sum(tensor.numel() for tensor in adapters[i].values())
            yield self._record(cell, model, str(i), size, {part: matrix[i][j] for part, matrix in angles.items()})

    def _tune(self, cell: Cell) -> Iterator[Record]:
        base, head_only = self._open(), cell.method == LAST_LAYER
        options = self.space.options(self.space.config.adapt, self.seed, self._file(cell.adapted, cell.method))
        model = train(self.space.train[cell.adapted], base, head_only=head_only, **options)
        changed = model.net.get_submodule(model.probe.head or "") if head_only else model.net
        size = sum(tensor.numel() for tensor in changed.state_dict().values() if tensor.is_floating_point())
        yield self._record(cell, model, SOURCE, size, {})

    def _record(self, cell: Cell, model: Adaptable, domain: str, size: int, angles: dict[str, Any]) -> Record:
        options: dict[str, Any] = {"statistics": cell.statistics, **self.space.run}
        if cell.statistics == "batch":
            options["batch_size"] = BATCH_STATISTICS_SIZE
        # The default seed fixes the test noise once for all runs.
        score = evaluate(model, self.space.test[cell.tested], domain, **options)
        return Record(**cell._asdict(), accuracy=score.accuracy, images=score.images, parameters=size, angles=angles)


def _domains_of(cells: Sequence[Cell]) -> list[str]:
    """A cell needs the adapter of the tested domain too, for the angle between the two."""
    return list(dict.fromkeys(name for cell in cells for name in (cell.adapted, cell.tested)))


def _images_seen(table: dict[str, Any]) -> int:
    settings = Settings.parse(table, "Settings")
    return settings.steps * settings.batch_size
