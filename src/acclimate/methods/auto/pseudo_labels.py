"""Pseudo-labels for a classifier's sample, from its candidates' kept outputs. Nothing here runs the network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.evaluation.observation import effective_classes
from acclimate.methods.auto import evidence
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.neighbours import propagate
from acclimate.methods.auto.search import Search, agreed

LEAST_IMAGES, CLASS_IMAGES = 24, 3  # in all, and for a class on average, for neighbours to share a class
SHARING, SHARING_UNDER_SOURCE_MIX = 0.6, 0.8
LEAST_KAPPA = 0.4  # between the classes of neighbours
KAPPA_TEMPERATURE = 0.1
LABEL_TEMPERATURE = 1.5  # in right answers
EVEN_VOTE = 50  # the number of labels at which a tuned network's vote weighs as much as all others
SINKHORN_ROUNDS = 3
KERNEL_OFFSET, KERNEL_NOISE = 0.3, 0.3


class Voter(NamedTuple):
    """A candidate's or a teacher's probabilities, features and nearest neighbours on the sample."""

    probabilities: Tensor
    features: Tensor
    neighbours: Tensor

    @classmethod
    def of(cls, candidate: Candidate) -> "Voter":
        return cls(candidate.seen.decisions.probabilities, candidate.seen.decisions.features, candidate.neighbours)


class Ballot(NamedTuple):
    """A voter's two sets of probabilities, raw and corrected by the labels, with the score of each."""

    votes: Tensor  # 2×N×K
    right: Tensor  # each vote's expected number of right answers, on labels that it has not seen

    @classmethod
    def of(cls, voter: Voter, rows: Tensor, labels: Tensor) -> "Ballot":
        votes = torch.stack([voter.probabilities, corrected(voter.probabilities, voter.features, rows, labels)])
        return cls(votes, agreed(votes[:, rows, labels].sum(1)))


def can_propagate(search: Search, leader: Candidate) -> bool:
    """Return whether to propagate labels. It needs pretrained features or a known class mix, and enough images.

    Only pretrained features keep a class together at a new site. Classes that the base never predicts need no images.
    """
    if not search.classifies or search.shifted is False or not (search.model.pretrained or search.site.mix == "source"):
        return False
    if len(search.sample) <= max(LEAST_IMAGES, CLASS_IMAGES * effective_classes(search.base.seen.decisions.logits)):
        return False
    # Where neighbours seldom agree, propagation only feeds the commonest classes, unless the mix is known.
    agreement = evidence.neighbour_kappa(leader.seen.decisions.classes, leader.neighbours)
    return search.site.mix == "source" or agreement > LEAST_KAPPA


def without_labels(search: Search, leader: Candidate) -> Tensor:
    """The leader's classes, smoothed over its neighbours.

    With `--mix source`, the class mix cannot mislead a candidate. All that have not collapsed are then averaged, and
    one Sinkhorn step moves the result towards the source's class shares.
    """
    if search.site.mix != "source":
        return propagate(leader.seen.decisions.probabilities, leader.neighbours, sharing=SHARING).argmax(1)
    voters = evidence.eligible(search)
    kappas = torch.tensor([evidence.consistency(search, voter).kappa for voter in voters])
    probabilities = _average([voter.seen.decisions.probabilities for voter in voters], kappas / KAPPA_TEMPERATURE)
    probabilities = rebalanced(probabilities, search.source_mix)
    return propagate(probabilities, leader.neighbours, sharing=SHARING_UNDER_SOURCE_MIX).argmax(1)


def with_labels(ballots: Sequence[Ballot], neighbours: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Return N×K soft pseudo-labels: the votes weighted by accuracy, rebalanced, and propagated from the `labels`."""
    votes = [vote for ballot in ballots for vote in ballot.votes]
    probabilities = _average(votes, torch.cat([ballot.right for ballot in ballots]) / LABEL_TEMPERATURE)
    probabilities = rebalanced(probabilities, estimated_mix(probabilities, rows, labels), SINKHORN_ROUNDS)
    return spread(probabilities, neighbours, rows, labels)


def with_vote(probabilities: Tensor, vote: Tensor, labels: int) -> Tensor:
    """Blend in a tuned network's `vote`, more with more `labels`. Keep the class mix, as labels may miss classes."""
    return rebalanced(probabilities.lerp(vote, labels / (labels + EVEN_VOTE)), probabilities.mean(0), SINKHORN_ROUNDS)


def estimated_mix(probabilities: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """The site's class shares: Σ_j P(predicted j) · P(label | predicted j), where the labelled `rows` give the second.

    Each class starts with one right answer. So a class that the user left unlabelled keeps its share, which it would
    lose under the labels' own counts.
    """
    classes = probabilities.shape[1]
    confusion = probabilities[rows].T @ F.one_hot(labels, classes).float() + torch.eye(classes)
    return probabilities.mean(0) @ F.normalize(confusion, p=1)


def spread(probabilities: Tensor, neighbours: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Label propagation over the `neighbours`, with the labelled `rows` held at their labels."""
    truth = F.one_hot(labels, probabilities.shape[1]).float()
    scores = propagate(probabilities.index_copy(0, rows, truth), neighbours, sharing=SHARING)
    return agreed(F.normalize(scores, p=1).index_copy(0, rows, truth))


def corrected(probabilities: Tensor, features: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Adds a kernel ridge regression of the errors at the labelled `rows`, which get their leave-one-out values.

    With the kernel k = cos + KERNEL_OFFSET, G = (k(L, L) + KERNEL_NOISE·I)⁻¹ and α = G·(y − p), an image gets
    p + k(x, L)·α, and the labelled image i gets y_i − α_i / G_ii.
    """
    unit = F.normalize(features - features.mean(0))
    kernel = unit @ unit[rows].T + KERNEL_OFFSET
    inverse = torch.linalg.inv(kernel[rows] + KERNEL_NOISE * torch.eye(len(rows)))
    truth = F.one_hot(labels, probabilities.shape[1]).float()
    weights = inverse @ (truth - probabilities[rows])
    scores = (probabilities + kernel @ weights).index_copy(0, rows, truth - weights / inverse.diagonal()[:, None])
    return F.normalize(scores.clamp(min=1e-6), p=1)


def rebalanced(probabilities: Tensor, mix: Tensor, rounds: int = 1) -> Tensor:
    """Sinkhorn's iteration towards the class shares `mix`."""
    for _ in range(rounds):
        probabilities = F.normalize(probabilities * mix / probabilities.mean(0).clamp(min=1e-12), p=1)
    return probabilities


def most_confident(probabilities: Tensor, share: float) -> Tensor:
    """Return a mask of the most confident `share` of each class, so that hard classes keep pseudo-labels too."""
    confidences, classes = probabilities.max(1)
    same = classes[:, None] == classes
    return (same & (confidences > confidences[:, None])).sum(1) < share * same.sum(1)


def _average(votes: Sequence[Tensor], logits: Tensor) -> Tensor:
    return torch.einsum("v,vnk->nk", logits.softmax(0), torch.stack(list(votes)))
