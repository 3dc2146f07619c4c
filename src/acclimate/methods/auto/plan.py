"""What some of the labels lead to before any tuning: a start, pseudo-labels and a new head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.methods.auto import pseudo_labels
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.head import with_new_head
from acclimate.methods.auto.search import Search, agreed
from acclimate.support.rows import select

CONFIDENT = 0.6  # the share of each class's pseudo-labels that is trained on
LABEL_SHARE = 0.55  # of a batch, at least; the rest has pseudo-labels


@dataclass(frozen=True)
class Plan:
    search: Search
    labelled: Images  # the images whose labels may be read
    start: Candidate
    probabilities: Tensor | None = None  # a classifier's, behind the sample's pseudo-labels

    @classmethod
    def of(cls, search: Search, starts: Sequence[Candidate], held_out: Images) -> "Plan":
        """From all labels but those of the images that are `held_out`."""
        labelled = search.images[search.images.known & ~torch.isin(search.images.rows, held_out.rows)]
        rows = search.rows_of(labelled)
        if search.classifies:
            return cls(search, labelled, *pseudo_labels.with_labels(search, starts, rows))
        scores = agreed(torch.tensor([_score(search, start, rows) for start in starts]))
        return cls(search, labelled, starts[int(scores.argmax())])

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
        return rows[pseudo_labels.most_confident(self.probabilities[rows], CONFIDENT)]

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
        return max(1, round(len(self.pseudo_labelled) / len(self.labelled) * LABEL_SHARE / (1 - LABEL_SHARE)))


Pick = Callable[[Plan], Candidate]


def _score(search: Search, candidate: Candidate, rows: Tensor) -> float:
    task = search.model.task
    stats = select(candidate.seen.stats or {}, rows)
    return task.leading_metric(stats) if task.gain_scale.pooled else -float(task.errors_in(stats).mean())
