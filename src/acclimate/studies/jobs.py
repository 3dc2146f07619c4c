"""Running a study's unfinished jobs, and estimating how long that takes."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from acclimate.api.scoring import evaluate
from acclimate.engine.loop import fit
from acclimate.objectives import Supervised
from acclimate.studies.records import Folder, Record
from acclimate.studies.workspace import Workspace
from acclimate.support import SOURCE, parallel, progress
from acclimate.support.files import discarding_last

# Work is counted in images through each kind of pass.
FULL, ADAPTER, FORWARD = "full", "adapter", "forward"


@dataclass(frozen=True)
class Job:
    """`run` saves what it trains and yields records, so a job that is listed again only does what is left."""

    title: str
    work: Counter[str]
    run: Callable[[], Iterator[Record]]
    space: Workspace
    stage: int  # a job needs files from earlier stages only


def run_all(jobs: Sequence[Job], folder: Folder) -> None:
    """Several processes take a stage's jobs as they fall idle, longest first, and wait for each other after it."""
    with parallel.alone():
        cost = {space: _seconds_an_image(space) for space in dict.fromkeys(job.space for job in jobs)}
    own = [sum(cost[job.space][kind] * images for kind, images in job.work.items()) for job in jobs]
    # The mean gives every process the same order, and holds each back until all have planned from the same files.
    seconds = parallel.mean(torch.tensor(own)).tolist()
    stages = [list(zip(jobs, seconds, strict=True))]
    if parallel.size() > 1:
        ordered = sorted(stages[0], key=lambda pair: -pair[1])
        stages = [[pair for pair in ordered if pair[0].stage == stage] for stage in range(3)]

    total = sum(_wall_time([estimate for _, estimate in stage], parallel.size()) for stage in stages)
    finished = f"; {len(folder.records)} cells are already finished" if folder.records else ""
    progress.note(f"Estimated time: {duration(total)} for {len(jobs)} jobs{finished}.")
    with progress.bar("Study", round(total), counted=False) as advance:
        for stage in stages:
            for job, estimate in parallel.share(stage):
                advance(0, job.title)
                start = time.monotonic()
                with parallel.alone(), discarding_last():
                    for record in job.run():
                        folder.add(record)
                folder.spend(time.monotonic() - start)
                advance(estimate)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _wall_time(jobs: Sequence[float], processes: int) -> float:
    """If each job goes to the process that is free first."""
    busy = [0.0] * processes
    for seconds in jobs:
        busy[busy.index(min(busy))] += seconds
    return max(busy)


def _seconds_an_image(space: Workspace, steps: int = 8, batch: int = 64) -> dict[str, float]:
    """Time a few passes of each kind on this machine, with the study's own network and data."""
    if space.config.adapt.get("steps", math.inf) <= 2 * steps:
        steps, batch = 2, 16  # or the estimate would take longer than the runs
    images = next(iter(space.train.values()))[: steps * batch]

    def train(domain: str, steps: int) -> int:
        model = space.scratch_model()
        if domain != SOURCE:
            model.add(domain)
            if not list(model.adapter(domain).parameters()):
                return train(SOURCE, steps)  # no normalisation layers, so there is no cheaper step to time
        settings = {**space.run, "steps": steps, "batch_size": batch, "calibration": 0}
        fit(
            model,
            {domain: images},
            [Supervised(domain)],
            backbone="source" if domain == SOURCE else "frozen",
            **settings,
        )
        return steps * batch

    passes: dict[str, Callable[[int], int]] = {
        FULL: lambda steps: train(SOURCE, steps),
        ADAPTER: lambda steps: train("target", steps),
        FORWARD: lambda steps: evaluate(space.scratch_model(), images[: steps * batch], **space.run).images,
    }
    cost = {}
    for kind, run in passes.items():
        run(1)  # the first call also pays for imports and kernel selection
        start = time.perf_counter()
        count = run(steps)
        cost[kind] = (time.perf_counter() - start) / count
    return cost
