"""What a domain makes of some images, and of slightly changed copies of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.engine.inference import counted
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.support import parallel
from acclimate.support.seeds import seeded
from acclimate.tasks import Task


def effective_classes(scores: Tensor) -> float:
    """The effective number of classes among the predictions: e^H of their shares."""
    return math.exp(float(torch.special.entr(scores.argmax(1).bincount() / len(scores)).sum()))


@dataclass(frozen=True)
class Observation:
    """A domain's predictions for the images, N×K, and for perturbed copies of them, copies×N×K."""

    task: Task
    plain: Tensor
    perturbed: Tensor
    outputs: Tensor  # the network's own, behind `plain`

    def errors(self, images: Images) -> Tensor:
        """For each image with a label: 1 if its class is wrong, or under any other task its loss."""
        known = images.known
        if self.task.categorical:
            return (self.predicted[known] != images.labels[known]).float()
        pairs = zip(self.outputs[known].split(1), images.labels[known].split(1), strict=True)
        return torch.tensor([float(self.task.loss(*pair)) for pair in pairs] if known.any() else [])

    @property
    def predicted(self) -> Tensor:
        return self.plain.argmax(1)

    @property
    def steadiness(self) -> Tensor:
        """For each image, how far its copies agree with it."""
        return torch.stack([self.task.agreement(copy, self.plain) for copy in self.perturbed]).mean(0)

    @property
    def support(self) -> Tensor:
        """For each image, the probability that its copies give to its predicted class."""
        return self.perturbed.mean(0).gather(1, self.predicted[:, None])[:, 0]

    @property
    def mix(self) -> Tensor:
        return self.predicted.bincount(minlength=self.plain.shape[1]) / len(self.plain)

    @property
    def variety(self) -> float:
        return effective_classes(self.plain)


@torch.no_grad()
def observe(
    model: Adaptable,
    domain: str,
    images: Images,
    runtime: Runtime,
    seed: int,
    copies: int,
    clean: Callable[[Tensor], Tensor] | None = None,
) -> Observation:
    """Every domain sees the same copies. `clean` filters the plain images."""
    parts, model = [], model.on(runtime.device)
    with counted("Checking", images, 32, runtime.device, seed) as batches:
        network = Network(model.view(domain), model, runtime)
        for number, batch in enumerate(batches):
            with seeded(runtime.device, "copies", seed, number):
                views = [clean(batch) if clean else batch, *(model.inputs.perturb(batch) for _ in range(copies))]
            parts.append(torch.stack([network(view).logits.cpu() for view in views]))
    joined = torch.cat(parts, dim=1)
    parallel.follow_leader([joined])  # all processes must reach one verdict
    predictions = torch.stack([model.task.predict(outputs) for outputs in joined])
    return Observation(model.task, predictions[0], predictions[1:], joined[0])
