"""SHOT (Liang et al. 2020): information maximisation, alone (`infomax`) or with pseudo-labels from clusters."""

from acclimate.methods.base import Method, Recipe
from acclimate.objectives import InfoMax, Shot

INFOMAX = Method(Recipe(lambda site: [InfoMax(site.name)], steps=600), needs="choices")
SHOT = Method(Recipe(lambda site: [InfoMax(site.name), Shot(site.name)], steps=600), needs="classes")
