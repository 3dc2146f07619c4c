"""The commands that run a model over images."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import acclimate
from acclimate.cli import options as o
from acclimate.cli import outputs
from acclimate.cli.display import Result
from acclimate.cli.next_commands import NextCommands
from acclimate.support.errors import InputError


def check(
    context: typer.Context,
    inputs: o.LabelledInputs,
    run: o.Run,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write an HTML report with the images as the network sees them.")
    ] = None,
) -> Result:
    """Show how a model and its data are read, and test that they fit. Run it first."""
    outputs.claim(context, report)
    result = acclimate.check(*inputs.open(), report=report, **run.keywords())
    readings = [found.model_dump() for found in result.readings]
    return asdict(result) | {"readings": readings}


class NoFlagTwice(TyperCommand):
    """A command that refuses repeated flags. The parser would keep the last, and silently score the wrong thing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for flag in ("--adapter", "--labels", "--masks", "--noise", "--weights"):
            if sum(word.partition("=")[0] == flag for word in args) > 1:
                remedy = " Use compare to score several." if flag == "--adapter" else ""
                raise InputError(f"eval takes one {flag}.{remedy}")
        return super().parse_args(ctx, args)


def evaluate(
    inputs: o.LabelledInputs,
    run: o.BatchedRun,
    adapter: Annotated[
        Path | None, Option(metavar="ADAPTER", help="The adapter to score. Default: the base alone.")
    ] = None,
    statistics: Annotated[str, Option(help="Use the stored batch norm statistics, or each batch's own.")] = "stored",
) -> Result:
    """Score a model or an adapter on labelled images."""
    model, images = inputs.open()
    domain = model.load_adapter(adapter) if adapter else model.domains[0]
    score = acclimate.evaluate(model, images, domain, **o.given(statistics=statistics), **run.keywords())
    return {**asdict(score), "task": model.task.name, "domain": domain, "statistics": statistics}


def predict(
    context: typer.Context,
    inputs: o.Inputs,
    out: Annotated[
        Path,
        Option(
            metavar="FILE.csv", help="A CSV file. For masks, a folder. For boxes, FILE.json (COCO) or a folder (YOLO)."
        ),
    ],
    run: o.BatchedRun,
    adapter: o.Adapters = None,
    domain: Annotated[
        str | None, Option(metavar="NAME", help="An adapter's file stem, source, or auto. Default: the one adapter.")
    ] = None,
    online: Annotated[
        str | None, Option(metavar="tent|eata|sar|roid", help="Keep adapting while predicting, with this method.")
    ] = None,
) -> Result:
    """Write predictions for images into a CSV file, or their masks or boxes."""
    if existed := out.is_file():  # otherwise only the model can tell whether it is to be a file or a folder
        outputs.claim(context, out)
    model, images = inputs.open()
    model.task.predictions_type.check_destination(out)
    if not existed:
        outputs.lock(context, out)
    names = o.load_adapters(model, adapter)
    if domain is None and len(names) > 1:
        raise InputError(f"Several adapters are loaded; choose with --domain: auto, {', '.join(model.domains)}.")
    domain = model.domains[-1] if domain is None else domain
    predictions = acclimate.predict(model, images, domain, **o.given(online=online), **run.keywords())
    predictions.save(out)
    result = {"predictions": str(out), "images": len(predictions.items), "domain": domain}
    return result | {"domains": Counter(predictions.domains)}


def label(
    context: typer.Context,
    inputs: o.Inputs,
    out: Annotated[
        Path,
        Option(
            metavar="FILE.csv|FILE.html", help="A CSV to fill in, an HTML page to click through, or for boxes a .zip."
        ),
    ],
    run: o.Run,
    adapter: Annotated[
        list[Path] | None,
        Option(metavar="ADAPTER", help="Choose images on which this adapter and the base disagree. Repeatable."),
    ] = None,
    count: Annotated[int, Option(min=1, help="The most images to choose.")] = 100,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Keep the answers of this earlier CSV.")] = None,
    against: o.Against = None,
    random: Annotated[
        bool, Option("--random", help="Choose among all images, as --min and --max-class-loss need.")
    ] = False,
    group: o.Group = None,
) -> Result:
    """Choose images to label: some to train on and some to measure with, or where an adapter and the base disagree."""
    outputs.claim(context, out)
    model, images = inputs.open()
    domains = o.load_adapters(model, adapter)
    choice: dict[str, Any] = {"count": count, "labels": labels, "against": against, "random": random, "group": group}
    return acclimate.label(model, images, out, domains, **choice, **run.keywords())


def compare(
    context: typer.Context,
    inputs: o.LabelledInputs,
    adapter: Annotated[list[Path], Option(metavar="ADAPTER", help="An adapter's file. Repeatable.")],
    run: o.Run,
    gate: o.Gate,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write an HTML report for whoever approves the release.")
    ] = None,
) -> Result:
    """Measure each adapter's gain over the base, with an interval, from a few labels."""
    required = gate.keywords()
    outputs.claim(context, report)
    model, images = inputs.open()
    paths = [*adapter, *map(Path, context.args)]
    domains = o.load_adapters(model, paths)
    result = acclimate.compare(model, images, domains, report=report, **required, **run.keywords())
    best = paths[domains.index(result.recommended)]
    commands = NextCommands(model, inputs, gate, run.seed).to_settle(result, best)
    return {**asdict(result), "next": commands}
