"""Finding duplicates and near-duplicates among images, by their exact values and by their thumbnails.

`scenes` groups images that are all at hand. `copies_among` finds copies of images of which only hashes are left.
"""

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images, WholeImages
from acclimate.data.preprocessing import to_unit
from acclimate.summaries.gaussian import random_signs
from acclimate.support.rows import collect

SIDE = 8  # of a thumbnail
SKETCH = 16  # projections of a thumbnail
SIGNS = 56  # of projections of a sketch, which are hashed
PROBED, CLOSELY_PROBED = 11, 3  # of those signs: the least certain ones, which are tried both ways
LOOK_BITS = 29  # of a perceptual hash
DIGEST_BITS = 32
UNSEEN = -1  # in place of a digest
MOST_COPIES = 3  # of one image
MANY = 0.4  # share of the known images
CHANCE = 0.01  # share of the known images that have a close match by accident
BLOCK = 2048  # images that are all compared with each other

# Distances between thumbnails, as shares of their contrast.
SAME = 0.03
ALIKE = 0.35  # images this near are near-duplicates only if a gap sets them apart from all others
GAP = 3.0  # how many times as far the next image lies
CROWD = 5  # from this many neighbours on, the narrower CROWD_GAP is enough
CROWD_GAP = 1.4


def thumbnails(images: Images) -> Tensor:
    """N×C×SIDE×SIDE of the whole images, without noise."""
    if isinstance(images, WholeImages):
        return torch.from_numpy(_looks(images, "thumbnails"))
    return collect(([_thumbnail(batch)] for batch in images.originals()), len(images))[0]


def digests(images: Images) -> np.ndarray:
    """Return a hash of each image's exact values."""
    if isinstance(images, WholeImages):
        return _looks(images, "digests")
    return np.array([_digest(image) for batch in images.originals() for image in batch], np.int64)


def keeping_looks(images: Images) -> Images:
    """Return images that keep each photo's thumbnail and digest as it is decoded, which saves decoding it again."""
    if not isinstance(images, WholeImages):
        return images

    looks = images.looks
    count = len(images.names)
    # Both are allocated once, as small arrays kept between a network's activations fragment the heap.
    found = looks.setdefault("digests", np.full(count, UNSEEN))

    def reread(rows: Sequence[int]) -> Iterator[Tensor]:
        for row, photo in zip(rows, images.reread(rows), strict=True):
            if "thumbnails" not in looks:
                looks["thumbnails"] = np.zeros((count, len(photo), SIDE, SIDE), np.float32)
            if found[row] == UNSEEN:
                looks["thumbnails"][row] = _thumbnail(photo[None])[0].numpy()
                found[row] = _digest(photo)
            yield photo

    return replace(images, reread=reread)


def _looks(images: WholeImages, name: str) -> np.ndarray:
    """Return the images' "thumbnails" or "digests", and decode only the photos that have none yet."""
    rows = images.rows.numpy() % len(images.names)
    keeping = keeping_looks(images)
    deque(keeping[torch.from_numpy(images.looks["digests"][rows] == UNSEEN)].photos(), maxlen=0)
    found: np.ndarray = images.looks[name][rows]
    return found


def _thumbnail(batch: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(to_unit(batch.cpu()), SIDE)


def _digest(image: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(image.contiguous().numpy(force=True).data).digest()[: DIGEST_BITS // 8])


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


def are_distinct(sketches: Tensor) -> bool:
    """Return whether hashes tell these images apart. A fixed camera's may differ by less than saving changes them."""
    own = perceptual_hashes(sketches)[:, 0]
    probes = np.sort(perceptual_hashes(sketches, PROBED))
    # np.isin would first remove repeated values, which takes far longer than this binary search.
    matches = [(row.take(row.searchsorted(own), mode="clip") == own).sum() for row in probes]
    return bool(np.median(matches) <= max(1, len(own) / 10))


def copies_among(known: np.ndarray, found: Tensor) -> np.ndarray:
    """Return which of the `found` sketches are of copies of images with the `known` hashes.

    Distinct images can look alike too, as handwritten ones do. So unless many of the known images have a match, as
    after a whole folder was saved again, a match must be very close, and have no look-alikes.
    """
    if not len(known):
        return np.zeros(len(found), bool)

    def matches(probed: int) -> np.ndarray:
        each = (perceptual_hashes(part, probed) for part in found.split(256))
        return np.concatenate([np.where(np.isin(probes, known), probes, -1).max(1) for probes in each])

    hits = matches(PROBED)
    if len(np.unique(hits[hits >= 0])) > MANY * min(len(known), len(found)):
        return hits >= 0
    close = matches(CLOSELY_PROBED) >= 0
    directions = F.normalize(found)
    for row in np.flatnonzero(close):
        near = (directions - directions[row]).norm(dim=1).numpy() < ALIKE
        close[row] = near.sum() <= MOST_COPIES and (hits[near] == hits[row]).all()
    return close & (close.sum() > CHANCE * len(known))


def scenes(small: Tensor) -> np.ndarray:
    """Return a scene index for each of N×D thumbnails: the connected components of near-identical rows.

    Frames of one scene lie much nearer to each other than to anything else. Distinct images that happen to be alike,
    such as handwritten ones, have no such gap around them.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    numbers = np.zeros(len(small), np.int64)
    for rows in _blocks(small, torch.arange(len(small))):
        part = small[rows].double()
        contrast = (part - part.mean(1, keepdim=True)).norm(dim=1, keepdim=True).clamp(min=1e-3)
        distances = (torch.cdist(part, part) / contrast).float().numpy()
        ascending = np.sort(distances)
        following = np.pad(ascending[:, 1:], ((0, 0), (0, 1)), constant_values=math.sqrt(2))  # as unrelated images do
        gaps = np.where(np.arange(len(rows)) < CROWD, GAP, CROWD_GAP)
        before_gap = (ascending <= ALIKE) & (following >= gaps * ascending)
        radius = (ascending * before_gap).max(1).clip(min=SAME)
        near = distances <= radius[:, None]
        numbers[rows] = rows[connected_components(csr_array(near & near.T), directed=False)[1]]
    return numbers


def _blocks(small: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield blocks of similar rows, so that time grows as N log N. Each cut is at the widest gap near the middle."""
    if len(rows) <= BLOCK:
        yield rows
        return
    sample = small[rows[:: len(rows) // BLOCK]]
    direction = torch.linalg.svd(sample - sample.mean(0), full_matrices=False).Vh[0]
    positions, order = (small[rows] @ direction).sort(stable=True)
    third = len(rows) // 3
    cut = third + 1 + int(positions[third:-third].diff().argmax())
    yield from _blocks(small, rows[order[:cut]])
    yield from _blocks(small, rows[order[cut:]])
