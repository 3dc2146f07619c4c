"""Features that a discriminator cannot tell apart: DANN and RMAN."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from acclimate.backbones.outputs import Outputs
from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.support import SOURCE

HIDDEN = 256


def domain_loss(ones: Tensor, zeros: Tensor) -> Tensor:
    """½[BCE(ones, 1) + BCE(zeros, 0)] on logits. Each half is a mean, so the batches may differ in size."""
    return (F.softplus(-ones).mean() + F.softplus(zeros).mean()) / 2


def ramp(progress: float) -> float:
    """Return the weight λ = 2 / (1 + e^(−10q)) − 1 at progress q. It starts at 0, as the discriminator is untrained."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


class Dann(Objective):
    """Domain-adversarial training (Ganin et al. 2016), in the flipped-label form.

    The discriminator d minimises L_d = ½[BCE(d(z_s), 1) + BCE(d(z_t), 0)]. The network minimises `weight`·λ times
    the same with the labels swapped, which unlike −L_d keeps a gradient while d is winning. Opposite detaches
    let one backward pass serve both, in place of alternating steps.

    z is the features, or the `logits`. Wide features can fool d along directions that the classifier ignores.
    """

    def __init__(self, target: str, *, weight: float = 1.0, logits: bool = False) -> None:
        super().__init__(SOURCE, target)
        self.target, self.weight, self.logits = target, weight, logits

    def build(self, features: int, classes: int) -> None:
        width = classes if self.logits else features
        self.discriminator = nn.Sequential(
            nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        )

    def represent(self, outputs: Outputs) -> Tensor:
        return outputs.logits if self.logits else outputs.features

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        def represented(outputs: Outputs) -> Tensor:
            logits = passes.task.class_logits(outputs.logits)
            return self.represent(outputs if logits is None else outputs._replace(logits=logits))

        source = represented(passes[SOURCE])
        target = represented(passes[self.target])
        fixed = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        fooled = domain_loss(*(functional_call(self.discriminator, fixed, z) for z in (target, source)))
        return {
            "discriminator": domain_loss(self.discriminator(source.detach()), self.discriminator(target.detach())),
            "confusion": self.weight * ramp(passes.progress) * fooled,
        }


class Rman(Dann):
    """DANN on a random multilinear fusion of features and predictions (Long et al. 2017).

    f = (R₁ᵀz ⊙ R₂ᵀg) / √D, with fixed N(0, 1) matrices, so that E⟨f, f′⟩ = ⟨z, z′⟩⟨g, g′⟩. With `raw`, z and g are
    the features and logits, as in the supplement of Rozantsev et al. (2018). Otherwise z is scaled to unit RMS and
    g is the probabilities, so f has a fixed scale. The probabilities are not detached, or nothing would stop one
    class from taking over.
    """

    features_map: Tensor
    classes_map: Tensor

    def __init__(self, target: str, *, weight: float = 1.0, width: int = 1024, raw: bool = False) -> None:
        super().__init__(target, weight=weight)
        self.width, self.raw = width, raw

    def build(self, features: int, classes: int) -> None:
        super().build(self.width, classes)
        self.register_buffer("features_map", torch.randn(features, self.width))
        self.register_buffer("classes_map", torch.randn(classes, self.width))

    def represent(self, outputs: Outputs) -> Tensor:
        g, z = outputs
        if not self.raw:
            g, z = g.softmax(1), F.rms_norm(z, z.shape[1:])
        return (z @ self.features_map) * (g @ self.classes_map) / math.sqrt(self.width)
