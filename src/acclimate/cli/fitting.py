"""The commands that make models and adapters."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import acclimate
from acclimate.cli import options as o
from acclimate.cli import outputs, processes
from acclimate.cli.display import Result
from acclimate.cli.next_commands import NextCommands
from acclimate.support.errors import InputError


def train(
    context: typer.Context,
    data: o.DataSpec,
    out: Annotated[Path, Option(metavar="MODEL", help="The safetensors file to write.")],
    reading: o.LabelledReading,
    network: o.Network,
    run: o.TrainingRun,
    net: Annotated[
        str,
        Option(
            help="digit, digit-WIDTH, digit-printed, lenet, svhnet, unet; or to fine-tune: timm:NAME, "
            "torchvision:NAME, hf:REPO, package.module:factory or a MODEL."
        ),
    ] = "digit-32",
    head_only: Annotated[bool, Option("--head-only", help="Train only the last layer.")] = False,
    enrich: Annotated[bool, Option("--enrich", help="Augment the images with simulated cameras.")] = False,
    target: Annotated[
        list[str] | None,
        Option(metavar="ADAPTER=DATA", help="Also train this adapter on labelled DATA in the same run. Repeatable."),
    ] = None,
) -> Result | None:
    """Train a network on labelled images."""
    start = time.perf_counter()
    targets = _targets(target or [])
    processes.launch(run.devices)
    outputs.claim(context, model=out, adapters=list(targets))
    checkpoint = context.with_resource(outputs.checkpoint_of(out, run.resume))
    settings = run.settings()
    from acclimate.model.opening import names_model

    images = reading.data(data)
    base: str | acclimate.Adaptable = net
    if names_model(net) or replace(network, task=None, inputs=None, size=None) != o.Network():
        base = network.open(net, images)
    else:
        settings |= o.given(task=network.task, inputs=network.inputs, size=network.size)
    target_reading = replace(reading, noise=None, labels=None, masks=None)  # these describe DATA alone
    target_data = {path.stem: target_reading.data(source) for path, source in targets.items()}
    model = acclimate.train(
        images, base, targets=target_data, head_only=head_only, enrich=enrich, checkpoint=checkpoint, **settings
    )
    if not processes.leads():
        return None
    model.save(out)
    for path in targets:
        model.save_adapter(path.stem, path)
    about = acclimate.inspect(out)
    return {
        "model": str(out),
        **{name: about[name] for name in ("net", "classes", "parameters", "bytes")},
        "images": about["training"]["images"],
        "steps": about["training"]["settings"]["steps"],
        "held_out": about["training"].get("held_out"),
        "adapters": [str(path) for path in targets],
        "seconds": time.perf_counter() - start,
    }


def _targets(pairs: list[str]) -> dict[Path, str]:
    targets: dict[Path, str] = {}
    for pair in pairs:
        file, _, data = pair.partition("=")
        if not file or not data:
            raise InputError(f"--target {pair}: write ADAPTER=DATA, such as usps.safetensors=usps:train.")
        if Path(file).stem in (path.stem for path in targets):
            raise InputError(f"Two targets are named '{Path(file).stem}'; give them different file names.")
        targets[Path(file)] = data
    return targets


def profile(
    context: typer.Context,
    inputs: o.LabelledInputs,
    out: Annotated[Path, Option(metavar="MODEL", help="The model file to write. It may be MODEL itself.")],
    run: o.Run,
) -> Result:
    """Store a summary of the network's training images in the model, which lets `adapt` try more."""
    # Adding to a model in place loses nothing of it.
    outputs.claim(context, model=out, may_replace="model")
    model, images = inputs.open()
    result = acclimate.profile(model, images, **run.keywords())
    model.save(out)
    return {"model": str(out), "bytes": out.stat().st_size, **result}


def adapt(
    context: typer.Context,
    inputs: o.LabelledInputs,
    out: Annotated[Path, Option(metavar="ADAPTER", help="The safetensors file to write; its stem names the domain.")],
    run: o.TrainingRun,
    gate: o.Gate,
    unlabelled: Annotated[bool, Option("--unlabelled", "--unlabeled", help="Never read DATA's labels.")] = False,
    method: Annotated[
        str | None,
        Option(
            help="Default: auto. Needs labels: supervised. Need none: adabn, tent, infomax, shot, consistency, match, "
            "infer. With --source: rehearse, dann, dann-logits, rman, coral, associative, self-ensembling, vada "
            "or dirt-t."
        ),
    ] = None,
    effort: Annotated[
        str, Option(metavar="quick|full", help="With quick, the method auto takes no gradient steps.")
    ] = "full",
    mix: Annotated[
        str,
        Option(
            metavar="unknown|source",
            help="Give `source` if the site has all of the source's classes, in similar shares.",
        ),
    ] = "unknown",
    teacher: Annotated[
        str | None,
        Option(metavar="NET", help="A stronger network or model file, whose pseudo-labels train the adapter."),
    ] = None,
    start: Annotated[
        Path | None, Option(metavar="ADAPTER", help="Start from this adapter, which may belong to an earlier base.")
    ] = None,
    sites: Annotated[
        bool, Option("--sites", help="Adapt to each subfolder of DATA. --out is then a folder too.")
    ] = False,
    kind: Annotated[
        str | None, Option(help="norm, transfer, residual or filter. Default: norm, with a filter for grainy images.")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="The size limit of a transfer adapter, such as 200KB.")
    ] = None,
    source: Annotated[
        str | None, Option(metavar="DATA", help="Labelled images that the network was trained on.")
    ] = None,
    backbone: Annotated[
        str, Option(help="frozen keeps the shared weights. source and joint train them, and need --out-model.")
    ] = "frozen",
    out_model: Annotated[
        Path | None, Option(metavar="MODEL", help="The model file to write, if the backbone trains.")
    ] = None,
    bank: Annotated[
        list[Path] | None,
        Option("--from", metavar="ADAPTER", help="With --method infer: an adapter to blend. Repeatable."),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write an HTML report on what changed.")] = None,
) -> Result | None:
    """Fit an adapter to a new site's images, with or without labels."""
    if (backbone in ("source", "joint")) != (out_model is not None):
        raise InputError("--out-model is needed with --backbone source or joint, and only then.")
    processes.launch(run.devices)
    checkpoint = None
    if not sites:
        outputs.claim(context, report, model=out_model, adapters=[out])
        checkpoint = context.with_resource(outputs.checkpoint_of(out, run.resume))
    from acclimate.api.adapting import adapter_for
    from acclimate.backbones import hubs

    settings = run.settings("adapter")
    adapter_options = settings.pop("adapter", {}) | o.given(budget=budget)
    adapter = adapter_for(kind, adapter_options, method, backbone)
    network = inputs.network
    if teacher and network.prompt:  # it is the teacher's, and MODEL's too only if that is a CLIP or SigLIP
        settings["prompt"] = network.prompt
        if not (network.classes and not network.weights and hubs.reads_text(inputs.model)):
            inputs.network = replace(network, prompt=None)
    model, images = inputs.open()
    source_reading = replace(inputs.reading, noise=None, limit=None, labels=None, masks=None, mask_values=None)
    options: dict[str, Any] = {
        "unlabelled": unlabelled,
        "kind": adapter if kind or adapter_options else None,
        "bank": o.load_adapters(model, bank),
        "source": source and source_reading.data(source),
        **o.given(
            method=method, report=report, backbone=backbone, effort=effort, mix=mix, start=start, teacher=teacher
        ),
        **gate.keywords(),
        **settings,
    }
    if sites:
        rows = acclimate.adapt_sites(model, images, out, **options)
        return {"table": str(out / "verdicts.csv"), "sites": rows} if processes.leads() else None
    adaptation = acclimate.adapt(model, images, out.stem, checkpoint=checkpoint, **options)
    if not processes.leads():
        return None
    if out_model:
        model.save(out_model)
    model.save_adapter(out.stem, out)
    result = {"adapter": str(out), "bytes": out.stat().st_size, **asdict(adaptation)}
    del result["history"]
    result["model"] = out_model and str(out_model)
    result["next"] = NextCommands(model, inputs, gate, run.seed).after_adapting(adaptation, out)
    return result
