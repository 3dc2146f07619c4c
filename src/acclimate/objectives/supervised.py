from collections.abc import Callable

from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes


class Supervised(Objective):
    """The task's loss on a domain's labels: for classes, cross-entropy (Schneider et al. 2018, Eq. 1)."""

    def __init__(
        self, domain: str, *, smoothing: float = 0.0, augment: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__(labelled=[domain])
        self.domain, self.smoothing, self.augment = domain, smoothing, augment

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        domain = self.domain
        labels = passes.labels(domain)
        images = None
        if self.augment:
            images, labels = passes.task.annotations.warped(self.augment, passes.images(domain), labels)
        return {passes.task.loss_name: passes.loss(domain, labels, images, self.smoothing)}
