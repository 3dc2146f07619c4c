"""The commands that run a model over images."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import acclimate
from acclimate.cli import display, outputs
from acclimate.cli import options as o
from acclimate.support.errors import InputError

NOT_SHOWN = 3  # the exit status of a gate that stays shut


class NoFlagTwice(TyperCommand):
    """The parser would keep the last of a repeated flag, and score something other than what was asked."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in ("--adapter", "--labels", "--masks", "--noise", "--weights"):
            if sum(word.partition("=")[0] == flag for word in args) > 1:
                remedy = " Use compare to score several." * (flag == "--adapter")
                raise InputError(f"eval takes one {flag}.{remedy}")
        return super().parse_args(ctx, args)


def evaluate(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    adapter: Annotated[Path | None, Option(metavar="ADAPTER", help="Default: the model alone.")] = None,
    statistics: Annotated[str, Option(help="stored, or batch for each shuffled batch's own.")] = "stored",
    labels: o.Labels = None,
    masks: o.Masks = None,
    noise: o.NoiseSpec = None,
    limit: o.Limit = None,
    skip_unreadable: o.Skip = False,
    net: o.Net = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    preprocessing: o.PreprocessingFile = None,
    task: o.TaskName = None,
    inputs: o.InputKind = None,
    features: o.Features = None,
    json: o.Json = False,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Score a model or an adapter on labelled images."""
    images = o.data(context)
    opened = o.open_model(context, model, images)
    domain = opened.load_adapter(adapter) if adapter else opened.domains[0]
    flags = o.given(statistics=statistics, batch_size=batch_size, seed=seed, device=device, precision=precision)
    score = acclimate.evaluate(opened, images, domain, **flags)
    display.show(
        {**asdict(score), "task": opened.task.name, "domain": domain, "statistics": statistics}, json, display.evaluate
    )


def predict(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    out: Annotated[
        Path, Option(metavar="FILE.csv", help="Gets item, domain, label and confidence. For masks, a folder.")
    ],
    adapter: Annotated[list[Path] | None, Option(metavar="ADAPTER", help="Repeatable.")] = None,
    domain: Annotated[
        str | None,
        Option(metavar="NAME", help="An adapter's file stem, source, or auto. Default: the one adapter."),
    ] = None,
    online: Annotated[
        str | None, Option(metavar="tent|eata|sar|roid", help="Adapt to the images as they come.")
    ] = None,
    noise: o.NoiseSpec = None,
    limit: o.Limit = None,
    skip_unreadable: o.Skip = False,
    net: o.Net = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    preprocessing: o.PreprocessingFile = None,
    task: o.TaskName = None,
    inputs: o.InputKind = None,
    features: o.Features = None,
    json: o.Json = False,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Write predictions for images into a CSV file, or their masks into a folder."""
    if existed := out.is_file():  # otherwise only the model can tell whether it is to be a file or a folder
        outputs.claim(context, [out])
    images = o.data(context)
    opened = o.open_model(context, model, images)
    if opened.task.spatial:
        outputs.claim_masks(context, out)
    elif not existed:
        outputs.claim(context, [out])
    names = o.load_adapters(opened, adapter)
    if domain is None and len(names) > 1:
        raise InputError(f"Several adapters are loaded; choose with --domain: auto, {', '.join(opened.domains)}.")
    domain = opened.domains[-1] if domain is None else domain
    flags = o.given(online=online, batch_size=batch_size, seed=seed, device=device, precision=precision)
    predictions = acclimate.predict(opened, images, domain, **flags)
    predictions.save(out)
    result = {"predictions": str(out), "images": len(predictions.items), "domain": domain}
    display.show(result | {"domains": Counter(predictions.domains)}, json, display.predict)


def label(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    out: Annotated[Path, Option(metavar="FILE.csv|FILE.html", help="A table to fill in, or a page to click through.")],
    adapter: Annotated[list[Path] | None, Option(metavar="ADAPTER", help="To be compared later. Repeatable.")] = None,
    count: Annotated[int, Option(min=1, help="The most images to choose.")] = 100,
    noise: o.NoiseSpec = None,
    limit: o.Limit = None,
    skip_unreadable: o.Skip = False,
    net: o.Net = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    preprocessing: o.PreprocessingFile = None,
    task: o.TaskName = None,
    inputs: o.InputKind = None,
    features: o.Features = None,
    json: o.Json = False,
    seed: o.Seed = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Choose images to label: where an adapter and the base disagree, or else a varied set to train on."""
    outputs.claim(context, [out])
    images = o.data(context)
    opened = o.open_model(context, model, images)
    flags = o.given(count=count, seed=seed, device=device, precision=precision)
    display.show(acclimate.label(opened, images, out, o.load_adapters(opened, adapter), **flags), json, display.label)


def compare(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    adapter: Annotated[list[Path], Option(metavar="ADAPTER", help="Repeatable.")],
    require: Annotated[
        str | None, Option(metavar="helped|no-harm", help="Exit with 3 unless this is shown of every adapter.")
    ] = None,
    margin: Annotated[float, Option(min=0, help="The loss that no-harm allows; 0.01 is one point.")] = 0.0,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page for the approver.")] = None,
    labels: o.Labels = None,
    masks: o.Masks = None,
    noise: o.NoiseSpec = None,
    limit: o.Limit = None,
    skip_unreadable: o.Skip = False,
    net: o.Net = None,
    weights: o.Weights = None,
    classes: o.Classes = None,
    preprocessing: o.PreprocessingFile = None,
    task: o.TaskName = None,
    inputs: o.InputKind = None,
    features: o.Features = None,
    json: o.Json = False,
    seed: o.Seed = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Measure each adapter's gain over the base, with an interval, from a few labels."""
    if require not in (None, "helped", "no-harm"):
        raise InputError(f"Unknown requirement '{require}'. Use helped or no-harm.")
    if margin and require != "no-harm":
        raise InputError("--margin goes with --require no-harm.")
    outputs.claim(context, [report])
    images = o.data(context)
    opened = o.open_model(context, model, images)
    flags = o.given(report=report, seed=seed, device=device, precision=precision)
    result = acclimate.compare(opened, images, o.load_adapters(opened, [*adapter, *map(Path, context.args)]), **flags)
    met = None if require is None else result.meets("helped" if require == "helped" else "no-harm", margin)
    display.show({**asdict(result), "require": require, "met": met}, json, display.compare)
    if met is False:
        raise typer.Exit(NOT_SHOWN)
