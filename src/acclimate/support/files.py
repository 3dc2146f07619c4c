"""Writing files so that a failure never damages what was there."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from acclimate.support.errors import InputError

PathLike = str | os.PathLike[str]
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
PARTIAL_NAME = ".{}.{}.partial"
_deferred: ContextVar[list[Path] | None] = ContextVar("deferred", default=None)


def cache_folder() -> Path:
    return Path(os.environ.get("ACCLIMATE_CACHE") or platformdirs.user_cache_dir("acclimate"))


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kmg]i?)?)b?", text.strip().lower())
    if not match:
        raise InputError(f"Cannot read '{text}' as a size. Write bytes, or such as 200KB, 64KiB or 1.5MB.")
    return int(float(match[1]) * UNITS[match[2]])


def check_writable(path: PathLike) -> Path:
    """Refuse an output that cannot be written, before any time is spent on its contents."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name.")
    if path.exists() and not path.is_file():
        return path  # a device or a pipe
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder.")
    return path


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    A link is written through, and permissions are kept. A device or a pipe is not replaced, but gets the bytes.
    """
    path = check_writable(path)
    stream = path.exists() and not path.is_file()
    target = Path(tempfile.gettempdir(), path.name) if stream else Path(os.path.realpath(path))
    partial = target.with_name(PARTIAL_NAME.format(target.name[:80], uuid.uuid4().hex[:12]))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            if stream:
                with path.open("wb") as destination:
                    shutil.copyfileobj(file, destination)
                return
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def discard(path: PathLike) -> None:
    """Remove a file that has served its purpose: now, or when `discarding_last` ends."""
    if (deferred := _deferred.get()) is None:
        Path(path).unlink(missing_ok=True)
    else:
        deferred.append(Path(path))


@contextmanager
def discarding_last() -> Iterator[None]:
    """Keep discarded files until the block succeeds, so that a checkpoint outlives a failure to save the result."""
    deferred: list[Path] = []
    token = _deferred.set(deferred)
    try:
        yield
    finally:
        _deferred.reset(token)
    for path in deferred:
        discard(path)
