"""Studies: resumable sets of runs that end in a report."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock, Timeout

from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.studies import chosen, digits, label_free, noise, transfer, unsupervised
from acclimate.studies.config import Config, resolve
from acclimate.studies.jobs import run_all
from acclimate.studies.records import REFERENCE, Cell, Folder, Manifest, study_in
from acclimate.studies.report import Report, write_report
from acclimate.studies.workspace import Workspace
from acclimate.support import parallel
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike, check_writable

# Each module gives PROFILES, RUNS (its cells, their names and jobs), layout(config) and describe(manifest, records).
STUDIES: dict[str, ModuleType] = {"digits": digits, "noise": noise, "unsupervised": unsupervised, "transfer": transfer}
LABEL_FREE = "label-free"  # it has sites in place of grids, and so records of its own
ELSEWHERE = "Choose another folder, or delete this one."


def study(
    name: str,
    out: PathLike,
    *,
    profile: str = "cpu",
    seeds: int = 1,
    seed: int = 0,
    config: PathLike | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    cells: Sequence[str] = (),
) -> dict[str, Any]:
    """Run the cells that `out` does not hold yet, for `seeds` seeds from `seed` on, then write its report.

    `cells` are names or patterns, such as "gaussian from low/*", and keep the run to the cells that match.
    Returns the paths of the "report" and "results", the number of "records", and the "claims" with verdicts.
    """
    if name not in (*STUDIES, LABEL_FREE):
        raise InputError(f"Unknown study '{name}'. The studies are: {listing([*STUDIES, LABEL_FREE])}.")
    if seeds < 1 or seed < 0:
        raise InputError("A study needs at least one seed, and seeds start at 0.")
    if cells and name == LABEL_FREE:
        raise InputError(f"The {LABEL_FREE} study has sites, and no cells. Choose them with `tasks` in --config.")
    patterns = [cells] if isinstance(cells, str) else cells
    resolved = resolve(STUDIES.get(name, label_free).PROFILES, profile, config)
    Runtime.choose(device, precision)
    out = check_writable(Path(out, "report.html")).parent
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0) if parallel.rank() == 0 else nullcontext():
            run = {"device": device, "precision": precision}
            runner = label_free.run if name == LABEL_FREE else partial(_run, name, patterns)
            report, count = runner(out, profile, resolved, range(seed, seed + seeds), run)
    except Timeout:
        raise InputError(f"Another study is running in {out}. Wait for it, or choose another folder.") from None
    return {
        "report": str(out / "report.html"),
        "results": str(out / "results.jsonl"),
        "records": count,
        "claims": [claim._asdict() for claim in report.claims],
    }


def _run(
    name: str, patterns: Sequence[str], out: Path, profile: str, config: Config, seeds: range, run: dict[str, Any]
) -> tuple[Report, int]:
    if study_in(out) == LABEL_FREE:
        raise InputError(f"{out} holds a {LABEL_FREE} study. {ELSEWHERE}")
    module, folder = STUDIES[name], Folder(out)
    old = folder.manifest
    if old and (old.study, old.profile, old.config) != (name, profile, config):
        raise InputError(f"{out} holds a {old.study} study with other settings ({old.profile}). {ELSEWHERE}")
    grids = old.grids if old else module.layout(config)[1]
    every = chosen.planned(module, config, grids, seeds)
    done = {record.cell for record in folder.records}
    todo = [cell for cell in chosen.matching(every, patterns, module.RUNS.name) if cell not in done]
    if todo or not old:  # so a finished study's report can be rebuilt without its data
        _complete(folder, name, profile, config, todo, run)

    folder = Folder(out)
    assert folder.manifest is not None
    report = chosen.describe(module, folder.manifest, folder.records, seeds)
    if parallel.rank() == 0:
        write_report(out, folder.manifest, folder.records, report)
    return report, sum(record.grid != REFERENCE for record in folder.records)


def _complete(folder: Folder, name: str, profile: str, config: Config, todo: list[Cell], run: dict[str, Any]) -> None:
    module, old = STUDIES[name], folder.manifest
    domains, grids = module.layout(config)
    space = Workspace(folder.path, config, domains, run)
    facts = space.load(grids[0].source)
    manifest = old or Manifest(
        study=name, profile=profile, config=config, grids=grids, domains=facts, machine=Runtime.choose(**run).describe()
    )
    if {n: f.digest for n, f in manifest.domains.items()} != {n: f.digest for n, f in facts.items()}:
        raise InputError(f"The data has changed since the study in {folder.path} began. {ELSEWHERE}")
    folder.describe(manifest)

    planned: set[Path] = set()
    jobs = []
    for (seed, grid_name), cells in groupby(todo, lambda cell: (cell.seed, cell.grid)):
        grid = next(grid for grid in manifest.grids if grid.name == grid_name)
        jobs += module.RUNS.jobs(space, grid, seed, list(cells), planned)
    run_all(jobs, folder)
