"""Endless training batches. Each is a pure function of the seed and the step, so a run can resume anywhere."""

from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.support import parallel
from acclimate.support.seeds import derive, seeded


class Stream:
    """Shuffled epochs joined end to end, so that every batch is full, however small the data set.

    `balanced` draws every class equally often instead. Several processes each take a share of every batch.
    """

    def __init__(
        self,
        images: Images,
        size: int,
        device: torch.device,
        seed: tuple[object, ...],
        balanced: bool = False,
    ) -> None:
        if device.type == "cuda" and images.pixels.nbytes < torch.cuda.mem_get_info(device)[0] // 8:
            images = replace(images, pixels=images.pixels.to(device))
        self._images, self._size, self._device, self._seed = images, size, device, seed
        self._order_of = lru_cache(maxsize=1)(partial(_order, images, seed, balanced))

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Images from 0 to 1 with fresh noise, and their labels."""
        parts = []
        position, end = step * self._size, (step + 1) * self._size
        while position < end:
            epoch, offset = divmod(position, len(self._images))
            parts.append(self._order_of(epoch)[offset : offset + end - position])
            position += len(parts[-1])
        which = torch.cat(parts)[parallel.rank() :: parallel.size()]
        with seeded(self._device, "noise", *self._seed, step, own=True):
            return self._images.examples(which, self._device)


def _order(images: Images, seed: tuple[object, ...], balanced: bool, epoch: int) -> Tensor:
    if not balanced:
        return images.permutation(*seed, epoch)
    generator = torch.Generator().manual_seed(derive("balanced", *seed, epoch))
    weights = 1 / images.labels.bincount()[images.labels]
    return torch.multinomial(weights, len(images), replacement=True, generator=generator)
