from torch import Tensor

from acclimate.core import SOURCE
from acclimate.core.passes import Passes
from acclimate.objectives.base import Objective

EPSILON = 1e-8


class Associative(Objective):
    """Associative adaptation (Haeusser et al. 2017): a walk to the target and back should keep its class.

    With M = Z_s Z_tᵀ, P_st = softmax(M) and P = P_st·softmax(Mᵀ), both softmaxes by rows:
    walker = −mean_i Σ_k U_ik ln P_ik, where row i of U is uniform over the source images of i's class, and
    visit = −mean_j ln mean_i (P_st)_ij, which assumes that both batches have a similar mix of classes.
    """

    def __init__(self, target: str, *, walker: float = 1.0, visit: float = 0.2) -> None:
        super().__init__(SOURCE, target, labelled=[SOURCE])
        self.target, self.walker, self.visit = target, walker, visit

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        match = passes[SOURCE].features @ passes[self.target].features.T
        there = match.softmax(1)
        round_trip = there @ match.T.softmax(1)
        labels = passes.labels(SOURCE)
        same = (labels[:, None] == labels).float()
        walker = -(same / same.sum(1, keepdim=True) * (round_trip + EPSILON).log()).sum(1).mean()
        visit = -(there.mean(0) + EPSILON).log().mean()
        return {"walker": self.walker * walker, "visit": self.visit * visit}
