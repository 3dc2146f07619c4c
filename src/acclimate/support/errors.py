"""The errors that acclimate raises on purpose."""

import re
import traceback
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """A file, name or setting cannot be used. The message names the cause; the command line exits with 2."""


class TrainingError(RuntimeError):
    """A run diverged and was rolled back. The command line exits with 1."""


def require(module: str, extra: str, subject: object = "This") -> Any:
    """Import an optional dependency, which `subject` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError) or not module.startswith(str(error.name)):
            raise InputError(f"{module} is installed, but cannot be imported: {with_place(error)}") from error
        raise InputError(f"{subject} needs {module}. In acclimate's clone, run: pip install '.[{extra}]'") from error


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def printable(text: str) -> str:
    """Escape control characters, since a file's name could otherwise send commands to the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    """Return `printable(text)` for a log, with line breaks and undecodable bytes escaped too."""
    text = printable(text).encode(errors="backslashreplace").decode()
    return re.sub(r"[\n\u2028\u2029]", lambda match: match[0].encode("unicode_escape").decode(), text)


def lacks_memory(error: BaseException) -> bool:
    """Return whether this is an out-of-memory error. It checks the message, as PyTorch has a type only for CUDA."""
    said = re.search(
        r"can't allocate memory|not enough memory|out of memory|bad_alloc|can't start new thread", str(error)
    )
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and said is not None)


def brief(error: BaseException) -> str:
    """The first line of another library's error, with the next if it only leads up to that."""
    first, *rest = [line.strip() for line in str(error).strip().splitlines() if line.strip()] or [type(error).__name__]
    return f"{first} {rest[0]}" if first.endswith(":") and rest else first


def with_place(error: BaseException) -> str:
    """Describe an error from other people's code: its type, its message and where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if not frame.filename.startswith("<") and "importlib" not in frame.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {brief(error)}{place}"
