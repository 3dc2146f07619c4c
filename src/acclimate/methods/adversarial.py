"""DANN (Ganin et al. 2016) and RMAN (Long et al. 2017): one method, with a discriminator that reads other things."""

from collections.abc import Callable
from functools import partial

from acclimate.methods.base import Method
from acclimate.methods.defaults import GENTLE_RATE
from acclimate.methods.solver import ADVERSARIAL, solver
from acclimate.objectives import Dann, Rman, Supervised
from acclimate.support import SOURCE
from acclimate.tasks.records import Need


def adversarial(game: Callable[[str], Dann], needs: Need | None, rate: float = GENTLE_RATE) -> Method:
    """`rate` is that of a backbone without batch norm, unless it is pretrained."""
    return solver(lambda site: [Supervised(SOURCE), game(site.name)], 600, 0.2, needs, rate, betas=ADVERSARIAL)


DANN = adversarial(Dann, needs=None)
DANN_LOGITS = adversarial(partial(Dann, logits=True), needs="rows", rate=5e-4)
RMAN = adversarial(Rman, needs="classes")
