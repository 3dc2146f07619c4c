"""Measures a gain from yes/no answers about the boxes on which two detectors disagree, without full labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from acclimate.data.images import Images
from acclimate.data.lists import Finder
from acclimate.data.sheets import Row, digest_of, outdated, photo_digests
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.baseline import Baseline, paired_results
from acclimate.evaluation.falls import ClassPredictions
from acclimate.model import Adaptable
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.tasks.questions import Disputes, Question

ANSWERS = ("yes", "no")
ROW = re.compile(r"(.*?) @ (-?\d.*)", re.DOTALL)

Given = dict[int, dict[str, bool]]  # the answers about each photo, by their questions' names


class Answered(NamedTuple):
    """What the answers say about one adapter. Arrays have a value for each photo."""

    gains: np.ndarray  # the fall in its errors
    unanswered: np.ndarray  # its questions that have no answer
    predictions: ClassPredictions


def row_for(photo: Row, question: Question) -> Row:
    return Row(f"{photo.item} @ {question.name}", digest=digest_of(f"{photo.digest} {question.name}"))


def disputes_for(
    baseline: Baseline, model: Adaptable, names: Sequence[str], images: Images, runtime: Runtime, seed: int
) -> dict[str, list[Disputes]]:
    """Return each domain's disputes with the baseline about each photo."""
    labelling = model.task.annotations.labelling
    assert labelling is not None
    found: dict[str, list[Disputes]] = {name: [] for name in names}
    for _, results in paired_results(baseline, model, names, images, runtime, seed):
        for name in names:
            pairs = zip(results[SOURCE], results[name], strict=True)
            found[name] += [labelling.disputes(old, new, model.classes) for old, new in pairs]
    return found


def counts_of(disputes: Sequence[Disputes]) -> np.ndarray:
    """Return each photo's number of disputed boxes, which bounds the change in its errors."""
    return np.array([len(own.questions) for own in disputes], float)


def answers_about(images: Images, rows: Sequence[Row], where: Path) -> Given:
    """Return a sheet's answers, without those about photos that have changed or gone."""
    find = Finder(images.items)
    about = {}
    for row in (row for row in rows if row.item and row.label):
        if (parts := ROW.fullmatch(row.item)) is None:
            raise InputError(f"{where}: '{row.item}' is no question from the page of `label`.")
        about[row] = find(parts[1]), parts[2]
    present = {row: (found[0], question) for row, (found, question) in about.items() if len(found) == 1}
    if about and not present:
        raise InputError(f"None of the answers in {where} is for one of these images. Is it of another site?")
    photos = photo_digests(images, (position for position, _ in present.values()))
    now = {row: digest_of(f"{photos[position]} {asked}") for row, (position, asked) in present.items() if row.digest}
    changed = set(outdated(now, where))
    given: Given = defaultdict(dict)
    for row, (position, question) in present.items():
        if row not in changed:
            given[position][question] = row.label == ANSWERS[0]
    return given


def answered(disputes: Sequence[Disputes], given: Given) -> Answered:
    """Return one adapter's gains from the answers. These match by question, so any adapter can reuse them."""
    gains = np.zeros(len(disputes))
    unanswered = counts_of(disputes)
    rows = []
    for position, own in given.items():
        for question in disputes[position].questions:
            name = question.name if question.name in own else next(filter(question.is_named, own), None)
            if name is not None:
                gains[position] += question.side * (1 if own[name] else -1)
                unanswered[position] -= 1
                rows.append((position, question.number, question.side < 0, question.side > 0, own[name]))
    agreed = torch.cat([own.agreed for own in disputes]).numpy()
    share = len(rows) / max(counts_of(disputes).sum(), 1)
    photos, classes, before, after, true = np.array(rows, int).reshape(-1, 5).T
    predictions = ClassPredictions(photos, classes, before, after, true, share * np.bincount(agreed))
    return Answered(gains, unanswered, predictions)
