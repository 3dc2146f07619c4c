"""Hashes of the labelled images that shaped an adapter, so that the gate can leave them out.

An image's exact hash finds its copies, and its perceptual hash finds it after it was saved again or resized. Either has
fewer than 32 bits, and countless unlike images share it, so nothing of the image can be rebuilt from the file.
"""

import base64
import hashlib
import itertools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.preprocessing import to_unit
from acclimate.summaries.gaussian import from_base64, random_signs
from acclimate.support.errors import InputError
from acclimate.support.schema import Schema

KEY = "memory"  # in a domain's `training`
SIDE = 8  # of a thumbnail
SKETCH = 16  # projections of a thumbnail
SIGNS = 56  # of projections of a sketch, which are hashed
PROBED, CLOSELY_PROBED = 11, 3  # of those signs: the least certain ones, which are tried both ways
LOOK_BITS = 29  # of a perceptual hash
MOST_LOOKS = 512  # images that all get a perceptual hash
SAMPLED = 128  # perceptual hashes of a larger set
SPARE_BITS = 10  # of a digest, beyond those that number the images; the false match rate is 1 in 2^this
DIGEST_BITS = 32
MOST_IN_BUDGET = 64  # digests, for which a budget's header has room
ALIKE = 0.35  # the distance between sketches of unit length within which a match may be a look-alike
MOST_COPIES = 3  # of one image
MANY = 0.4  # share of the known images
CHANCE = 0.01  # share of the known images that have a close match by accident
NOTABLE = 0.2  # share of copies


def thumbnails(images: Images) -> Tensor:
    """N×C×SIDE×SIDE of the whole images, without noise."""
    return torch.cat([F.adaptive_avg_pool2d(to_unit(batch.cpu()), SIDE) for batch in images.originals()])


def digests(images: Images) -> np.ndarray:
    """Return a hash of each image's exact values."""
    pixels = (image.numpy(force=True).tobytes() for batch in images.originals() for image in batch)
    return np.array([int.from_bytes(hashlib.sha256(image).digest()[: DIGEST_BITS // 8]) for image in pixels], np.int64)


def sketches(images: Images) -> Tensor:
    """Return N×SKETCH random projections of the grey thumbnails. They are never stored."""
    grey = thumbnails(images).mean(1).flatten(1)
    return (grey - grey.mean(1, keepdim=True)) @ random_signs(b"sketch", SIDE**2, SKETCH)


def perceptual_hashes(sketches: Tensor, probed: int = 0) -> np.ndarray:
    """Return N×2^`probed` hashes: of each sketch's signs (Charikar 2002), with the least certain ones flipped.

    Saving an image again flips only signs that lie near zero, so one of a copy's hashes is its original's first.
    """
    directions = random_signs(b"signs", SKETCH * 8, SIGNS).view(SKETCH, 8, SIGNS).sum(1)
    projections = (sketches @ F.normalize(directions, dim=0)).numpy()
    bits = np.uint64(1) << np.arange(SIGNS, dtype=np.uint64)
    flips = np.array(list(itertools.product((0, 1), repeat=probed)), np.uint64).reshape(2**probed, probed)
    codes = ((projections > 0) @ bits)[:, None] ^ (bits[np.abs(projections).argsort(1)[:, :probed]] @ flips.T)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's mixing
        codes = (codes ^ codes >> np.uint64(29)) * np.uint64(factor)
    return (codes >> np.uint64(64 - LOOK_BITS)).astype(np.int64)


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
            own = perceptual_hashes(found)[:, 0]
            # A fixed camera's images may differ by less than saving them changes them.
            matches = [_among(own, probes).sum() for probes in perceptual_hashes(found, PROBED)]
            looks = _packed(own) if np.median(matches) <= max(1, len(own) / 10) else ""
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
            alike = _copies(np.setdiff1d(_unpacked(self.looks), perceptual_hashes(found[same])), found)
        if self.partial:
            return Recognised(same, same)
        saved_again = alike & ~same
        copies = (saved_again.sum() - 1) * self.images / SAMPLED  # one may be chance
        return Recognised(same | alike, saved_again & (self.images > MOST_LOOKS) & (copies > NOTABLE * len(images)))


def _copies(known: np.ndarray, found: Tensor) -> np.ndarray:
    """Return which of the `found` sketches are of copies of images with the `known` hashes.

    Distinct images can look alike too, as handwritten ones do. So unless many of the known images have a match, as
    after a whole folder was saved again, a match must be very close, and have no look-alikes.
    """
    if not len(known):
        return np.zeros(len(found), bool)

    def matches(probed: int) -> np.ndarray:
        each = (perceptual_hashes(part, probed) for part in found.split(256))
        return np.concatenate([np.where(_among(probes, known), probes, -1).max(1) for probes in each])

    hits = matches(PROBED)
    if len(np.unique(hits[hits >= 0])) > MANY * min(len(known), len(found)):
        return hits >= 0
    close = matches(CLOSELY_PROBED) >= 0
    directions = F.normalize(found)
    for row in np.flatnonzero(close):
        near = (directions - directions[row]).norm(dim=1).numpy() < ALIKE
        close[row] = near.sum() <= MOST_COPIES and (hits[near] == hits[row]).all()
    return close & (close.sum() > CHANCE * len(known))


def _among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin` by binary search. That function first removes repeated values, which takes far longer."""
    known = np.sort(known)
    return known.take(known.searchsorted(hashes), mode="clip") == hashes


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
