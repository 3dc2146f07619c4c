"""Finding the images and label files under a folder. An unreadable folder is reported: it may hold a whole class."""

import glob
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from acclimate.data.raw import skip_or_raise
from acclimate.data.readers.decode import SUFFIXES
from acclimate.data.readers.dicom import is_dicom

JUNK = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def find_images(paths: list[Path], skip_unreadable: bool) -> list[Path]:
    return list(filter(is_image, _files_under(paths, skip_unreadable)))


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES or is_dicom(file)


def _files_under(paths: list[Path], skip: bool) -> list[Path]:
    files = [path for path in paths if not path.is_dir()]
    return sorted({*files, *walk_folders([path for path in paths if path.is_dir()], skip)})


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


def label_files(spec: str | os.PathLike[str], skip: bool, wanted: Callable[[Path], bool]) -> Files:
    """Return the `wanted` files that `--labels` or `--masks` names, as a file, a folder or a glob, with their root."""
    path = Path(spec).expanduser()
    matches = [path] if os.path.exists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH110, PTH207
    root = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))  # noqa: PTH112 (it never raises)
    return Files(root, list(filter(wanted, _files_under(list(map(Path, matches)), skip))))
