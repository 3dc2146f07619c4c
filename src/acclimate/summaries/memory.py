"""Hashes of the labelled images that shaped an adapter, so that the gate can leave them out.

An image's exact hash finds its copies, and its perceptual hash finds it after it was saved again or resized. Either has
fewer than 32 bits, and countless unlike images share it, so nothing of the image can be rebuilt from the file.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt

from acclimate.data.images import Images
from acclimate.summaries.duplicates import (
    DIGEST_BITS,
    SKETCH,
    are_distinct,
    copies_among,
    digests,
    perceptual_hashes,
    sketches,
)
from acclimate.summaries.gaussian import from_base64
from acclimate.support.errors import InputError
from acclimate.support.schema import Schema

KEY = "memory"  # in a domain's `training`
MOST_LOOKS = 512  # images that all get a perceptual hash
SAMPLED = 128  # perceptual hashes of a larger set
SPARE_BITS = 10  # of a digest, beyond those that number the images; the false match rate is 1 in 2^this
MOST_IN_BUDGET = 64  # digests, for which a budget's header has room
NOTABLE = 0.2  # share of copies


class Recognised(NamedTuple):
    """For each image, whether it matches an adapter's stored hashes, and whether other matches may be missed."""

    learnt: np.ndarray  # whether its label shaped the adapter
    reveals_others: np.ndarray  # whether it matches a sampled hash, so other learnt images may go unrecognised


class Memory(Schema):
    """The hashes of one set of labelled images. Of a large set, only a sample has perceptual ones."""

    images: PositiveInt
    looks: str = ""  # perceptual hashes, packed
    digests: str = ""  # the first `bits` of exact hashes, packed
    bits: int = Field(default=DIGEST_BITS, ge=1, le=DIGEST_BITS)
    partial: bool = False  # whether the digests are of a sample only

    @classmethod
    def of(cls, images: Images, are_pictures: bool) -> Self:
        count = len(images)
        looks = ""
        if are_pictures:
            found = sketches(images if count <= MOST_LOOKS else images.shuffled("memory")[:SAMPLED])
            looks = _packed(perceptual_hashes(found)[:, 0]) if are_distinct(found) else ""
        bits = min(DIGEST_BITS, max(count, MOST_LOOKS).bit_length() + SPARE_BITS)
        return cls(images=count, looks=looks, digests=_packed(digests(images) >> DIGEST_BITS - bits), bits=bits)

    @classmethod
    def in_budget(cls, images: Images) -> Self:
        """Return a small record for an adapter with a size budget: short digests of at most `MOST_IN_BUDGET` images."""
        sample = images.shuffled("memory")[:MOST_IN_BUDGET]
        numbers = digests(sample) >> 8
        return cls(
            images=len(images), digests=_packed(numbers), bits=DIGEST_BITS - 8, partial=len(sample) < len(images)
        )

    def recognise(self, images: Images) -> Recognised:
        alike = same = np.zeros(len(images), bool)
        if self.digests:
            same = np.isin(digests(images) >> DIGEST_BITS - self.bits, _unpacked(self.digests))
        if self.looks and images.original(0).ndim == 3:
            found = sketches(images)
            alike = copies_among(np.setdiff1d(_unpacked(self.looks), perceptual_hashes(found[same])), found)
        if self.partial:
            return Recognised(same, same)
        saved_again = alike & ~same
        copies = (saved_again.sum() - 1) * self.images / SAMPLED  # one may be chance
        return Recognised(same | alike, saved_again & (self.images > MOST_LOOKS) & (copies > NOTABLE * len(images)))


def _packed(numbers: np.ndarray) -> str:
    """Return the base64 of the deflated gaps between the sorted numbers."""
    gaps = np.diff(np.unique(numbers), prepend=0).astype("<u4")
    by_significance = gaps.view(np.uint8).reshape(-1, 4).T  # the high bytes are mostly zero
    return base64.b64encode(zlib.compress(by_significance.tobytes(), 9)).decode()


def _unpacked(text: str) -> np.ndarray:
    by_significance = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(4, -1)
    return by_significance.T.copy().view("<u4")[:, 0].cumsum(dtype=np.int64)


def memories_in(training: Mapping[str, Any]) -> list[Memory]:
    """Return a domain's memories. Format 2 kept up to 24 digests under "labelled", and format 3 whole sketches."""
    memories = []
    for fields in map(dict, training.get(KEY, ())):
        if stored := fields.pop("sketches", ""):
            fields["looks"] = _packed(perceptual_hashes(from_base64(stored, "i1").float().view(-1, SKETCH))[:, 0])
        memories.append(Memory.parse(fields, "The adapter's record of its labels"))
    if old := training.get("labelled", "").split():
        numbers = np.array([int(digest, 16) for digest in old])
        memories.append(Memory(images=len(old), digests=_packed(numbers), partial=len(old) >= 24))
    return memories


def remembering(training: Mapping[str, Any], memories: Iterable[Memory]) -> dict[str, Any]:
    """Return `training` with these memories in place of its own."""
    rest = {key: value for key, value in training.items() if key not in (KEY, "labelled")}
    stored = [memory.model_dump(exclude_defaults=True) for memory in dict.fromkeys(memories)]
    return rest | {KEY: stored} if stored else rest


def recognise(memories: Iterable[Memory], images: Images) -> Recognised:
    learnt = np.zeros(len(images), bool)
    reveals_others = np.zeros(len(images), bool)
    for memory in memories:
        try:
            found = memory.recognise(images)
        except (ValueError, RuntimeError, zlib.error) as error:
            raise InputError("The adapter's record of its labels is damaged. Copy its file again.") from error
        learnt |= found.learnt
        reveals_others |= found.reveals_others
    return Recognised(learnt, reveals_others)
