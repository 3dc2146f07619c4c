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
NETWORKS = ("model", "net", "teacher", "weights", "classes", "preprocessing", "task")
FILES = (*NETWORKS, "config", "labels", "adapter", "bank", "start", "against")
DATA = ("data", "source")


def claim(context: Context, paths: Sequence[Path | None], also_read: Sequence[str] = (), may_replace: str = "") -> None:
    """For as long as the command runs. `also_read` is further DATA, and `may_replace` a parameter to leave out."""
    outputs = [check_writable(path) for path in paths if path is not None]
    for number, path in enumerate(outputs):
        if any(path.resolve() == other.resolve() for other in outputs[:number]):
            raise InputError(f"{path} is named for two outputs of this command; give each its own file.")
    if existing := [path for path in outputs if path.is_file()]:
        for read in _inputs(context, also_read, may_replace):
            for path in existing:
                if os.path.isfile(read) and path.samefile(read):  # noqa: PTH113 (it never raises)
                    raise InputError(f"{path} is also an input of this command; write to another file.")
    for path in outputs:
        lock(context, path)


def lock(context: Context, path: Path) -> None:
    """Keep other runs from writing a file or a folder. A device or a pipe may have many writers."""
    if leads() and (path.is_file() or path.is_dir() or not path.exists()):
        context.with_resource(_locked(path))


def _inputs(context: Context, also_read: Sequence[str], may_replace: str) -> Iterator[Path]:
    from acclimate.data.finding import find
    from acclimate.data.walking import mask_files

    skip = bool(context.params.get("skip_unreadable"))
    files = _values(context, [name for name in FILES if name != may_replace])
    for file in [*files, *context.args]:
        yield Path(file)
        module = file.partition(":")[0]  # if it names a factory
        yield Path(module.replace(".", "/") + ".py")
    for spec in [*_values(context, DATA), *also_read]:
        yield Path(spec)
        try:
            found = find(spec, skip_unreadable=skip)
        except InputError:  # the command says so itself, unless its task reads such a file
            continue
        yield from (*found.images, *found.tables, *filter(None, [found.label_list]))
        yield from (table.with_name(table.name.replace("images-idx3", "labels-idx1")) for table in found.tables)
    for spec in _values(context, ["masks"]):
        yield from mask_files(spec, skip).files


def _values(context: Context, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        value = context.params.get(name)
        if isinstance(value, list | tuple):
            yield from map(str, value)
        elif value:
            yield str(value)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock lies beside the output, where every run that could write it will look."""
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
