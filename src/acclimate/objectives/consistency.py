from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.entropy import imbalance
from acclimate.objectives.passes import Passes


class Consistency(Objective):
    """Confident predictions are pseudo-labels for augmented copies of their images (FixMatch, Sohn et al. 2020).

    L = mean(1[max p(x) > threshold] · CE(p(augment(x)), argmax p(x))) − balance·H(mean p(augment(x))).
    Without the second term classes may merge; with it, they are assumed to be about equally frequent.
    With the shares `mix`, the entropy gives way to −KL(mean p ‖ mix), which holds the classes to those instead.
    `augment` is by default the small change that suits the model's inputs.
    """

    mix: Tensor | None

    def __init__(
        self,
        domain: str,
        *,
        threshold: float = 0.6,
        balance: float = 1.0,
        mix: Tensor | None = None,
        augment: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(domain)
        self.domain, self.threshold, self.balance, self.augment = domain, threshold, balance, augment
        self.register_buffer("mix", mix, persistent=False)

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        augment = self.augment or passes.inputs.perturb
        outputs = passes[self.domain]
        confidence, labels = passes.class_logits(outputs).detach().softmax(1).max(1)
        unsure = int(passes.task.codec.blank)
        labels = labels.where(confidence > self.threshold, unsure).view(-1, *outputs.logits.shape[2:])
        images, labels = passes.task.annotations.warped(augment, passes.images(self.domain), labels)
        logits = passes.class_logits(passes.rerun(self.domain, images))
        losses = F.cross_entropy(logits, labels.flatten(), ignore_index=unsure, reduction="none")
        return {"consistency": losses.mean(), "diversity": self.balance * imbalance(logits, self.mix)}
