"""What `adapt` returns."""

from dataclasses import dataclass, field
from typing import Any

from acclimate.backbones.outputs import Outputs
from acclimate.engine.loop import History
from acclimate.evaluation.comparison import Comparison
from acclimate.evaluation.gain import Verdict
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.rehearsal import Rehearsal
from acclimate.evaluation.teacher import TeacherTrial
from acclimate.evaluation.verdict import Evidence
from acclimate.evaluation.words import before_and_after, title
from acclimate.support.results import Summarised
from acclimate.tasks import scores


@dataclass(frozen=True)
class Snapshot:
    """A domain's metrics and prediction statistics on the checked images. None where the task or labels give none."""

    accuracy: Any
    confidence: Any
    commonest: Any  # the share of the most predicted class
    metrics: dict[str, float | None]

    @classmethod
    def of(cls, seen: Observation, final: Outputs | None = None) -> "Snapshot":
        """Summarise `seen`. If its metrics are cross-validated, the other values come from the `final` outputs."""
        metrics = scores(seen.task, seen.stats) if seen.stats else {}
        seen = seen if final is None else Observation(seen.task, final)
        confidences = seen.task.confidence(seen.predictions)
        confidence = None if confidences is None else confidences.mean().item()
        commonest = seen.decisions.mix.max().item() if seen.decides else None
        return cls(metrics.get("accuracy"), confidence, commonest, metrics)


@dataclass(frozen=True, repr=False)
class Adaptation(Summarised):
    """What `adapt` did. `before`, `after` and the `evidence` describe a sample of `checked` images.

    If `held_out`, training never saw the sample. If `cross_validated`, each image was scored by a run that left it
    out. Otherwise `after` has no metrics. `expected_gain` is the 95 % interval of the gain that the labels
    show, where 0.01 is one point, and is None without labels.

    If some labels were kept for measuring, `comparison` is what `compare` found on them, and the `verdict` and the
    `expected_gain` are its own. `met` says whether the adapter passed the gate, and is None if nothing was required.
    """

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
    cross_validated: bool = False
    interval: tuple[float, float] | None = None  # of the first of `after.metrics`, at 95 %
    expected_gain: tuple[float, float] | None = None
    rehearsal: Rehearsal | None = None  # the site's camera, if one was fitted
    teacher: TeacherTrial | None = None
    # Of each candidate: the first metric if there are labels, and otherwise the score that ranks them.
    scores: dict[str, float | None] = field(default_factory=dict)
    comparison: Comparison | None = None
    met: bool | None = None

    def _rows(self) -> dict[str, object]:
        before, after = self.before.metrics, self.after.metrics
        first = {title(name): before_and_after(name, before[name], after[name]) for name in list(after)[:1]}
        return {
            "Domain": self.domain,
            "Method": self.method + (f", which chose {self.chosen}" if self.chosen else ""),
            "Images": f"{self.images:,}",
            **(self.comparison.gain_rows() if self.comparison else first | {"Verdict": self.verdict}),
            "Notes": " ".join(self.warnings),
        }
