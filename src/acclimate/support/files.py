"""Writing files so that a failure never damages what was there."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from acclimate.support.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL_NAME = ".{}.{}.partial"
_spent: ContextVar[list[Path] | None] = ContextVar("spent", default=None)


def cache_folder() -> Path:
    return Path(os.environ.get("ACCLIMATE_CACHE") or platformdirs.user_cache_dir("acclimate"))


def check_writable(path: PathLike) -> Path:
    """Refuse an output that cannot be written, before any time is spent on its contents."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder.")
    return path


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path = check_writable(path)
    partial = path.with_name(PARTIAL_NAME.format(path.name[:80], uuid.uuid4().hex[:12]))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def discard(path: PathLike) -> None:
    """Remove a file that has served its purpose: now, or when `discarding_last` ends."""
    if (spent := _spent.get()) is None:
        Path(path).unlink(missing_ok=True)
    else:
        spent.append(Path(path))


@contextmanager
def discarding_last() -> Iterator[None]:
    """Keep discarded files until the block succeeds, so that a checkpoint outlives a failure to save the result."""
    spent: list[Path] = []
    token = _spent.set(spent)
    try:
        yield
    finally:
        _spent.reset(token)
    for path in spent:
        discard(path)
