"""A command as a process: its copies on other devices, its claim on an output, and being stopped."""

import contextlib
import glob
import hashlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import typer
from filelock import FileLock, Timeout

from acclimate.errors import InputError
from acclimate.files import PARTIAL_NAME, cache_folder, discarding_last


def leads() -> bool:
    """Whether this process is the one that writes and prints."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def spread(devices: int) -> None:
    """Run this command line once for each device, and exit as they do. The copies return from here."""
    if devices == 1 or "WORLD_SIZE" in os.environ:
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // devices))}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    shared = defaults | dict(os.environ) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with tempfile.TemporaryFile("w+") as others, contextlib.ExitStack() as stack:
        children = []
        for rank in range(devices):
            place = {"WORLD_SIZE": str(devices), "RANK": str(rank), "LOCAL_RANK": str(rank)}
            command, log = [sys.executable, "-m", "acclimate", *sys.argv[1:]], others if rank else None
            children.append(stack.enter_context(subprocess.Popen(command, env=shared | place, stdout=log, stderr=log)))
            stack.callback(children[-1].terminate)
        while children[0].poll() is None and not any(child.poll() for child in children):
            time.sleep(0.1)
        # Bad input stops every process, and the first one says why.
        with contextlib.suppress(subprocess.TimeoutExpired):
            children[0].wait(10)
        code = children[0].returncode
        if code is None:
            others.seek(0)
            print(others.read(), end="", file=sys.stderr)
            code = next(child.returncode for child in children if child.returncode)
    raise typer.Exit(code if code >= 0 else 128 - code)


@contextlib.contextmanager
def training(out: Path, resume: bool) -> Iterator[Path]:
    """Claim `out` for this run, and yield the path of its checkpoint."""
    checkpoint, name = out.with_name(f"{out.name}.checkpoint"), glob.escape(out.name)

    def saved() -> list[Path]:
        """`auto` numbers the checkpoints of its candidates."""
        return [*out.parent.glob(f"{name}.checkpoint"), *out.parent.glob(f"{name}.[0-9].checkpoint")]

    with contextlib.ExitStack() as stack:
        if leads():
            lock = cache_folder() / "locks" / hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:32]
            try:
                stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise InputError(f"Another run is writing {out}. Wait for it, or choose another file.") from None
            for file in (out, checkpoint):
                for left in out.parent.glob(PARTIAL_NAME.format(glob.escape(file.name[:80]), "?" * 12)):
                    left.unlink()  # by a run that was killed while writing
        if saved() and not resume:
            raise InputError(f"{saved()[0]} holds an interrupted run. Add --resume to continue it, or delete the file.")
        try:
            with discarding_last():
                yield checkpoint
        except KeyboardInterrupt:
            if leads():
                print("Stopped." + " Add --resume to continue." * bool(saved()), file=sys.stderr)
            raise


def stop_on_sigterm() -> None:
    """Schedulers stop a job this way. As an exception, it cleans up like Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
