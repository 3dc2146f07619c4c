"""A command's claim on the files that it will write. None may be one that it reads, or that another run writes."""

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from typer import Context

from acclimate.cli.processes import leads
from acclimate.support.errors import InputError
from acclimate.support.files import PARTIAL_NAME, check_writable

# The parameters, of any command, that name something to read.
NETWORKS = ("model", "net", "teacher", "weights", "classes", "preprocessing")
FILES = (*NETWORKS, "data", "source", "config", "labels", "adapter", "bank", "start", "against")


def claim(context: Context, paths: Sequence[Path | None], may_replace: str = "") -> None:
    """Check and lock the outputs until the command ends. The parameter `may_replace` may name an output too.

    Files inside DATA need no check, since an output only ever replaces a file of its own kind.
    """
    outputs = [check_writable(path) for path in paths if path is not None]
    inputs = [*_values(context, [name for name in FILES if name != may_replace]), *context.args]
    for number, path in enumerate(outputs):
        if any(path.resolve() == other.resolve() for other in outputs[:number]):
            raise InputError(f"{path} is named for two outputs of this command; give each its own file.")
        if path.is_file() and any(os.path.isfile(read) and path.samefile(read) for read in inputs):  # noqa: PTH113
            raise InputError(f"{path} is also an input of this command; write to another file.")
    for path in outputs:
        lock(context, path)


def check_kind(kind: str, *paths: Path | None) -> None:
    """Raise before the run if saving a model or an adapter to these paths would be refused after it."""
    from acclimate.model import formats

    for path in filter(None, paths):
        formats.output(kind).check(path)


def lock(context: Context, path: Path) -> None:
    """Keep other runs from writing a file or a folder. A device or a pipe may have many writers."""
    if leads() and (path.is_file() or path.is_dir() or not path.exists()):
        context.with_resource(_locked(path))


def _values(context: Context, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        value = context.params.get(name)
        if isinstance(value, list | tuple):
            yield from map(str, value)
        elif value:
            yield str(value)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock file beside the output, and delete the partial files that killed runs left there."""
    target = path.resolve()
    lock_file = target.with_name(f".{target.name[:80]}.lock")
    try:
        held = FileLock(lock_file, timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or choose another file.") from None
    with held:
        for name in (target.name, f"{target.name}.checkpoint"):
            for left in target.parent.glob(PARTIAL_NAME.format(glob.escape(name[:80]), "?" * 12)):
                left.unlink()  # by a run that was killed while writing
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes it on release
                lock_file.unlink()
