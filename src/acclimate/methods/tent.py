"""TENT (Wang et al. 2021): batch statistics, and scales and offsets that make predictions confident."""

from acclimate.methods.base import SAME_CLASSES, Method, Recipe
from acclimate.objectives import Entropy

TENT = Method(
    Recipe(lambda site: [Entropy(site.name)], steps=300, settings={"adapter_rate": 5e-3}),
    needs="uncertainty",
    caution=SAME_CLASSES,
)
