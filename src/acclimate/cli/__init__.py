"""The command line. Commands parse, call the library and print; torch is imported only once one runs."""

import ctypes
import io
import os
import platform
import signal
import sys
import time
import traceback

from acclimate.cli.commands import app
from acclimate.cli.processes import leads
from acclimate.support.errors import InputError, TrainingError, printable

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def main() -> None:
    _keep_freed_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # schedulers send it, and it must clean up like Ctrl-C
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a Windows pipe cannot hold every class name
    # Taken out here, so that it may stand before or after the command's name.
    words = [word for word in sys.argv[1:] if word != "--traceback"]
    try:
        app(words, prog_name="acclimate", windows_expand_args=False)  # globs are ours to expand
    except (InputError, TrainingError, OSError) as error:
        if not leads():  # wait to be terminated, so that only rank 0 prints an error that all ranks hit
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(10)
        if "--traceback" in sys.argv or os.environ.get("ACCLIMATE_TRACEBACK"):
            traceback.print_exception(error)
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError) else 2)


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory, which saves a page fault for every 4 KiB of each step's activations.

    This is set here, and not in the library, because it affects the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_MAX, 0)
