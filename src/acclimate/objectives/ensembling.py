from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes

EPSILON = 1e-6


class SelfEnsembling(Objective):
    """Self-ensembling (French et al. 2018): agree with a confident teacher that sees another augmentation.

    With m = 1[max p_teacher > threshold] and p̄ the student's batch mean:
    consistency = mean(m · mean_k (p − p_teacher)²), over the whole batch, so an empty mask gives 0, and
    balance = mean(m) · Σ_k −[ln p̄_k / K + (1 − 1/K) ln(1 − p̄_k)].
    The teacher is the run's weight average, so set `average`, to 0.99 for instance.

    The squared error has almost no gradient where the two disagree most, and needs hundreds of epochs. With a
    `temperature`, the cross-entropy against softmax(teacher's logits / temperature) replaces it.
    """

    def __init__(
        self,
        target: str,
        *,
        weight: float = 3.0,
        balance: float = 0.005,
        threshold: float = 0.96837722,
        temperature: float | None = None,
        augment: Callable[[Tensor], Tensor] | None = None,
        teacher_augment: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(target)
        self.target, self.augment, self.teacher_augment = target, augment, teacher_augment or augment
        self.weight, self.balance, self.threshold, self.temperature = weight, balance, threshold, temperature

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        images, usual = passes.images(self.target), passes.inputs.augment
        student = passes.class_logits(passes.rerun(self.target, (self.augment or usual)(images)))
        teacher = passes.class_logits(passes.teacher(self.target, (self.teacher_augment or usual)(images)))
        mask = (teacher.softmax(1).amax(1) > self.threshold).float()
        if self.temperature:
            gaps = F.cross_entropy(student, (teacher / self.temperature).softmax(1), reduction="none")
        else:
            gaps = (student.softmax(1) - teacher.softmax(1)).square().mean(1)
        mean, even = student.softmax(1).mean(0), 1 / student.shape[1]
        imbalance = -(even * torch.log(mean + EPSILON) + (1 - even) * torch.log(1 - mean + EPSILON)).sum()
        return {
            "consistency": self.weight * (mask * gaps).mean(),
            "balance": self.weight * self.balance * mask.mean() * imbalance,
        }
