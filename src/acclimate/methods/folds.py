"""Cross-validation, for labels that are too few to hold any out."""

from collections.abc import Callable

import torch

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.evaluation.observation import Observation
from acclimate.support.rows import collect, join, select

MIN_FOR_FOLDS = 4


def cross_validated(images: Images, folds: int, run: Callable[[Images, Images], Observation]) -> Observation:
    """Return out-of-fold outputs and scores for `images`, from `run(train, test)` on folds stratified by class."""
    order = images.labels.argsort(stable=True) if images.by_class else torch.arange(len(images))
    fold = order.argsort() % folds
    parts = [run(images[fold != number], images[fold == number]) for number in range(folds)]
    back = fold.argsort(stable=True).argsort()
    outputs = collect((part.outputs for part in parts), len(images))
    stats = join((part.stats or {} for part in parts), len(images))
    return Observation(parts[0].task, Outputs(*(whole[back] for whole in outputs)), select(stats, back))
