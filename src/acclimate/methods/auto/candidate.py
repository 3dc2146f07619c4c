"""An adapter that `auto` may choose, with its outputs on the site's images."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from torch import Tensor

from acclimate.adapters import Adapter
from acclimate.data.images import Images
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto.neighbours import nearest
from acclimate.methods.site import Fitted

NEIGHBOURS = 5


class Step(Enum):
    """How a candidate was made from its parent. The values are for display only."""

    UNCHANGED = "unchanged"
    EARLIER = "the earlier adapter"
    FIRST_LAYER = "statistics of the first layer"
    EARLY_LAYERS = "statistics of the early layers"
    ALL_LAYERS = "statistics of all layers"
    REHEARSAL = "rehearsal"
    MATCHING = "matching"
    TENT = "TENT"
    INFOMAX = "InfoMax"
    CONSISTENCY = "consistency"
    NEIGHBOURS = "neighbours"
    TEACHER = "the teacher's labels"
    HEAD = "a new head"
    TUNING = "tuning on the labels"


@dataclass(frozen=True, eq=False)
class Candidate:
    step: Step
    parent: "Candidate | None"
    adapter: Adapter
    seen: Observation  # of the search's sample
    warped: Tensor | None = None  # the outputs for warped copies of the sample's first images
    late_shift: float | None = None  # how far the later half of the layers lies from the source, in deviations
    trained: Fitted | None = None  # the last run of `fit` that shaped it
    simulated: Images | None = None  # a rehearsal's labelled source images, as the site's camera would show them

    @property
    def name(self) -> str:
        if self.parent is None or self.parent.step is Step.UNCHANGED:
            return self.step.value
        return f"{self.parent.name}, then {self.step.value}"

    @cached_property
    def neighbours(self) -> Tensor:
        """For each image of the sample, the nearest others among this candidate's features."""
        features = self.seen.outputs.features
        return nearest(features, min(NEIGHBOURS, len(features) - 1))
