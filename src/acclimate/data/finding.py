"""Finding the files that a DATA argument means."""

import contextvars
import glob
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from acclimate.data import lists, readers
from acclimate.data.labels import Cell
from acclimate.data.raw import Found
from acclimate.data.readers import ARRAY_SUFFIXES, HDF5, holds_arrays, tables
from acclimate.data.readers.arrays import IDX, reading
from acclimate.data.walking import JUNK, find_images
from acclimate.datasets import downloads
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous

TEXT = (".csv", ".tsv", ".txt", ".gz", ".bz2")
NAMED = re.compile(r"([\w.-]{2,}):([\w.-]+)")
WILDCARD = re.compile(r"[*?[]")


def find(text: str, skip_unreadable: bool = False) -> Found:
    """Resolve a DATA argument to its files. It is a file, a folder, a glob, FILE.h5:GROUP or NAME:SPLIT."""
    path = Path(text).expanduser()
    if text and os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
        if path.is_dir():
            return _from_folder(path, skip_unreadable)
        return _from_paths([path], path.parent, skip_unreadable)
    file, _, group = str(path).rpartition(":")
    if file.lower().endswith(HDF5):
        return Found(Path(file).parent, tables=(Path(file),), group=group)
    if named := NAMED.fullmatch(text):
        return replace(_from_name(named[1], named[2], skip_unreadable), named=named[1])
    if not WILDCARD.search(text):
        raise InputError(f"'{text}' does not exist. Give a file, a folder, a quoted glob or NAME:SPLIT.")
    return _from_glob(path, skip_unreadable)


def _from_glob(pattern: Path, skip: bool) -> Found:
    """Find a glob's files. Any wildcard folder may name the class, and with ** so may the image's parent folder."""
    matches = sorted(Path(match) for match in glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    if not matches:
        raise InputError(f"No file matches '{pattern}'.")
    root = next(parent for parent in pattern.parents if not WILDCARD.search(str(parent)))
    folders = pattern.relative_to(root).parts[: None if all(match.is_dir() for match in matches) else -1]
    depths = [depth for depth, name in enumerate(folders) if WILDCARD.search(name)]
    if "**" in folders:
        depths = [*(depth for depth in depths if depth <= folders.index("**")), -1]
    return replace(_from_paths(matches, root, skip), class_depths=tuple(depths or [0]))


def _from_name(name: str, split: str, skip: bool) -> Found:
    if name == "rendered":
        return Found(Path(), rendered=split)
    root = os.environ.get("ACCLIMATE_DATA")
    folder = Path(root or "$ACCLIMATE_DATA").expanduser() / name
    if (folder / split).is_dir():
        return _from_folder(folder / split, skip)
    matches = sorted(folder.glob(f"{split}*"))
    if name == "synth":
        # The official archive prefixes its files, and holds "_small" subsets that would repeat images.
        matches += folder.glob(f"synth_{split}_32x32.mat")
    if len(matches) == 1:
        return find(str(matches[0]), skip)
    if matches:
        return _from_paths(matches, folder, skip)
    if name in downloads.SETS:
        return find(str(downloads.fetch(name, split)), skip)
    remedy = "" if root else " Set ACCLIMATE_DATA."
    raise InputError(f"{name}:{split} not found: nothing matches {folder / split}*.{remedy}")


def _from_folder(folder: Path, skip: bool) -> Found:
    """Find a folder's images. A flat folder X takes its labels from X_labels.txt beside it, as in MNIST-M."""
    found = _from_paths([folder], folder, skip)
    inner = {image.relative_to(folder).parts[0] for image in found.images}
    for images in [folder.resolve(), *(folder / name for name in inner if len(inner) == 1)]:
        if (beside := images.parent / f"{images.name}_labels.txt").is_file():
            return replace(found, label_list=beside)
    return found


def _from_paths(paths: list[Path], root: Path, skip: bool) -> Found:
    files = [path for path in paths if path.is_file()]
    if images := find_images(paths, skip):
        beside = [file for file in root.glob("*") if not file.name.startswith(JUNK)] if paths == [root] else files
        for other in filter(_holds_images, filter(holds_arrays, beside)):
            first = f"the image files, such as {images[0].name}"
            raise ambiguous(f"The data in {root}", first, other.name, "Name the file, or give a glob of the images.")
        return Found(root, images=tuple(images))
    if arrays := tuple(filter(holds_arrays, files)):
        return Found(root, tables=arrays)
    if not files:
        inside = sorted(p.name for p in paths[0].glob("*") if holds_arrays(p) or p.suffix.lower() in TEXT)
        hint = f" It holds {listing(inside, most=4)}: name one of them, or several with a glob." if inside else ""
        raise InputError(f"{paths[0]} holds no image files.{hint}")
    if all(IDX.search(file.name) or tables.holds_pixels(file) for file in files):
        return Found(root, tables=tuple(files))
    parts = [_from_list(file, skip) for file in files]
    images, labels = [image for part in parts for image in part], [cell for part in parts for cell in part.values()]
    return Found(root, images=tuple(images), label_list=files[0], listed=tuple(labels))


def _holds_images(path: Path) -> bool:
    """Return whether an array file holds images, and not labels, features, weights or the names of nearby files."""
    try:
        if path.suffix.lower() == ".npy":
            with reading(path):
                return np.lib.format.open_memmap(path, mode="r").ndim > 2
        raw = contextvars.Context().run(readers.read, Found(path.parent, tables=(path,)), "train")  # settles nothing
    except InputError:
        return False
    return bool(raw.items) and not os.path.isfile(path.parent / raw.items[0])  # noqa: PTH113 (it never raises)


def _from_list(path: Path, skip: bool) -> dict[Path, Cell]:
    near = find_images([path.parent], skip) if path.suffix.lower() in TEXT else []
    if not near:
        kinds = listing([*ARRAY_SUFFIXES, "IDX", "rows of pixels", "a list of images that lie beside it"])
        raise InputError(f"{path} is not an image or one of these: {kinds}.")
    listed = lists.read_list(path, [file.relative_to(path.parent).as_posix() for file in near], skip)
    return {near[row]: cell for row, cell in listed.items()}
