"""Detecting mask files among the photos. File names give the candidates, and the pixels of a few confirm them."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from acclimate.data.raw import MARK, Found
from acclimate.data.readers.decode import open_image
from acclimate.support.readings import ambiguous, settle

FOLDERS = ("masks", "labels", "annotations", "segmentationclass")
WORDS = {
    *(*FOLDERS, "mask", "label", "labelids", "annotation", "anno", "annot", "seg", "segmentation", "segmentations"),
    *("segmentationobject", "gt", "gtfine", "gtcoarse", "groundtruth", "truth", "trimap", "trimaps"),
}
TOKEN = re.compile(r"[^\W\d_]+|\d+")
LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
FLAT = 8  # how much JPEG may vary a value where the mask is flat
SAMPLES = 3  # files that are looked at, of each kind
SAMPLED_ROWS = 128


@dataclass(frozen=True)
class PixelStats:
    """Pixel statistics of a file that tell a mask from a photo."""

    few_values: bool
    like_a_mask: bool  # few values, in flat areas
    grey: bool
    marked: bool
    black_and_white: bool

    @classmethod
    def of(cls, path: Path) -> "PixelStats | None":
        try:
            with open_image(path) as image:
                pixels = _pixels(image)
                step = FLAT if image.format in LOSSY else 0
                marked = image.info.get(MARK[0]) == MARK[1]
        except Exception:
            return None  # reading it as a photo will name the fault
        _, counts = np.unique(pixels @ 256.0 ** np.arange(pixels.shape[2]), return_counts=True)
        level = np.abs(np.diff(pixels, axis=1)).max(-1) <= step
        light = pixels >= 255 - 2 * FLAT
        few_values = bool(np.sort(counts)[-32:].sum() >= 0.9 * counts.sum())
        return cls(
            few_values=few_values,
            like_a_mask=few_values and bool(len(counts) <= 8 or 2 * level.sum() > level.size),
            grey=bool((pixels == pixels[..., :1]).all()),
            marked=marked,
            black_and_white=bool(light.any() and (light | (pixels <= 2 * FLAT)).mean() >= 0.9),
        )


def _pixels(image: Image.Image) -> np.ndarray:
    """Return evenly spaced rows as H×W×C: the alpha channel if any pixel is transparent, and otherwise the colours."""
    pixels = np.atleast_3d(np.array(image))[:: 1 + image.height // SAMPLED_ROWS].astype(np.float64)
    if image.mode not in ("LA", "RGBA"):
        return pixels
    return pixels[..., -1:] if (pixels[..., -1] == 0).any() else pixels[..., :-1]


def _sampled(files: Sequence[Path]) -> Iterator[tuple[Path, PixelStats]]:
    for file in files[:: max(1, len(files) // SAMPLES)][:SAMPLES]:
        if stats := PixelStats.of(file):
            yield file, stats


def _word_in(name: str) -> str | None:
    return next((word for word in TOKEN.findall(name.casefold()) if word in WORDS), None)


def _without_word(stem: str, word: str) -> set[str]:
    """Return the parts of the stem before and after the word, such as x in x_mask_2 and in mask_x."""
    before, _, after = stem.casefold().rpartition(word)
    return {before.rstrip("_-. "), after.lstrip("_-. ")} - {""}


def _cores(stem: str) -> Iterator[tuple[str, str]]:
    """Yield the stem, and the stem without its last or first word, each with a glob for the part that was kept."""
    yield stem, "*"
    if match := re.fullmatch(r"(.+?)([\W_]+[^\W\d_]+\d?)", stem):
        yield match[1], f"*{match[2]}"
    if match := re.fullmatch(r"([^\W\d_]+[\W_]+)(.+)", stem):
        yield match[2], f"{match[1]}*"


def without_masks(found: Found) -> Found:
    """Drop mask files, such as X_mask.png beside X.jpg, for a task that does not use masks."""
    if found.listed is not None or not any("mask" in file.name.lower() for file in found.images):
        return found
    photos = {(file.parent, file.stem.casefold()) for file in found.images}
    named = [
        file
        for file in found.images
        if _word_in(file.stem) == "mask"
        if any((file.parent, stem) in photos for stem in _without_word(file.stem, "mask"))
    ]
    masks = set(named) if _are_masks(named, named_after_photos=True, settled=True) else set()
    _settle(len(masks))
    return replace(found, images=tuple(file for file in found.images if file not in masks))


def masks_among(files: Sequence[Path], root: Path, settled: bool) -> dict[Path, bool]:
    """Return the mask files, each with whether its name or folder marks it as a mask. In doubt it raises, unless
    the user has `settled` which files the masks are."""
    by_name: dict[tuple[str, str], list[Path]] = defaultdict(list)
    by_folder: dict[tuple[str, str], list[Path]] = defaultdict(list)
    by_core: dict[str, list[tuple[str, Path]]] = defaultdict(list)
    folder_words = {folder: _word_in(str(folder.relative_to(root))) for folder in {file.parent for file in files}}
    for file in files:
        if word := _word_in(file.stem):
            by_name[word, file.suffix].append(file)
        elif word := folder_words[file.parent]:
            by_folder[word, file.suffix].append(file)
        else:
            for core, pattern in _cores(file.stem):
                by_core[core.casefold()].append((pattern, file))
    masks: dict[Path, bool] = {}
    for (word, _), group in by_name.items():
        named_after_photos = any(stem in by_core for file in group for stem in _without_word(file.stem, word))
        if _are_masks(group, named_after_photos, settled):
            masks |= dict.fromkeys(group, True)
    for group in by_folder.values():
        if _are_masks(group, False, settled):
            masks |= dict.fromkeys(group, True)
    for pattern, (group, partner) in _namesakes(by_core, root).items():
        masks |= dict.fromkeys(_predicted(group, partner, pattern, settled), False)
    _settle(len(masks))
    return masks


def _settle(count: int) -> None:
    if count:
        settle("masks among the images", count, "proven", "their names and their few values")


def _are_masks(files: Sequence[Path], named_after_photos: bool, settled: bool) -> bool:
    """Return whether sampled files look like masks. Names are not enough: photos of people in masks have them too."""
    samples = dict(_sampled(files))
    masks = [file for file, stats in samples.items() if stats.like_a_mask or (named_after_photos and stats.few_values)]
    others = [file for file in samples if file not in masks]
    remedy = "Name the masks with --masks GLOB, or rename the photos."
    if masks and others:
        raise ambiguous(f"Files named like {masks[0]}", "masks", f"photos, as {others[0].name} seems to be", remedy)
    if named_after_photos and not settled and others and all(stats.grey for stats in samples.values()):
        raise ambiguous(str(others[0]), "a mask", "a grey photo", remedy)
    return bool(masks)


def _namesakes(by_core: dict[str, list[tuple[str, Path]]], root: Path) -> dict[str, tuple[list[Path], Path]]:
    """Group by glob the files that share part of their name with another. Each group has its first file's partner."""
    namesakes: dict[str, tuple[list[Path], Path]] = {}
    for sharing in filter(lambda sharing: len(sharing) > 1, by_core.values()):
        for number, (name, file) in enumerate(sharing):
            folder = re.sub(r"\d+", "*", glob.escape(str(file.parent.relative_to(root))))
            pattern = str(Path(glob.escape(str(root)), folder, name + file.suffix))
            namesakes.setdefault(pattern, ([], sharing[number - 1][1]))[0].append(file)
    return namesakes


def _predicted(files: list[Path], partner: Path, pattern: str, settled: bool) -> list[Path]:
    """Return the masks that `predict` wrote among files not named as masks. Raise if others may be masks too."""
    marked = []
    for file, stats in _sampled(files):
        # In a JPEG, a smooth photo looks as flat as a mask does.
        if not stats.like_a_mask or (file.suffix.lower() in (".jpg", ".jpeg") and not stats.black_and_white):
            return []
        marked.append(stats.marked)
    if any(marked):
        return [file for file in files if (own := PixelStats.of(file)) and own.marked]
    if marked and not settled and (other := PixelStats.of(partner)) and not other.like_a_mask:
        remedy = f"Give --masks '{pattern}' if it is, or else move such files to a data set of their own."
        raise ambiguous(str(files[0]), "a photo", f"the mask of {partner.name}", remedy)
    return []
