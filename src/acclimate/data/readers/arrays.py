"""Images held as one array: npz, npy, and the .mat files of SVHN and SYNTH."""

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

from acclimate.data.batches import channels_first
from acclimate.data.labels import Cell, with_names
from acclimate.data.raw import Raw, row_numbers
from acclimate.support.errors import InputError, brief, listing, require

MAX_BYTES = 8 * 2**30  # npz and .mat arrays are read whole; npy files are mapped and have no limit
CHUNK_VALUES = 2**22
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
IMAGE_KEYS = ("images", "image", "x", "data", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "class", "arr_1")


def pick(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` among `names`, in any letter case."""
    folded = {name.strip().casefold(): name for name in names}
    return next((folded[name] for name in wanted if name in folded), None)


def read_npz(path: Path) -> Raw:
    with reading(path), zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
    with reading(path), np.load(path, allow_pickle=False) as file:
        names = file.files
        name = names[0] if len(names) == 1 else pick(names, IMAGE_KEYS)
        if name is None:
            raise InputError(f"{path} needs an array named 'images'. It has {listing(names) or 'none'}.")
        images = np.asarray(file[name])

    def labels() -> list[Cell]:
        values, classes = pick(names, LABEL_KEYS), pick(names, ("classes", "class_names"))
        if values is None:
            return [None] * len(images)
        with reading(path), np.load(path, allow_pickle=False) as file:
            found = label_array(file[values], len(images), str(path))
            return with_names(found, file[classes].astype(str).tolist(), str(path)) if classes else found

    return from_array(images, labels, path)


def read_npy(path: Path) -> Raw:
    with reading(path):
        images = np.lib.format.open_memmap(path, mode="r")
    return from_array(images, lambda: [None] * len(images), path)


def read_mat(path: Path) -> Raw:
    """`X` is H×W×C×N. SVHN writes the digit 0 as 10, so labels from 1 to 10 are read that way."""
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import MatReadError

    def check(shape: tuple[int, ...]) -> None:
        if len(shape) != 4:
            raise InputError(f"{path} needs an array X of height × width × channels × images, as SVHN has.")
        check_size(path, math.prod(shape))

    with reading(path, MatReadError, NotImplementedError, IndexError, TypeError):
        if _is_hdf5(path):  # MATLAB 7.3, which stores the axes in reverse
            with require("h5py", "hdf5", path).File(path) as archive:
                check(getattr(archive.get("X"), "shape", ()))
                file = {name: np.asarray(archive[name]).T for name in ("X", "y") if name in archive}
        else:
            check(next((shape for name, shape, _ in whosmat(path) if name == "X"), ()))
            file = loadmat(path, variable_names=["X", "y"])
    images = file["X"].transpose(3, 0, 1, 2)

    def labels() -> list[Cell]:
        if "y" not in file:
            return [None] * len(images)
        y = file["y"]
        return label_array(y % 10 if y.min() >= 1 and y.max() == 10 else y, len(images), str(path))

    return from_array(images, labels, path)


def _is_hdf5(path: Path) -> bool:
    """MATLAB puts a header of 512 bytes before the signature."""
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


def from_array(array: np.ndarray, labels: Callable[[], list[Cell]], path: Path) -> Raw:
    if array.dtype.kind not in "buif" or array.size == 0:
        raise InputError(f"{path} holds no images: its array is {array.dtype} of shape {array.shape}.")
    images = channels_first(array, str(path))
    low, high = _value_range(images, path)

    def read(rows: np.ndarray) -> Iterator[Tensor]:
        for chunk in chunks(images, rows):
            if high == 255 and images.dtype.kind in "ui":
                yield torch.from_numpy(chunk.astype(np.uint8))
            else:
                yield (torch.from_numpy(chunk.astype(np.float32)) - low) / (high - low)

    return Raw(row_numbers(len(images)), labels, read)


def _value_range(images: np.ndarray, path: Path) -> tuple[int, int]:
    """The values that stand for black and white."""
    if images.dtype == np.uint8:
        return 0, 255
    least, most = float(images.min()), float(images.max())
    if not math.isfinite(least + most):
        row = next(row for row, image in enumerate(images) if not np.isfinite(image).all())
        raise InputError(f"{path}: image {row} has NaN or infinite pixels. Repair or remove it.")
    for low, high in ((0, 1), (-1, 1), (0, 255), (0, 4095), (0, 65535)):
        # Resampled floats overshoot their range a little, but values up to 2 are surely not bytes.
        slack = 0.25 if images.dtype.kind == "f" else 0
        if low - slack <= least and most <= high * (1 + slack) and (high == 1 or most > 2):
            return low, high
    raise InputError(
        f"{path}: pixel values run from {least:.3g} to {most:.3g}. Save them unstandardised: "
        "0 to 1, -1 to 1, 0 to 255, 0 to 4095 or 0 to 65535."
    )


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
