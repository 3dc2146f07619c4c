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
from acclimate.cli.next_commands import NextCommands
from acclimate.support.errors import InputError


class NoFlagTwice(TyperCommand):
    """A command that refuses repeated flags. The parser would keep the last, and silently score the wrong thing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in ("--adapter", "--labels", "--masks", "--noise", "--weights"):
            if sum(word.partition("=")[0] == flag for word in args) > 1:
                remedy = " Use compare to score several." if flag == "--adapter" else ""
                raise InputError(f"eval takes one {flag}.{remedy}")
        return super().parse_args(ctx, args)


def evaluate(
    model: o.ModelFile,
    data: o.DataSpec,
    reading: o.LabelledReading,
    network: o.ModelNetwork,
    run: o.BatchedRun,
    adapter: Annotated[Path | None, Option(metavar="ADAPTER", help="Default: the model alone.")] = None,
    statistics: Annotated[str, Option(help="stored, or batch for each shuffled batch's own.")] = "stored",
    json: o.Json = False,
) -> None:
    """Score a model or an adapter on labelled images."""
    images = reading.data(data)
    opened = network.open(model, images)
    domain = opened.load_adapter(adapter) if adapter else opened.domains[0]
    score = acclimate.evaluate(opened, images, domain, **o.given(statistics=statistics), **run.keywords())
    result = {**asdict(score), "task": opened.task.name, "domain": domain, "statistics": statistics}
    display.show(result, json, display.evaluate)


def predict(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    out: Annotated[
        Path, Option(metavar="FILE.csv", help="For masks, a folder. For boxes, FILE.json (COCO) or a folder (YOLO).")
    ],
    reading: o.Reading,
    network: o.ModelNetwork,
    run: o.BatchedRun,
    adapter: o.Adapters = None,
    domain: Annotated[
        str | None, Option(metavar="NAME", help="An adapter's file stem, source, or auto. Default: the one adapter.")
    ] = None,
    online: Annotated[
        str | None, Option(metavar="tent|eata|sar|roid", help="Adapt to the images as they come.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Write predictions for images into a CSV file, or their masks or boxes."""
    if existed := out.is_file():  # otherwise only the model can tell whether it is to be a file or a folder
        outputs.claim(context, [out])
    images = reading.data(data)
    opened = network.open(model, images)
    opened.task.predictions_type.check_destination(out)
    if not existed:
        outputs.lock(context, out)
    names = o.load_adapters(opened, adapter)
    if domain is None and len(names) > 1:
        raise InputError(f"Several adapters are loaded; choose with --domain: auto, {', '.join(opened.domains)}.")
    domain = opened.domains[-1] if domain is None else domain
    predictions = acclimate.predict(opened, images, domain, **o.given(online=online), **run.keywords())
    predictions.save(out)
    result = {"predictions": str(out), "images": len(predictions.items), "domain": domain}
    display.show(result | {"domains": Counter(predictions.domains)}, json, display.predict)


def label(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    out: Annotated[
        Path,
        Option(metavar="FILE.csv|FILE.html", help="A table to fill in, a page to click through, or for boxes a .zip."),
    ],
    reading: o.Reading,
    network: o.ModelNetwork,
    run: o.Run,
    adapter: Annotated[list[Path] | None, Option(metavar="ADAPTER", help="To be compared later. Repeatable.")] = None,
    count: Annotated[int, Option(min=1, help="The most images to choose.")] = 100,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Go on from these answers, saved earlier.")] = None,
    against: o.Against = None,
    random: Annotated[bool, Option("--random", help="Draw among all images, as floors need.")] = False,
    group: o.Group = None,
    json: o.Json = False,
) -> None:
    """Choose images to label: some to train on and some to measure with, or where an adapter and the base disagree."""
    outputs.claim(context, [out])
    images = reading.data(data)
    opened = network.open(model, images)
    domains = o.load_adapters(opened, adapter)
    choice: dict[str, Any] = {"count": count, "labels": labels, "against": against, "random": random, "group": group}
    result = acclimate.label(opened, images, out, domains, **choice, **run.keywords())
    display.show(result, json, display.label)


def compare(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    adapter: Annotated[list[Path], Option(metavar="ADAPTER", help="Repeatable.")],
    reading: o.LabelledReading,
    network: o.ModelNetwork,
    run: o.Run,
    gate: o.Gate,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page for the approver.")] = None,
    json: o.Json = False,
) -> None:
    """Measure each adapter's gain over the base, with an interval, from a few labels."""
    required = gate.keywords()
    outputs.claim(context, [report])
    images = reading.data(data)
    opened = network.open(model, images)
    paths = [*adapter, *map(Path, context.args)]
    domains = o.load_adapters(opened, paths)
    result = acclimate.compare(opened, images, domains, report=report, **required, **run.keywords())
    best = paths[domains.index(result.recommended)]
    commands = NextCommands(opened, model, data, reading, network, gate, run.seed).to_settle(result, best)
    display.show({**asdict(result), "next": commands}, json, display.compare)
    if result.met is False:
        raise typer.Exit(o.NOT_SHOWN)
