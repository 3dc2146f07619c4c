"""A network often reads a grainy image better once it is filtered. It then learns those answers for the plain image."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.noise import Noise
from acclimate.engine.inference import all_outputs
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto import consistency
from acclimate.methods.auto.candidate import Candidate
from acclimate.methods.auto.search import Search
from acclimate.objectives import Supervised
from acclimate.support import SOURCE, parallel

STEPS = 400
MOST = STEPS * 32  # images, since no more would be drawn


def median(images: Tensor) -> Tensor:
    """Of each 3×3 window of N×C×H×W images. It removes stray pixels.

    With each column of three sorted, it is the middle one of the largest low, the middle middle and the least high.
    That is many times quicker than sorting every window.
    """
    low, middle, high = _sorted(_padded(images), 2)
    return _sorted(torch.stack([_sorted(low, 3)[2], _sorted(middle, 3)[1], _sorted(high, 3)[0]]), 0)[1][0]


def blur(images: Tensor) -> Tensor:
    """The filter [1, 2, 1] / 4 along both axes. It evens out fine grain."""
    return F.avg_pool2d(F.avg_pool2d(_padded(images), 2, 1), 2, 1)


FILTERS = {"median": median, "blur": blur}


@dataclass(frozen=True, kw_only=True)
class Filtering(Noise):
    """Stands where an `Images` has its noise, and applies the filter named `family` twice after that."""

    earlier: Noise | None

    def __call__(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        images = self.earlier(images, generator) if self.earlier else images
        return FILTERS[self.family](FILTERS[self.family](images))


def propose(search: Search) -> Iterator[Candidate]:
    """A pass through each filter shows what there is to learn, so training starts only where that leads."""
    base = search.base
    assert base.adapter is not None
    if not search.model.has_traits or not consistency.suits(search, base):
        return
    probes = {f"the base on {kind} filtered copies": kind for kind in FILTERS}
    for name, kind in probes.items():
        yield replace(
            search.look(name, base.adapter, {"denoised"}, sample=_filtered(search.sample, kind)), adapter=None
        )
    if (best := probes.get(search.leader(probes=True).name)) is None:
        return

    images = search.images[:MOST]
    filtered = all_outputs(search.model, SOURCE, _filtered(images, best), search.site.runtime, search.site.given.seed)
    labels = Observation(search.model.task, filtered).decisions.classes
    parallel.follow_leader([labels])
    start, settings = consistency.prepared(search, base, STEPS)
    settings["adapter_rate"] *= consistency.TAUGHT
    fitted = search.fit(
        start, [Supervised(search.site.name)], settings, replace(images.without_labels(), labels=labels)
    )
    yield search.trained(base, "denoised answers", "denoised", fitted)


def _filtered(images: Images, kind: str) -> Images:
    return replace(images, noise=Filtering(kind, 0.0, earlier=images.noise))


def _padded(images: Tensor) -> Tensor:
    return F.pad(images, (1, 1, 1, 1), mode="replicate")


def _sorted(values: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The least, middle and largest of every three neighbours along `axis`."""
    first, second, third = values.unfold(axis, 3, 1).unbind(-1)
    low = first.minimum(second)
    high = first.maximum(second)
    return low.minimum(third), third.clamp(low, high), high.maximum(third)
