"""A domain's outputs on some images, with the stats of those that have labels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from acclimate.backbones.outputs import Outputs
from acclimate.data.images import Images
from acclimate.engine.inference import all_outputs, measure
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.support import parallel
from acclimate.support.rows import Stats
from acclimate.support.seeds import seeded
from acclimate.tasks import Task
from acclimate.tasks.records import Decisions

WARPED = 256, 16  # images, for a cheap and for a costly network


def effective_classes(scores: Tensor) -> float:
    """The effective number of classes among the predictions: e^H of their shares."""
    return math.exp(float(torch.special.entr(scores.argmax(1).bincount() / len(scores)).sum()))


@dataclass(frozen=True)
class Observation:
    task: Task
    outputs: Outputs  # the task's summary
    stats: Stats | None = None  # of the labelled images, if there are any
    steadiness: float = 1.0  # how far warped copies of the first images agree with them
    taught: bool = False  # whether they follow an accepted teacher, who then also saw their class mix

    @classmethod
    def of(cls, task: Task, outputs: Outputs, images: Images) -> "Observation":
        """Build an observation from the outputs of full images, not windows."""
        known = images.known
        return cls(
            task, outputs, task.scoring.stats(outputs.logits[known], images.labels[known]) if known.any() else None
        )

    def __len__(self) -> int:
        return len(self.outputs.logits)

    @property
    def predictions(self) -> Tensor:
        return self.task.predict(self.outputs.logits)

    @cached_property
    def _decisions(self) -> Decisions | None:
        return self.task.label_free.decisions(self.outputs)

    @property
    def decides(self) -> bool:
        """Whether the outputs are choices among classes."""
        return self._decisions is not None

    @property
    def decisions(self) -> Decisions:
        assert self._decisions is not None
        return self._decisions

    @property
    def classifies(self) -> bool:
        """Whether each image gets one class."""
        return self.decides and self.decisions.per_image == 1

    def changed_from(self, other: "Observation") -> float:
        return 1 - float(self.task.agreement(self.predictions, other.predictions).mean())


def scored(
    model: Adaptable, domain: str, outputs: Outputs, images: Images, labelled: Images, runtime: Runtime, seed: int
) -> Observation:
    """Return an observation of `outputs`. Windows cannot be scored, so `labelled` images then run at full size."""
    if not images.windowed:
        return Observation.of(model.task, outputs, images)
    return Observation(model.task, outputs, measure(model, domain, labelled, runtime, seed) if len(labelled) else None)


@torch.no_grad()
def observe(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int, warp: bool) -> Observation:
    """Run a domain on the images. With `warp`, also measure its steadiness on warped copies, the same for all."""
    model = model.on(runtime.device)
    outputs = all_outputs(model, domain, images, runtime, seed, batch_size=32)
    parallel.follow_leader(outputs)  # all processes must reach one verdict
    seen = scored(model, domain, outputs, images, images.labelled(), runtime, seed)
    if not warp:
        return seen
    network = Network(model.view(domain), model, runtime)
    first = next(images.batches(model.budget.images(*WARPED), runtime.device, seed))
    with seeded(runtime.device, "copies", seed):
        steadiness = model.task.label_free.steadiness(
            lambda batch: network.summary(batch).logits, model.inputs.displace, first, outputs.logits[: len(first)]
        )
    return replace(seen, steadiness=steadiness)
