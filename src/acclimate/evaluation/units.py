"""The random order in which a site's images are labelled, and which of them depend on each other.

A unit is an image, or a group that the user names, such as a patient. Each unit has the same weight in a gain. A
cluster is a video or a scene of near-identical images. Clusters leave the weights alone, and widen the interval.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from acclimate.data.images import Images
from acclimate.data.readers.video import is_video
from acclimate.summaries.duplicates import digests, scenes, thumbnails
from acclimate.support.errors import InputError
from acclimate.support.seeds import derive

VARIED = 0.1  # the deviation within scenes, as a share of the mean, that noise alone does not cause
HASHES = 2.0**56  # the number of values that `derive` can give


def units_of(images: Images, group: str | None) -> np.ndarray:
    """Return each image's unit index: its own, or that of its group if there is a `group` pattern.

    A group's key is what the pattern's parentheses capture in the image's name, or else the whole match.
    """
    if group is None:
        return np.arange(len(images))
    example = r"Give a regular expression, such as 'patient\d+', or '^[^/]+' for the first folder."
    try:
        expression = re.compile(group)
    except re.error as error:
        raise InputError(f"Cannot read the group '{group}': {error}. {example}") from None
    keys = []
    for item in images.items:
        match = expression.search(item)
        if not match or not match[0]:
            raise InputError(f"The group '{group}' matches nothing in the name '{item}'. {example}")
        keys.append(repr(match.groups() or match[0]))
    return np.unique(keys, return_inverse=True)[1]


def clusters_of(images: Images, are_pictures: bool, changes: np.ndarray | None = None) -> np.ndarray:
    """Return each image's cluster index. The images of one video or scene share a cluster.

    `changes` is how much two networks differ on each image. With it, a fixed camera's view is not taken for a scene.
    """
    files = np.array([item.rpartition("/")[0] for item in images.items])
    in_video = np.array([is_video(Path(file)) for file in files], bool)
    numbers = -1 - np.unique(files, return_inverse=True)[1]
    if not in_video.all():
        stills = images[torch.from_numpy(~in_video)]
        found = scenes(thumbnails(stills).flatten(1)) if are_pictures else digests(stills)
        separate = changes is not None and shows_separate_items(found, changes[~in_video])
        numbers[~in_video] = np.arange(len(found)) if separate else found
    return np.unique(numbers, return_inverse=True)[1]


def shows_separate_items(scenes: np.ndarray, changes: np.ndarray) -> bool:
    """Whether `changes` vary within scenes much as they do overall, as for separate parts under a fixed camera."""
    _, members, sizes = np.unique(scenes, return_inverse=True, return_counts=True)
    shared = sizes[members] > 1
    if not shared.any():
        return False
    within = (changes - (np.bincount(members, changes) / sizes)[members])[shared].var()
    return bool(within > max(changes[shared].var() / 2, (VARIED * changes[shared].mean()) ** 2))


@dataclass(frozen=True)
class Order:
    """Units in a random order that depends on the images' names alone, and the images that stand for each."""

    images: np.ndarray  # positions in the data, by place
    places: np.ndarray  # the rank of each image's unit in the order, from 0

    @classmethod
    def of(cls, items: Sequence[str], units: np.ndarray, kept: np.ndarray, seed: int, whole: bool = False) -> "Order":
        """Order the `kept` images. One random image represents each unit, or with `whole`, all of its images do.

        Each image waits an exponential time, and the first of a unit stands for it. Among n, that wait is n times as
        short, so n times it orders the units whatever their sizes. Sheets drawn without the units still begin with the
        images that this order asks for.
        """
        positions = np.flatnonzero(kept)
        waits = -np.log1p(-np.array([derive("sample", seed, items[row]) for row in positions.tolist()]) / HASHES)
        arrival = waits.argsort(kind="stable")
        positions = positions[arrival]
        _, firsts, members, sizes = np.unique(units[positions], True, True, True)
        places = (sizes * waits[arrival][firsts]).argsort(kind="stable").argsort()[members]
        chosen = np.arange(len(positions)) if whole else firsts
        chosen = chosen[places[chosen].argsort(kind="stable")]
        return cls(positions[chosen], places[chosen])

    def __len__(self) -> int:
        return int(self.places.max(initial=-1)) + 1

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return each unit's mean of `values`, which has an entry for every image of the data."""
        return np.bincount(self.places, values[self.images]) / np.bincount(self.places)

    def all(self, flags: np.ndarray) -> np.ndarray:
        return self.means(~flags) == 0


def run_length(labelled: np.ndarray) -> int:
    """Return the length of the labelled run at the top: the prefix in which labels most outnumber gaps."""
    lead = np.cumsum(np.append(0, np.where(labelled, 1, -1)))
    return int(np.flatnonzero(lead == lead.max())[-1]) if lead.max() else 0
