"""Tests of a teacher that apply to every task, and the reasons given for rejecting one."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.observation import Observation, observe
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.search import Search
from acclimate.support import SOURCE
from acclimate.support.rows import Stats
from acclimate.tasks import scores

LEAST_SOURCE = 16  # labelled images
ABOVE_CHANCE = 2.5  # standard errors
LEAST_KAPPA = 0.15

ON_SOURCE = "the source's images do not show it to be better than the model"
ON_LABELS = "the site's labels do not show it to be better than the model"
BY_CHANCE = "it agrees with the model little more than by chance"
UNINFORMATIVE = "it gives every image nearly the same probabilities"
OTHER_NAMES = "it groups the images as the model does, but gives the groups other classes"
INCONSISTENT = "it gives similar images the same class less often than the model does"
POOR_FEATURES = "images that its features find similar get different classes from the model"
NOT_LEARNT = "training on its labels did not make the adapter agree with them more"
LOSES_ANSWERS = "training on its labels lost classes or objects, or lowered the label-free score"
NOT_KEPT = "cross-validation found that tuning does not help"
NO_IMAGES = "every image has a label already"


def labelled_source(search: Search, most: int) -> Images | None:
    source = search.site.source
    if source is None or len(source.labelled()) < LEAST_SOURCE:
        return None
    return source.labelled().shuffled("teacher", search.site.given.seed)[:most]


def only_echoes(search: Search) -> bool:
    """Return whether the teacher has only the model's answers to go by: it knows no classes, and has no source."""
    teacher = search.site.teacher
    return teacher is not None and teacher.classes is None and labelled_source(search, LEAST_SOURCE) is None


def scored(search: Search, name: str, tested_on: str, stats: Stats, base: Stats) -> TeacherTrial:
    task = search.model.task
    metric, score = next(iter(scores(task, stats).items()))
    return TeacherTrial(
        name, None, tested_on, len(task.scoring.errors_in(stats)), metric, score, scores(task, base)[metric]
    )


def on_source(
    search: Search, name: str, source: Images, stats: Stats, on_them: Tensor, leader: Candidate, at_site: Tensor
) -> TeacherTrial:
    """Return the teacher's trial on labelled `source` images, given its `stats` and pseudo-labels `on_them`.

    The base has trained on those, so a teacher seldom beats it there. The teacher may trail it by what the model loses
    at the site, which is estimated as the rise in their disagreement.
    """
    site = search.site
    task = search.model.task
    base = observe(search.model, SOURCE, source, site.runtime, site.given.seed, warp=False)
    assert base.stats is not None
    rise = disagreement(leader.seen, at_site).mean() - disagreement(base, on_them).mean()
    of_use = task.scoring.errors_in(stats).mean() < task.scoring.errors_in(base.stats).mean() + rise.clamp(min=0)
    return replace(scored(search, name, "source", stats, base.stats), objection=None if of_use else ON_SOURCE)


def disagreement(seen: Observation, labels: Tensor) -> Tensor:
    """Return the errors of each of the first images in `seen`, taking the pseudo-`labels` as the truth."""
    return seen.task.errors(seen.outputs.logits[: len(labels)], labels).float()


def agrees_above_chance(seen: Observation, labels: Tensor) -> bool:
    """Return whether outputs match their own pseudo-labels better than other images', by a paired t-test.

    The gap must also be a share of the errors by chance, since the test finds even an untrained teacher's slight one.
    """
    outputs = seen.outputs.logits[: len(labels)]
    own, *others = (seen.task.errors(outputs, labels.roll(shift, 0)).float() for shift in range(9))
    by_chance = torch.stack(others).mean(0)
    return is_above_chance(by_chance - own) and bool(own.mean() < (1 - LEAST_KAPPA) * by_chance.mean())


def is_above_chance(gaps: Tensor) -> bool:
    """Return whether the mean of `gaps` is above zero, by a one-sided t-test."""
    return len(gaps) > 1 and bool(gaps.mean() > ABOVE_CHANCE * gaps.std() / math.sqrt(len(gaps)))
