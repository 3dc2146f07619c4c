"""Memory that has been freed, and that the process still holds."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_freed() -> None:
    """Return freed memory to the system. glibc keeps it per thread, so each would hold on to its largest image."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
