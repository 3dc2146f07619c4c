"""The league's sites: a network, the domain that it was trained on, a new domain, and a mix of classes."""

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

ROOT = Path(os.environ["ACCLIMATE_DATA"]).resolve()
FOLDERS = {
    "photo": "pacs/photo",
    "art": "pacs/art_painting",
    "sketch": "pacs/sketch",
    **{name: f"office31/{name}" for name in ("amazon", "webcam", "dslr")},
    **{name: f"blood/{name}/train" for name in ("pbc", "bccd", "raabin")},
}
SOURCE_IMAGES, SITE_IMAGES = 800, 600
FURTHER_IMAGES = 300  # to score on, where a domain has them
DENSE_POOL, DENSE_TEST = 60, 60  # photos with masks or boxes
DOMINANT_SHARE = 0.8
CLASSIFIERS = ("resnet", "vit", "mobilenet")

# The source, the target, a corruption from Hendrycks and Dietterich with its severity, and the mixes.
# Office-31 has too few photos of any class for that class to dominate a site.
PAIRS = {
    "development": [
        ("photo", "sketch", "", "even missing dominant"),
        ("art", "photo", "", "even missing dominant"),
        ("amazon", "webcam", "", "even missing"),
        ("pbc", "raabin", "", "even missing dominant"),
        ("amazon", "amazon", "shot_noise:3", "even missing"),
        ("photo", "art", "", "even missing dominant"),
        ("art", "sketch", "", "even dominant"),
        ("amazon", "dslr", "", "even missing"),
        ("pbc", "bccd", "", "even missing"),
        ("amazon", "amazon", "defocus_blur:2", "even"),
        ("sketch", "photo", "", "even missing dominant"),
        ("webcam", "amazon", "", "even missing"),
        ("raabin", "pbc", "", "even missing dominant"),
        ("photo", "photo", "pixelate:4", "even"),
        ("art", "art", "contrast:3", "even"),
        ("raabin", "bccd", "", "even missing dominant"),
        ("bccd", "pbc", "", "even single dominant"),
        ("dslr", "webcam", "", "even missing"),
        ("art", "photo", "impulse_noise:2", "even single dominant"),
        ("photo", "art", "jpeg_compression:4", "even missing"),
        ("webcam", "dslr", "", "even missing"),
        ("raabin", "pbc", "saturate:3", "even single dominant"),
        ("bccd", "raabin", "brightness:2", "even missing"),
        ("art", "photo", "snow:2", "even single dominant"),
        ("photo", "art", "speckle_noise:2", "even missing"),
    ],
    "reported": [
        ("sketch", "art", "", "even missing dominant"),
        ("dslr", "amazon", "", "even missing"),
        ("bccd", "raabin", "", "even missing dominant"),
        ("photo", "photo", "gaussian_noise:3", "even"),
        ("art", "art", "fog:3", "even"),
    ],
    # The rules without labels were also tuned on the reported half, so they are scored here.
    "unlabelled": [
        ("amazon", "webcam", "brightness:3", "even missing"),
        ("pbc", "raabin", "speckle_noise:1", "even single dominant"),
        ("raabin", "bccd", "contrast:1", "even missing"),
        ("art", "photo", "frost:2", "even single dominant"),
        ("photo", "art", "defocus_blur:1", "even missing"),
    ],
}
DENSE = {
    "development": [
        ("segmenter", "day", "day", "fog:3"),
        ("segmenter", "day", "day", ""),
        ("detector", "pbc", "raabin", ""),
        ("detector", "raabin", "bccd", ""),
        ("detector", "pbc", "raabin", "gaussian_noise:2"),
        ("detector", "raabin", "raabin", "contrast:2"),
        ("segmenter", "day", "dusk", ""),
        ("segmenter", "day", "day", "shot_noise:2"),
        ("detector", "pbc", "bccd", ""),
        ("detector", "raabin", "pbc", ""),
        ("detector", "raabin", "pbc", "fog:2"),
        ("segmenter", "day", "day", "brightness:4"),
        ("segmenter", "day", "day", "defocus_blur:2"),
        ("detector", "bccd", "pbc", ""),
        ("detector", "bccd", "raabin", ""),
        ("detector", "pbc", "bccd", "shot_noise:2"),
        ("detector", "bccd", "bccd", "gaussian_noise:3"),
        ("detector", "bccd", "pbc", "defocus_blur:1"),
        ("detector", "raabin", "bccd", "brightness:3"),
        ("detector", "pbc", "raabin", "contrast:3"),
    ],
    "reported": [
        ("segmenter", "day", "day", "contrast:2"),
        ("segmenter", "day", "day", "impulse_noise:2"),
        ("detector", "pbc", "pbc", "fog:3"),
        ("detector", "raabin", "pbc", "impulse_noise:2"),
        ("detector", "bccd", "raabin", "jpeg_compression:4"),
    ],
    "unlabelled": [
        ("segmenter", "day", "day", "gaussian_noise:2"),
        ("segmenter", "day", "day", "frost:1"),
        ("detector", "pbc", "pbc", "speckle_noise:3"),
        ("detector", "raabin", "pbc", "saturate:3"),
        ("detector", "bccd", "raabin", "defocus_blur:2"),
    ],
}


class Site(NamedTuple):
    half: str
    network: str
    source: str
    target: str
    corruption: str
    mix: str  # "even" is the data set's own mix, which has all of the source's classes

    @property
    def is_everyday(self):
        """Whether it is one of PACS's or Office-31's own domains."""
        return FOLDERS.get(self.target, "").startswith(("pacs", "office31")) and not self.corruption

    def __str__(self):
        return " ".join(filter(None, (self.network, f"{self.source}>{self.target}", self.corruption, self.mix)))


def every_site():
    for half, pairs in PAIRS.items():
        for network in CLASSIFIERS:
            for source, target, corruption, mixes in pairs:
                yield from (Site(half, network, source, target, corruption, mix) for mix in mixes.split())
        yield from (Site(half, *row, "even") for row in DENSE[half])


def class_names(domain):
    return sorted(folder.name for folder in (ROOT / FOLDERS[domain]).iterdir())


def shuffled_files(domain):
    files = sorted((ROOT / FOLDERS[domain]).glob("*/*"))
    return [files[row] for row in np.random.default_rng(0).permutation(len(files))]


def decoded(files, domain, side):
    names = class_names(domain)
    pictures = [Image.open(file).convert("RGB").resize((side, side), Image.BICUBIC) for file in files]
    labels = [names.index(file.parent.name) for file in files]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2), torch.tensor(labels)


@lru_cache(maxsize=2)
def source_images(domain, side):
    return decoded(shuffled_files(domain)[:SOURCE_IMAGES], domain, side)


def under_mix(files, names, mix):
    """`missing` keeps every third class, or two of three. `dominant` gives the second class four images in five."""
    if mix == "single":
        return [file for file in files if file.parent.name == names[-1]]
    if mix == "missing":
        kept = names[:: 3 if len(names) > 3 else 2]
        return [file for file in files if file.parent.name in kept]
    if mix == "dominant":
        common = [file for file in files if file.parent.name == names[1]][: int(DOMINANT_SHARE * SITE_IMAGES)]
        others = [file for file in files if file.parent.name != names[1]]
        chosen = common + others[: round(len(common) * (1 / DOMINANT_SHARE - 1))]
        return [chosen[row] for row in np.random.default_rng(0).permutation(len(chosen))]
    return files


def corrupted(images, corruption):
    """Images C×H×W in bytes, in a list."""
    if not corruption:
        return list(images)
    from imagecorruptions import corrupt

    name, severity = corruption.split(":")
    np.random.seed(0)  # the package draws from NumPy's global generator
    own = {"seed": np.random.default_rng(0)} if name == "impulse_noise" else {}  # but for this one
    arrays = [corrupt(image.permute(1, 2, 0).numpy(), int(severity), name, **own) for image in images]
    return [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]


def site_images(site, side):
    """A pool to adapt on, and at least half as many other images to score on. Each is images and labels."""
    files = shuffled_files(site.target)[SOURCE_IMAGES if site.target == site.source else 0 :]
    files = under_mix(files, class_names(site.target), site.mix)[: SITE_IMAGES + FURTHER_IMAGES]
    images, labels = decoded(files, site.target, side)
    images = torch.stack(corrupted(images, site.corruption))
    cut = 2 * min(len(files), SITE_IMAGES) // 3
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def street_scenes(folder, count, corruption=""):
    files = sorted((ROOT / "camvid" / folder / "images").iterdir())
    files = [files[row] for row in np.random.default_rng(0).permutation(len(files))[:count]]
    images = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    masks = np.stack([Image.open(file.parents[1] / "masks" / f"{file.stem}.png") for file in files])
    return torch.stack(corrupted(images, corruption)), torch.from_numpy(masks).long()


def cell_photos(folder, count, corruption=""):
    files = sorted((ROOT / "detection/cells" / folder / "images").iterdir())[:count]
    images = [torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1) for file in files]
    targets = []
    for file, image in zip(files, images, strict=True):
        rows = torch.from_numpy(np.loadtxt(file.parents[1] / "labels" / f"{file.stem}.txt", ndmin=2)).float()
        centres, sizes = rows[:, 1:3], rows[:, 3:]
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1).clamp(0, 1)
        targets.append({"boxes": corners * torch.tensor(image.shape[:0:-1] * 2), "labels": rows[:, 0].long()})
    return corrupted(images, corruption), targets
