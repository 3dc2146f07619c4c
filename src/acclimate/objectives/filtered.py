"""Learning from the base itself, where it reads an image better once the grain is filtered out."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.core import SOURCE
from acclimate.objectives.base import Objective
from acclimate.objectives.passes import Passes

Filter = Callable[[Tensor], Tensor]


def median(images: Tensor) -> Tensor:
    """The median of each 3×3 window of N×C×H×W images, which removes stray pixels.

    With each column of three sorted, it is the middle one of the largest low, the middle middle and the least high.
    That is many times quicker than sorting every window.
    """
    low, middle, high = _sorted(_padded(images), 2)
    return _sorted(torch.stack([_sorted(low, 3)[2], _sorted(middle, 3)[1], _sorted(high, 3)[0]]), 0)[1][0]


def blur(images: Tensor) -> Tensor:
    """The filter [1, 2, 1] / 4 along both axes, which evens out fine grain."""
    return F.avg_pool2d(F.avg_pool2d(_padded(images), 2, 1), 2, 1)


def _padded(images: Tensor) -> Tensor:
    return F.pad(images, (1, 1, 1, 1), mode="replicate")


def _sorted(values: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The least, middle and largest of every three neighbours along `axis`."""
    a, b, c = values.unfold(axis, 3, 1).unbind(-1)
    low, high = a.minimum(b), a.maximum(b)
    return low.minimum(c), c.clamp(low, high), high.maximum(c)


FILTERS: dict[str, Filter] = {
    "median": lambda images: median(median(images)),
    "blur": lambda images: blur(blur(images)),
}


class Filtered(Objective):
    """L = CE(p(x), softmax(z(clean(x)) / temperature)), where z gives the source's logits.

    The teacher never changes, so classes cannot merge, and nothing is assumed about their mix.
    """

    def __init__(self, domain: str, clean: Filter, *, temperature: float = 0.5) -> None:
        super().__init__(SOURCE, domain)
        self.domain, self.clean, self.temperature = domain, clean, temperature

    def forward(self, passes: Passes) -> dict[str, Tensor]:
        teacher = passes.class_logits(passes.rerun(SOURCE, self.clean(passes.images(self.domain)), frozen=True))
        student = passes.class_logits(passes[self.domain])
        return {"filtered": F.cross_entropy(student, (teacher / self.temperature).softmax(1))}
