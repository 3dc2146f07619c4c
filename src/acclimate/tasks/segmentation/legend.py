"""The mapping from a data set's mask values to classes, and decoding masks with it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from acclimate.support.errors import InputError, listing
from acclimate.tasks.segmentation.reading import OWN_COLOURS
from acclimate.tasks.segmentation.values import (
    COLOUR,
    RINGING,
    STRAYS,
    RawMask,
    View,
    as_text,
    counted,
    rings,
    unpacked,
)
from acclimate.tasks.segmentation.windows import VOID

JPEG_STRAYS = 0.2  # the share of unknown pixels allowed in a JPEG, which blends the pixels along every edge
UNKNOWN = -1


def nearest(values: np.ndarray, known: list[int], most: float = np.inf) -> np.ndarray:
    """Return, for each JPEG-distorted value, the index of the nearest `known` value, or UNKNOWN.

    It must lie within `most` in every channel, and within a third of the way to the next known value.
    """
    from scipy.spatial import KDTree

    tree = KDTree(unpacked(np.array(known)))
    gaps = tree.query(tree.data, k=2, p=np.inf)[0][:, 1]
    distances, positions = tree.query(unpacked(values), p=np.inf)
    return np.where(distances <= np.minimum(gaps[positions] / 3, most), positions, UNKNOWN)


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...]
    meanings: dict[int, int]  # a mask's value, and its class or VOID
    view: View = "shown"

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted known values and their classes. The palette colours of `predict` are always among them."""
        meanings = dict(zip(OWN_COLOURS, range(len(self.classes)), strict=False)) | self.meanings
        known = sorted(meanings)
        return np.array(known), np.array([meanings[value] for value in known], np.int16)

    def _look_up(self, values: np.ndarray) -> np.ndarray:
        known, meanings = self._sorted
        positions = np.searchsorted(known, values).clip(max=len(known) - 1)
        return np.where(values < 0, VOID, np.where(known[positions] == values, meanings[positions], UNKNOWN))

    def check_survives_jpeg(self, name: str) -> None:
        known = [value for value in self.meanings if value >= 0]
        channels = unpacked(np.array(known))
        gaps = np.abs(channels[:, None] - channels).max(-1)
        if len(close := np.argwhere((gaps > 0) & (gaps < RINGING))):
            first, second = (as_text(known[position]) for position in close[0])
            raise InputError(
                f"The mask {name} is compressed as JPEG does it, which cannot keep {first} and {second} apart. "
                "Save the masks as PNG from their originals."
            )

    def read(self, mask: RawMask) -> np.ndarray:
        """Return H×W class indices. JPEG artefacts snap to the nearest known value; a few stray pixels become void."""
        mask = mask.in_view(self.view)
        stored, counts = counted(mask.values)
        values = mask.shown(stored)
        meanings = self._look_up(values)
        if (unknown := meanings == UNKNOWN).any():
            if mask.lossy or rings(values):
                known = [value for value in self.meanings if value >= 0]
                positions = nearest(values[unknown], known)
                meanings[unknown] = np.where(positions < 0, UNKNOWN, self._look_up(np.array(known)[positions]))
                unknown = meanings == UNKNOWN
            self._check_strays(mask, values[unknown], counts[unknown])
            meanings[unknown] = VOID
        if mask.values.dtype != np.uint8:
            return meanings.astype(np.uint8)[np.searchsorted(stored, mask.values)]
        lookup = np.zeros(256, np.uint8)
        lookup[stored] = meanings
        return lookup[mask.values]

    def _check_strays(self, mask: RawMask, values: np.ndarray, counts: np.ndarray) -> None:
        limit = JPEG_STRAYS if mask.lossy else STRAYS
        if (share := counts.sum() / mask.values.size) > limit:
            commonest = values[np.argsort(-counts)].tolist()
            kind = "colours" if commonest[0] >= COLOUR else "values"
            raise InputError(
                f"The mask {mask.name} has unknown {kind} in {share:.1%} of its pixels, and the limit is {limit:.0%}: "
                f"{listing(map(as_text, commonest), 4)}. Was it resized smoothly? If not, name them in --mask-values."
            )
