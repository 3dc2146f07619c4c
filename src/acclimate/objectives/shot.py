import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes

MEMORY = 2048


def cluster(features: Tensor, probabilities: Tensor) -> Tensor:
    """Each row's nearest class centroid by cosine: first weighted by `probabilities`, then by those assignments."""
    z, weights = F.normalize(F.pad(features, (0, 1), value=1.0)), probabilities
    for _ in range(2):
        similarity = (z @ F.normalize(weights.T @ z).T).masked_fill(weights.sum(0) == 0, -torch.inf)
        weights = F.one_hot(similarity.argmax(1), weights.shape[1]).float() * probabilities.any(1, keepdim=True)
    return similarity.argmax(1)


class Shot(Objective):
    """SHOT's term beside `InfoMax` (Liang et al. 2020): L = weight·CE against labels from `cluster`.

    The centroids come from the last 2,048 images, in place of a pass over the whole set in every epoch.
    """

    features: Tensor
    probabilities: Tensor

    def __init__(self, domain: str, *, weight: float = 0.1) -> None:
        super().__init__(domain)
        self.domain, self.weight = domain, weight

    def build(self, features: int, classes: int) -> None:
        self.register_buffer("features", torch.zeros(MEMORY, features))
        self.register_buffer("probabilities", torch.zeros(MEMORY, classes))

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        logits, features = passes.class_logits(passes[self.domain]), passes[self.domain].features
        z = torch.cat([features.detach(), self.features])
        p = torch.cat([logits.detach().softmax(1), self.probabilities])
        self.features.copy_(z[:MEMORY])
        self.probabilities.copy_(p[:MEMORY])
        return {"clusters": self.weight * F.cross_entropy(logits, cluster(z, p)[: len(logits)])}
