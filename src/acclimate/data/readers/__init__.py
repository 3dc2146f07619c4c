"""Finding the files that a DATA argument means, and the reader for them."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from acclimate.data import rendered
from acclimate.data.raw import Raw, concatenate
from acclimate.data.readers import arrays, folders, parquet
from acclimate.errors import InputError, listing

READERS: dict[str, Callable[[Path], Raw]] = {
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".mat": arrays.read_mat,
    ".parquet": parquet.read_parquet,
}
NAMED = re.compile(r"([\w.-]{2,}):([\w.-]+)")
WILDCARD = re.compile(r"[*?[]")


def read(text: str) -> Raw:
    """A file, a folder, a glob or NAME:SPLIT."""
    path = Path(text).expanduser()
    if text and os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
        return _read_paths([path], path if path.is_dir() else path.parent)
    if named := NAMED.fullmatch(text):
        return _read_named(*named.groups())
    if not WILDCARD.search(text):
        raise InputError(f"'{text}' does not exist. Give a file, a folder, a quoted glob or NAME:SPLIT.")
    matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not matches:
        raise InputError(f"No file matches '{text}'.")
    return _read_paths(matches, next(p for p in path.parents if not WILDCARD.search(str(p))))


def _read_named(name: str, split: str) -> Raw:
    if name == "rendered":
        return rendered.read_split(split)
    root = os.environ.get("ACCLIMATE_DATA")
    if not root:
        raise InputError(f"{name}:{split} not found: set ACCLIMATE_DATA to the folder that holds {name}/{split}*.")
    folder = Path(root).expanduser() / name
    if (folder / split).is_dir():
        return _read_paths([folder / split], folder / split)
    matches = sorted(folder.glob(f"{split}*"))
    if name == "synth":
        # The official archive prefixes its files, and holds "_small" subsets that would repeat images.
        matches += folder.glob(f"synth_{split}_32x32.mat")
    if not matches:
        raise InputError(f"{name}:{split} not found: nothing matches {folder / split}*.")
    return _read_paths(matches, matches[0] if len(matches) == 1 and matches[0].is_dir() else folder)


def _read_paths(paths: list[Path], root: Path) -> Raw:
    tables = [path for path in paths if path.suffix.lower() in READERS and path.is_file()]
    if tables:
        return concatenate({str(p.relative_to(root)): READERS[p.suffix.lower()](p) for p in tables})
    files = folders.find_images(paths)
    if files:
        return folders.read_images(files, root)
    if paths[0].is_file():
        raise InputError(f"{paths[0]} is not an image or one of these files: {listing(READERS)}.")
    inside = sorted(path.name for path in paths[0].glob("*") if path.suffix.lower() in READERS)
    hint = f" It holds {listing(inside, most=4)}: name one of them, or several with a glob." if inside else ""
    raise InputError(f"{paths[0]} holds no image files.{hint}")
