"""DANN (Ganin et al. 2016) and RMAN (Long et al. 2017), which differ only in the discriminator's input."""

from collections.abc import Callable
from functools import partial

from acclimate.methods.base import Method
from acclimate.methods.defaults import GENTLE_RATE, needs_low_rate
from acclimate.methods.site import Site
from acclimate.methods.solver import ADVERSARIAL, solver
from acclimate.objectives import Dann, Objective, Rman, Supervised
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.tasks.records import Need

# On `lenet`, a fast discriminator of features costs over twenty points, and a slow one still costs a few.
NO_SAFE_RATE = (
    "This method can end far below the source on a network without batch norm. Use --method dann-logits. "
    "To run it anyway, set objective_rate, the discriminator's learning rate, and check the result with `compare`."
)


def adversarial(game: Callable[[str], Dann], needs: Need | None, rate: float = GENTLE_RATE) -> Method:
    """Return an adversarial method. `rate` is the learning rate of a backbone with no batch norm or pretraining."""

    def objectives(site: Site) -> list[Objective]:
        played = game(site.name)
        unnormalised = needs_low_rate(site.model) and not site.model.pretrained
        if site.backbone == "joint" and unnormalised and not played.logits and "objective_rate" not in site.settings:
            raise InputError(NO_SAFE_RATE)
        return [Supervised(SOURCE), played]

    return solver(objectives, 600, 0.2, needs, rate, betas=ADVERSARIAL)


DANN = adversarial(Dann, needs=None)
DANN_LOGITS = adversarial(partial(Dann, logits=True), needs="rows", rate=5e-4)
RMAN = adversarial(Rman, needs="classes")
