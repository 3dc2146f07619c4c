"""A command as a process: its copies on other devices, its claim on an output, and being stopped."""

import contextlib
import glob
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import typer

from acclimate.support.errors import InputError
from acclimate.support.files import discarding_last


def leads() -> bool:
    """Whether this process is the one that writes and prints."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def launch(devices: int) -> None:
    """Run this command line once for each device, and exit as they do. The copies return from here."""
    if devices == 1 or "WORLD_SIZE" in os.environ:
        return
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // devices)))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the copies explain themselves
    local = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, devices, run_id="acclimate", max_restarts=0, **local)  # type: ignore[arg-type]
    try:
        elastic_launch(config, sys.executable)("-m", "acclimate", *sys.argv[1:])
    except ChildFailedError as error:
        code = error.get_first_failure()[1].exitcode
        raise typer.Exit(code if code >= 0 else 128 - code) from None
    except SignalException:
        raise typer.Exit(130) from None
    raise typer.Exit


def let_leader_speak() -> None:
    """Bad input stops every process. The first says why, and the launcher then ends the others while they wait here."""
    if not leads():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(10)


@contextlib.contextmanager
def training(out: Path, resume: bool) -> Iterator[Path]:
    """Yields the path of the run's checkpoint."""
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    name = glob.escape(out.name)

    def saved() -> list[Path]:
        """`auto` numbers the checkpoints of its candidates."""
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
    """Schedulers stop a job this way. As an exception, it cleans up like Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
