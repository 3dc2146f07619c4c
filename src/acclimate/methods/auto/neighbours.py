"""Label propagation among nearest neighbours (Zhou et al. 2004).

Self-training leaves whole styles wrong, such as every crossed 7, and is sure of them. Early layers know nothing of
classes, so there those images still lie beside others of their own class, whose labels can reach them.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.engine.inference import full_images
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.support import parallel
from acclimate.support.pooling import pooled
from acclimate.support.rows import collect

MOST = 20_000  # images, as the search is quadratic
GRID, NEIGHBOURS, ROUNDS, BLOCK = 5, 7, 20, 512
SHARING, OWN = 0.95, 0.25
AGREEMENT = 0.85  # below it, looking alike says too little about the class


def relabel(model: Adaptable, domain: str, images: Images, layer: str, runtime: Runtime) -> Images | None:
    """Return up to `MOST` images with pseudo-labels propagated at `layer`, or None if neighbours agree too seldom."""
    images = images[:MOST]
    features, probabilities = _describe(model, domain, images, layer, runtime)
    near, predicted = nearest(features, NEIGHBOURS), probabilities.argmax(1)
    labels = propagate(probabilities, near).argmax(1)
    agreement = neighbour_agreement(predicted, near)
    parallel.follow_leader([labels, agreement])
    return replace(images, labels=labels) if agreement >= AGREEMENT else None


def nearest(features: Tensor, count: int) -> Tensor:
    """For each of N rows, the `count` others with the largest cosine about the mean: N×count."""
    unit = F.normalize(features - features.mean(0))
    # Both are allocated once: small results kept between large temporaries fragment the heap, by gigabytes.
    near, cosines = unit.new_empty(len(unit), count, dtype=torch.long), unit.new_empty(BLOCK, len(unit))
    for rows, found in zip(unit.split(BLOCK), near.split(BLOCK), strict=True):
        found.copy_(torch.mm(rows, unit.T, out=cosines[: len(rows)]).topk(count + 1).indices[:, 1:])
    return near


def neighbour_agreement(classes: Tensor, near: Tensor) -> Tensor:
    """The share of the N×k neighbours that have their image's class."""
    return (classes[near] == classes[:, None]).float().mean()


def propagate(probabilities: Tensor, near: Tensor, rounds: int = ROUNDS, sharing: float = SHARING) -> Tensor:
    """Repeats q ← sharing·mean(q of the neighbours) + (1 − sharing)·p, and returns q·p^OWN, which is N×K.

    The last factor lets an image that the network is sure of stand against its neighbours.
    """
    scores = probabilities
    for _ in range(rounds):
        scores = probabilities.lerp(F.embedding_bag(near, scores, mode="mean"), sharing)
    return scores * probabilities**OWN


@torch.no_grad()
def _describe(model: Adaptable, domain: str, images: Images, layer: str, runtime: Runtime) -> list[Tensor]:
    """The layer's activations on a coarse grid, and the probabilities."""
    latest: list[Tensor] = []

    def keep(_: object, __: object, output: Tensor) -> None:
        maps = output.relu()
        latest[:] = [(pooled(maps, GRID) if maps.ndim == 4 else maps).flatten(1)]

    def describe(batch: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = model.task.predict(network.outputs(batch))
        return latest[0].float(), probabilities

    model = model.on(runtime.device)
    view = model.view(domain)
    view.get_submodule(layer).register_forward_hook(keep)
    network = Network(view, model, runtime)
    with full_images("Finding neighbours", images, 64, runtime.device, 0) as batches:
        return collect((describe(batch.images) for batch in batches), len(images))
