"""Which images' labels shaped an adapter, in a form that is small enough for its file."""

import base64
import hashlib
import math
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
from acclimate.summaries.gaussian import (
    from_base64,
    random_signs,
    to_base64,
)
from acclimate.support.errors import InputError
from acclimate.support.schema import Schema

KEY = "memory"  # in a domain's `training`
SIDE = 8  # of a thumbnail
SKETCH_BYTES = 16
LEVELS = 127 / 3  # to a standard deviation of a sketch's values
# Distances between sketches, as shares of the contrast.
SAME = 0.03
ALIKE = 0.35  # the most that saving an image again is taken to move it
CLEARLY_NEAREST = 0.4  # of the distance to the next nearest image
FAR_NEAREST = 0.2
MOST_COPIES = 3  # of one image, that are told by the gap around them
CHANCE = 0.01  # share of sketches that have a clearly nearest image by accident
MOST_SKETCHED = 512
SAMPLED = 128  # sketches of a larger set
SPARE_BITS = 10  # of a digest, beyond those that number the images. One other image in 2^this is taken for one of them.
DIGEST_BITS = 32
MOST_IN_BUDGET = 64  # digests, for which a budget's header has room
NOTABLE = 0.2  # share of copies


def thumbnails(images: Images) -> Tensor:
    """N×C×SIDE×SIDE of the whole images, without noise."""
    return torch.cat([F.adaptive_avg_pool2d(to_unit(batch.cpu()), SIDE) for batch in images.originals()])


def digests(images: Images) -> np.ndarray:
    """Of each image's exact values."""
    pixels = (images.original(position).numpy(force=True).tobytes() for position in range(len(images)))
    return np.array([int.from_bytes(hashlib.sha256(image).digest()[: DIGEST_BITS // 8]) for image in pixels], np.int64)


def sketches(images: Images) -> Tensor:
    """N×SKETCH_BYTES projections of the grey thumbnails, each of unit length, on fixed directions of ±1.

    They keep distances (Johnson and Lindenstrauss 1984), so an image that was saved again lies next to its original.
    """
    grey = thumbnails(images).mean(1).flatten(1)
    patterns = F.normalize(grey - grey.mean(1, keepdim=True), eps=1e-3)
    return (LEVELS * patterns @ random_signs(b"sketch", SIDE**2, SKETCH_BYTES)).round().clamp(-127, 127)


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first, second) / (LEVELS * math.sqrt(SKETCH_BYTES))


class Recognised(NamedTuple):
    """For each of some images."""

    learnt: np.ndarray  # whether its label shaped the adapter
    reveals_others: np.ndarray  # whether it shows that others did too, which cannot be told from the rest


class Memory(Schema):
    """Of one set of labelled images. A small set has a sketch of each. A large one has a digest of each, in a tenth of
    the space, and a sample of sketches, which notices that the set has been saved again.
    """

    images: PositiveInt
    sketches: str = ""  # base64 of int8
    digests: str = ""  # base64 of the deflated gaps between their sorted first `bits`
    bits: int = Field(default=DIGEST_BITS, ge=1, le=DIGEST_BITS)
    partial: bool = False  # whether the digests are of a sample only

    @classmethod
    def of(cls, images: Images, are_pictures: bool) -> Self:
        count = len(images)
        sketched = ""
        if are_pictures:
            found = sketches(images if count <= MOST_SKETCHED else images.shuffled("memory")[:SAMPLED])
            # A fixed camera's images may differ by less than saving them changes them.
            if count == 1 or _distances(found, found).quantile(0.75) > 5 * SAME:
                sketched = to_base64(found, "i1")
        if sketched and count <= MOST_SKETCHED:
            return cls(images=count, sketches=sketched)
        bits = min(DIGEST_BITS, max(count, MOST_SKETCHED).bit_length() + SPARE_BITS)
        return cls(images=count, sketches=sketched, digests=_packed(digests(images) >> DIGEST_BITS - bits), bits=bits)

    @classmethod
    def in_budget(cls, images: Images) -> Self:
        """For an adapter whose file has a limit."""
        sample = images.shuffled("memory")[:MOST_IN_BUDGET]
        numbers = digests(sample) >> 8
        return cls(
            images=len(images), digests=_packed(numbers), bits=DIGEST_BITS - 8, partial=len(sample) < len(images)
        )

    def recognise(self, images: Images) -> Recognised:
        sure = likely = np.zeros(len(images), bool)
        if self.sketches and images.original(0).ndim == 3:
            known = from_base64(self.sketches, "i1").float().view(-1, SKETCH_BYTES)
            sure, likely = _copies(known, sketches(images))
        if not self.digests:
            return Recognised(likely, np.zeros_like(likely))
        same = np.isin(digests(images) >> DIGEST_BITS - self.bits, _unpacked(self.digests))
        if self.partial:
            return Recognised(same, same)
        saved_again = sure & ~same
        copies = (saved_again.sum() - 1) * self.images / SAMPLED  # one may be chance
        return Recognised(same | sure, saved_again & (copies > NOTABLE * len(images)))


def _copies(known: Tensor, found: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Which of the `found` sketches are surely copies of `known` ones, and which are likely to be.

    Sure ones are the same, or are clearly the nearest few (Lowe 2004), and by far if chance could explain so few. Many
    of them show how far saving moved these images, and the nearest within three times that are likely.
    """
    sure = torch.zeros(len(found), dtype=torch.bool)
    nearest = []
    for part in known.split(32):
        distances = _distances(part, found)
        sure |= (distances < SAME).any(0)
        nearest.append(F.pad(distances, (0, MOST_COPIES), value=math.inf).topk(MOST_COPIES + 1, largest=False))
    ascending = torch.cat([rows.values for rows in nearest])
    distances = ascending[:, :-1]
    positions = torch.cat([rows.indices[:, :-1] for rows in nearest])

    def before_gap(ratio: float) -> Tensor:
        last = (distances < ALIKE) & (distances <= ratio * ascending[:, 1:])
        return last.flip(1).cumsum(1).flip(1) > 0

    clear = before_gap(CLEARLY_NEAREST)
    if clear[:, 0].sum() <= 2 + CHANCE * len(known):
        clear = before_gap(FAR_NEAREST)
    sure[positions[clear]] = True
    likely = sure.clone()
    if clear[:, 0].sum() > max(1, NOTABLE * min(len(known), len(found))):
        near = distances < (3 * distances[clear].median()).clamp(max=ALIKE)
        likely[positions[near]] = True
    return sure.numpy(), likely.numpy()


def _packed(numbers: np.ndarray) -> str:
    gaps = np.diff(np.unique(numbers), prepend=0).astype("<u4")
    by_significance = gaps.view(np.uint8).reshape(-1, 4).T  # the high bytes are mostly zero
    return base64.b64encode(zlib.compress(by_significance.tobytes(), 9)).decode()


def _unpacked(text: str) -> np.ndarray:
    by_significance = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(4, -1)
    return by_significance.T.copy().view("<u4")[:, 0].cumsum(dtype=np.int64)


def memories_in(training: Mapping[str, Any]) -> list[Memory]:
    """Those of a domain. Earlier releases kept the digests of up to 24 images under "labelled"."""
    memories = [Memory.parse(fields, "The adapter's memory of its labels") for fields in training.get(KEY, ())]
    if old := training.get("labelled", "").split():
        numbers = np.array([int(digest, 16) for digest in old])
        memories.append(Memory(images=len(old), digests=_packed(numbers), partial=len(old) >= 24))
    return memories


def remembering(training: Mapping[str, Any], memories: Iterable[Memory]) -> dict[str, Any]:
    """`training` with these memories in place of its own."""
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
            raise InputError("The adapter's memory of its labels is damaged. Copy its file again.") from error
        learnt |= found.learnt
        reveals_others |= found.reveals_others
    return Recognised(learnt, reveals_others)
