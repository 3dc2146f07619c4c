"""MNIST's IDX files, and HDF5."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from acclimate.data.labels import Cell
from acclimate.data.raw import Raw
from acclimate.data.readers.arrays import (
    IMAGE_KEYS,
    LABEL_KEYS,
    check_size,
    from_array,
    label_array,
    opened,
    pick,
    reading,
    the_one,
)
from acclimate.data.readers.folders import SPLITS
from acclimate.support.errors import InputError, listing, require
from acclimate.support.readings import ambiguous, settle

IDX = re.compile(r"idx(\d)[-.]ubyte(\.gz)?$", re.IGNORECASE)


def idx_array(path: Path) -> np.ndarray:
    with reading(path, struct.error), opened(path) as file:
        magic, axes = struct.unpack(">3sB", file.read(4))
        if magic != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        check_size(path, math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def read_idx(path: Path) -> Raw:
    """Read IDX images, with labels from the file whose name has "labels-idx1" in place of "images-idx3"."""
    images = idx_array(path)
    beside = path.with_name(re.sub(r"images(.)idx\d", r"labels\1idx1", path.name))

    def labels() -> list[Cell]:
        if beside == path or not beside.is_file():
            return [None] * len(images)
        return label_array(idx_array(beside), len(images), str(beside))

    return from_array(images, labels, path)


def read_hdf5(path: Path, group: str | None, usual: str) -> Raw:
    """Read an HDF5 `group`. By default that is the top level, the only group, or the split named `usual`."""
    h5py = require("h5py", "hdf5", path)
    with reading(path, KeyError), h5py.File(path) as file:
        groups = [name for name in file if isinstance(file[name], h5py.Group)]
        at_top = any(pick([name], IMAGE_KEYS) for name in file if name not in groups)
        if group is None and groups and not at_top:
            group = _group(groups, usual, path)
        if group is not None and not isinstance(file.get(group), h5py.Group):
            raise InputError(f"{path} has the groups: {listing(groups)}. Name one, as in {path}:GROUP.")
        arrays = file[group] if group else file
        names = list(arrays)
        name = the_one(names, IMAGE_KEYS, "image", path)
        if name is None or not isinstance(arrays[name], h5py.Dataset):
            raise InputError(f"{path} needs an array named 'images' or 'data'. It has {listing(arrays) or 'none'}.")
        check_size(path, arrays[name].nbytes)
        images = np.asarray(arrays[name])
        place = arrays.name

    def labels() -> list[Cell]:
        if (label := the_one(names, LABEL_KEYS, "label", path)) is None:
            return [None] * len(images)
        with reading(path), h5py.File(path) as file:
            return label_array(np.asarray(file[place][label]), len(images), str(path))

    return from_array(images, labels, path)


def _group(groups: list[str], usual: str, path: Path) -> str:
    if len(groups) == 1:
        return groups[0]
    if usual in groups and {name.lower() for name in groups} <= SPLITS:
        return settle("split", usual, "declared", f"{path.name} has the splits {listing(groups)}")
    others = listing(groups[1:])
    raise ambiguous(
        f"{path} has the groups: {listing(groups)}. The data", groups[0], others, f"Name one: {path}:GROUP."
    )
