"""Readings: facts determined about the user's network and files, each with its source. Nothing is ever guessed.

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
    """The input has two possible interpretations, and the user must choose one."""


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
    """Return the error for an input with two interpretations. It names both, and how to choose one."""
    return AmbiguityError(f"{what} could be {first}, or {second}. {remedy}")


@contextmanager
def recording() -> Iterator[Readings]:
    """Yield a dict that collects the readings of `settle` calls in the block. An enclosing recording gets them too."""
    readings: Readings = {}
    token = _recording.set(readings)
    try:
        yield readings
    finally:
        _recording.reset(token)
    if (outer := _recording.get()) is not None:
        outer.update(readings)
