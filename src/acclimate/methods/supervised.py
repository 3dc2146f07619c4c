"""The task's own loss on the site's labels (Schneider et al. 2018)."""

from acclimate.methods.base import Method, Recipe
from acclimate.methods.budget import hold_out
from acclimate.objectives import Supervised

SUPERVISED = Method(
    Recipe(lambda site: [Supervised(site.name)], steps=1100),
    labels="required",
    split=lambda model, images, seed: hold_out(images, seed),
)
