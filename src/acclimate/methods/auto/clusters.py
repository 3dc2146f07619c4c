"""Labels from the groups that a site's photos form among the network's last features.

A pretrained network keeps photos of one kind together at a new site, even where the classifier, which has only seen
the source, cuts through the group.
"""

from dataclasses import replace

import torch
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
# Shares of the classes that the base's mean prediction covers, as e^H / K, where most are absent and where all occur.
NARROW, BROAD = 0.75, 0.9


def by_clusters(model: Adaptable, domain: str, images: Images, runtime: Runtime) -> tuple[Images, float]:
    """Some of the images, labelled by `regroup` of the domain's outputs, and the share of answers that it overrules."""
    images = images[:MOST]
    found = all_outputs(model, domain, images, runtime, 0)
    parallel.follow_leader(found)
    predictions = model.task.predict(found.logits)
    breadth = float(torch.special.entr(predictions.mean(0)).sum().exp()) / predictions.shape[1]
    labels = regroup(found.features, predictions, min(1, max(0, (breadth - NARROW) / (BROAD - NARROW))))
    return replace(images, labels=labels), float((labels != predictions.argmax(1)).float().mean())


def regroup(features: Tensor, probabilities: Tensor, evenness: float = 0.0) -> Tensor:
    """A class for each of N images, from their N×D features and N×K probabilities p.

    With the centroid c_k and the share π_k of the images now in class k, each round spreads
    q_k ∝ p_k · exp(10·(1 + e)·cos(z, c_k)) · π_k^(½ − e) among neighbours. At an evenness e of 0, rare classes fade
    away. At 1, they are favoured, which helps an even site and harms one where most classes are absent.
    """
    unit, near = F.normalize(features - features.mean(0)), nearest(features, NEIGHBOURS)
    scores = propagate(probabilities, near, sharing=SHARING)
    for _ in range(ROUNDS):
        # A trace of the probabilities keeps an emptied class defined.
        members = F.one_hot(scores.argmax(1), scores.shape[1]) + 0.01 * probabilities
        closeness = unit @ F.normalize(members.T @ unit).T
        odds = probabilities.log() + 10 * (1 + evenness) * closeness + (0.5 - evenness) * members.mean(0).log()
        scores = propagate(odds.softmax(1), near, sharing=SHARING)
    return scores.argmax(1)
