"""Running a study's unfinished jobs, in one process or several."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch

from acclimate.studies.records import Folder, Record
from acclimate.support import parallel, progress
from acclimate.support.files import discarding_last


@dataclass(frozen=True)
class Job:
    """`run` either yields records, or trains what later stages need and saves it as `file`."""

    title: str
    run: Callable[[], Iterable[Record] | None]
    seconds: float  # an estimate
    stage: int = 0  # a job needs files from earlier stages only
    file: Path | None = None


def run_all(listed: Iterable[Job], folder: Folder) -> None:
    """Run the unfinished jobs. Several processes share each stage's jobs, longest first, and sync after it."""
    with parallel.alone():  # listing them times the network
        jobs = _needed(listed)
    # The mean gives every process the same order, and holds each back until all have planned from the same files.
    estimates = parallel.mean(torch.tensor([job.seconds for job in jobs])).tolist()
    jobs = [replace(job, seconds=seconds) for job, seconds in zip(jobs, estimates, strict=True)]
    stages = [jobs]
    if parallel.size() > 1:
        ordered = sorted(jobs, key=lambda job: (job.stage, -job.seconds))
        stages = [list(stage) for _, stage in groupby(ordered, lambda job: job.stage)]

    total = sum(_wall_time([job.seconds for job in stage], parallel.size()) for stage in stages)
    if jobs:
        count = len(folder.records())
        finished = f"; {count} cells are already finished" if count else ""
        progress.note(f"Estimated time: {duration(total)} for {len(jobs)} jobs{finished}.")
    with progress.bar("Study", round(total), counted=False) as advance:
        for stage in stages:
            for job in parallel.share(stage):
                advance(0, job.title)
                start = time.monotonic()
                with parallel.alone(), discarding_last():
                    for record in job.run() or ():
                        folder.add(record)
                folder.add_seconds(time.monotonic() - start)
                advance(job.seconds)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _needed(jobs: Iterable[Job]) -> list[Job]:
    """Drop the jobs whose file exists or is made by an earlier job, as grids share backbones and adapters."""
    needed: list[Job] = []
    for job in jobs:
        if job.file is None or not (job.file.exists() or any(job.file == other.file for other in needed)):
            needed.append(job)
    return needed


def _wall_time(jobs: Sequence[float], processes: int) -> float:
    """Return the total time if each job goes to the process that is free first."""
    busy = [0.0] * processes
    for seconds in jobs:
        busy[busy.index(min(busy))] += seconds
    return max(busy)
