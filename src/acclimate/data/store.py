"""Where decoded images live: in mapped files, so that a data set may be larger than memory."""

import contextlib
import errno
import hashlib
import itertools
import json
import math
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from acclimate.data.preprocessing import to_unit
from acclimate.data.raw import Unreadable
from acclimate.support.cache import make_room
from acclimate.support.errors import InputError
from acclimate.support.files import atomic, cache_folder, write_text
from acclimate.support.readings import Reading, recording, settle
from acclimate.support.schema import Schema

# Raise this whenever decoding or resizing gives other pixels, to retire older cache entries.
DECODER = 4
Batches = Generator[Tensor | Unreadable, None, None]


class Metadata(Schema):
    """The JSON metadata that is saved beside a cache entry's pixels."""

    dtype: Literal["uint8", "float32"]
    unreadable: dict[int, str]  # by row
    readings: list[Reading]


def cached(
    key: object, shape: tuple[int, ...], batches: Callable[[], Batches], still_unreadable: Callable[[list[int]], bool]
) -> tuple[Tensor, dict[int, str]]:
    """Images of `shape`, decoded by `batches` only the first time that `key` is seen. They are uint8 if all are.

    Also returns why some rows, which are left black, could not be read. Those are tried again each time, since the
    fault may have been the machine's.
    """
    digest = hashlib.sha256(repr((DECODER, key, shape)).encode()).hexdigest()
    path = cache_folder() / "decoded" / f"{digest[:32]}.uint8"
    metadata = _read_metadata(path, shape)
    if metadata is None or (metadata.unreadable and not still_unreadable(sorted(metadata.unreadable))):
        try:
            metadata = _write(path, shape, "uint8", batches)
        except _NotBytesError:
            metadata = _write(path, shape, "float32", batches)
    for reading in metadata.readings:
        settle(reading.name, reading.value, reading.origin, reading.basis)
    with contextlib.suppress(OSError):  # a shared cache may be read-only
        os.utime(path)
    return _mapped(path, np.dtype(metadata.dtype)).view(shape), metadata.unreadable


class _NotBytesError(Exception):
    """A float image was decoded while a uint8 cache entry was being written."""


def _write(
    path: Path, shape: tuple[int, ...], dtype: Literal["uint8", "float32"], batches: Callable[[], Batches]
) -> Metadata:
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    make_room(shape[0] * row_bytes)
    unreadable = {}
    with atomic(path) as partial, partial.open("wb") as file, recording() as readings:
        with contextlib.closing(batches()) as decoded:
            for batch in decoded:
                if isinstance(batch, Unreadable):
                    unreadable[file.tell() // row_bytes] = str(batch)
                    file.write(bytes(row_bytes))
                elif dtype == "float32":
                    file.write(to_unit(batch).numpy().tobytes())
                elif batch.dtype == torch.uint8:
                    file.write(batch.numpy().tobytes())
                else:
                    raise _NotBytesError
        metadata = Metadata(dtype=dtype, unreadable=unreadable, readings=list(readings.values()))
        path.with_suffix(".json").unlink(missing_ok=True)
    # Written after the pixels, so that a killed run cannot leave black rows that are not marked unreadable.
    write_text(path.with_suffix(".json"), json.dumps(metadata.model_dump()))
    return metadata


def _read_metadata(path: Path, shape: tuple[int, ...]) -> Metadata | None:
    """Return a cache entry's metadata, or None if the entry is missing or incomplete."""
    try:
        metadata = Metadata(**json.loads(path.with_suffix(".json").read_bytes()))
        return metadata if path.stat().st_size == math.prod(shape) * np.dtype(metadata.dtype).itemsize else None
    except (OSError, ValueError, TypeError):
        return None


def _mapped(file: Any, dtype: np.dtype) -> Tensor:
    """Memory-map a file read-only, as the system refuses a writable map larger than memory. Batches are copies."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(np.memmap(file, dtype, mode="r"))


def spool(batches: Iterator[Tensor]) -> Tensor:
    """Join batches in an unnamed temporary file."""
    first = next(batches, None)
    if first is None:
        raise InputError("The data holds no images.")
    try:
        with tempfile.TemporaryFile() as file:
            for batch in itertools.chain([first], batches):
                if (batch.shape[1:], batch.dtype) != (first.shape[1:], first.dtype):
                    raise InputError(
                        f"The data mixes {first.dtype} inputs of shape {tuple(first.shape[1:])} with "
                        f"{batch.dtype} ones of shape {tuple(batch.shape[1:])}. Convert them to one kind."
                    )
                file.write(batch.numpy().tobytes())
            file.flush()
            return _mapped(file, first.numpy().dtype).view(-1, *first.shape[1:])
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error


class ArrayFile:
    """Arrays of any shapes in an unnamed temporary file. They are read and not mapped, so none stays in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: list[int] = []
        weakref.finalize(self, self._file.close)

    def add(self, array: np.ndarray) -> None:
        self._places.append(self._file.seek(0, os.SEEK_END))
        np.save(self._file, array, allow_pickle=False)

    def __getitem__(self, row: int) -> np.ndarray:
        self._file.seek(self._places[row])
        return np.load(self._file, allow_pickle=False)
