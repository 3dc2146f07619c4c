"""An adapter that `auto` may choose, with what was seen through it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from acclimate.adapters import Adapter
from acclimate.backbones.moments import Moments
from acclimate.evaluation.observation import Observation
from acclimate.methods.site import Fitted

# How a candidate was made. The rule has a term for each, since training flatters some scores more than others.
Kind = Literal[
    "statistics", "recentred", "centroids", "clusters", "even", "denoised", "consistency", "match", "rehearse"
]


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    adapter: Adapter | None  # None for a probe, which only shows what training could reach
    seen: Observation  # of the search's sample
    moments: Mapping[str, Moments]
    warped: Tensor  # the features of warped copies of the first images
    kinds: frozenset[Kind] = field(default_factory=frozenset)  # its own, and those of what it started from
    trained: Fitted | None = None  # the last run of `fit` that shaped it

    def then(self, step: str) -> str:
        """The name of a candidate that starts from this one."""
        return f"{self.name}, then {step}" if self.kinds else step
