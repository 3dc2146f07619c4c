"""Studies in which every cell is one call of `adapt`, starting from a source that they all share."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.manifold import TSNE

from acclimate.api.adapting import adapt, adapter_for
from acclimate.api.scoring import evaluate
from acclimate.api.training import STEPS, train
from acclimate.engine.inference import outputs
from acclimate.engine.loop import LOG_EVERY
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import BackboneMode
from acclimate.methods import METHODS
from acclimate.methods.base import Recipe
from acclimate.model import Adaptable
from acclimate.model.opening import load
from acclimate.studies.config import Config
from acclimate.studies.jobs import ADAPTER, FORWARD, FULL, Job
from acclimate.studies.records import Cell, Grid, Record
from acclimate.studies.workspace import Workspace
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, TrainingError, listing

SOURCE_ONLY = "source-only"
TARGET = "target"
CURVE_POINTS, CURVE_IMAGES = 10, 512
PLOTTED = 300  # images of each domain in a feature plot
# The cost of a step, in training passes over one batch. Other solvers take two.
PASSES = {"supervised": 1, "self-ensembling": 2.4, "vada": 5.3, "dirt-t": 4.2}


@dataclass(frozen=True)
class Trial:
    """`variant` names the adapter's `options`. `settings` lie between the method's and the study's."""

    method: str
    backbone: BackboneMode = "frozen"
    kind: str = "norm"
    variant: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def cell(self, grid: Grid, seed: int) -> Cell:
        target = grid.domains[-1]
        adapted = grid.source if self.method == SOURCE_ONLY else target
        rest = (self.backbone, self.kind, self.variant)
        return Cell(grid.name, grid.source, adapted, target, self.method, "stored", seed, *rest)


@dataclass(frozen=True)
class Trials:
    """`of` lists a grid's trials. `training` has the settings of each net's source, where not the defaults."""

    of: Callable[[Grid], list[Trial]]
    training: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def cells(self, config: Config, grid: Grid, seed: int) -> list[Cell]:
        if seed and config.repeated and grid.name not in config.repeated:
            return []
        chosen = [t for t in self.of(grid) if t.method in (SOURCE_ONLY, *(config.methods or METHODS))]
        chosen = [t for t in chosen if t.method == SOURCE_ONLY or t.backbone in (config.backbones or [t.backbone])]
        return [trial.cell(grid, seed) for trial in chosen]

    def name(self, cell: Cell) -> str:
        how = () if cell.method == SOURCE_ONLY else (cell.backbone, cell.kind, cell.variant)
        return "/".join(filter(None, (cell.grid, cell.method, *how)))

    def jobs(self, space: Workspace, grid: Grid, seed: int, todo: Sequence[Cell], planned: set[Path]) -> Iterator[Job]:
        space = space.with_net(grid.net)
        source = space.file(0, space.config.net, grid.source)
        table = {**self.training.get(space.config.net, {}), **space.config.train}

        def train_source() -> Iterator[Record]:
            train(space.train[grid.source], space.net, **space.options(table, 0, source)).save(source)
            yield from ()

        if todo and not source.exists() and source not in planned:
            planned.add(source)
            work = Counter({FULL: table.get("steps", STEPS) * table.get("batch_size", 64)})
            yield Job(f"train {space.config.net} on {grid.source}", work, train_source, space, 0)
        for trial in self.of(grid):
            if trial.cell(grid, seed) in todo:
                title = f"{grid.name}: {trial.method}, {trial.backbone}, {trial.kind} {trial.variant}".strip()
                yield Job(title, _work(space, grid, trial), partial(_run, space, grid, trial, seed, source), space, 1)


def selected(config: Config, grids: Sequence[Grid]) -> tuple[Grid, ...]:
    names = [grid.name for grid in grids]
    for wanted, known in ((config.tasks, names), (config.methods, list(METHODS))):
        if unknown := [name for name in wanted if name not in known]:
            raise InputError(f"The study has no '{unknown[0]}'. Choose among: {listing(known, most=20)}.")
    return tuple(grid for grid in grids if grid.name in (config.tasks or names))


def _settings(space: Workspace, trial: Trial) -> dict[str, Any]:
    recipe = METHODS[trial.method].run
    usual = {"steps": recipe.steps, **recipe.settings} if isinstance(recipe, Recipe) else {"steps": 0}
    return {"batch_size": 64, **usual, **trial.settings, **space.config.adapt}


def _work(space: Workspace, grid: Grid, trial: Trial) -> Counter[str]:
    work = Counter({FORWARD: len(space.test[grid.domains[-1]])})
    if trial.method != SOURCE_ONLY:
        settings = _settings(space, trial)
        images = round(settings["steps"] * settings["batch_size"] * PASSES.get(trial.method, 2))
        work[FORWARD] += min(12_000, 4 * len(space.train[grid.source]))
        work[ADAPTER if (trial.backbone, trial.kind) == ("frozen", "norm") else FULL] += images
    return work


def _run(space: Workspace, grid: Grid, trial: Trial, seed: int, source: Path) -> Iterator[Record]:
    model, domain = load(source, space.scratch_model().net), SOURCE
    cell, facts = trial.cell(grid, seed), dict[str, Any](parameters=0)
    if trial.method != SOURCE_ONLY:
        try:
            facts, domain = _adapt(space, model, trial, cell), TARGET
        except TrainingError as error:
            facts["warnings"] = [str(error)]
    score = evaluate(model, space.test[cell.tested], domain, **space.run)
    points = _points(space, model, cell, domain) if seed == 0 and trial.method != "supervised" else []
    yield Record(**cell._asdict(), accuracy=score.accuracy, images=score.images, points=tuple(points), **facts)


def _adapt(space: Workspace, model: Adaptable, trial: Trial, cell: Cell) -> dict[str, Any]:
    file = space.file(cell.seed, cell.grid, *filter(None, (trial.method, trial.backbone, trial.kind, trial.variant)))
    steps = _settings(space, trial)["steps"]
    watched = space.test[cell.tested].shuffled("curve")[:CURVE_IMAGES]

    def monitor(step: int) -> dict[str, float]:
        """Only drawn: nothing that the run does depends on it."""
        if step * CURVE_POINTS // steps == max(0, step - LOG_EVERY) * CURVE_POINTS // steps:
            return {}
        return {"accuracy": evaluate(model, watched, TARGET, statistics="batch", **space.run).accuracy}

    result = adapt(
        model,
        space.train[cell.tested],
        TARGET,
        method=trial.method,
        kind=adapter_for(trial.kind, trial.options, trial.method, trial.backbone),
        source=space.train[cell.source] if METHODS[trial.method].source == "required" else None,
        backbone=trial.backbone,
        monitor=monitor,
        **space.options({**trial.settings, **space.config.adapt}, cell.seed, file),
    )
    model.save_adapter(TARGET, file)
    return {
        "parameters": result.parameters,
        "bytes": file.stat().st_size,
        "seconds": round(result.seconds, 1),
        "ranks": result.ranks or {},
        "warnings": [warning for warning in result.warnings if "collapsed" in warning],
        "curve": [{k: round(v, 4) for k, v in entry.items()} for entry in result.history if "accuracy" in entry],
    }


def _points(space: Workspace, model: Adaptable, cell: Cell, domain: str) -> list[tuple[float, float, int, int]]:
    """One t-SNE map of both domains' test features: (x, y, class, 1 for the target)."""
    runtime, features, marks = Runtime.choose(**space.run), [], []
    for side, (name, view) in enumerate(((cell.source, SOURCE), (cell.tested, domain))):
        images = space.test[name].shuffled("points")[:PLOTTED]
        features += [batch.features.cpu() for batch in outputs(model, view, images, runtime, 64, 0, False)]
        marks += [(label, side) for label in images.labels.tolist()]
    joined = torch.cat(features)
    if len(joined) < 4 or joined.shape[1] < 2 or not joined.std(0).sum() > 0:
        return []
    mapped = TSNE(perplexity=math.sqrt(len(joined)), max_iter=400, random_state=0).fit_transform(joined.numpy())
    return [(round(x, 2), round(y, 2), *mark) for (x, y), mark in zip(mapped.tolist(), marks, strict=True)]
