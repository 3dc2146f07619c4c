"""Consistency training: confident predictions are pseudo-labels for augmented copies (FixMatch, Sohn et al. 2020)."""

from acclimate.methods.base import Method, Recipe
from acclimate.objectives import Consistency

CONSISTENCY = Method(
    Recipe(lambda site: [Consistency(site.name)], steps=1000, settings={"batch_size": 32}), needs="choices"
)
