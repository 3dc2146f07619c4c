"""The splits of the built-in rendered digits."""

from collections.abc import Iterator
from importlib.metadata import version

import numpy as np
from torch import Tensor

from acclimate.data.labels import numerals
from acclimate.data.raw import Raw
from acclimate.datasets.rendered import GENERATOR, SPLITS, render
from acclimate.support.errors import InputError

BLOCK = 500


def read_split(split: str) -> Raw:
    if split not in SPLITS:
        raise InputError(f"rendered has the splits train and test, not '{split}'.")

    def read(rows: np.ndarray) -> Iterator[Tensor]:
        for block in np.unique(rows // BLOCK).tolist():
            yield render(BLOCK, (split, block))[0][rows[rows // BLOCK == block] % BLOCK]

    count = SPLITS[split]
    made_with = ("rendered", split, GENERATOR, *map(version, ("matplotlib", "pillow", "torch")))
    return Raw(numerals(count), lambda: [row % 10 for row in range(count)], read, made_with)
