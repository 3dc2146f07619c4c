"""A command's claim on the files that it will write. None may be one that it reads, or that another run writes."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from typer import Context

from acclimate.cli.processes import leads
from acclimate.support.errors import InputError
from acclimate.support.files import PARTIAL_NAME, check_writable, discarding_last

# The parameters, of any command, that name something to read.
NETWORKS = ("model", "net", "teacher", "weights", "classes", "preprocessing")
FILES = (*NETWORKS, "data", "source", "config", "labels", "adapter", "bank", "start", "against")


def claim(
    context: Context,
    *others: Path | None,
    model: Path | None = None,
    adapters: Sequence[Path] = (),
    may_replace: str = "",
) -> None:
    """Check and lock the outputs until the command ends. The parameter `may_replace` may name an output too.

    Files inside DATA need no check, since an output only ever replaces a file of its own kind.
    """
    outputs = [check_writable(path) for path in (model, *adapters, *others) if path is not None]
    inputs = list(context.args)
    for value in (context.params.get(name) for name in FILES if name != may_replace):
        inputs += value if isinstance(value, list | tuple) else filter(None, [value])
    for number, path in enumerate(outputs):
        if any(path.resolve() == other.resolve() for other in outputs[:number]):
            raise InputError(f"{path} is named for two outputs of this command; give each its own file.")
        if path.is_file() and any(os.path.isfile(read) and path.samefile(read) for read in inputs):  # noqa: PTH113
            raise InputError(f"{path} is also an input of this command; write to another file.")
    for path in outputs:
        lock(context, path)
    from acclimate.model import formats

    # Saving would refuse a file of another kind too, but only after the run.
    if model is not None:
        formats.output("model").check(model)
    for path in adapters:
        formats.output("adapter").check(path)


def lock(context: Context, path: Path) -> None:
    """Keep other runs from writing a file or a folder. A device or a pipe may have many writers."""
    if leads() and (path.is_file() or path.is_dir() or not path.exists()):
        context.with_resource(_locked(path))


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


@contextlib.contextmanager
def checkpoint_of(out: Path, resume: bool) -> Iterator[Path]:
    """Yield the run's checkpoint path. Raise if an interrupted run left a checkpoint and `resume` is false."""
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    name = glob.escape(out.name)

    def saved() -> list[Path]:
        """Return the existing checkpoints, including the numbered ones of `auto`'s candidates."""
        numbers = "", ".[0-9]", ".[0-9][0-9]"
        return [path for number in numbers for path in out.parent.glob(f"{name}{number}.checkpoint")]

    if saved() and not resume:
        raise InputError(f"{saved()[0]} holds an interrupted run. Add --resume to continue it, or delete the file.")
    try:
        with discarding_last():
            yield checkpoint
    except KeyboardInterrupt:
        if leads():
            print("Stopped. Add --resume to continue." if saved() else "Stopped.", file=sys.stderr)
        raise
