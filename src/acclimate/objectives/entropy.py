import math

from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.tasks.records import entropy


def diversity(logits: Tensor) -> Tensor:
    """H(mean p) for logits N×K: ln K when the batch uses all classes equally, 0 when it uses one."""
    return entropy(logits.log_softmax(1).logsumexp(0) - math.log(len(logits)))


def imbalance(logits: Tensor, mix: Tensor | None) -> Tensor:
    """KL(mean p ‖ mix). Without a `mix` it is −H(mean p), which differs from that for an even mix by a constant."""
    if mix is None:
        return -diversity(logits)
    return -diversity(logits) - (logits.softmax(1).mean(0) * mix.log()).sum()


class Entropy(Objective):
    """Confident predictions: L = weight·mean H(p). On its own, it is lowest when everything is one class."""

    def __init__(self, domain: str, *, weight: float = 1.0) -> None:
        super().__init__(domain)
        self.domain, self.weight = domain, weight

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        return {"entropy": self.weight * passes.task.uncertainty(passes[self.domain].logits).mean()}


class InfoMax(Objective):
    """Confident predictions that use all classes: L = mean H(p) − H(mean p) (SHOT-IM, Liang et al. 2020).

    The second term assumes that the classes are about equally frequent. With the shares `mix`, it gives way to
    KL(mean p ‖ mix), which holds the classes to those instead.
    """

    mix: Tensor | None

    def __init__(self, domain: str, *, mix: Tensor | None = None) -> None:
        super().__init__(domain)
        self.domain = domain
        self.register_buffer("mix", mix, persistent=False)

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        logits = passes.class_logits(passes[self.domain])
        return {"entropy": entropy(logits).mean(), "diversity": imbalance(logits, self.mix)}
