"""The list of commands."""

from typing import Annotated

import typer
from typer import Option

from acclimate.cli import files, fitting, fleet, scoring, studies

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
    """Adapt a trained vision network to new domains with adapters of a few kilobytes."""


app.command()(studies.demo)
app.command()(fitting.train)
app.command()(fitting.profile)
app.command()(fitting.adapt)
app.command()(scoring.label)
app.command(context_settings={"allow_extra_args": True})(scoring.compare)  # as in --adapter *.safetensors
app.command("eval", cls=scoring.NoFlagTwice)(scoring.evaluate)
app.command()(scoring.predict)
app.command()(files.export)
app.command()(fleet.serve)
app.command(context_settings={"allow_extra_args": True})(fleet.drift)
app.command()(files.inspect)
app.command()(fleet.cache)
app.command()(studies.study)
