"""What `adapt` returns."""

from dataclasses import dataclass

from torch import Tensor

from acclimate.api.evidence import Evidence, Observation, Verdict
from acclimate.data.labels import UNLABELLED
from acclimate.engine.loop import History


@dataclass(frozen=True)
class Snapshot:
    """How a domain classifies the checked images. All values run from 0 to 1."""

    accuracy: float | None  # None without labels
    confidence: float
    commonest: float  # the share of the most predicted class

    @classmethod
    def of(cls, seen: Observation, labels: Tensor) -> "Snapshot":
        right = (seen.predicted == labels)[labels != UNLABELLED].double()
        accuracy = right.mean().item() if len(right) else None
        return cls(accuracy, seen.plain.amax(1).mean().item(), seen.mix.max().item())


@dataclass(frozen=True)
class Adaptation:
    """`before`, `after` and the evidence describe `checked` images, unseen in training if `held_out`."""

    domain: str
    method: str
    parameters: int  # every number that the adapter stores, statistics included
    ranks: dict[str, list[int]] | None  # of a transfer adapter
    images: int
    seconds: float
    checked: int
    held_out: bool
    before: Snapshot
    after: Snapshot
    verdict: Verdict | None  # None for a supervised run, which has its accuracies
    evidence: Evidence | None
    chosen: str | None  # auto's candidate
    candidates: dict[str, Verdict]
    weights: dict[str, float]  # infer's mix
    warnings: list[str]
    history: History
