"""Images held as one array: npz, npy, HDF5, MNIST's IDX, and .mat files laid out as SVHN's."""

import bz2
import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from acclimate.data.batches import channels_first
from acclimate.data.labels import Cell, numerals, with_names
from acclimate.data.raw import Deep, Raw
from acclimate.data.readers.folders import SPLITS
from acclimate.support.errors import InputError, brief, listing, require
from acclimate.support.readings import ambiguous, settle

MAX_BYTES = 8 * 2**30  # of an array that is read whole; npy files are mapped and have no limit
CHUNK_VALUES = 2**22
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
DAMAGE: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)
IDX = re.compile(r"idx(\d)[-.]ubyte(\.gz)?$", re.IGNORECASE)
IMAGE_KEYS = ("images", "image", "x", "data", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "class", "arr_1")


def pick(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` among `names`, in any letter case."""
    folded = {name.strip().casefold(): name for name in names}
    return next((folded[name] for name in wanted if name in folded), None)


def unique_key(names: Iterable[str], wanted: Sequence[str], what: str, path: Path) -> str | None:
    """Return the key that holds `what` ("image" or "label"), or None. That word itself wins over its synonyms."""
    names = list(names)
    if pick(names, ["x"]) and pick(names, ("image", "images")):
        wanted = [name for name in wanted if name not in ("x", "y")]  # they are coordinates there
    found = [name for name in names if pick([name], wanted)]
    found = [name for name in found if pick([name], (what, f"{what}s"))] or found
    if len(found) > 1:
        remedy = f"Name only the right one '{what}'" + (", or give --labels FILE." if what == "label" else ".")
        raise ambiguous(f"{path}: the {what}s", f"'{found[0]}'", f"'{found[1]}'", remedy)
    return settle(f"{what}s from", found[0], "declared", f"its name in {path.name}") if found else None


def read_npz(path: Path) -> Raw:
    with reading(path), zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
    with reading(path), np.load(path, allow_pickle=False) as file:
        names = file.files
        name = names[0] if len(names) == 1 else unique_key(names, IMAGE_KEYS, "image", path)
        if name is None:
            raise InputError(f"{path} needs an array named 'images'. It has {listing(names) or 'none'}.")
        images = np.asarray(file[name])

    def labels() -> list[Cell]:
        values = unique_key(names, LABEL_KEYS, "label", path)
        classes = pick(names, ("classes", "class_names"))
        if values is None:
            return [None] * len(images)
        with reading(path), np.load(path, allow_pickle=False) as file:
            found = label_array(file[values], len(images), path)
            return with_names(found, file[classes].astype(str).tolist(), str(path)) if classes else found

    if not pick(names, LABEL_KEYS):
        _check_several(images, path)
    return from_array(images, path, labels)


def read_npy(path: Path) -> Raw:
    with reading(path):
        images = np.lib.format.open_memmap(path, mode="r")
    _check_several(images, path)
    return from_array(images, path)


def _check_several(array: np.ndarray, path: Path) -> None:
    """Refuse an array that may be one image and not a batch, for when no labels give the number of images."""
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3):
        return
    if array.ndim == 3:
        is_one = len(array) == 3
    else:
        rows = array[:1024].astype(np.float32)
        side = math.isqrt(rows.shape[1])
        is_one = side**2 == rows.shape[1] and 1 < side < len(rows) and 2 * roughness(rows.T, 1) < roughness(rows, side)
    if is_one:
        what = f"{path}: an array of shape {array.shape}"
        raise ambiguous(what, "one image", f"{len(array)} grey images", "Save it with four axes, as N×C×H×W.")


def roughness(rows: np.ndarray, step: int) -> float:
    """The mean difference of values that are `step` apart in a row. It is small if they are neighbouring pixels."""
    return float(np.abs(rows[:, step:] - rows[:, :-step]).mean())


def read_mat(path: Path, ten_is_zero: bool) -> Raw:
    """Read a .mat file with images `X` (H×W×C×N) and labels `y`. `ten_is_zero` maps SVHN's label 10 to 0."""
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import MatReadError

    def check(shape: tuple[int, ...]) -> None:
        if len(shape) != 4 or shape[2] not in (1, 3, 4):
            raise InputError(f"{path} needs an array X of height × width × channels × images, as SVHN has.")
        check_size(path, math.prod(shape))

    with reading(path, MatReadError, NotImplementedError, IndexError, TypeError):
        if _is_hdf5(path):  # MATLAB 7.3, which stores the axes in reverse
            with require("h5py", "hdf5", path).File(path) as archive:
                check(getattr(archive.get("X"), "shape", ())[::-1])
                file = {name: np.asarray(archive[name]).T for name in ("X", "y") if name in archive}
        else:
            check(next((shape for name, shape, _ in whosmat(path) if name == "X"), ()))
            file = loadmat(path, variable_names=["X", "y"])
    images = file["X"].transpose(3, 2, 0, 1)

    def labels() -> list[Cell]:
        if "y" not in file:
            return [None] * len(images)
        y = file["y"]
        if ten_is_zero and y.dtype.kind in "uif" and y.min() >= 1 and y.max() <= 10:
            settle("digit labels", "10 is the digit 0", "declared", "as in SVHN's files")
            y = y % 10
        return label_array(y, len(images), path)

    return from_array(images, path, labels, is_nchw=True)


def _is_hdf5(path: Path) -> bool:
    """Return whether the file is HDF5, allowing for the 512-byte header that MATLAB puts before the signature."""
    with path.open("rb") as file:
        start = file.read(520)
    return HDF5_SIGNATURE in (start[:8], start[512:])


def _idx_array(path: Path) -> np.ndarray:
    with reading(path, struct.error), opened(path) as file:
        magic, axes = struct.unpack(">3sB", file.read(4))
        if magic != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        check_size(path, math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def read_idx(path: Path) -> Raw:
    """Read IDX images, with labels from the file whose name has "labels-idx1" in place of "images-idx3"."""
    images = _idx_array(path)
    beside = path.with_name(re.sub(r"images(.)idx\d", r"labels\1idx1", path.name))
    has_labels = beside != path and beside.is_file()
    return from_array(images, path, (lambda: read_label_array(beside, len(images))) if has_labels else None)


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
        name = unique_key(names, IMAGE_KEYS, "image", path)
        if name is None or not isinstance(arrays[name], h5py.Dataset):
            raise InputError(f"{path} needs an array named 'images' or 'data'. It has {listing(arrays) or 'none'}.")
        check_size(path, arrays[name].nbytes)
        images = np.asarray(arrays[name])
        place = arrays.name

    def labels() -> list[Cell]:
        if (label := unique_key(names, LABEL_KEYS, "label", path)) is None:
            return [None] * len(images)
        with reading(path), h5py.File(path) as file:
            return label_array(np.asarray(file[place][label]), len(images), path)

    return from_array(images, path, labels)


def _group(groups: list[str], usual: str, path: Path) -> str:
    if len(groups) == 1:
        return groups[0]
    if usual in groups and {name.lower() for name in groups} <= SPLITS:
        return settle("split", usual, "declared", f"{path.name} has the splits {listing(groups)}")
    others = listing(groups[1:])
    raise ambiguous(
        f"{path} has the groups: {listing(groups)}. The data", groups[0], others, f"Name one: {path}:GROUP."
    )


def is_label_array(path: Path) -> bool:
    """Return whether a label file is an array, which has its labels in the images' order, and not text."""
    return path.suffix.lower() == ".npy" or IDX.search(path.name) is not None


def read_label_array(path: Path, count: int) -> list[Cell]:
    """Read a cell for each of `count` images from an .npy or IDX file."""
    with reading(path):
        values = _idx_array(path) if IDX.search(path.name) else np.load(path, allow_pickle=False)
        return label_array(values, count, path)


def label_array(values: np.ndarray, count: int, where: Path | str) -> list[Cell]:
    """A cell for each image, from an array with a row each, or with them all in one row."""
    if values.size == count:
        values = values.ravel()
    if values.shape[:1] != (count,):
        raise InputError(f"{where} has {count} images but {len(values) if values.ndim else 1} labels.")
    return (np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values).tolist()


def chunks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    size = min(1024, max(1, CHUNK_VALUES // max(1, math.prod(array.shape[1:]))))
    return (array[rows[start : start + size]] for start in range(0, len(rows), size))


def from_array(
    array: np.ndarray, where: Path | str, labels: Callable[[], list[Cell]] | None = None, is_nchw: bool = False
) -> Raw:
    """Return an array of unscaled images as a data set. Its layout is inferred from its shape, unless `is_nchw`."""
    if array.dtype.kind not in "buif" or array.size == 0:
        raise InputError(f"{where} holds no images: its array is {array.dtype} of shape {array.shape}.")
    images = array if is_nchw else _as_nchw(array, str(where))
    if images.shape[1] == 4 and images[:, 3].min() != images[:, 3].max():
        what = f"{where}: the fourth channel"
        raise ambiguous(what, "alpha", "a band such as infrared", "Save the 1 or 3 channels that the model takes.")

    def read(rows: np.ndarray) -> Iterator[Tensor | Deep]:
        for chunk in chunks(images[:, :3], rows):
            if chunk.dtype == np.uint8:
                yield torch.from_numpy(np.array(chunk))
            elif chunk.dtype == bool:
                yield torch.from_numpy(chunk.astype(np.float32))
            else:
                yield Deep(chunk, str(where), from_array=True)

    return Raw(numerals(len(images)), labels or (lambda: [None] * len(images)), read)


def _as_nchw(array: np.ndarray, where: str) -> np.ndarray:
    """Return the array as N×C×H×W. Raise if its second and its last axis could both be the channels."""
    images, layout = channels_first(array, where)
    shape = array.shape
    if array.ndim == 4 and {shape[1], shape[3]} in ({1, 3}, {3}, {4}):
        raise ambiguous(f"{where}: an array of shape {shape}", "N×C×H×W", "N×H×W×C", "Save the images as files.")
    settle("array layout", layout, "proven", f"the shape {shape}")
    return images


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB. "
            "Split it into several files, or use parquet."
        )


def opened(path: Path) -> BinaryIO:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
    return openers.get(path.suffix.lower(), open)(path, "rb")


@contextmanager
def reading(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn the errors that a damaged file causes, and `also` these, into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except DAMAGE + also as error:
        raise InputError(f"Cannot read {path}: {brief(error).rstrip('.')}.") from error
