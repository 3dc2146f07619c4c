"""The commands that run a model over images."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Option
from typer.core import TyperCommand

import acclimate
from acclimate.cli import display, outputs
from acclimate.cli import options as o
from acclimate.support.errors import InputError

NOT_SHOWN = 3  # the exit status of a gate that stays shut
Group = Annotated[
    str | None,
    Option(metavar="PATTERN", help="A regular expression for the patient, video or camera in each image's name."),
]


class NoFlagTwice(TyperCommand):
    """The parser would keep the last of a repeated flag, and score something other than what was asked."""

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
    group: Group = None,
    json: o.Json = False,
) -> None:
    """Choose images to label: where an adapter and the base disagree, or else a varied set to train on."""
    outputs.claim(context, [out])
    images = reading.data(data)
    opened = network.open(model, images)
    domains = o.load_adapters(opened, adapter)
    result = acclimate.label(opened, images, out, domains, count=count, labels=labels, group=group, **run.keywords())
    display.show(result, json, display.label)


def compare(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    adapter: Annotated[list[Path], Option(metavar="ADAPTER", help="Repeatable.")],
    reading: o.LabelledReading,
    network: o.ModelNetwork,
    run: o.Run,
    require: Annotated[
        str | None, Option(metavar="helped|no-harm", help="Exit with 3 unless this is shown of every adapter.")
    ] = None,
    margin: Annotated[float, Option(min=0, help="The loss that no-harm allows; 0.01 is one point.")] = 0.0,
    minimum: Annotated[
        list[str] | None,
        Option("--min", metavar="METRIC=VALUE", help="Exit with 3 unless this is shown: mean_iou=0.7. Repeatable."),
    ] = None,
    max_class_loss: Annotated[
        float | None, Option(metavar="X", help="Exit with 3 unless each class is shown to lose at most this.")
    ] = None,
    group: Group = None,
    random: Annotated[bool, Option("--random", help="You drew the labelled images at random yourself.")] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page for the approver.")] = None,
    json: o.Json = False,
) -> None:
    """Measure each adapter's gain over the base, with an interval, from a few labels."""
    from acclimate.evaluation.comparison import Requirement, check_requirement

    check_requirement(require, margin)
    floors = _floors(minimum or [])
    if margin and require != "no-harm":
        raise InputError("--margin goes with --require no-harm.")
    outputs.claim(context, [report])
    images = reading.data(data)
    opened = network.open(model, images)
    domains = o.load_adapters(opened, [*adapter, *map(Path, context.args)])
    result = acclimate.compare(
        opened,
        images,
        domains,
        minimum=floors,
        max_class_loss=max_class_loss,
        group=group,
        random=random,
        report=report,
        **run.keywords(),
    )
    gated = require is not None or floors or max_class_loss is not None
    met = result.meets(cast(Requirement | None, require), margin) if gated else None
    display.show({**asdict(result), "require": require, "met": met}, json, display.compare)
    if met is False:
        raise typer.Exit(NOT_SHOWN)


def _floors(pairs: list[str]) -> dict[str, float]:
    floors: dict[str, float] = {}
    for pair in pairs:
        name, _, value = (part.strip() for part in pair.partition("="))
        if name in floors:
            raise InputError(f"--min names {name} twice.")
        try:
            floors[name] = float(value)
        except ValueError:
            raise InputError(f"Cannot read --min {pair}. Give a metric and a number, such as accuracy=0.9.") from None
    return floors
