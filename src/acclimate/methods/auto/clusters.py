"""Labels from the groups that a site's images form among the network's last features.

A pretrained network keeps images of one kind together at a new site, even where the head, which has only seen the
source, cuts through the group.
"""

import torch.nn.functional as F
from torch import Tensor

from acclimate.methods.auto.neighbours import nearest, propagate

LEAST_IMAGES, CLASS_IMAGES = 24, 3  # in all, and for a class on average, for groups to form
NEIGHBOURS, SHARING, ROUNDS = 5, 0.8, 5
SHARPNESS = 10  # of the cosine, beside a logarithm of odds
BALANCING = 30  # rounds


def by_centroids(features: Tensor, probabilities: Tensor) -> Tensor:
    """A class for each of N images, from N×D features and N×K probabilities: rounds of nearest centroids by cosine."""
    unit = F.normalize(features)
    members = probabilities
    for _ in range(ROUNDS):
        members = F.one_hot((unit @ F.normalize(members.T @ unit).T).argmax(1), members.shape[1]).float()
    return members.argmax(1)


def regroup(features: Tensor, probabilities: Tensor, anchors: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """As `by_centroids`, but the probabilities p keep a say, and rare classes fade, so it suits an uneven mix.

    With the centroid c_k and the share π_k of the images now in class k, each round spreads
    q_k ∝ p_k · exp(SHARPNESS·cos(z, c_k)) · √π_k among neighbours. `anchors` are rows, and the labels that they keep.
    """

    def spread(odds: Tensor) -> Tensor:
        if anchors is not None:
            odds = odds.index_copy(0, anchors[0], F.one_hot(anchors[1].long().flatten(), odds.shape[1]).float())
        return propagate(odds, near, sharing=SHARING)

    unit = F.normalize(features - features.mean(0))
    near = nearest(features, NEIGHBOURS)
    probabilities = probabilities.clamp(min=1e-20)
    scores = spread(probabilities)
    for _ in range(ROUNDS):
        # A trace of the probabilities keeps an emptied class defined.
        members = F.one_hot(scores.argmax(1), scores.shape[1]) + 0.01 * probabilities
        closeness = unit @ F.normalize(members.T @ unit).T
        scores = spread((probabilities.log() + SHARPNESS * closeness + members.mean(0).log() / 2).softmax(1))
    return scores.argmax(1)


def evened(probabilities: Tensor) -> Tensor:
    """Each class's odds are scaled until all classes are equally common (Sinkhorn's iteration)."""
    probabilities = probabilities.double().clamp(min=1e-30)
    for _ in range(BALANCING):
        probabilities = F.normalize(probabilities / probabilities.mean(0), p=1)
    return probabilities.float()
