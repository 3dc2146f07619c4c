"""The errors that acclimate raises on purpose."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """A file, name or setting cannot be used. The message names the cause; the command line exits with 2."""


class TrainingError(RuntimeError):
    """A run diverged and was rolled back. The command line exits with 1."""


def require(module: str, extra: str) -> Any:
    """Import an optional dependency."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module}. In acclimate's clone, run: pip install '.[{extra}]'") from error


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def brief(error: BaseException) -> str:
    """The first line of another library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
