"""Deep CORAL (Sun and Saenko 2016): the site's features get the covariance of the source's."""

from acclimate.methods.site import Site
from acclimate.methods.solver import solver
from acclimate.objectives import Coral, Objective, Supervised
from acclimate.support import SOURCE


def objectives(site: Site) -> list[Objective]:
    return [Supervised(SOURCE), Coral(site.name, weight=2, relative=True)]


CORAL = solver(objectives, steps=500, rate_share=0.2, needs=None, batch_size=64)
