"""Losses for `acclimate.fit`. Combine them freely, or subclass `Objective`."""

from acclimate.core.passes import Passes
from acclimate.objectives.base import Objective
from acclimate.objectives.entropy import InfoMax
from acclimate.objectives.supervised import Supervised

__all__ = ["InfoMax", "Objective", "Passes", "Supervised"]
