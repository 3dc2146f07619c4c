"""DANN (Ganin et al. 2016) and RMAN (Long et al. 2017): one method, with a discriminator that reads other things."""

from collections.abc import Callable
from functools import partial

from acclimate.methods.base import ADVERSARIAL, Method, solver
from acclimate.objectives import Dann, Rman, Supervised
from acclimate.support import SOURCE
from acclimate.tasks.records import Need


def adversarial(game: Callable[[str], Dann], needs: Need | None) -> Method:
    return solver(
        lambda site: [Supervised(SOURCE), game(site.name)], 600, 0.2, needs, adversarial=True, betas=ADVERSARIAL
    )


DANN = adversarial(Dann, needs=None)
DANN_LOGITS = adversarial(partial(Dann, logits=True), needs="rows")
RMAN = adversarial(Rman, needs="classes")
