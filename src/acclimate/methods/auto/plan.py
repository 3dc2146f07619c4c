"""What `auto` derives from a set of labels before tuning: a starting candidate, pseudo-labels and a new head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.methods.auto import pseudo_labels
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.head import with_new_head
from acclimate.methods.auto.pseudo_labels import Ballot, Voter
from acclimate.methods.auto.search import Search, agreed
from acclimate.methods.auto.teaching import ClassTeaching, LabelTeaching, Teaching
from acclimate.support.rows import select

# Each pair is without a teacher, and with one that has passed its test.
CONFIDENT = 0.6, 0.9  # the share of each class's pseudo-labels that is trained on
LABEL_SHARE = 0.55, 0.25  # of a batch, at least; the rest has pseudo-labels


@dataclass(frozen=True)
class Plan:
    search: Search
    labelled: Images  # the images whose labels may be read
    start: Candidate
    probabilities: Tensor | None = None  # for a classifier, the N×K soft pseudo-labels of the sample
    trial: TeacherTrial | None = None
    from_teacher: Images | None = None  # in another task, the unlabelled images under the teacher's labels

    @classmethod
    def of(cls, search: Search, starts: Sequence[Candidate], held_out: Images, teaching: Teaching | None) -> "Plan":
        """Return the plan made from all labels except those of the `held_out` images."""
        labelled = search.images[search.images.known & ~torch.isin(search.images.rows, held_out.rows)]
        if search.classifies:
            assert not isinstance(teaching, LabelTeaching)
            return cls._by_votes(search, labelled, starts, teaching)
        scores = agreed(torch.tensor([_score(search, start, search.rows_of(labelled)) for start in starts]))
        return cls(search, labelled, starts[int(scores.argmax())])

    @classmethod
    def _by_votes(
        cls, search: Search, labelled: Images, starts: Sequence[Candidate], teaching: ClassTeaching | None
    ) -> "Plan":
        rows = search.rows_of(labelled)
        labels = search.sample.labels[rows]
        ballots = {start: Ballot.of(Voter.of(start), rows, labels) for start in starts}
        start = max(starts, key=lambda start: float(ballots[start].right.sum()))
        counted, neighbours, trial = list(ballots.values()), start.neighbours, None
        if teaching is not None:
            ballot, trial = teaching.with_labels(rows, ballots[start])
            if trial.objection is None:
                counted, neighbours = [*counted, ballot], teaching.voter.neighbours
        return cls(search, labelled, start, pseudo_labels.with_labels(counted, neighbours, rows, labels), trial)

    def with_teacher(self, teaching: Teaching | None) -> "Plan":
        """Return the plan with a teacher's masks or boxes. They are slow to make, so `of` leaves them out."""
        if not isinstance(teaching, LabelTeaching):
            return self
        images, trial = teaching.with_labels(self.labelled, self.start.seen.stats or {})
        return replace(self, trial=trial, from_teacher=None if trial.objection else images)

    @property
    def is_taught(self) -> bool:
        """Whether an accepted teacher contributed to a classifier's pseudo-labels."""
        return self.probabilities is not None and self.trial is not None and self.trial.objection is None

    @property
    def trusted(self) -> int:
        """The number of labels to train on: the site's, or the whole sample if a teacher pseudo-labelled it."""
        return max(int(self.search.images.known.sum()), len(self.search.sample) * self.is_taught)

    @cached_property
    def with_head(self) -> Candidate:
        rows = self.search.rows_of(self.labelled)
        if self.probabilities is None:
            return with_new_head(self.search, self.start, rows, self.search.labelled.labels[rows])
        rows = torch.cat([rows.repeat(self._repeats), self.pseudo_labelled])
        return with_new_head(self.search, self.start, rows, self.probabilities.argmax(1)[rows])

    @cached_property
    def pseudo_labelled(self) -> Tensor:
        """The sample's rows whose pseudo-labels are trained on."""
        if self.probabilities is None:
            return torch.arange(0)
        rows = torch.arange(len(self.search.labelled), len(self.search.sample) - self.search.reserved)
        return rows[pseudo_labels.most_confident(self.probabilities[rows], CONFIDENT[self.is_taught])]

    @property
    def images(self) -> Images:
        """The labelled images, repeated so that they fill their share of a batch, and the pseudo-labelled ones."""
        if self.probabilities is None:
            return self.labelled
        rows = [self.labelled.rows] * self._repeats + [self.search.sample.rows[self.pseudo_labelled]]
        labels = [self.labelled.labels] * self._repeats + [self.probabilities.argmax(1)[self.pseudo_labelled]]
        return replace(self.labelled, rows=torch.cat(rows), labels=torch.cat(labels))

    @property
    def _repeats(self) -> int:
        share = LABEL_SHARE[self.is_taught]
        return max(1, round(len(self.pseudo_labelled) / len(self.labelled) * share / (1 - share)))


Pick = Callable[[Plan], Candidate]


def _score(search: Search, candidate: Candidate, rows: Tensor) -> float:
    task = search.model.task
    stats = select(candidate.seen.stats or {}, rows)
    return (
        task.scoring.leading_metric(stats) if task.gain_scale.pooled else -float(task.scoring.errors_in(stats).mean())
    )
