"""Process handling for commands: a copy for each device, checkpoints, and stopping on signals."""

import contextlib
import glob
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import typer

from acclimate.support.errors import InputError
from acclimate.support.files import discarding_last

STOP_SECONDS = 20


def leads() -> bool:
    """Whether this process is the one that writes and prints."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def launch(devices: int) -> None:
    """Run this command line once for each device, and exit as they do. The copies return from here.

    They meet through a file. torchrun's store would open a port, and needs libuv, which PyTorch lacks on Windows.
    """
    if devices == 1 or "WORLD_SIZE" in os.environ:
        return
    usual = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // devices))}
    if sys.platform == "linux":
        usual["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "acclimate", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        shared = {**usual, **os.environ, "WORLD_SIZE": str(devices), "ACCLIMATE_STORE": str(Path(folder, "store"))}
        copies: list[subprocess.Popen[bytes]] = []
        stack.callback(_stop, copies)
        for rank in map(str, range(devices)):
            # In a session of its own, so that Ctrl-C reaches it once, through this process.
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            copies.append(subprocess.Popen(command, env=own, start_new_session=True))
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, signal.default_int_handler)  # and so does a terminal that is closed
        code = _first_failure(copies)
    raise typer.Exit(code if code >= 0 else 128 - code)


def _first_failure(copies: list[subprocess.Popen[bytes]]) -> int:
    """Wait, and return the exit code of the first process to fail, or 0 once all have succeeded."""
    while True:
        codes = [copy.poll() for copy in copies]
        if any(codes) or None not in codes:
            return next(filter(None, codes), 0)
        time.sleep(0.1)


def _stop(copies: list[subprocess.Popen[bytes]]) -> None:
    """Terminate the processes, and kill them after `STOP_SECONDS`. One blocked in a library ignores SIGTERM."""
    for copy in copies:
        copy.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    for copy in copies:
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            copy.wait(max(0, deadline - time.monotonic()))
        copy.kill()
        copy.wait()


def let_leader_speak() -> None:
    """On ranks other than 0, wait to be terminated, so that only rank 0 prints an error that all of them hit."""
    if not leads():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(10)


@contextlib.contextmanager
def training(out: Path, resume: bool) -> Iterator[Path]:
    """Yield the run's checkpoint path. Raise if an interrupted run left a checkpoint and `resume` is false."""
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    name = glob.escape(out.name)

    def saved() -> list[Path]:
        """Return the existing checkpoints, including the numbered ones of `auto`'s candidates."""
        return [*out.parent.glob(f"{name}.checkpoint"), *out.parent.glob(f"{name}.[0-9].checkpoint")]

    if saved() and not resume:
        raise InputError(f"{saved()[0]} holds an interrupted run. Add --resume to continue it, or delete the file.")
    try:
        with discarding_last():
            yield checkpoint
    except KeyboardInterrupt:
        if leads():
            print("Stopped. Add --resume to continue." if saved() else "Stopped.", file=sys.stderr)
        raise


def stop_on_sigterm() -> None:
    """Make SIGTERM, which schedulers send, raise `KeyboardInterrupt`, so that it cleans up like Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
