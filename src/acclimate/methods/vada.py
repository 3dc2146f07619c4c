"""VADA and its refinement DIRT-T (Shu et al. 2018)."""

from acclimate.methods.site import Site
from acclimate.methods.solver import ADVERSARIAL, solver
from acclimate.objectives import Anchor, Dann, During, Entropy, InfoMax, Objective, Supervised, Vat
from acclimate.support import SOURCE

SWITCH = 0.5  # the share of DIRT-T's run that is VADA


def vada(site: Site) -> list[Objective]:
    """Return VADA's objectives. Weights exceed the published 0.01, which goes with 80,000 steps.

    Only the source's cross-entropy stops entropy from merging the classes. It cannot reach an adapter, so InfoMax
    replaces entropy unless training is joint.
    """
    target = site.name
    confident = Entropy(target, weight=0.3) if site.backbone == "joint" else InfoMax(target)
    return [Supervised(SOURCE), Vat(SOURCE), Dann(target, weight=0.3), Vat(target, weight=0.3), confident]


def dirt_t(site: Site) -> list[Objective]:
    """VADA, then its target terms alone, with more smoothing, held close to a teacher."""
    second = [Vat(site.name, radius=0.08), InfoMax(site.name), Anchor(site.name, weight=0.3)]
    return [*(During(part, end=SWITCH) for part in vada(site)), *(During(part, start=SWITCH) for part in second)]


VADA = solver(vada, steps=600, betas=ADVERSARIAL, average=0.98)
DIRT_T = solver(dirt_t, steps=800, betas=ADVERSARIAL, average=0.98, teacher_every=50)
