"""COCO's average precision, from pycocotools. Each photo is matched once, and any sample of them can then be scored."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import CLASS, CROWD, DIFFICULT, SCORE, areas

MOST = 100  # boxes of a class in a photo, as COCO defines it. A photo with more objects gets two boxes for each.
Matches = dict[int, dict[str, np.ndarray]]  # of one photo, by class
_silent = threading.Lock()


def matches(found: Tensor, labels: Tensor) -> Matches:
    """Return one photo's COCO matches by class. Corners may be fractions, since stretching changes no IoU."""
    from pycocotools.coco import COCO

    objects = labels[labels[:, SCORE] > 0]
    unlabelled = labels[(labels[:, SCORE] == CROWD) & (areas(labels) >= 1), CLASS]
    unlabelled = unlabelled[~torch.isin(unlabelled, objects[:, CLASS])]  # which would only cost time
    sides = [_annotations(side[~torch.isin(side[:, CLASS], unlabelled)]) for side in (labels, found)]
    classes = sorted({entry["category_id"] for side in sides for entry in side})
    if not classes:
        return {}
    with _evaluator(classes, 1, MOST if len(objects) <= MOST else 2 * len(objects)) as evaluator:
        evaluator.cocoGt, evaluator.cocoDt = COCO(), COCO()
        for index, annotations in zip((evaluator.cocoGt, evaluator.cocoDt), sides, strict=True):
            index.dataset = {"images": [{"id": 0}], "annotations": annotations}
            index.createIndex()
        evaluator.evaluate()
    return {
        number: {
            "dtScores": np.array(own["dtScores"], np.float32),
            "dtMatches": own["dtMatches"] > 0,
            "dtIgnore": own["dtIgnore"].astype(bool),
            "gtIgnore": own["gtIgnore"].astype(bool),
        }
        for number, own in zip(classes, evaluator.evalImgs, strict=True)
    }


def average_precisions(photos: Sequence[Matches], thresholds: int = 10) -> dict[int, np.ndarray]:
    """Return the AP of each class with an object, at the first `thresholds` IoU thresholds of 0.5, 0.55, …, 0.95."""
    classes = sorted({number for photo in photos for number, own in photo.items() if not own["gtIgnore"].all()})
    precisions = {}
    for number in classes:
        entries = [
            own | {name: own[name][:thresholds] for name in ("dtMatches", "dtIgnore")}
            for photo in photos
            if (own := photo.get(number))
        ]
        with _evaluator([number], len(entries), sys.maxsize) as evaluator:
            evaluator.params.iouThrs = evaluator.params.iouThrs[:thresholds]
            evaluator.evalImgs = entries
            evaluator._paramsEval = evaluator.params
            evaluator.accumulate()
        precisions[number] = evaluator.eval["precision"].mean((1, 2, 3, 4))
    return precisions


def _annotations(boxes: Tensor) -> list[dict[str, Any]]:
    return [
        {
            "id": row,
            "image_id": 0,
            "category_id": int(number),
            "bbox": [left, top, right - left, bottom - top],
            "area": -1 if score == DIFFICULT else 1,  # an object outside the range of sizes is ignored
            "score": score,
            "iscrowd": int(score == CROWD),
        }
        for row, (left, top, right, bottom, score, number) in enumerate(boxes[boxes[:, SCORE] != 0].tolist(), 1)
    ]


@contextlib.contextmanager
def _evaluator(classes: list[int], photos: int, most: int) -> Iterator[Any]:
    """Yield a `COCOeval` for objects of all sizes, with its printing silenced."""
    from pycocotools.cocoeval import COCOeval

    with _silent, contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(iouType="bbox")
        evaluator.params.catIds = classes
        evaluator.params.imgIds = list(range(photos))
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.params.maxDets = [most]
        yield evaluator
