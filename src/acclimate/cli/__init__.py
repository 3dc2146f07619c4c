"""The command line. Commands parse, call the library and print; torch is imported only once one runs."""

import ctypes
import platform
import sys

from acclimate.cli.commands import app
from acclimate.cli.processes import stop_on_sigterm
from acclimate.errors import InputError, TrainingError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def main() -> None:
    _keep_freed_memory()
    stop_on_sigterm()
    try:
        app(prog_name="acclimate")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)


def _keep_freed_memory() -> None:
    """glibc hands each step's activations back to the system, and then takes a page fault for every 4 KiB of
    the next step's. This is set here, and not in the library, because it affects the whole process."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_MAX, 0)
