"""Process handling for commands: a copy for each device, and stopping them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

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
