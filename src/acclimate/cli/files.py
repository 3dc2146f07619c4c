"""The commands that work on saved files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import acclimate
from acclimate.cli import options as o
from acclimate.cli import outputs
from acclimate.cli.display import Result
from acclimate.support.errors import InputError


def export(
    context: typer.Context,
    model: o.ModelFile,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write: .onnx, .safetensors or .pt2.")],
    network: o.ModelNetwork,
    adapter: Annotated[
        list[Path] | None, Option(metavar="ADAPTER", help="The adapter to merge in. Repeatable for .onnx.")
    ] = None,
) -> Result:
    """Export a model and its adapter to a file that runs without acclimate."""
    outputs.claim(context, out)
    opened = network.open(model)
    domains = o.load_adapters(opened, adapter)
    return acclimate.export(opened, out, domains)


def inspect(files: Annotated[list[Path], Argument(metavar="FILE...", help="Models and adapters.")]) -> Result:
    """Describe saved files, and the angles between adapters of one model."""
    result: dict[str, object] = {"files": [acclimate.inspect(path) for path in files]}
    if len(files) > 1:
        try:
            result["angles"] = acclimate.angles(*files)
        except InputError as error:
            # Listing unrelated files is fine; they merely have no angles.
            result["note"] = str(error)
    return result
