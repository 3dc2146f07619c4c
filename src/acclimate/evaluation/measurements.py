"""Builds each adapter's `Trial` from the networks' predictions and the labels that may be used to judge it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from acclimate.data.images import Images
from acclimate.data.sheets import Row
from acclimate.engine.runtime import Runtime
from acclimate.evaluation import disputes
from acclimate.evaluation.baseline import Baseline, SideBySide, side_by_side
from acclimate.evaluation.falls import ClassPredictions
from acclimate.evaluation.gain import Trial
from acclimate.evaluation.misreadings import stop_if_mispaired
from acclimate.evaluation.sampling import informative, order_seed
from acclimate.evaluation.units import Order, clusters_of, units_of
from acclimate.model import Adaptable
from acclimate.summaries.duplicates import keeping_looks
from acclimate.summaries.memory import recognise
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

NEARLY_ALL = 0.9  # the share of the needed labels from which every image of a group is scored


class Selection(NamedTuple):
    """How the user says that images were chosen and grouped, and the seed that `label` was given."""

    random: bool
    group: str | None
    seed: int


@dataclass(frozen=True, kw_only=True)
class SiteTrial(Trial):
    """A trial on a site's real labels, with its per-class predictions and the images that were left out."""

    predictions: ClassPredictions | None
    left_out: np.ndarray  # which images its training rules out


class Measurements:
    """Runs the baseline and the adapters, and refuses labels that cannot judge them. `trials` are by adapter."""

    def __init__(
        self,
        model: Adaptable,
        names: Sequence[str],
        baseline: Baseline,
        images: Images,
        answers: Sequence[Row] | None,
        selection: Selection,
        runtime: Runtime,
    ) -> None:
        self.model = model
        self.baseline = baseline
        self.images = images
        self.selection = selection
        self.runtime = runtime
        random, group, seed = selection
        self.units = units_of(images, group)  # each image's group
        self.answered: dict[str, disputes.Answered] = {}  # by adapter, if the labels are answers about disputed boxes
        known = images.known.numpy()
        if answers is None:
            self.results = side_by_side(baseline, model, names, keeping_looks(images), runtime, seed)
            if not known.any() and any(bound.any() for bound in self.results.bounds.values()):
                raise InputError(f"{images.name} has no labels. {model.task.gain_scale.remedy}")
        else:
            given = disputes.answers_about(images, answers, Path(images.label_file or ""))
            found = disputes.disputes_for(baseline, model, names, keeping_looks(images), runtime, seed)
            self.answered = {name: disputes.answered(found[name], given) for name in names}
            bounds = {name: torch.from_numpy(disputes.counts_of(found[name])) for name in names}
            self.results = SideBySide({name: {} for name in (SOURCE, *names)}, bounds, {}, {})
        if known.all() or random:  # otherwise the labels may be of the base's mistakes only
            stop_if_mispaired(model, images, self.results.stats[SOURCE])

        self.predicted = images.among(images.predicted).numpy()  # which labels are acclimate's own predictions
        for stats in filter(None, self.results.stats.values()):
            model.task.check_errors(stats)
            self.predicted[known] |= model.task.scoring.echoes(stats).numpy()
        self.predicted &= known & ~images.among(images.confirmed).numpy()
        changes = torch.stack(list(self.results.bounds.values())).double().sum(0).numpy()
        # Each image's video, scene or group.
        self.clusters = self.units if group else clusters_of(images, model.preprocessing is not None, changes)
        self.order_seed = order_seed(baseline, model, names, images.drawn, seed)
        self.trials = {name: self._trial(name) for name in names}

    @property
    def for_measuring(self) -> np.ndarray:
        """A mask of the images whose labels may be used to measure: the reserved ones, or all if none are."""
        images = self.images
        return images.among(images.measuring).numpy() if images.measuring else np.ones(len(images), bool)

    def _trial(self, name: str) -> SiteTrial:
        random, group, _ = self.selection
        images, stats, answered = self.images, self.results.stats, self.answered.get(name)
        known = images.known.numpy()
        changes = self.results.bounds[name].double().numpy()
        labelled = self.for_measuring & (known if answered is None else answered.unanswered < changes)
        learnt, reveals_others = recognise(self.baseline.memories_with(self.model, name), images)
        left_out = np.isin(self.units, self.units[learnt])
        if (reveals_others & labelled).any():
            left_out |= labelled
        trusted = labelled & ~self.predicted & ~left_out
        needed = informative(self.model.task, changes) & ~left_out
        whole = group is not None and (random or (trusted & needed).sum() >= NEARLY_ALL * needed.sum())
        predictions = answered and answered.predictions
        if answers := self.results.answers:
            before, after, labels = (side.numpy() for side in (answers[SOURCE], answers[name], images.labels))
            predictions = ClassPredictions.of_classes(before, after, labels, trusted)
        return SiteTrial(
            task=self.model.task,
            before=stats[SOURCE],
            after=stats[name],
            scored=known,
            trusted=trusted,
            bounds=changes,
            order=Order.of(images.items, self.units, ~left_out & (known | (not random)), self.order_seed, whole),
            answered=answered and answered.gains,
            unanswered=answered and answered.unanswered,
            clusters=None if group else self.clusters,
            familiar=np.isin(self.clusters, self.clusters[learnt]),
            predictions=predictions,
            left_out=left_out,
        )
