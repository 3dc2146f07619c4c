"""Teaching tasks other than classification. The teacher gives each image a pseudo-label, such as a mask or boxes."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.engine.inference import predictor
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.methods.auto import evidence
from acclimate.methods.auto.head import Head, linear_probe
from acclimate.methods.auto.search import Search
from acclimate.methods.auto.teaching import trials
from acclimate.methods.teacher.running import Teacher
from acclimate.model import Domain
from acclimate.support.rows import Stats, join, select

PROBED, TESTED = 128, 32  # images
UPSAMPLING = 8  # of the patches' logits, for smooth edges


class LabelTeaching:
    def __init__(self, search: Search, teacher: Teacher) -> None:
        self._search = search
        self._teacher = teacher
        self.leader = evidence.leader(search)
        self._source = trials.labelled_source(search, PROBED + TESTED if teacher.classes is None else TESTED)
        self._images = search.images[: len(search.sample)]
        self.name = teacher.name

    def without_labels(self) -> tuple[Images, TeacherTrial]:
        """The sample's images with their pseudo-labels, and whether those should be trained on."""
        view = self._teacher.at_site(self._images)
        if self._source is None:
            taught = self._taught(self._images, view, self._probe([]))
            agrees = trials.agrees_above_chance(self.leader.seen, taught.labels)
            return taught, TeacherTrial(self.name, None if agrees else trials.BY_CHANCE)
        tested = self._source[: min(TESTED, len(self._source) // 2)]
        probe = self._probe([self._source[len(tested) :]])
        taught = self._taught(self._images, view, probe)
        answers = self._taught(tested, self._teacher.at_source(tested), probe)
        stats = self._stats(answers, tested)
        trial = trials.on_source(self._search, self.name, tested, stats, answers.labels, self.leader, taught.labels)
        return taught, trial

    def with_labels(self, labelled: Images, rival: Stats) -> tuple[Images, TeacherTrial]:
        """The unlabelled images with their pseudo-labels. The teacher must beat the `rival` on the `labelled` ones."""
        search = self._search
        rows = search.rows_of(labelled)
        labelled = search.labelled[rows]
        probe = self._probe([labelled] if self._source is None else [labelled, self._source])
        stats = self._stats(self._taught(labelled, self._teacher.at_site(labelled), probe), labelled)
        trial = TeacherTrial(self.name)
        if probe is None:  # a probe's score on the labels that it has learnt would mislead
            trial = trials.scored(search, self.name, "site", stats, select(search.base.seen.stats or {}, rows))
        others = self._images[~self._images.known]
        if not len(others):
            return others, trial.unless(trials.NO_IMAGES)
        if (
            search.model.task.scoring.errors_in(stats).mean()
            >= search.model.task.scoring.errors_in(select(rival, rows)).mean()
        ):
            return others, trial.unless(trials.ON_LABELS)
        return self._taught(others, self._teacher.at_site(others), probe), trial

    def _taught(self, images: Images, view: Images, probe: Head | None) -> Images:
        if probe is None:
            return images.relabelled(self._teacher.labels(view))
        return images.relabelled(_mask(probe, patches) for patches in self._teacher.patches(view))

    def _probe(self, labelled: list[Images]) -> Head | None:
        """Return a feature extractor's linear probe, fitted to these masks or the model's own. Others get None."""
        if self._teacher.classes is not None:
            return None
        features, labels = [], []
        for images in labelled or [self._images[:PROBED].relabelled(self._own_masks())]:
            masks = (mask for batch in images[:PROBED].full_images(1) for mask in batch.labels)
            for patches, mask in zip(self._teacher.patches(images[:PROBED]), masks, strict=True):
                features.append(patches.flatten(1).T)
                labels.append(F.interpolate(mask[None, None], patches.shape[1:], mode="nearest-exact").flatten())
        classes = len(self._search.model.classes)
        known = torch.cat(labels) < classes
        return linear_probe(torch.cat(features)[known], torch.cat(labels)[known].long(), classes)

    def _own_masks(self) -> Iterator[Tensor]:
        site = self._search.site
        site.model.put(site.name, Domain(self.leader.adapter))
        predict = predictor(site.model, site.name, site.runtime)
        results = itertools.chain.from_iterable(predict(batch.images) for batch in self._images[:PROBED].full_images(1))
        return map(site.model.task.annotations.pseudo_label, results)

    def _stats(self, taught: Images, truth: Images) -> Stats:
        pairs = zip(taught.full_images(1), truth.full_images(1), strict=True)
        return join(
            (self._search.model.task.scoring.stats(ours.labels, true.labels) for ours, true in pairs), len(truth)
        )


def _mask(probe: Head, patches: Tensor) -> Tensor:
    logits = probe(patches.movedim(0, -1)).movedim(-1, 0)
    return F.interpolate(logits[None], scale_factor=UPSAMPLING, mode="bilinear")[0].argmax(0).byte()
