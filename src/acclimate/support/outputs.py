"""The overwrite guard: an output file may replace only a file of the same kind that acclimate wrote."""

import csv
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, check_writable


class Output(NamedTuple):
    """A kind of file that a command writes."""

    fault: str  # the error message for a file of another kind
    is_own: Callable[[Path], bool]  # whether an existing file is of this kind, and holds nobody's work

    def check(self, path: PathLike) -> Path:
        """Refuse a path that cannot be written, or that holds something else. Call it before any time is spent."""
        path = check_writable(path)
        if path.is_file() and path.stat().st_size and not self._owns(path):
            raise InputError(f"{path} {self.fault}. Write to another file, or remove it first.")
        return path

    def _owns(self, path: Path) -> bool:
        try:
            return self.is_own(path)
        except (OSError, ValueError, csv.Error):
            return False


def holding(*marks: bytes) -> Callable[[Path], bool]:
    """Return a test of whether a file holds all of these bytes."""

    def holds(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(content.find(mark) >= 0 for mark in marks)

    return holds


PAGE = Output(
    "exists, and is not one of acclimate's pages", holding(b"<!doctype html>", b'<link rel="icon" href="data:,">')
)
