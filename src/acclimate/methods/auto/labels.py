"""With a few labels: the leader learns them, and the result stands unless they speak against it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.evaluation.gain import gain_at_one_look
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto import clusters, features
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.head import Head, may_own, own_head, refitted, with_head
from acclimate.methods.auto.rule import Forecast
from acclimate.methods.auto.search import Search
from acclimate.methods.auto.whole import can_train
from acclimate.methods.defaults import learning_rate_for
from acclimate.methods.folds import MIN_FOR_FOLDS, cross_validated
from acclimate.methods.site import Fitted
from acclimate.objectives import Supervised
from acclimate.shift.alignment import with_own_statistics
from acclimate.support import parallel

TUNING = {"steps": 80, "batch_size": 32, "statistics": "batch"}
# Batch statistics let a few labels move much further than stored ones, but need larger batches than these.
SHORT_TUNING = {"steps": 30, "batch_size": 16, "statistics": "stored"}
RATE, MAX_RATE = 0.3, 1.0  # shares of the usual rate, for 10 labels and for 100
GENTLER = 3  # times, for a costly network
ANCHOR = 3  # labels
FOLD_SHARE = 0.4  # of the steps, for each half of the labels
# Before the labels are asked, learning them is expected to remove this share of the errors, give or take as much.
# The layers that do less for a kind of network are expected to remove half of that.
EXPECTED = 0.4


class Lesson(NamedTuple):
    """A way to learn the labels: how it does on those that it has not seen, and how to fit it on all of them."""

    name: str
    estimate: Observation
    make: Callable[[], Candidate]
    expected: float


def lessons(search: Search, start: Candidate) -> Iterator[tuple[Lesson, Forecast]]:
    """Each with its gain over `start`."""
    task = search.model.task
    stats = start.seen.stats
    if len(search.labelled) < MIN_FOR_FOLDS or not stats:
        return
    errors = 1 - task.leading_metric(stats) if task.gain_scale.pooled else float(task.errors_in(stats).mean())
    if search.has_basis:  # by the rule of succession, as ten right answers do not show that none is wrong
        errors = (len(search.labelled) * errors + 1) / (len(search.labelled) + 2)
    found = [*_norms(search, start)]
    # Cross-validation understates tuning, which does more than a new head unless the features are pretrained.
    if search.model.pretrained or not found:
        found += _head(search, start)
    for lesson in found:
        assert lesson.estimate.stats is not None
        prior = Forecast.normal(lesson.expected * errors, EXPECTED * errors)
        measured = Forecast.measured(*gain_at_one_look(task, stats, lesson.estimate.stats))
        agreed = torch.tensor(prior.updated(measured), dtype=torch.float64)
        parallel.follow_leader([agreed])
        yield lesson, Forecast(*agreed.tolist())


def _head(search: Search, start: Candidate) -> Iterator[Lesson]:
    """Among a pretrained network's features, the labels first spread to the images that have none."""
    model = search.model
    head = own_head(search, start)
    if head is None or not may_own(search, head.weight.numel()):
        return
    count = len(search.labelled)
    spreads = model.pretrained and features.can_cluster(search)
    rows = features.of_site(search, start) if spreads else start.seen.outputs.features[:count]

    def fitted(known: Tensor) -> Head:
        labels = search.labelled.labels[known]
        taught = refitted(head, model.task, rows[known], labels)
        if not spreads:
            return taught
        spread = clusters.regroup(rows, features.probabilities(search, taught, rows), anchors=(known, labels))
        return refitted(head, model.task, rows, spread)

    def run(train: Images, test: Images) -> Observation:
        return Observation.of(model.task, Outputs(fitted(train.rows)(rows[test.rows]), rows[test.rows]), test)

    estimate = cross_validated(search.labelled.with_pixels(rows[:count]), 4, run)
    step = "a new head"
    expected = EXPECTED if spreads else EXPECTED / 2

    def make() -> Candidate:
        return with_head(search, start, step, set(), fitted(torch.arange(count)))

    yield Lesson(start.then(step), estimate, make, expected)


def anchored(search: Search, start: Candidate, taught: Images) -> Images:
    """The labelled images `taught`, repeated, and the sample's unlabelled ones with `start`'s answers as labels.

    A few labels alone would undo what `start` gets right elsewhere. Its answers weigh as much as ANCHOR labels.
    """
    count = len(search.labelled)
    others = torch.arange(count, len(search.sample))
    if not search.has_basis or search.costly or not len(others):
        return taught
    labels = torch.cat([search.labelled.labels, start.seen.decisions.classes[count:]])
    parallel.follow_leader([labels])
    own = torch.isin(search.labelled.rows, taught.rows).nonzero()[:, 0]
    rows = torch.cat([own.repeat(math.ceil(len(others) / ANCHOR)), others])
    return replace(search.sample.without_labels(), labels=labels)[rows]


def _norms(search: Search, start: Candidate) -> Iterator[Lesson]:
    site = search.site
    model = search.model
    adapter = search.as_asked(start)
    if site.effort == "quick" or not can_train(search, adapter):
        return
    usual: dict[str, Any] = dict(SHORT_TUNING if search.costly else TUNING)
    usual["rate_share"] = min(MAX_RATE, RATE * math.sqrt(max(1, len(search.labelled) / 10)))
    usual["rate_share"] /= GENTLER if search.costly else 1
    usual |= model.task.defaults.few_labels
    usual["adapter_rate"] = learning_rate_for(site.adapter, usual.pop("rate_share"))
    if usual["statistics"] == "batch":
        rewritten = with_own_statistics(model, adapter, search.sample, site.runtime)
        usual["statistics"] = "stored" if rewritten is None else "batch"
        adapter = adapter if rewritten is None else rewritten
    # A warp keeps a class, but may move a label of another kind, unless the task moves it too.
    warps = model.task.defaults.augment or (search.has_basis and (model.pretrained or not search.costly))
    objective = Supervised(site.name, augment=model.inputs.perturb if warps else None)

    def tuned(images: Images, share: float) -> Fitted:
        settings = usual | {"steps": round(share * usual["steps"])}
        return search.fit(adapter, [objective], settings, anchored(search, start, images))

    def run(train: Images, test: Images) -> Observation:
        return site.observe(tuned(train, FOLD_SHARE).domain, test)

    def make() -> Candidate:
        fitted = tuned(search.labelled, 1.0)
        assert fitted.domain.adapter is not None
        return replace(search.look(start.then("labels"), fitted.domain.adapter, start.kinds), trained=fitted)

    expected = EXPECTED / 2 if model.pretrained and features.can_cluster(search) else EXPECTED
    yield Lesson(start.then("labels"), cross_validated(search.labelled, 2, run), make, expected)
