"""A decoded data set, ready to be cut into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acclimate.data.labels import UNLABELLED
from acclimate.data.noise import Noise
from acclimate.data.preprocessing import to_unit
from acclimate.seeds import derive, seeded

CPU = torch.device("cpu")
NOISE_BLOCK = 64


@dataclass(frozen=True)
class Images:
    name: str
    pixels: Tensor  # uint8 or float32; subsets share it
    rows: Tensor  # this set's rows of `pixels`
    names: Sequence[str]  # one for each row of `pixels`
    labels: Tensor  # one for each of `rows`: a position in `classes`, or UNLABELLED
    classes: tuple[str, ...]
    noise: Noise | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def items(self) -> list[str]:
        return [self.names[row] for row in self.rows.tolist()]

    def __getitem__(self, which: Tensor | slice) -> "Images":
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    def labelled(self) -> "Images":
        return self[self.labels != UNLABELLED]

    def without_labels(self) -> "Images":
        return replace(self, labels=torch.full_like(self.labels, UNLABELLED))

    def permutation(self, *seed: object) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(derive("order", *seed)))

    def shuffled(self, *seed: object) -> "Images":
        return self[self.permutation(*seed)]

    def take(self, which: Tensor | slice, device: torch.device) -> Tensor:
        """Float images from 0 to 1 on `device`, with noise from the global generator."""
        # A blocking copy to a GPU would first wait for all the work that is queued there.
        rows = self.rows[which].to(self.pixels.device, non_blocking=True)
        images = to_unit(self.pixels[rows].to(device, non_blocking=True))
        return self.noise(images) if self.noise else images

    def batches(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Tensor]:
        """Every image once, in order. A last batch of one joins its neighbour, as batch statistics need two.

        Noise is seeded by fixed blocks of images, so it does not depend on `size`.
        """
        waiting: list[Tensor] = []
        left = len(self)
        for start in range(0, len(self), NOISE_BLOCK):
            with seeded(device, "noise", seed, start):
                waiting.append(self.take(slice(start, start + NOISE_BLOCK), device))
            while left and sum(map(len, waiting)) >= (count := left if left == size + 1 > 2 else min(size, left)):
                joined = torch.cat(waiting) if len(waiting) > 1 else waiting[0]
                yield joined[:count]
                waiting, left = [joined[count:]], left - count
