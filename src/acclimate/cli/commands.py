"""The list of commands, and what all of them share: --json and the exit status."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from typer import Option

from acclimate.cli import display, files, fitting, fleet, groups, scoring, studies
from acclimate.cli.display import Lines, Result
from acclimate.cli.options import Json

JSON = Parameter("json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)
EXTRA_ARGUMENTS = {"allow_extra_args": True}  # as in --adapter *.safetensors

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


def _add(command: Callable[..., Result | None], lines: Callable[[Result], Lines], **options: Any) -> None:
    """Add a command. Its result, if it returns one, is printed as JSON or as `lines`, and sets the exit status."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if (result := groups.call(command, values)) is not None:
            display.show(result, values["json"], lines)
            _exit_unless_passed(result)

    parameters = groups.flattened(command) | {"json": JSON}
    run.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    app.command(**options)(run)


def _exit_unless_passed(result: Result) -> None:
    """Exit with 1 if a site failed, and with 3 if a requirement is not met or `check` found a problem."""
    rows = result.get("sites", [result])
    if any(row.get("status") == "failed" for row in rows):
        raise typer.Exit(1)
    if any(row.get("met") is False or row.get("problems") for row in rows):
        raise typer.Exit(3)


_add(studies.demo, display.demo)
_add(scoring.check, display.check)
_add(fitting.train, display.train)
_add(fitting.profile, display.profile)
_add(fitting.adapt, display.adapt)
_add(scoring.label, display.label)
_add(scoring.compare, display.compare, context_settings=EXTRA_ARGUMENTS)
_add(scoring.evaluate, display.evaluate, name="eval", cls=scoring.NoFlagTwice)
_add(scoring.predict, display.predict)
_add(files.export, display.export)
_add(fleet.serve, display.serve)
_add(fleet.drift, display.drift, context_settings=EXTRA_ARGUMENTS)
_add(files.inspect, display.inspect)
_add(fleet.cache, display.cache)
_add(studies.study, display.study)
