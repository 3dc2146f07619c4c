from torch import Tensor

from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes


class During(Objective):
    """Applies `objective` only while start ≤ progress < end, which gives one run several stages."""

    def __init__(self, objective: Objective, start: float = 0.0, end: float = 1.0) -> None:
        super().__init__(*objective.domains, labelled=objective.labelled)
        self.objective, self.start, self.end = objective, start, end

    def build(self, features: int, classes: int) -> None:
        self.objective.build(features, classes)

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        return self.objective(passes) if self.start <= passes.progress < self.end else {}
