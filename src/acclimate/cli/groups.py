"""Lets a command take a dataclass of flags as one parameter, where Typer wants a parameter for each flag."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from inspect import Parameter, get_annotations, signature
from typing import Any, TypeVar

T = TypeVar("T")


def flattened(function: Callable[..., object]) -> dict[str, Parameter]:
    """Return the parameters, with each dataclass's fields in its place. Its own come before those that it inherits."""
    parameters = signature(function).parameters
    owners = function.__mro__ if isinstance(function, type) else [function]
    flat: dict[str, Parameter] = {}
    for name in (name for owner in owners for name in get_annotations(owner) if name in parameters):
        if _is_group(parameters[name]):
            flat |= flattened(parameters[name].annotation)
        else:
            flat[name] = parameters[name].replace(kind=Parameter.KEYWORD_ONLY)
    return flat


def call(function: Callable[..., T], values: Mapping[str, Any]) -> T:
    """Call the function with the `values` of its flattened parameters."""
    arguments = {}
    for name, parameter in signature(function).parameters.items():
        arguments[name] = call(parameter.annotation, values) if _is_group(parameter) else values[name]
    return function(**arguments)


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)
