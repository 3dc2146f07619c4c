"""The user's own networks and tasks, which are named as "package.module:name"."""

import pkgutil
import re
import sys
from typing import Any

from torch import nn

from acclimate.data.images import CPU
from acclimate.model.adaptable import Adaptable
from acclimate.support.errors import InputError, with_place
from acclimate.support.seeds import seeded
from acclimate.tasks import Task, task_for

FACTORY = re.compile(r"[\w.]+:\w+")


def call_factory(name: str) -> nn.Module | Adaptable:
    return _called(name, (nn.Module, Adaptable), "return a torch.nn.Module or an Adaptable")


def task_named(task: str | Task) -> Task:
    """A built-in task, or the user's own as "package.module:Class"."""
    if not isinstance(task, str) or not FACTORY.fullmatch(task):
        return task_for(task)
    return _called(task, (Task,), "be a subclass of acclimate.Task")


def _called(name: str, kinds: tuple[type, ...], requirement: str) -> Any:
    """Import `name` and call it. The result must be of one of the `kinds`, which `requirement` says in words."""
    if "" not in sys.path:
        sys.path.append("")  # unlike `python`, an installed command does not look in the current folder
    with seeded(CPU, "factory"):  # so that random weights are the same in every command
        try:
            factory = pkgutil.resolve_name(name)
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"Cannot import {name}: {with_place(error)}") from error
        try:
            made = factory()
        except Exception as error:
            raise InputError(f"Calling {name} without arguments failed: {with_place(error)}") from error
    if not isinstance(made, kinds):
        raise InputError(f"{name} must {requirement}, not a {type(made).__name__}.")
    return made
