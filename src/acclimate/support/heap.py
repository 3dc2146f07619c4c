"""Memory that has been freed, and that the process still holds."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_freed() -> None:
    """glibc keeps it for the thread that freed it, so each thread would hold on to its largest image."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
