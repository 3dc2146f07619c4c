"""What a domain makes of some images."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.core.outputs import Outputs, check_outputs
from acclimate.data.images import Images
from acclimate.engine.inference import collect, counted
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.support import parallel
from acclimate.support.seeds import seeded
from acclimate.tasks import Task

WARPED, WARPED_LARGE = 256, 16  # images; steadiness is only shown, so it gets little of the time


def effective_classes(scores: Tensor) -> float:
    """The effective number of classes among the predictions: e^H of their shares."""
    return math.exp(float(torch.special.entr(scores.argmax(1).bincount() / len(scores)).sum()))


@dataclass(frozen=True)
class Observation:
    task: Task
    outputs: Outputs
    steadiness: float = 1.0  # how far warped copies of the first images agree with them

    @property
    def predictions(self) -> Tensor:
        return self.task.predict(self.outputs.logits)

    @property
    def classes(self) -> Tensor:
        return self.predictions.argmax(1)

    @property
    def mix(self) -> Tensor:
        return self.classes.flatten().bincount(minlength=self.predictions.shape[1]) / self.classes.numel()

    def changed_from(self, other: "Observation") -> float:
        return 1 - float(self.task.agreement(self.predictions, other.predictions).mean())


@torch.no_grad()
def observe(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int, warp: bool) -> Observation:
    """With `warp`, every domain sees the same warped copies."""
    model, task = model.on(runtime.device), model.task
    network = Network(model.view(domain), model, runtime)
    with counted("Checking", images, 32, runtime.device, seed) as batches:
        outputs = Outputs(*collect(map(network, batches), len(images)))
    parallel.follow_leader(outputs)  # all processes must reach one verdict
    check_outputs(outputs.logits, [domain])
    if not warp:
        return Observation(task, outputs)
    first = next(images.batches(WARPED_LARGE if model.inputs.large else WARPED, runtime.device, seed))
    with seeded(runtime.device, "copies", seed):
        warped = network(model.inputs.perturb(first)).logits.cpu()
    agreement = task.agreement(task.predict(warped), task.predict(outputs.logits[: len(first)]))
    return Observation(task, outputs, float(agreement.mean()))
