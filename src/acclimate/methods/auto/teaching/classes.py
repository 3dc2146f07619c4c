"""Teaching a classifier. The teacher gives each image probabilities, and neighbours among its features."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.methods.auto import evidence
from acclimate.methods.auto.candidate import NEIGHBOURS
from acclimate.methods.auto.head import linear_probe
from acclimate.methods.auto.neighbours import nearest, propagate
from acclimate.methods.auto.pseudo_labels import SHARING, Ballot, Voter, most_confident
from acclimate.methods.auto.search import Search
from acclimate.methods.auto.teaching import agreement, trials
from acclimate.methods.teacher.running import Teacher
from acclimate.support.rows import select

PROBED, PROBED_A_CLASS, TESTED = 800, 8, 100  # source images
OWN_SHARING = 0.85  # for the model's own answers among the teacher's neighbours
LEADER_SHARE = 0.3  # the leader's weight in the pseudo-labels, since its errors differ from the teacher's
SUREST = 0.3  # the share of each class's answers
KAPPA_SLACK = 0.1


class ClassTeaching:
    def __init__(self, search: Search, teacher: Teacher) -> None:
        self._search = search
        self._teacher = teacher
        self.leader = evidence.leader(search)
        probed = max(PROBED, PROBED_A_CLASS * len(search.model.classes))
        self._source = trials.labelled_source(search, probed if teacher.classes is None else TESTED)
        self.name = teacher.name

    @cached_property
    def voter(self) -> Voter:
        """The teacher's outputs. A feature extractor's come from a linear probe on the source, or label propagation."""
        logits, features = self._teacher.outputs(self._teacher.at_site(self._search.sample))
        neighbours = nearest(features, min(NEIGHBOURS, len(features) - 1))
        if self._teacher.classes is not None:
            return Voter(logits.softmax(1), features, neighbours)
        if self._source is not None:
            return Voter(self._probed(self._source, features).softmax(1), features, neighbours)
        own = propagate(self.leader.seen.decisions.probabilities, neighbours, sharing=OWN_SHARING)
        return Voter(F.normalize(own, p=1), features, neighbours)

    def without_labels(self) -> tuple[Images, TeacherTrial]:
        """The sample with its pseudo-labels, and whether they should be trained on."""
        voter = self.voter
        classes = voter.probabilities.argmax(1)
        if trials.only_echoes(self._search):
            trial = TeacherTrial(self.name, None if self._has_useful_features() else trials.POOR_FEATURES)
        else:
            trial = self._on_candidates() if self._source is None else self._on_source(self._source, classes)
            trial = trial.unless(self._objection(classes))
            both = voter.probabilities.lerp(self.leader.seen.decisions.probabilities, LEADER_SHARE)
            classes = propagate(both, voter.neighbours, sharing=SHARING).argmax(1)
        return self._search.sample.relabelled(classes), trial

    def with_labels(self, rows: Tensor, rival: Ballot) -> tuple[Ballot, TeacherTrial]:
        """Return the teacher's ballot and trial. It must do at least as well as `rival` on the labelled `rows`."""
        search = self._search
        labels = search.sample.labels[rows]
        ballot = Ballot.of(self.voter, rows, labels)
        stats = search.model.task.scoring.stats(ballot.votes[ballot.right.argmax(), rows].log(), labels)
        trial = trials.scored(search, self.name, "site", stats, select(search.base.seen.stats or {}, rows))
        if len(search.sample) == len(search.labelled):
            return ballot, trial.unless(trials.NO_IMAGES)
        return ballot, trial.unless(trials.ON_LABELS if ballot.right.max() < rival.right.max() else None)

    def _probed(self, source: Images, features: Tensor) -> Tensor:
        learnt = self._teacher.outputs(self._teacher.at_source(source)).features
        return linear_probe(learnt, source.labels, len(self._search.model.classes))(features)

    def _on_candidates(self) -> TeacherTrial:
        answers = (candidate.seen.decisions.logits for candidate in evidence.eligible(self._search))
        colours = agreement.colours_of(self._search.sample)
        return TeacherTrial(self.name, agreement.objection(self.voter.probabilities, answers, colours))

    def _on_source(self, source: Images, at_site: Tensor) -> TeacherTrial:
        tested = source[: min(TESTED, len(source) // 4)] if self._teacher.classes is None else source
        logits, features = self._teacher.outputs(self._teacher.at_source(tested))
        if self._teacher.classes is None:
            logits = self._probed(source[len(tested) :], features)
        stats = self._search.model.task.scoring.stats(logits, tested.labels)
        return trials.on_source(self._search, self.name, tested, stats, logits.argmax(1), self.leader, at_site)

    def _objection(self, classes: Tensor) -> str | None:
        """Return why the teacher's `classes` should be rejected, or None.

        The more consistent the model is among the teacher's neighbours, the more the teacher must agree with it. A
        model that is always wrong still reaches a kappa of one half there, so only the excess counts.
        """
        own = self.leader.seen.decisions
        surest = most_confident(own.probabilities, SUREST)
        reliability = evidence.neighbour_kappa(own.classes, self.voter.neighbours)
        if evidence.kappa(own.classes[surest], classes[surest]) < 2 * reliability - 1:
            return trials.BY_CHANCE
        neighbours = torch.cat([self.voter.neighbours, self.leader.neighbours], dim=1)
        ours, theirs = (evidence.neighbour_kappa(answers, neighbours) for answers in (own.classes, classes))
        return trials.INCONSISTENT if theirs < ours - KAPPA_SLACK else None

    def _has_useful_features(self) -> bool:
        """Return whether the teacher's neighbours share the model's classes.

        Those classes are bound to agree best among the model's own neighbours, so half of that kappa is enough.
        """
        own = self.leader.seen.decisions.classes
        theirs, ours = (evidence.neighbour_kappa(own, side.neighbours) for side in (self.voter, self.leader))
        return theirs > max(KAPPA_SLACK, ours / 2)
