import torch.nn.functional as F
from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes
from acclimate.support import SOURCE

EPSILON = 1e-8


class Associative(Objective):
    """Associative adaptation (Haeusser et al. 2017): a walk to the target and back should keep its class.

    With M = Z_s Z_tᵀ, P_st = softmax(M) and P = P_st·softmax(Mᵀ), both softmaxes by rows:
    walker = −mean_i Σ_k U_ik ln P_ik, where row i of U is uniform over the source images of i's class, and
    visit = −mean_j ln mean_i (P_st)_ij, which assumes that both batches have a similar mix of classes.

    How sharp the walk is depends on the length of the features, and so on how the source was trained. With a
    `temperature`, M holds cosines divided by it, and one value suits any network.
    """

    def __init__(
        self, target: str, *, walker: float = 1.0, visit: float = 0.2, temperature: float | None = None
    ) -> None:
        super().__init__(SOURCE, target, labelled=[SOURCE])
        self.target, self.walker, self.visit, self.temperature = target, walker, visit, temperature

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        source, target = (passes[domain].features for domain in self.domains)
        match = source @ target.T
        if self.temperature:
            match = F.normalize(source) @ F.normalize(target).T / self.temperature
        there = match.softmax(1)
        round_trip = there @ match.T.softmax(1)
        labels = passes.labels(SOURCE)
        same = (labels[:, None] == labels).float()
        walker = -(same / same.sum(1, keepdim=True) * (round_trip + EPSILON).log()).sum(1).mean()
        visit = -(there.mean(0) + EPSILON).log().mean()
        return {"walker": self.walker * walker, "visit": self.visit * visit}
