"""The terms of VADA and DIRT-T (Shu et al. 2018)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes

# The search starts this far out, as a share of the radius. The published 1e-6 vanishes in float32, and anything
# much below this in bf16.
PROBE = 0.5


def divergence(fixed: Tensor, logits: Tensor) -> Tensor:
    """mean KL(sg softmax(fixed) ‖ softmax(logits))."""
    return F.kl_div(logits.log_softmax(1), fixed.detach().log_softmax(1), reduction="batchmean", log_target=True)


def unit(x: Tensor) -> Tensor:
    """Each image scaled to an L2 norm of 1."""
    return F.normalize(x.flatten(1), eps=1e-30).view_as(x)


class Vat(Objective):
    """Virtual adversarial training: L = weight·KL(sg p(x) ‖ p(x + r)), for the worst r of a given norm.

    One gradient step from a random start finds r. `radius` is its RMS for each value; the default is the
    published norm of 1.75 for 3×32×32 images from 0 to 1.
    """

    def __init__(self, domain: str, *, weight: float = 1.0, radius: float = 0.0316) -> None:
        super().__init__(domain)
        self.domain, self.weight, self.radius = domain, weight, radius

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        images, clean = passes.images(self.domain), passes.class_logits(passes[self.domain])
        norm = self.radius * math.sqrt(images[0].numel())
        start = (PROBE * norm * unit(torch.randn_like(images))).requires_grad_()
        probed = passes.class_logits(passes.rerun(self.domain, images + start, frozen=True))
        (gradient,) = torch.autograd.grad(divergence(clean, probed), start)
        attacked = passes.class_logits(passes.rerun(self.domain, images + norm * unit(gradient)))
        return {"vat": self.weight * divergence(clean, attacked)}


class Anchor(Objective):
    """DIRT-T's trust region: L = weight·KL(p_teacher ‖ p). Set `average`; `teacher_every` delays the teacher."""

    def __init__(self, domain: str, *, weight: float = 1.0) -> None:
        super().__init__(domain)
        self.domain, self.weight = domain, weight

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        teacher = passes.class_logits(passes.teacher(self.domain, passes.images(self.domain)))
        return {"anchor": self.weight * divergence(teacher, passes.class_logits(passes[self.domain]))}
