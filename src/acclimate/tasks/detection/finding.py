"""Finding the photos that a DATA argument means. Beside a folder or a glob, that may be a data.yaml or an export."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from acclimate.data.finding import find
from acclimate.data.lists import Finder
from acclimate.data.raw import Found, skip_or_raise
from acclimate.data.text import read_text
from acclimate.data.walking import JUNK, find_images
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import settle
from acclimate.tasks.detection.formats import read_export, read_yaml

YAML = (".yaml", ".yml")
EXPORTS = (".json", ".xml")
SPLITS = {"train": ("train",), "test": ("test", "val")}  # a data.yaml's keys for each use, best first
SPLIT = re.compile(r"(train|val|valid|test)(ing|ation)?\d*", re.IGNORECASE)
UPLOADED = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")  # Label Studio puts this before each file's name


def find_photos(text: str, split: str, skip: bool) -> tuple[Found, Path | None]:
    """Return the photos that `text` names, and the data.yaml or label export that lists them, if any."""
    path = Path(text).expanduser()
    suffix = path.suffix.lower() if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)
    if suffix in YAML:
        return _of_yaml(path, split, skip), path
    if suffix in EXPORTS:
        return _of_export(path, skip), path
    if suffix == ".txt":
        return _as_found(_listed(path, skip)), None
    for config in files_in(path, YAML) if os.path.isdir(path) else ():  # noqa: PTH112
        if sum(bool(_entries(config, key)) for key in ("train", "val", "test")) > 1:
            return _of_yaml(config, split, skip), config
    found = find(text, skip)
    if not found.images:
        raise InputError(f"Detection reads image files, and {text} has none. From Python, arrays work too.")
    return Found(found.root, images=found.images), None


def check_one_split(found: Found) -> None:
    """Refuse a folder that holds several splits, so that a model is not scored on its own training photos."""
    splits = {}
    for folder in sorted({file.parent.relative_to(found.root) for file in found.images}):
        if split := next(filter(None, map(SPLIT.fullmatch, folder.parts)), None):
            splits[split[1].lower()[:3]] = folder
    if len(splits) > 1:
        first = found.root / next(iter(splits.values()))
        raise InputError(f"{found.root} holds splits: {listing(splits.values())}. Name one of them, such as {first}.")


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    files = (file for file in folder.glob("*") if file.suffix.lower() in suffixes and not file.name.startswith(JUNK))
    return sorted(filter(Path.is_file, files))


class PhotoFinder:
    """Finds the photo that an export names: also after an upload has renamed it, or saved it in another format."""

    def __init__(self, items: Sequence[str]) -> None:
        self._find = Finder(items)
        # An upload's spaces become underscores, and its punctuation is dropped.
        self._find_uploaded = Finder([re.sub(r"[^-\w./]", "", item.replace(" ", "_")) for item in items])

    def __call__(self, name: str) -> list[int]:
        last = name.replace("\\", "/").rpartition("/")[2]
        uploaded = UPLOADED.fullmatch(last)
        names = [name, uploaded[1]] if uploaded else [name]
        names += [os.path.splitext(own)[0] for own in names]  # noqa: PTH122 (it may have Windows' separators)
        finders = (self._find, self._find_uploaded) if uploaded else (self._find,)
        return next(filter(None, (find(own) for find in finders for own in names)), [])


def _of_yaml(path: Path, split: str, skip: bool) -> Found:
    for key in SPLITS[split]:
        if entries := _entries(path, key):
            settle("split", key, "declared", path.name)
            lists = [entry for entry in entries if entry.suffix.lower() == ".txt"]
            folders = [entry for entry in entries if entry not in lists]
            return _as_found([*find_images(folders, skip), *(file for own in lists for file in _listed(own, skip))])
    keys = " or ".join(SPLITS[split])
    raise InputError(f"{path} has no entry {keys} whose photos exist. Correct it, or name the folder of the photos.")


def _entries(path: Path, key: str) -> list[Path]:
    """Return the paths of a split in a data.yaml, or [] if one is missing.

    Several places are tried, as its `path` is often on the author's machine and Roboflow writes a "../" too many.
    """
    content = read_yaml(path)
    names = content.get(key) or []
    found = []
    for name in [names] if isinstance(names, str) else map(str, names):
        name = name.replace("\\", "/")
        places = (
            path.parent / str(content.get("path", "")) / name,
            path.parent / name,
            path.parent / name.lstrip("./"),
        )
        place = next(filter(os.path.exists, places), None)
        if place is None:
            return []
        found.append(Path(os.path.normpath(place)))
    return found


def _of_export(path: Path, skip: bool) -> Found:
    export = read_export(path)
    if export is None:
        raise InputError(f"{path} is neither COCO's JSON nor CVAT's XML. Name the folder of the photos.")
    return _as_found(_near(path, export.photos, skip))


def _listed(path: Path, skip: bool) -> list[Path]:
    """Return the photos of a list with one per line, such as darknet's train.txt or Pascal VOC's ImageSets."""
    return _near(path, [line.strip() for line in read_text(path).splitlines() if line.strip()], skip)


def _near(path: Path, names: Iterable[str], skip: bool) -> list[Path]:
    """Find the named photos in the data set folder that the file `path` belongs to."""
    root = path.absolute().parent
    while root.name.lower() in ("annotations", "imagesets", "main"):
        root = root.parent
    files = find_images([root], skip)
    find_photo = PhotoFinder([file.relative_to(root).as_posix() for file in files])
    photos = []
    for name in names:
        if Path(name).is_absolute() and os.path.isfile(name):  # noqa: PTH113 (it never raises)
            photos.append(Path(name))
            continue
        rows = find_photo(name)
        rows = [row for row in rows if not files[row].parent.name.startswith("Segmentation")] or rows  # VOC's masks
        rows = [row for row in rows if files[row].parent.name in path.stem.split("_")] or rows
        if len(rows) > 1:
            raise InputError(
                f"{path}: '{name}' could be {listing((files[row] for row in rows), 3)}. Name their folder."
            )
        if not rows:
            skip_or_raise(f"{path}: there is no photo '{name}' under {root}", skip, "Name the folder of the photos")
        photos += [files[row] for row in rows]
    return photos


def _as_found(files: Sequence[Path]) -> Found:
    if not files:
        raise InputError("The data names no photos.")
    files = sorted({file.absolute() for file in files})
    return Found(Path(os.path.commonpath([file.parent for file in files])), images=tuple(files))
