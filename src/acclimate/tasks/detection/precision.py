"""COCO's average precision. Each photo is matched once, and any sample of photos can then be scored.

The tests hold it to pycocotools, which takes several times as long as a small detector.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CROWD, SCORE, areas, shared_areas

MOST = 100  # boxes of a class in a photo, as COCO defines it. A photo with more objects gets two boxes for each.
OVERLAPS = np.linspace(0.5, 0.95, 10)  # the T thresholds of IoU
RECALLS = np.linspace(0, 1, 101)
FALSE, TRUE, IGNORED = range(3)


@dataclass(frozen=True)
class Matches:
    """One photo's D boxes, by falling score."""

    scores: np.ndarray
    classes: np.ndarray
    outcomes: np.ndarray  # D×T
    objects: np.ndarray  # the class of each object that must be found


def matches(found: Tensor, labels: Tensor) -> Matches:
    """Match each box to the free object that it overlaps most. Corners may be fractions, as that changes no IoU."""
    labels = labels[labels[:, SCORE] != 0].flip(0).double()  # of equal overlaps, COCO takes the last
    required, crowds = (labels[:, SCORE] > 0).numpy(), (labels[:, SCORE] == CROWD).numpy()
    unlabelled = labels[(labels[:, SCORE] == CROWD) & (areas(labels) >= 1), CLASS]  # a crowd that fills the photo
    unlabelled = unlabelled[~torch.isin(unlabelled, labels[required, CLASS])]
    found = found[~torch.isin(found[:, CLASS], unlabelled)]  # even a box without area, which overlaps nothing
    boxes = _most_confident(found, MOST if required.sum() <= MOST else 2 * int(required.sum())).double()

    shared, sizes = shared_areas(boxes[:, None], labels), areas(boxes)[:, None]
    unions = sizes.where(labels[:, SCORE] == CROWD, sizes + areas(labels) - shared)
    overlaps = (shared / unions).where(boxes[:, None, CLASS] == labels[:, CLASS], 0).numpy()

    outcomes = np.full((len(boxes), len(OVERLAPS)), FALSE, np.uint8)
    free = np.ones((len(OVERLAPS), len(labels)), bool)
    for row in np.flatnonzero((overlaps >= OVERLAPS[0]).any(1)):
        # A crowd or a difficult object takes a box only if no required object does.
        merits = np.where(free & (overlaps[row] >= OVERLAPS[:, None]), overlaps[row] + required, 0)
        levels = np.flatnonzero(merits.any(1))
        best = merits[levels].argmax(1)
        outcomes[row, levels] = np.where(required[best], TRUE, IGNORED)
        free[levels, best] = crowds[best]
    classes, objects = boxes[:, CLASS].int().numpy(), labels[:, CLASS].int().numpy()[required]
    return Matches(boxes[:, SCORE].float().numpy(), classes, outcomes, objects)


def _most_confident(found: Tensor, most: int) -> Tensor:
    """Return up to `most` boxes of each class, by falling score."""
    found = found[found[:, SCORE] != 0]
    found = found[found[:, SCORE].argsort(descending=True, stable=True)]
    if len(found) <= most:
        return found
    of_class = found[:, CLASS, None] == found[:, CLASS].unique()
    return found[of_class.cumsum(0)[of_class] <= most]


def average_precisions(photos: Sequence[Matches], thresholds: int = len(OVERLAPS)) -> dict[int, np.ndarray]:
    """Return the AP of each class with an object, at the first `thresholds` IoU thresholds of 0.5, 0.55, …, 0.95."""
    if not photos:
        return {}
    scores = np.concatenate([photo.scores for photo in photos])
    classes = np.concatenate([photo.classes for photo in photos])
    outcomes = np.concatenate([photo.outcomes[:, :thresholds] for photo in photos])
    objects = np.bincount(np.concatenate([photo.objects for photo in photos]))

    # Most boxes score below every true one, where they change nothing and need no sorting.
    rows = (scores >= scores[(outcomes == TRUE).any(1)].min(initial=np.inf)).nonzero()[0]
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    classes, outcomes = classes[rows], outcomes[rows]
    return {
        int(number): np.array([_average_precision(ranked, objects[number]) for ranked in outcomes[classes == number].T])
        for number in objects.nonzero()[0]
    }


def _average_precision(ranked: np.ndarray, objects: int) -> float:
    """Return the mean, over `RECALLS`, of the best precision at that recall or beyond."""
    ranks = (ranked[ranked != IGNORED] == TRUE).nonzero()[0] + 1
    hits = np.arange(1, len(ranks) + 1)
    best = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
    return float(np.append(best, 0)[np.searchsorted(hits / objects, RECALLS)].mean())
