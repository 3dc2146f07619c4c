"""Where decoded images live: in mapped files, so that a data set may be larger than memory."""

import contextlib
import errno
import hashlib
import json
import math
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate.data.raw import Unreadable
from acclimate.support.cache import make_room
from acclimate.support.errors import InputError
from acclimate.support.files import atomic, cache_folder, write_text

# Raise this whenever decoding or resizing gives other pixels, to retire older cache entries.
DECODER = 2


def cached(
    key: object, shape: tuple[int, ...], batches: Callable[[], Iterable[Tensor | Unreadable]]
) -> tuple[Tensor, dict[int, str]]:
    """uint8 images of `shape`, decoded by `batches` only the first time that `key` is seen.

    Also returns why some rows, which are left black, could not be read.
    """
    digest = hashlib.sha256(repr((DECODER, key, shape)).encode()).hexdigest()
    path = cache_folder() / "decoded" / f"{digest[:32]}.uint8"
    notes, row_bytes = path.with_suffix(".json"), math.prod(shape[1:])
    if _read_notes(notes) is None or not path.is_file() or path.stat().st_size != math.prod(shape):
        make_room(math.prod(shape))
        with atomic(path) as partial, partial.open("wb") as file:
            unreadable = []
            for batch in batches():
                if isinstance(batch, Unreadable):
                    unreadable.append((file.tell() // row_bytes, batch))
                file.write(bytes(row_bytes) if isinstance(batch, Unreadable) else batch.numpy().tobytes())
            write_text(notes, json.dumps(unreadable))
    with contextlib.suppress(OSError):  # a shared cache may be read-only
        os.utime(path)
    return _mapped(path, np.dtype(np.uint8)).view(shape), _read_notes(notes) or {}


def _read_notes(path: Path) -> dict[int, str] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None  # so the entry is made again


def _mapped(file: Any, dtype: np.dtype) -> Tensor:
    """Read-only, as the system refuses a writable map that is larger than memory. Batches are copies of it."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(np.memmap(file, dtype, mode="r"))


def spool(batches: Iterator[Tensor]) -> Tensor:
    """Join batches in an unnamed temporary file."""
    try:
        return _spool(batches)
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


def _spool(batches: Iterator[Tensor]) -> Tensor:
    first = next(batches, None)
    if first is None:
        raise InputError("The data holds no images.")
    with tempfile.TemporaryFile() as file:
        file.write(first.numpy().tobytes())
        for batch in batches:
            if (batch.shape[1:], batch.dtype) != (first.shape[1:], first.dtype):
                raise InputError(
                    f"The data mixes {first.dtype} inputs of shape {tuple(first.shape[1:])} with "
                    f"{batch.dtype} ones of shape {tuple(batch.shape[1:])}. Convert them to one kind."
                )
            file.write(batch.numpy().tobytes())
        file.flush()
        return _mapped(file, first.numpy().dtype).view(-1, *first.shape[1:])
