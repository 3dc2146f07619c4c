"""The cache folder: what is in it, and keeping it under its limit."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

from acclimate.support.errors import InputError
from acclimate.support.files import PARTIAL_NAME, cache_folder, parse_size

# Only these are ever touched, as ACCLIMATE_CACHE may name a folder that holds other things too.
PARTS = ("decoded", "downloads", "teachers")
LIMIT = "20GB"
STALE_SECONDS = 3600  # since a partial file last grew


def cache(clear: bool = False) -> dict[str, Any]:
    """Report on the cache: its "folder", "limit" and "bytes", the bytes of its "parts", and those "freed".

    Args:
        clear: Whether to empty it first. Files that are being written stay.

    Example:
        >>> acclimate.cache(clear=True)["freed"]
    """
    before, allowed = _total_size(), limit()
    if clear:
        for part in PARTS:
            for entry in (cache_folder() / part).glob("*"):
                if not _is_partial(entry) or _is_stale(entry):
                    _remove(entry)
    parts = {part: _size(cache_folder() / part) for part in PARTS}
    held = sum(parts.values())
    return {
        "folder": str(cache_folder()),
        "limit": allowed,
        "bytes": held,
        "parts": parts,
        "freed": max(0, before - held),
    }


def limit() -> int:
    try:
        return parse_size(os.environ.get("ACCLIMATE_CACHE_LIMIT") or LIMIT)
    except InputError as error:
        raise InputError(f"ACCLIMATE_CACHE_LIMIT: {error}") from error


def make_room(needed: int) -> None:
    """Remove what killed runs left, then the decoded images and teachers' answers that were used longest ago.

    Downloads count towards the limit but stay, since a machine may be offline by now. A job's own images are kept
    even if they alone pass the limit.
    """
    folder = cache_folder() / PARTS[0]
    for entry in folder.glob("*"):
        if _is_partial(entry) and _is_stale(entry):
            _remove(entry)
    excess = _total_size() + needed - limit()
    for entry in sorted([*folder.glob("*.uint8"), *cache_folder().glob("teachers/*.sqlite")], key=_last_used):
        if excess <= 0:
            break
        excess -= _size(entry)
        _remove(entry)
        _remove(entry.with_suffix(".json"))


def _total_size() -> int:
    return sum(_size(cache_folder() / part) for part in PARTS)


def _is_partial(path: Path) -> bool:
    return path.match(PARTIAL_NAME.format("*", "*"))


def _is_stale(path: Path) -> bool:
    return time.time() - _last_used(path) > STALE_SECONDS


def _last_used(path: Path) -> float:
    with contextlib.suppress(OSError):  # another run may have removed it
        return path.stat().st_mtime
    return 0.0


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(map(_size, path.iterdir())) if path.is_dir() and not path.is_symlink() else path.lstat().st_size
    return 0


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a file that another run has mapped
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
