"""Describes the public interface as JSON values. `python tests/surface.py` prints it, to record a release."""

import dataclasses
import inspect
import json

import typer

import acclimate
from acclimate.cli import app

# Members that docs/python.md lists. Whatever else these classes have is private.
MEMBERS = {
    "Adaptable": "add remove predict route fold to save save_adapter load_adapter __getitem__ __contains__",
    "Online": "__call__",
    "Predictions": "save",
    "objectives.Objective": "build forward",
    "objectives.Passes": "__getitem__ images labels rerun teacher",
}
MADE_BY_THE_LIBRARY = {"InputError", "TrainingError", "objectives.Passes"}


def parameters(function):
    """[name, kind, default] for each. A function as a default is recorded by its name."""
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else getattr(p.default, "__name__", repr(p.default))]
        for p in inspect.signature(function).parameters.values()
    ]


def python():
    public = {name: getattr(acclimate, name) for name in acclimate.__all__}
    public |= {f"objectives.{name}": getattr(acclimate.objectives, name) for name in acclimate.objectives.__all__}
    described = {name: [] if name in MADE_BY_THE_LIBRARY else parameters(thing) for name, thing in public.items()}
    for owner, names in MEMBERS.items():
        described |= {f"{owner}.{name}": parameters(getattr(public[owner], name)) for name in names.split()}
    return described


def commands():
    return {
        name: {
            "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
            "flags": {
                flag: {"switch": p.is_flag, "required": p.required, "default": repr(p.default)}
                for p in command.params
                if p.param_type_name == "option"
                for flag in p.opts
            },
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def key_paths(value, prefix=""):
    """Every key of a JSON value or record, as "outer.inner". Lists are looked through."""
    if dataclasses.is_dataclass(value):
        value = dataclasses.asdict(value)
    if isinstance(value, list):
        return {path for entry in value for path in key_paths(entry, prefix)}
    if not isinstance(value, dict):
        return set()
    return {path for key, entry in value.items() for path in (f"{prefix}{key}", *key_paths(entry, f"{prefix}{key}."))}


if __name__ == "__main__":
    print(json.dumps({"python": python(), "commands": commands()}))
