"""Studies in which every cell is one call of `adapt`, starting from a source that they all share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.manifold import TSNE

from acclimate.api.adapting import adapt, adapter_for
from acclimate.api.scoring import evaluate
from acclimate.engine.inference import all_outputs
from acclimate.engine.loop import LOG_EVERY
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import BackboneMode
from acclimate.methods import METHODS
from acclimate.methods.base import Recipe
from acclimate.model import Adaptable
from acclimate.studies.base import Study
from acclimate.studies.config import Config
from acclimate.studies.jobs import Job
from acclimate.studies.records import SOURCE_ONLY, SUPERVISED, Cell, Grid, Manifest, Record
from acclimate.studies.workspace import ADAPTER, BATCH_SIZE, FULL, Workspace, images_seen
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, TrainingError, listing

TARGET = "target"
CURVE_POINTS, CURVE_IMAGES = 10, 512
PLOTTED = 300  # images of each domain in a feature plot
# The cost of a step, in training passes over one batch. Other solvers take two.
PASSES = {"supervised": 1, "self-ensembling": 2.4, "vada": 5.3, "dirt-t": 4.2}


@dataclass(frozen=True)
class Trial:
    """One `adapt` run. `variant` names its `options`. `settings` override the method's; the study's override them."""

    method: str
    backbone: BackboneMode = "frozen"
    kind: str = "norm"
    variant: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def cell(self, grid: Grid, seed: int) -> Cell:
        target = grid.domains[-1]
        adapted = grid.source if self.method == SOURCE_ONLY else target
        how = {"method": self.method, "backbone": self.backbone, "kind": self.kind, "variant": self.variant}
        return Cell(grid=grid.name, source=grid.source, adapted=adapted, tested=target, seed=seed, **how)

    def is_chosen(self, config: Config) -> bool:
        method = not config.methods or self.method in config.methods
        backbone = not config.backbones or self.backbone in config.backbones
        return self.method == SOURCE_ONLY or (method and backbone)


@dataclass(frozen=True, kw_only=True)
class TrialStudy(Study):
    """A study of `Trial`s. `training` has each net's source training settings, where they are not the defaults."""

    trials: Callable[[Grid], list[Trial]]
    training: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def cells(self, manifest: Manifest, seed: int) -> Iterator[Cell]:
        config = manifest.config
        # A profile names built-in tasks, which a study of the user's own domains lacks.
        repeated = [grid for grid in manifest.grids if grid.name in config.repeated] or manifest.grids
        for grid in repeated if seed else manifest.grids:
            yield from (trial.cell(grid, seed) for trial in self.trials(grid) if trial.is_chosen(config))

    def name_of(self, cell: Cell) -> str:
        how = () if cell.method == SOURCE_ONLY else (cell.backbone, cell.kind, cell.variant)
        return "/".join(filter(None, (cell.grid, cell.method, *how)))

    def jobs(self, space: Workspace, grid: Grid, seed: int, todo: Sequence[Cell]) -> Iterator[Job]:
        source = space.file(0, space.config.net, grid.source)
        table = {**self.training.get(space.config.net, {}), **space.config.train}
        yield space.source_job(grid.source, table, 0, source)
        for trial in self.trials(grid):
            if (cell := trial.cell(grid, seed)) in todo:
                run = partial(_run, space, trial, cell, source)
                yield Job(self.name_of(cell), run, _cost(space, trial, cell) * space.pass_seconds, stage=1)


def selected(config: Config, grids: Sequence[Grid]) -> tuple[Grid, ...]:
    names = [grid.name for grid in grids]
    for wanted, known in ((config.tasks, names), (config.methods, list(METHODS))):
        if unknown := [name for name in wanted if name not in known]:
            raise InputError(f"The study has no '{unknown[0]}'. Choose among: {listing(known, most=20)}.")
    return tuple(grid for grid in grids if grid.name in (config.tasks or names))


def _settings(space: Workspace, trial: Trial) -> dict[str, Any]:
    recipe = METHODS[trial.method].run
    usual = {"steps": recipe.steps, **recipe.settings} if isinstance(recipe, Recipe) else {"steps": 0}
    return {"batch_size": BATCH_SIZE, **usual, **trial.settings, **space.config.adapt}


def _cost(space: Workspace, trial: Trial, cell: Cell) -> float:
    scoring = len(space.test[cell.tested])
    if trial.method == SOURCE_ONLY:
        return scoring
    images = images_seen(_settings(space, trial)) * PASSES.get(trial.method, 2)
    training = images * (ADAPTER if (trial.backbone, trial.kind) == ("frozen", "norm") else FULL)
    return scoring + training + min(12_000, 4 * len(space.train[cell.source]))


def _run(space: Workspace, trial: Trial, cell: Cell, source: Path) -> Iterator[Record]:
    model = space.open(source)
    fields: dict[str, Any] = {"parameters": 0}
    if trial.method != SOURCE_ONLY:
        try:
            fields = _adapt(space, model, trial, cell)
        except TrainingError as error:
            fields["warnings"] = [str(error)]
    domain = TARGET if TARGET in model else SOURCE
    if cell.seed == 0 and trial.method != SUPERVISED:
        fields["points"] = _tsne(space, model, cell, domain)
    yield space.score(cell, model, domain, **fields)


def _adapt(space: Workspace, model: Adaptable, trial: Trial, cell: Cell) -> dict[str, Any]:
    file = space.file(cell.seed, cell.grid, *filter(None, (trial.method, trial.backbone, trial.kind, trial.variant)))
    usual = _settings(space, trial)
    steps = usual["steps"]
    watched = space.test[cell.tested].shuffled("curve")[:CURVE_IMAGES]

    def monitor(step: int) -> dict[str, float]:
        """Return the test accuracy at about `CURVE_POINTS` steps. It is only plotted, and never affects the run."""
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
        **space.options({**trial.settings, **space.config.adapt}, cell.seed, file, usual["batch_size"]),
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


def _tsne(space: Workspace, model: Adaptable, cell: Cell, domain: str) -> list[tuple[float, float, int, int]]:
    """One t-SNE map of both domains' test features: (x, y, class, 1 for the target)."""
    runtime = Runtime.choose(**space.run)
    features = []
    marks = []
    for side, (name, view) in enumerate(((cell.source, SOURCE), (cell.tested, domain))):
        images = space.test[name].shuffled("points")[:PLOTTED]
        features.append(all_outputs(model, view, images, runtime, 0).features)
        marks += [(label, side) for label in images.labels.tolist()]
    joined = torch.cat(features)
    if len(joined) < 4 or joined.shape[1] < 2 or not joined.std(0).sum() > 0:
        return []
    mapped = TSNE(perplexity=math.sqrt(len(joined)), max_iter=400, random_state=0).fit_transform(joined.numpy())
    return [(round(x, 2), round(y, 2), *mark) for (x, y), mark in zip(mapped.tolist(), marks, strict=True)]
