"""The benchmark's sites. Each data set is cut in two, so the halves share no image and no trained network."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from acclimate.data.loading import Data, load_images
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.support.errors import InputError
from acclimate.support.seeds import derive
from benchmarks.small import streets

HALVES = ("tune", "report")
MIXES = ("even", "skewed", "missing")
ONE_CLASS = {"dominant": 0.9, "single": 1.0}  # further mixes, by the share of one class
SMALL_SIDE, PHOTO_SIDE = 24, 128
DIGITS, BLOOD, OFFICE = ("mnist", "usps", "svhn"), ("pbc", "bccd", "raabin"), ("amazon", "webcam", "dslr")
SMALL_NETS = [
    *(("mnist", "plain"), ("usps", "plain"), ("svhn", "plain"), ("mnist", "shallow"), ("svhn", "group")),
    *(("pbc", "plain"), ("bccd", "plain"), ("raabin", "shallow"), ("bccd", "group")),
]
# Hendrycks and Dietterich's, with their severity. A small image takes less before nothing is left of it.
SMALL_CORRUPTIONS = {
    "tune": ("contrast:3", "gaussian_noise:3", "fog:2", "brightness:5", "gaussian_blur:2"),
    "report": ("frost:2", "impulse_noise:3", "contrast:4", "snow:2", "defocus_blur:1"),
}
# A source, a network, the site's data, its corruption, and its mixes.
PHOTO_SITES = {
    "tune": [
        ("amazon", "resnet18.a1_in1k", "dslr", "", ("even", "missing")),
        ("webcam", "mobilenetv3_small_100.lamb_in1k", "amazon", "", MIXES),
        ("amazon", "convnext_atto.d2_in1k", "dslr", "", ("skewed",)),
        ("imagenet", "resnet18.tv_in1k", "imagenet", "gaussian_noise:2", ("even", "missing")),
        ("imagenet", "resnet18.a1_in1k", "imagenet", "contrast:4", ("skewed",)),
        ("imagenet", "resnet18.a1_in1k", "imagenet", "", ("even",)),
        ("imagenet", "mobilenetv3_small_100.lamb_in1k", "imagenet", "motion_blur:1", MIXES),
        ("imagenet", "convnext_atto.d2_in1k", "imagenet", "jpeg_compression:4", ("even",)),
    ],
    "report": [
        ("amazon", "resnet18.a1_in1k", "webcam", "", ("even", "missing")),
        ("amazon", "mobilenetv3_small_100.lamb_in1k", "webcam", "", MIXES),
        ("webcam", "convnext_atto.d2_in1k", "amazon", "", ("skewed",)),
        ("imagenet", "resnet18.tv_in1k", "imagenet", "fog:4", ("even", "missing")),
        ("imagenet", "resnet18.a1_in1k", "imagenet", "shot_noise:2", ("skewed",)),
        ("imagenet", "resnet18.a1_in1k", "imagenet", "", ("even",)),
        ("imagenet", "mobilenetv3_small_100.lamb_in1k", "imagenet", "pixelate:3", MIXES),
        ("imagenet", "convnext_atto.d2_in1k", "imagenet", "defocus_blur:1", ("even",)),
    ],
}
HEAD_PHOTOS = 450
ANIMALS = 398  # ImageNet's first classes

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class SitePlan:
    """A site is scored on up to `scored` images under its mix. Methods see the first `seen` of them, unlabelled."""

    half: str
    source: str
    net: str
    data: str
    corruption: str
    mix: str
    seen: int
    scored: int

    @property
    def name(self) -> str:
        shift = " ".join(filter(None, (self.data, self.corruption)))
        return f"{self.half}: {self.net} from {self.source} to {shift}, {self.mix}, {self.seen}"

    @property
    def shifted(self) -> bool:
        return self.data != self.source or bool(self.corruption)

    def images(self) -> Labelled:
        pixels, labels = part(self.data, self.half, "site")
        rows = torch.arange(len(labels))[: self.scored]
        if labels.ndim == 1:
            rows = _drawn(labels, self.mix, self.scored, derive(self.name), self.data == "imagenet")
        return _at_size(_corrupted(pixels[rows], self.corruption, derive(self.name)), self.data), labels[rows]


def plans(half: str) -> Iterator[SitePlan]:
    corruptions, sizes = itertools.cycle(SMALL_CORRUPTIONS[half]), itertools.cycle((32, 64, 100, 48))
    for number, (source, net) in enumerate(SMALL_NETS):
        # Handwriting says nothing about house numbers, so those are no site for it.
        others = [name for name in (DIGITS if source in DIGITS else BLOOD) if name not in (source, "svhn")]
        shifts = [(name, "") for name in others] + [(source, next(corruptions)) for _ in range(3 - len(others))]
        for (data, corruption), mix in itertools.product(shifts, MIXES):
            yield SitePlan(half, source, net, data, corruption, mix, 400, 400)
        for mix in ("even", MIXES[1 + number % 2]):
            yield SitePlan(half, source, net, source, "", mix, 400, 400)
        yield SitePlan(half, source, net, *shifts[number % 3], MIXES[number // 3], next(sizes), 400)
    for source, net, data, corruption, mixes in PHOTO_SITES[half]:
        yield from (SitePlan(half, source, net, data, corruption, mix, 256, 256) for mix in mixes)


def classes_of(name: str) -> int:
    counts = {DIGITS: 10, BLOOD: 3, OFFICE: 31, streets.PATCHES: len(streets.KEPT), streets.SCENES: streets.CLASSES}
    return next((count for names, count in counts.items() if name in names), 1000)


def source_images(name: str, half: str) -> Labelled:
    pixels, labels = part(name, half, "source")
    if name in OFFICE:  # a new head learns little from more
        every = max(1, len(labels) // HEAD_PHOTOS)
        return pixels[::every], labels[::every]
    return _at_size(pixels, name), labels


def unshifted(name: str, half: str, count: int) -> Labelled:
    """A random few of the images that are kept for sites."""
    pixels, labels = part(name, half, "site")
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:count]
    return _at_size(pixels[rows], name), labels[rows]


def part(name: str, half: str, role: str) -> Labelled:
    """A half's images for training a network, or for its sites. Each class is cut in the order of its files."""
    if name in (*streets.PATCHES, *streets.SCENES):
        return streets.part(_folder("camvid"), name, half, role)
    pixels, labels = _whole(name)
    if name == "imagenet":  # it has one image a class
        places = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) / len(labels)
    else:
        places = torch.empty(len(labels))
        for label in labels.unique():
            places[labels == label] = torch.arange(count := int((labels == label).sum())) / count
    within = 2 * places - HALVES.index(half)
    # A webcam or a camera has too few photos for both roles, and is never the site of its own network.
    low, high = (0, 1) if name in OFFICE else (0, 0.5) if role == "source" else (0.5, 1)
    kept = (within >= low) & (within < high)
    return pixels[kept], labels[kept]


def _folder(name: str) -> Path:
    folder = Path(os.environ.get("ACCLIMATE_DATA", "$ACCLIMATE_DATA"), name)
    if not folder.is_dir():
        raise InputError(f"The benchmark lacks {folder}. Set ACCLIMATE_DATA.")
    return folder


@lru_cache(maxsize=8)
def _whole(name: str) -> Labelled:
    wanted = Preprocessing(size=(PHOTO_SIDE, PHOTO_SIDE), crop=1.0, interpolation="bicubic")
    if name in DIGITS:
        parts, wanted = [Data(f"{name}:train", limit=24_000)], Preprocessing(size=(32, 32))
    elif name in BLOOD:
        parts = [Data(_folder(f"blood/{name}/{split}")) for split in ("train", "test")]
        wanted = Preprocessing(size=(48, 48))
    elif name in OFFICE:
        parts = [Data(_folder(f"office31/{name}"))]
    else:
        parts = [Data(_folder("imagenet-sample/images"), labels=_folder("imagenet-sample") / "labels.csv")]
    loaded = [load_images(data, wanted, None, labelled=True) for data in parts]
    pixels = torch.cat([images.pixels[images.rows] for images in loaded])
    return pixels if pixels.dtype == torch.uint8 else (255 * pixels).byte(), torch.cat([i.labels for i in loaded])


def _drawn(labels: Tensor, mix: str, most: int, seed: int, one_a_class: bool) -> Tensor:
    """Shuffled rows. Under "skewed" the shares fall twentyfold over the classes, and "missing" keeps three tenths."""
    generator = torch.Generator().manual_seed(seed)
    groups = (labels < ANIMALS).long() if one_a_class else labels
    count = int(groups.max()) + 1
    places = torch.randperm(count, generator=generator)
    if one_a_class:
        shares = torch.tensor({"even": [0.6, 0.4], "skewed": [0.2, 0.8], "missing": [0.0, 1.0]}[mix])
    elif mix in ONE_CLASS:
        plentiful = groups.bincount() >= groups.bincount().median()
        first = places.where(plentiful, count).argmin()
        shares = torch.full((count,), (1 - ONE_CLASS[mix]) / (count - 1)).index_fill(0, first, ONE_CLASS[mix])
        most = min(most, int((groups == first).sum() / ONE_CLASS[mix]))
    elif mix == "missing":
        shares = (places < max(2, round(0.3 * count))).float()
    else:
        shares = 20 ** (-places / (count - 1)) if mix == "skewed" else torch.ones(count)
    wanted = (most * shares / shares.sum()).round().long()
    order = torch.randperm(len(labels), generator=generator)
    rows = torch.cat([order[groups[order] == group][: wanted[group]] for group in range(count)])
    return rows[torch.randperm(len(rows), generator=generator)][:most]


def _corrupted(pixels: Tensor, corruption: str, seed: int) -> Tensor:
    if not corruption:
        return pixels
    from imagecorruptions import corrupt

    name, _, severity = corruption.partition(":")
    own = {"seed": np.random.default_rng(seed)} if name == "impulse_noise" else {}  # it ignores the global seed
    state = np.random.get_state()
    np.random.seed(seed % 2**32)  # the package draws from NumPy's global generator
    try:
        changed = [corrupt(image, int(severity), name, **own) for image in pixels.permute(0, 2, 3, 1).numpy()]
    finally:
        np.random.set_state(state)
    return torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2)


def _at_size(pixels: Tensor, name: str) -> Tensor:
    return (
        conform(pixels, Preprocessing(size=(SMALL_SIDE, SMALL_SIDE)))
        if name in (*DIGITS, *BLOOD, *streets.PATCHES)
        else pixels
    )
