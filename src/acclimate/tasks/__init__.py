"""What a network's outputs mean, and what its inputs are."""

import math

from torch import nn

from acclimate.backbones.detectors import family_of
from acclimate.support.errors import InputError, listing
from acclimate.support.rows import Stats
from acclimate.tasks.base import Task
from acclimate.tasks.classification import Binary, Classification
from acclimate.tasks.detection.task import Detection
from acclimate.tasks.inputs import Inputs
from acclimate.tasks.multi_label import MultiLabel
from acclimate.tasks.records import Metric
from acclimate.tasks.regression import Regression
from acclimate.tasks.segmentation.task import Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Binary, MultiLabel, Regression, Segmentation, Detection)
}

__all__ = ["TASKS", "Inputs", "Task", "metric_named", "name_of", "scores", "task_for", "task_of_module", "task_of_net"]


def task_for(task: str | Task | None, outputs: int = 2) -> Task:
    """A task by its name. The default follows from the network's number of outputs."""
    if isinstance(task, Task):
        return task
    if task is None:
        return Binary() if outputs == 1 else Classification()
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(f"Unknown task {task!r}. Use {listing(TASKS)}, or an instance of your own Task subclass.")
    return TASKS[task]()


def task_of_net(net: str) -> Task | None:
    """Return the task whose default net is `net`, or None unless exactly one task has that default."""
    owners = [task for task in TASKS.values() if task.defaults.net == net]
    return owners[0]() if len(owners) == 1 else None


def task_of_module(net: nn.Module, task: str | Task | None) -> str | Task | None:
    """Return `task`. For a known detector it defaults to detection, and any other task is refused."""
    if family_of(net) is None:
        return task
    if task is not None and not isinstance(task_for(task), Detection):
        raise InputError(f"The network is a detector, so its task is detection and not {task_for(task).name}.")
    return task or Detection()


def name_of(task: Task) -> str:
    """A built-in task's name, or "module:Class" for the user's own."""
    return task.name if type(task) in TASKS.values() else f"{type(task).__module__}:{type(task).__qualname__}"


def metric_named(name: str) -> Metric:
    """Return the `Metric` of that name. A name that no built-in task has gives a plain, unitless metric."""
    return next((task.units[name] for task in TASKS.values() if name in task.units), Metric(name))


def scores(task: Task, stats: Stats) -> dict[str, float | None]:
    """The task's metrics as JSON values: plain floats, and None for one that is not defined."""
    metrics = {name: float(value) for name, value in task.scoring.score(stats).items()}
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
