from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from acclimate.core.passes import Passes
from acclimate.objectives.base import Objective


class Supervised(Objective):
    """Cross-entropy on a domain's labels (Schneider et al. 2018, Eq. 1).

    L = −mean Σ_k q_k ln p_k, where q = (1 − smoothing)·onehot(y) + smoothing/K.
    """

    def __init__(
        self, domain: str, *, smoothing: float = 0.0, augment: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__(labelled=[domain])
        self.domain, self.smoothing, self.augment = domain, smoothing, augment

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        domain, change = self.domain, self.augment
        logits = (passes.rerun(domain, change(passes.images(domain))) if change else passes[domain]).logits
        labels = passes.labels(domain)
        return {"cross-entropy": F.cross_entropy(logits, labels, label_smoothing=self.smoothing)}
