"""Associative adaptation (Haeusser et al. 2017)."""

from acclimate.methods.site import Site
from acclimate.methods.solver import solver
from acclimate.objectives import Associative, Objective, Supervised
from acclimate.support import SOURCE


def objectives(site: Site) -> list[Objective]:
    return [Supervised(SOURCE), Associative(site.name, walker=2, visit=1, temperature=0.1)]


ASSOCIATIVE = solver(objectives, steps=400, batch_size=100, backbone_rate=5e-3)
