import math

from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.tasks.records import entropy


def diversity(logits: Tensor) -> Tensor:
    """H(mean p) for logits N×K: ln K when the batch uses all classes equally, 0 when it uses one."""
    return entropy(logits.log_softmax(1).logsumexp(0) - math.log(len(logits)))


class Entropy(Objective):
    """Confident predictions: L = weight·mean H(p). On its own, it is lowest when everything is one class."""

    def __init__(self, domain: str, *, weight: float = 1.0) -> None:
        super().__init__(domain)
        self.domain, self.weight = domain, weight

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        return {"entropy": self.weight * passes.task.uncertainty(passes[self.domain].logits).mean()}


class InfoMax(Objective):
    """Confident predictions that use all classes: L = mean H(p) − H(mean p) (SHOT-IM, Liang et al. 2020).

    The second term assumes that the classes are about equally frequent.
    """

    def __init__(self, domain: str) -> None:
        super().__init__(domain)
        self.domain = domain

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        logits = passes.class_logits(passes[self.domain])
        return {"entropy": entropy(logits).mean(), "diversity": -diversity(logits)}
