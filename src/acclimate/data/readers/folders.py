"""Image files. An image's class is the name of the top-level folder that it lies in."""

import os
from collections.abc import Iterator
from pathlib import Path

from acclimate.data.labels import Label
from acclimate.data.raw import Raw, file_version
from acclimate.data.readers.decode import SUFFIXES, decode
from acclimate.errors import InputError

NO_CLASS = {"unlabelled", "unlabeled"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
JUNK = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def find_images(paths: list[Path]) -> list[Path]:
    found = (file for path in paths for file in (_walk(path) if path.is_dir() else [path]))
    return sorted({file for file in found if file.suffix.lower() in SUFFIXES})


def _walk(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root, followlinks=True):
        here = Path(folder).resolve()
        # A link to an enclosing folder would be followed for ever.
        children[:] = [
            child
            for child in children
            if not child.startswith(JUNK) and not here.is_relative_to(Path(folder, child).resolve())
        ]
        yield from (Path(folder, name) for name in names if not name.startswith(JUNK))


def read_images(files: list[Path], root: Path) -> Raw:
    relative = [file.relative_to(root) for file in files]
    try:
        version = [file_version(file) for file in files]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Raw(
        items=[path.as_posix() for path in relative],
        labels=lambda: _labels(relative, root),
        read=lambda rows: (decode(files[row], str(files[row])) for row in rows),
        version=version,
    )


def _labels(relative: list[Path], root: Path) -> list[Label]:
    folders = [p.parts[0] if len(p.parts) > 1 and p.parts[0].lower() not in NO_CLASS else None for p in relative]
    found = sorted({folder for folder in folders if folder})
    if len(found) == 1 and found[0].lower() in SPLITS and all(folders):
        return _labels([path.relative_to(found[0]) for path in relative], root / found[0])
    if found and all(folder.lower() in SPLITS for folder in found):
        raise InputError(f"{root} holds splits, not classes. Name one of them, such as {root / found[0]}.")
    return list(folders)
