"""Image files. An image's class is the name of the top-level folder that it lies in."""

from collections.abc import Sequence
from pathlib import Path

from acclimate.data.labels import Cell
from acclimate.data.raw import Raw, file_version
from acclimate.data.readers.decode import decode
from acclimate.support.errors import InputError

NO_CLASS = {"unlabelled", "unlabeled"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_images(files: Sequence[Path], root: Path, class_depth: int, listed: Sequence[Cell] | None) -> Raw:
    relative = [file.relative_to(root) for file in files]
    return Raw(
        items=[path.as_posix() for path in relative],
        labels=lambda: _labels(relative, root, class_depth) if listed is None else list(listed),
        read=lambda rows: (decode(files[row], str(files[row])) for row in rows),
        version=[file_version(file) for file in files],
        files=files,
    )


def _labels(relative: list[Path], root: Path, depth: int) -> list[Cell]:
    names = [path.parent.parts[depth] if len(path.parent.parts) > max(depth, 0) else None for path in relative]
    folders = [None if name is None or name.lower() in NO_CLASS else name for name in names]
    found = sorted({folder for folder in folders if folder})
    splits = [folder for folder in found if folder.lower() in SPLITS]
    if len(found) == len(splits) == 1 and all(folders) and not depth:
        return _labels([path.relative_to(found[0]) for path in relative], root / found[0], 0)
    # A class may be called "train", but it would hardly stand beside one called "test".
    if len(splits) > 1 or (splits and splits == found):
        raise InputError(f"{root} holds splits, not classes. Name one of them, such as {root / splits[0]}.")
    return list(folders)
