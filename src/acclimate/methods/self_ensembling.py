"""Self-ensembling (French et al. 2018): a student follows the running average of its own weights."""

from functools import partial

from acclimate.methods.site import Site
from acclimate.methods.solver import solver
from acclimate.objectives import Objective, SelfEnsembling, Supervised
from acclimate.support import SOURCE


def objectives(site: Site) -> list[Objective]:
    # Only weights that train on the source can learn to read negatives. Without that, the teacher's answers for
    # half of the images would be noise.
    distort = partial(site.model.inputs.distort, invert=site.backbone != "frozen")
    # The teacher has the easier image, so that it stays ahead of the student in a run of less than one epoch.
    student, teacher = partial(distort, warp=1.5, noise=1), distort
    return [
        Supervised(SOURCE, augment=partial(distort, noise=3)),
        SelfEnsembling(
            site.name, weight=2, balance=0.3, threshold=0, temperature=0.5, augment=student, teacher_augment=teacher
        ),
    ]


SELF_ENSEMBLING = solver(objectives, steps=1400, backbone_rate=4e-3, average=0.98)
