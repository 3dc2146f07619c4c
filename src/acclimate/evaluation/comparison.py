"""What `compare` returns, and the gate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from acclimate.evaluation.falls import Fall
from acclimate.evaluation.floors import Floor, check_floors
from acclimate.evaluation.gain import Gain
from acclimate.evaluation.scores import PerClass, Scores
from acclimate.evaluation.words import gain_in_words
from acclimate.model import Adaptable
from acclimate.support.errors import InputError, listing
from acclimate.support.results import Summarised

Requirement = Literal["helped", "no-harm"]


@dataclass(frozen=True)
class Gate:
    """What the user requires of an adapter. The fields are `compare`'s arguments."""

    require: Requirement | None
    margin: float
    minimum: Mapping[str, float]
    max_class_loss: float | None
    accept_loss: Sequence[str]

    @property
    def decides(self) -> bool:
        return bool(self.require or self.minimum or self.max_class_loss is not None)

    def check(self, model: Adaptable) -> None:
        check_requirement(self.require, self.margin)
        if self.margin and self.require != "no-harm":
            raise InputError("--margin goes with --require no-harm.")
        check_floors(model.task, self.minimum, self.max_class_loss)
        if unknown := set(self.accept_loss) - {*model.classes, *model.task.units}:
            known = listing([*model.task.units, *model.classes], 10)
            raise InputError(f"--accept-loss takes a class or a metric, not '{min(unknown)}'. There are {known}.")

    def accepts(self, fall: Fall) -> bool:
        within_floor = fall.of_class is not None and fall.least <= (self.max_class_loss or 0)
        return within_floor or (fall.of_class or fall.metric) in self.accept_loss


@dataclass(frozen=True)
class Compared(Gain):
    domain: str
    digest: str
    left_out: int  # images, because their labels shaped the adapter
    base: Scores | None  # on the same labels as `scores`
    scores: Scores | None
    at_site: bool  # whether those labels are a random sample of all images, so that the scores are the site's
    confidence: tuple[float, ...]  # the mean over all images, before and after; empty unless each has one class
    per_class: PerClass
    floors: list[Floor]
    falls: list[Fall]  # the metric and the classes that clearly fell
    concerns: list[str]  # what an approver should know, even if the gate opens
    warnings: list[str]  # about the labels and the interval

    def objections(self, excused: float = 0.0) -> list[Fall]:
        """Return the falls that shut the gate: those that were not accepted, and are clearly above `excused`."""
        return [fall for fall in self.falls if not fall.accepted and fall.least > excused]

    def passes(self, requirement: Requirement | None, margin: float, unit: str) -> bool:
        shown = {
            "helped": self.verdict == "helped",
            "no-harm": self.interval[0] >= -margin,
            None: self.verdict != "hurt",
        }[requirement]
        return shown and all(floor.met for floor in self.floors) and not self.objections(margin * (unit == "points"))


@dataclass(frozen=True, repr=False)
class Comparison(Summarised):
    """What `compare` measured. Each of the `adapters` has its `gain`, an `interval` and a `verdict`.

    `met` says whether the `recommended` adapter passes the gate, and is None if nothing was required.
    """

    task: str
    images: int
    units: int  # videos, scenes or groups among them
    labelled: int
    sample: str  # "random", "disagreements", "varied" or "chosen". Unless random, only the gains describe the site.
    classes: list[str]
    against: str  # the baseline's name, as used in sentences
    base: Scores | None  # of the baseline
    adapters: list[Compared]
    identity: dict[str, str]
    unit: str  # of the gains; "points" are hundredths
    pooled: bool  # whether they are changes in the leading metric
    require: Requirement | None
    margin: float
    recommended: str
    met: bool | None
    recommendation: str = ""

    def _rows(self) -> dict[str, object]:
        return {"Images": f"{self.images:,}, of which {self.labelled:,} have labels", **self.gain_rows()}

    def gain_rows(self) -> dict[str, object]:
        rows: dict[str, object] = {
            f"Adapter '{one.domain}'": f"{one.verdict}: it {gain_in_words(one.gain, one.interval, self.unit)}"
            for one in self.adapters
        }
        return rows | {
            "Gate": {True: "passed", False: "not passed", None: None}[self.met],
            "Advice": self.recommendation,
        }

    @property
    def best(self) -> Compared:
        return next(adapter for adapter in self.adapters if adapter.domain == self.recommended)

    def meets(self, requirement: Requirement | None, margin: float = 0.0) -> bool:
        """Whether the recommended adapter is shown to gain, or for "no-harm" to lose at most `margin`.

        It must also keep its floors, and neither its metric nor a class may clearly fall. None asks for that alone.
        """
        check_requirement(requirement, margin)
        if requirement is None and not self.best.floors:
            raise InputError("There is nothing to meet. Require helped or no-harm, or give compare a floor.")
        return self.best.passes(requirement, margin * (requirement == "no-harm"), self.unit)


def leading(adapters: Sequence[Compared], gate: Gate, unit: str) -> Compared:
    """Return the best adapter, ranked by passing the gate, then by the verdict "helped", then by gain."""

    def merit(adapter: Compared) -> tuple[bool, bool, float]:
        passes = adapter.passes(gate.require if gate.decides else "helped", gate.margin, unit)
        return passes, adapter.verdict == "helped", adapter.gain

    return max(adapters, key=merit)


def check_requirement(requirement: str | None, margin: float) -> None:
    if requirement not in (None, *get_args(Requirement)):
        raise InputError(f"Unknown requirement '{requirement}'. Use helped or no-harm.")
    if not 0 <= margin < math.inf:
        raise InputError(f"The margin is a loss of 0 or more, such as 0.01 for one point, not {margin}.")
