"""DANN (Ganin et al. 2016) and RMAN (Long et al. 2017): one method, with a discriminator that reads other things."""

from collections.abc import Callable
from functools import partial

from acclimate.core import SOURCE
from acclimate.methods.base import ADVERSARIAL, Method, solver
from acclimate.objectives import Dann, Rman, Supervised


def adversarial(game: Callable[[str], Dann], any_task: bool) -> Method:
    return solver(lambda site: [Supervised(SOURCE), game(site.name)], 600, 0.2, any_task, betas=ADVERSARIAL)


DANN = adversarial(Dann, any_task=True)
DANN_LOGITS = adversarial(partial(Dann, logits=True), any_task=True)
RMAN = adversarial(Rman, any_task=False)
