"""What a domain makes of some images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.backbones.outputs import Outputs, check_outputs
from acclimate.data.images import Images
from acclimate.engine.inference import collect, counted
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.support import parallel
from acclimate.support.seeds import seeded
from acclimate.tasks import Classification, Task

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

    @property
    def decisions(self) -> "Observation":
        """With a row for each choice among the classes, so that pixels can be judged as images are."""
        if not self.task.spatial:
            return self
        features = self.outputs.features.movedim(1, -1).flatten(0, -2)
        return Observation(Classification(), Outputs(self.task.class_logits(self.outputs.logits), features))

    def changed_from(self, other: "Observation") -> float:
        return 1 - float(self.task.agreement(self.predictions, other.predictions).mean())


@torch.no_grad()
def observe(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int, warp: bool) -> Observation:
    """With `warp`, every domain sees the same warped copies."""
    model, task = model.on(runtime.device), model.task
    network = Network(model.view(domain), model, runtime).summary
    with counted("Checking", images, 32, runtime.device, seed) as batches:
        outputs = Outputs(*collect(map(network, batches), len(images)))
    parallel.follow_leader(outputs)  # all processes must reach one verdict
    check_outputs(outputs.logits, [domain])
    if not warp:
        return Observation(task, outputs)
    first = next(images.batches(WARPED_LARGE if model.inputs.large else WARPED, runtime.device, seed))
    with seeded(runtime.device, "copies", seed):
        if task.spatial:
            return Observation(task, outputs, _steady_pixels(model, network, first, Observation(task, outputs).classes))
        warped = network(model.inputs.perturb(first)).logits.cpu()
    agreement = task.agreement(task.predict(warped), task.predict(outputs.logits[: len(first)]))
    return Observation(task, outputs, float(agreement.mean()))


def _steady_pixels(model: Adaptable, network: Callable[[Tensor], Outputs], images: Tensor, classes: Tensor) -> float:
    warped, moved = model.task.warped(model.inputs.perturb, images, classes[: len(images)].to(images.device))
    return 1 - float(model.task.errors(network(warped).logits, moved).mean())
