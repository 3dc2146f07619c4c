"""Images held as one array: npz, npy, and .mat files laid out as SVHN's."""

import bz2
import gzip
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from acclimate.data.labels import Cell, with_names
from acclimate.data.raw import Deep, Raw, row_numbers
from acclimate.support.errors import InputError, brief, listing, require
from acclimate.support.readings import ambiguous, settle

MAX_BYTES = 8 * 2**30  # npz and .mat arrays are read whole; npy files are mapped and have no limit
CHUNK_VALUES = 2**22
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
IMAGE_KEYS = ("images", "image", "x", "data", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "class", "arr_1")


def pick(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` among `names`, in any letter case."""
    folded = {name.strip().casefold(): name for name in names}
    return next((folded[name] for name in wanted if name in folded), None)


def the_one(names: Iterable[str], wanted: Sequence[str], what: str, path: Path) -> str | None:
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
        name = names[0] if len(names) == 1 else the_one(names, IMAGE_KEYS, "image", path)
        if name is None:
            raise InputError(f"{path} needs an array named 'images'. It has {listing(names) or 'none'}.")
        images = np.asarray(file[name])

    def labels() -> list[Cell]:
        values = the_one(names, LABEL_KEYS, "label", path)
        classes = pick(names, ("classes", "class_names"))
        if values is None:
            return [None] * len(images)
        with reading(path), np.load(path, allow_pickle=False) as file:
            found = label_array(file[values], len(images), str(path))
            return with_names(found, file[classes].astype(str).tolist(), str(path)) if classes else found

    if not pick(names, LABEL_KEYS):
        _check_several(images, path)
    return from_array(images, labels, path)


def read_npy(path: Path) -> Raw:
    with reading(path):
        images = np.lib.format.open_memmap(path, mode="r")
    _check_several(images, path)
    return from_array(images, lambda: [None] * len(images), path)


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
        return label_array(y, len(images), str(path))

    return from_array(images, labels, path, channel_axis=1)


def _is_hdf5(path: Path) -> bool:
    """Return whether the file is HDF5, allowing for the 512-byte header that MATLAB puts before the signature."""
    with path.open("rb") as file:
        start = file.read(520)
    return HDF5_SIGNATURE in (start[:8], start[512:])


def label_array(values: np.ndarray, count: int, where: str) -> list[Cell]:
    """A cell for each image, from an array with a row each, or with them all in one row."""
    if values.size == count:
        values = values.ravel()
    if values.shape[:1] != (count,):
        raise InputError(f"{where} has {count} images but {len(values) if values.ndim else 1} labels.")
    return (np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values).tolist()


def chunks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    size = min(1024, max(1, CHUNK_VALUES // max(1, math.prod(array.shape[1:]))))
    return (array[rows[start : start + size]] for start in range(0, len(rows), size))


def from_array(array: np.ndarray, labels: Callable[[], list[Cell]], path: Path, channel_axis: int | None = None) -> Raw:
    return Raw(row_numbers(len(array) if array.ndim else 0), labels, rows_of(array, str(path), channel_axis))


def rows_of(
    array: np.ndarray, where: str, channel_axis: int | None = None
) -> Callable[[np.ndarray], Iterator[Tensor | Deep]]:
    """Return a `Raw.read` function over an array of unscaled images."""
    if array.dtype.kind not in "buif" or array.size == 0:
        raise InputError(f"{where} holds no images: its array is {array.dtype} of shape {array.shape}.")
    images = _without_alpha(_laid_out(array, where, channel_axis), where)

    def read(rows: np.ndarray) -> Iterator[Tensor | Deep]:
        for chunk in chunks(images, rows):
            if chunk.dtype == np.uint8:
                yield torch.from_numpy(np.array(chunk))
            elif chunk.dtype == bool:
                yield torch.from_numpy(chunk.astype(np.float32))
            else:
                yield Deep(chunk, where, from_array=True)

    return read


def _laid_out(array: np.ndarray, where: str, channel_axis: int | None) -> np.ndarray:
    """Return the array as N×C×H×W. Unless given, the channel axis is the one of length 1, 3 or 4."""
    shape = array.shape
    if array.ndim == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        settle("array layout", f"N rows of {side}×{side}", "proven", f"the shape {shape}")
        return array.reshape(len(array), 1, side, side)
    if array.ndim == 3 and shape[2] in (1, 3, 4) and shape[1] > 4:
        raise InputError(f"{where}: an array of shape {shape} is one image. Make it a batch, as image[None].")
    if array.ndim == 3:
        settle("array layout", "N×H×W", "proven", f"the shape {shape}")
        return array[:, None]
    axes = [axis for axis in (1, 3) if array.ndim == 4 and shape[axis] in (1, 3, 4)]
    axes = [axis for axis in axes if shape[axis] != 4] or axes
    if channel_axis:
        return np.moveaxis(array, channel_axis, 1)
    if not axes:
        raise InputError(f"{where}: an array of shape {shape} is not a set of images. Use N×H×W, N×H×W×C or N×C×H×W.")
    if len(axes) > 1 and shape[1] * shape[3] > 1:
        raise ambiguous(f"{where}: an array of shape {shape}", "N×C×H×W", "N×H×W×C", "Save the images as files.")
    settle("array layout", "N×C×H×W" if axes[0] == 1 else "N×H×W×C", "proven", f"the shape {shape}")
    return np.moveaxis(array, axes[0], 1)


def _without_alpha(images: np.ndarray, where: str) -> np.ndarray:
    """Drop a constant fourth channel. Raise if it varies, since it may be a band such as infrared."""
    if images.shape[1] == 4 and images[:, 3].min() != images[:, 3].max():
        what = f"{where}: the fourth channel"
        raise ambiguous(what, "alpha", "a band such as infrared", "Save the 1 or 3 channels that the model takes.")
    return images[:, :3]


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
    damage: tuple[type[Exception], ...] = (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
        *also,
    )
    try:
        yield
    except InputError:
        raise
    except damage as error:
        raise InputError(f"Cannot read {path}: {brief(error)}.") from error
