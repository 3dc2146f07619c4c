"""The commands that work on saved files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import acclimate
from acclimate.cli import display, outputs
from acclimate.cli import options as o
from acclimate.support.errors import InputError


def export(
    context: typer.Context,
    model: o.ModelFile,
    out: Annotated[Path, Option(metavar="FILE", help="Ends with .onnx, .safetensors or .pt2.")],
    adapter: Annotated[list[Path] | None, Option(metavar="ADAPTER", help="Repeatable for .onnx.")] = None,
    net: o.Net = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    preprocessing: o.PreprocessingFile = None,
    task: o.TaskName = None,
    inputs: o.InputKind = None,
    features: o.Features = None,
    json: o.Json = False,
) -> None:
    """Write a file that runs without acclimate, and check it."""
    outputs.claim(context, [out])
    opened = o.open_model(context, model)
    result = acclimate.export(opened, out, o.load_adapters(opened, adapter))
    display.show(result, json, display.export)


def inspect(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Models and adapters.")],
    json: o.Json = False,
) -> None:
    """Describe saved files, and the angles between adapters of one model."""
    result: dict[str, object] = {"files": [acclimate.inspect(path) for path in files]}
    if len(files) > 1:
        try:
            result["angles"] = acclimate.angles(*files)
        except InputError as error:
            # Listing unrelated files is fine; they merely have no angles.
            result["note"] = str(error)
    display.show(result, json, display.inspect)
