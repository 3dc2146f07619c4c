"""Labels from the groups that a site's photos form among the network's last features.

A pretrained network keeps photos of one kind together at a new site, even where the classifier, which has only seen
the source, cuts through the group.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.engine.inference import all_outputs
from acclimate.engine.runtime import Runtime
from acclimate.methods.auto.neighbours import nearest, propagate
from acclimate.model import Adaptable
from acclimate.support import parallel

MOST = 4000  # photos, as each takes a pass through the network
NEIGHBOURS, SHARING, ROUNDS = 5, 0.8, 5
CLOSENESS, SHARE = 10.0, 0.5


def by_clusters(model: Adaptable, domain: str, images: Images, runtime: Runtime) -> tuple[Images, float]:
    """Some of the images, labelled by `regroup` of the domain's outputs, and the share of answers that it overrules."""
    images = images[:MOST]
    found = all_outputs(model, domain, images, runtime, 0)
    parallel.follow_leader(found)
    predictions = model.task.predict(found.logits)
    labels = regroup(found.features, predictions)
    return replace(images, labels=labels), float((labels != predictions.argmax(1)).float().mean())


def regroup(features: Tensor, probabilities: Tensor) -> Tensor:
    """A class for each of N images, from their N×D features and N×K probabilities p.

    With the centroid c_k and the share π_k of the images now in class k, each round spreads
    q_k ∝ p_k · exp(CLOSENESS·cos(z, c_k)) · π_k^SHARE among neighbours. The shares are estimated, so no mix is assumed.
    """
    unit, near = F.normalize(features - features.mean(0)), nearest(features, NEIGHBOURS)
    scores = propagate(probabilities, near, sharing=SHARING)
    for _ in range(ROUNDS):
        # A trace of the probabilities keeps an emptied class defined.
        members = F.one_hot(scores.argmax(1), scores.shape[1]) + 0.01 * probabilities
        closeness = unit @ F.normalize(members.T @ unit).T
        odds = probabilities.log() + CLOSENESS * closeness + SHARE * members.mean(0).log()
        scores = propagate(odds.softmax(1), near, sharing=SHARING)
    return scores.argmax(1)
