"""Endless training batches. Each is a pure function of the seed and the step, so a run can resume anywhere."""

from dataclasses import replace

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
        self._balanced = balanced
        self._epoch, self._order = -1, torch.empty(0)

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

    def _order_of(self, epoch: int) -> Tensor:
        if epoch != self._epoch:
            self._epoch = epoch
            if self._balanced:
                labels = self._images.labels
                generator = torch.Generator().manual_seed(derive("balanced", *self._seed, epoch))
                weights = 1 / labels.bincount()[labels]
                self._order = torch.multinomial(weights, len(labels), replacement=True, generator=generator)
            else:
                self._order = self._images.permutation(*self._seed, epoch)
        return self._order
