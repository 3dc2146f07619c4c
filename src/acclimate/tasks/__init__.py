"""What a network's outputs mean, and what its inputs are."""

import math

from torch import Tensor

from acclimate.support.errors import InputError, listing
from acclimate.tasks.base import Task
from acclimate.tasks.classification import Binary, Classification
from acclimate.tasks.inputs import Inputs
from acclimate.tasks.multi_label import MultiLabel
from acclimate.tasks.regression import Regression
from acclimate.tasks.segmentation import Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Binary, MultiLabel, Regression, Segmentation)
}

__all__ = ["TASKS", "Classification", "Inputs", "Task", "scores", "task_for"]


def task_for(task: str | Task | None, outputs: int = 2) -> Task:
    """A task by its name. The default follows from the network's number of outputs."""
    if isinstance(task, Task):
        return task
    if task is None:
        return Binary() if outputs == 1 else Classification()
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(f"Unknown task {task!r}. Use {listing(TASKS)}, or an instance of your own Task subclass.")
    return TASKS[task]()


def scores(task: Task, predictions: Tensor, labels: Tensor) -> dict[str, float | None]:
    """The task's metrics as JSON values: plain floats, and None for one that is not defined."""
    metrics = {name: float(value) for name, value in task.metrics(predictions, labels).items()}
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
