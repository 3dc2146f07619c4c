"""What `compare` returns, and the gate."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from acclimate.evaluation.floors import Floor
from acclimate.evaluation.gain import Gain
from acclimate.evaluation.scores import PerClass, Scores
from acclimate.support.errors import InputError

Requirement = Literal["helped", "no-harm"]


@dataclass(frozen=True)
class Compared(Gain):
    domain: str
    digest: str
    left_out: int  # images, because their labels shaped the adapter
    base: Scores | None  # on the same labels as `scores`
    scores: Scores | None
    per_class: PerClass
    floors: list[Floor]
    concerns: list[str]  # what an approver should know, even if the gate opens
    warnings: list[str]  # about the labels


@dataclass(frozen=True)
class Comparison:
    """What `compare` measured. Each of the `adapters` has its `gain` over the base, an `interval` and a `verdict`."""

    task: str
    images: int
    units: int  # scenes or groups among them, each of which counts once
    labelled: int
    sample: str  # "random", "disagreements", "varied" or "chosen". Unless random, only the gains describe the site.
    classes: list[str]
    base: Scores | None
    adapters: list[Compared]
    recommendation: str
    identity: dict[str, str]
    unit: str  # of the gains; "points" are hundredths
    pooled: bool  # whether they are changes in the leading metric

    def meets(self, requirement: Requirement | None, margin: float = 0.0) -> bool:
        """Whether every adapter is shown to keep its floors and to gain, or for "no-harm" to lose at most `margin`.

        None asks for the floors alone.
        """
        check_requirement(requirement, margin)
        floors = [floor.met for adapter in self.adapters for floor in adapter.floors]
        if requirement is None and not floors:
            raise InputError("There is nothing to meet. Require helped or no-harm, or give compare a floor.")
        if requirement == "helped":
            return all(floors) and all(adapter.verdict == "helped" for adapter in self.adapters)
        if requirement == "no-harm":
            return all(floors) and all(adapter.interval[0] >= -margin for adapter in self.adapters)
        return all(floors)


def check_requirement(requirement: str | None, margin: float) -> None:
    if requirement not in (None, *get_args(Requirement)):
        raise InputError(f"Unknown requirement '{requirement}'. Use helped or no-harm.")
    if not 0 <= margin < math.inf:
        raise InputError(f"The margin is a loss of 0 or more, such as 0.01 for one point, not {margin}.")
