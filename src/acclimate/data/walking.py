"""Finding the image files under a folder. An unreadable folder is reported, since it may hold a whole class."""

import glob
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from acclimate.data.raw import skip_or_raise
from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.readers.dicom import is_dicom
from acclimate.support.errors import InputError

JUNK = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def find_images(paths: list[Path], skip_unreadable: bool) -> list[Path]:
    files = [path for path in paths if not path.is_dir()]
    files += walk_folders([path for path in paths if path.is_dir()], skip_unreadable)
    return sorted({file for file in files if file.suffix.lower() in SUFFIXES or is_dicom(file)})


def walk_folders(roots: list[Path], skip: bool) -> Iterator[Path]:
    """Yield the files under `roots`, visiting each folder once. Symlinks come last, so real paths are preferred."""
    links, entered = deque(root for root in roots if root.is_symlink()), set[Path]()
    folders, given = [root for root in roots if not root.is_symlink()], set(roots)
    while folders or links:
        folder = folders.pop() if folders else links.popleft()
        real = folder.resolve()
        if real in entered or (folder not in given and folder.parent.resolve().is_relative_to(real)):
            continue
        entered.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            skip_or_raise(f"Cannot read the folder {folder}: {error.strerror}", skip)
            continue
        for entry in entries:
            path = Path(entry.path)
            if entry.name.startswith(JUNK):
                continue
            if entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (it never raises)
                if not path.suffix[1:].isalpha() or path.suffix.lower() in SUFFIXES:
                    skip_or_raise(f"{path} is a link to {path.readlink()}, which cannot be reached", skip)
            elif not entry.is_dir():
                yield path
            else:
                (links if entry.is_symlink() else folders).append(path)


class Files(NamedTuple):
    root: Path
    files: list[Path]


def mask_files(spec: str | os.PathLike[str], skip: bool) -> Files:
    """Return the image files that `--masks` names, as a folder or a glob, with their root folder."""
    path = Path(spec).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (it never raises)
        return Files(path, find_images([path], skip))
    matches = [path] if os.path.isfile(path) else glob.glob(str(path), recursive=True)  # noqa: PTH113, PTH207
    if not (files := find_images(list(map(Path, matches)), skip)):
        raise InputError(f"--masks {spec} is no folder, and matches no image file.")
    return Files(next(parent for parent in path.parents if os.path.isdir(parent)), files)  # noqa: PTH112
