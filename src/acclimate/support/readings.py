"""What acclimate had to learn about the user's network and files, and how it knows. Nothing is ever guessed.

Code that settles such a question calls `settle`, or `ambiguous` where two answers remain.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from acclimate.support.errors import InputError
from acclimate.support.schema import Schema

T = TypeVar("T")
# By the user; by a file, a config or a format's own rules; by a check that leaves one answer; by nobody.
Origin = Literal["given", "declared", "proven", "default"]


class AmbiguityError(InputError):
    """Two readings remain."""


class Reading(Schema):
    name: str
    value: Any  # a JSON value
    origin: Origin
    basis: str = ""  # the flag, the file or the check, in a few words


Readings = dict[str, Reading]
_recording: ContextVar[Readings | None] = ContextVar("recording", default=None)


def settle(name: str, value: T, origin: Origin, basis: str = "") -> T:
    """Record a reading, for `check` to show and a model to remember. Returns its value."""
    if (readings := _recording.get()) is not None:
        readings[name] = Reading(name=name, value=value, origin=origin, basis=basis)
    return value


def readings_of(values: Mapping[str, Any], origin: Origin, basis: str) -> Readings:
    """Return a reading for each of the values by name, without recording them."""
    return {name: Reading(name=name, value=value, origin=origin, basis=basis) for name, value in values.items()}


def ambiguous(what: str, first: str, second: str, remedy: str) -> AmbiguityError:
    """The refusal where two readings remain. It names both, and the flag that settles it."""
    return AmbiguityError(f"{what} could be {first}, or {second}. {remedy}")


@contextmanager
def recording() -> Iterator[Readings]:
    """Yields the readings that are settled inside. A recording around this one gets them too."""
    readings: Readings = {}
    token = _recording.set(readings)
    try:
        yield readings
    finally:
        _recording.reset(token)
    if (outer := _recording.get()) is not None:
        outer.update(readings)
