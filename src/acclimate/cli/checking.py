"""The command that shows how a model and its data are read."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import acclimate
from acclimate.cli import display, outputs
from acclimate.cli import options as o


def check(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    reading: o.LabelledReading,
    network: o.ModelNetwork,
    run: o.Run,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with the images as read.")] = None,
    json: o.Json = False,
) -> None:
    """Show how a model and its data are read, and test that they fit. Run it first."""
    outputs.claim(context, [report])
    images = reading.data(data)
    result = acclimate.check(network.open(model, images), images, report=report, **run.keywords())
    readings = [found.model_dump() for found in result.readings]
    display.show(asdict(result) | {"readings": readings}, json, display.check)
    if result.problems:
        raise typer.Exit(o.NOT_SHOWN)
