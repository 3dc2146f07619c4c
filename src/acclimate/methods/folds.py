"""Cross-validation, for labels that are too few to hold any out."""

from collections.abc import Callable

import torch

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.evaluation.observation import Observation
from acclimate.tasks import Task

MIN_FOR_FOLDS = 4


def cross_validated(task: Task, images: Images, folds: int, run: Callable[[Images, Images], Outputs]) -> Observation:
    """Each image's outputs from a `run` that trained on the other folds. Every class is dealt out evenly."""
    order = images.labels.argsort(stable=True) if task.one_class else torch.arange(len(images))
    fold = order.argsort() % folds
    parts = [run(images[fold != number], images[fold == number]) for number in range(folds)]
    back = fold.argsort(stable=True).argsort()
    return Observation(task, Outputs(*(torch.cat(pieces)[back] for pieces in zip(*parts, strict=True))))
