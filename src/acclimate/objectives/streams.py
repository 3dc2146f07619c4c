"""Losses for online adaptation. Unlike the other objectives, they read the parameters that they train."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.tasks.records import entropy

RELIABLE = 0.4  # times ln K: an image with more entropy is not learnt from
TEMPERATURE, MEMORY, PULL = 1 / 3, 0.9, 0.01  # ROID's, as published
RADIUS = 0.05  # of SAR's ascent


class OnlineObjective(Objective):
    def __init__(self, domain: str, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__(domain)
        self.domain, self.trained = domain, tuple(parameters)  # a tuple, so that they stay the adapter's alone
        self.origin = [parameter.detach().clone() for parameter in parameters]

    def gradients(self, loss: Tensor, retain_graph: bool = False) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, self.trained, retain_graph=retain_graph, materialize_grads=True)


class Eata(OnlineObjective):
    """EATA (Niu et al. 2022): mean[sg(e^(E₀−H))·H] over reliable images unlike the recent ones, + Σ F ⊙ (φ − φ₀)².

    The Fisher weights F come from the first block, as there is no source data here.
    """

    fisher: list[Tensor] | None = None
    recent: Tensor | None = None

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        logits = passes.class_logits(passes[self.domain])
        if self.fisher is None:
            self.fisher = [g.square() for g in self.gradients(F.cross_entropy(logits, logits.argmax(1)), True)]
        entropies, probabilities, classes = entropy(logits), logits.detach().softmax(1), logits.shape[1]
        limit = RELIABLE * math.log(classes)
        kept = entropies < limit
        if self.recent is not None:
            # A one-hot p has cosine 1/√K with an even mix. This gives 0.4 for ten classes and 0.04 for a thousand.
            kept &= F.cosine_similarity(probabilities, self.recent[None]) < 1.27 / math.sqrt(classes)
        if not kept.any():
            return {}
        mean = probabilities[kept].mean(0)
        self.recent = mean if self.recent is None else self.recent.lerp(mean, 0.1)
        terms = zip(self.fisher, self.trained, self.origin, strict=True)
        drift = sum((weight * (now - then).square()).sum() for weight, now, then in terms)
        return {"eata": ((limit - entropies.detach()).exp() * entropies)[kept].mean() + drift}


class Roid(OnlineObjective):
    """ROID (Marsden et al. 2024): learn most from images that are certain, and unlike the recent predictions p̄.

    With u = 1 − cos(p, p̄) and c = −H(p), each scaled to 0..1 over the block, w = 1[u ≥ mean u]·e^(u·c/τ). The loss is
    mean w·(−Σ p ln(p / (1 − p)) + the symmetric cross-entropy with a warped copy). Before each step the parameters
    go a hundredth of the way back to their start, so that a long stream cannot carry them off.
    """

    recent: Tensor | None = None

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        for parameter, start in zip(self.trained, self.origin, strict=True):
            parameter.detach().lerp_(start, PULL)
        logits = passes.class_logits(passes[self.domain])
        p = logits.softmax(1)
        with torch.no_grad():
            recent = torch.full_like(p[0], 1 / p.shape[1]) if self.recent is None else self.recent
            unlike, certain = _scaled(1 - F.cosine_similarity(p, recent[None])), _scaled(-entropy(logits))
            weights = (unlike >= unlike.mean()) * (unlike * certain / TEMPERATURE).exp()
            self.recent = p.mean(0).lerp(recent, MEMORY)
        clipped = p.clamp(max=0.99)
        odds = -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)
        warped = passes.class_logits(passes.rerun(self.domain, passes.inputs.perturb(passes.images(self.domain))))
        crossed = -(p * warped.log_softmax(1) + warped.softmax(1) * logits.log_softmax(1)).sum(1) / 2
        return {"likelihood ratio": (weights * odds).mean(), "consistency": (weights * crossed).mean()}


def _scaled(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)


class Sar(OnlineObjective):
    """SAR (Niu et al. 2023): the gradient g of the reliable images' entropy, taken a small step uphill.

    The loss is ⟨sg(g), φ⟩, which has that gradient once the parameters φ are back in their place.
    """

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        logits = passes.class_logits(passes[self.domain])
        limit, entropies = RELIABLE * math.log(logits.shape[1]), entropy(logits)
        if not (kept := entropies < limit).any():
            return {}
        uphill = self.gradients(entropies[kept].mean())
        scale = RADIUS / (torch.cat([g.flatten() for g in uphill]).norm() + 1e-12)
        here = [parameter.detach().clone() for parameter in self.trained]
        for parameter, gradient in zip(self.trained, uphill, strict=True):
            parameter.detach().add_(scale * gradient)
        entropies = entropy(passes.class_logits(passes.rerun(self.domain, passes.images(self.domain))))
        kept &= entropies < limit
        gradients = self.gradients(entropies[kept].mean()) if kept.any() else None
        for parameter, value in zip(self.trained, here, strict=True):
            parameter.detach().copy_(value)
        if gradients is None:
            return {}
        return {"sar": torch.stack([(g * p).sum() for g, p in zip(gradients, self.trained, strict=True)]).sum()}
