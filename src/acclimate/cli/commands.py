"""The list of commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

from acclimate.cli import checking, files, fitting, fleet, scoring, studies
from acclimate.cli.groups import expanded

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"acclimate {version('acclimate')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")] = False,
    traceback: Annotated[bool, Option("--traceback", help="Show where an error came from.")] = False,
) -> None:
    """Adapt a trained vision network to new domains with small adapters."""


def _add(command: Callable[..., None], name: str | None = None, **options: Any) -> None:
    app.command(name, **options)(expanded(command))


EXTRA_ARGUMENTS = {"allow_extra_args": True}  # as in --adapter *.safetensors

_add(studies.demo)
_add(checking.check)
_add(fitting.train)
_add(fitting.profile)
_add(fitting.adapt)
_add(scoring.label)
_add(scoring.compare, context_settings=EXTRA_ARGUMENTS)
_add(scoring.evaluate, "eval", cls=scoring.NoFlagTwice)
_add(scoring.predict)
_add(files.export)
_add(fleet.serve)
_add(fleet.drift, context_settings=EXTRA_ARGUMENTS)
_add(files.inspect)
_add(fleet.cache)
_add(studies.study)
