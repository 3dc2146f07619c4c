"""Lets a command take a dataclass of flags as one parameter, where Typer wants a parameter for each flag."""

import functools
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from inspect import Parameter, Signature, get_annotations, signature
from typing import Any


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it, with each dataclass's fields in its place."""
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += _flags_of(groups[name])
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        gathered = {}
        for name, group in groups.items():
            gathered[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values, **gathered)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flags_of(group: type) -> list[Parameter]:
    """Return a keyword parameter for each field of the dataclass, its own before those that it inherits."""
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=getattr(group, name), annotation=annotation)
        for owner in group.__mro__
        for name, annotation in get_annotations(owner).items()
    ]
