"""One function a command."""

import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import acclimate
from acclimate.cli import display, processes
from acclimate.cli import options as o
from acclimate.support.errors import InputError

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


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the files and picture.")] = Path("acclimate-demo"),
    json: o.Json = False,
    steps: o.Steps = None,
    seed: o.Seed = None,
    device: o.Device = None,
    precision: o.Precision = None,
) -> None:
    """Train on rendered digits, then adapt to handwriting and to noise. Needs no data."""
    result = acclimate.run_demo(out, **o.given(steps=steps, seed=seed, device=device, precision=precision))
    display.show(result, json, display.demo)


@app.command()
def train(
    context: typer.Context,
    data: o.DataSpec,
    out: Annotated[Path, Option(metavar="MODEL", help="The safetensors file to write.")],
    net: Annotated[
        str,
        Option(
            help="digit, digit-WIDTH, digit-printed, lenet, svhnet; or to fine-tune: timm:NAME, "
            "torchvision:NAME, hf:REPO, package.module:factory or a MODEL."
        ),
    ] = "digit-32",
    head_only: Annotated[bool, Option("--head-only", help="Train only the last layer.")] = False,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="ADAPTER=DATA",
            help="Also train this adapter on labelled DATA in the same run. Repeatable.",
        ),
    ] = None,
    labels: o.Labels = None,
    noise: o.NoiseSpec = None,
    limit: o.Limit = None,
    skip_unreadable: o.Skip = False,
    weights: o.Weights = None,
    classes: o.Classes = None,
    preprocessing: o.PreprocessingFile = None,
    task: o.TaskName = None,
    inputs: o.InputKind = None,
    features: o.Features = None,
    json: o.Json = False,
    steps: o.Steps = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = 1,
    precision: o.Precision = None,
    config: o.Config = None,
    resume: o.Resume = False,
) -> None:
    """Train a network on labelled images."""
    start = time.perf_counter()
    o.check_output(out, data, net, weights, labels)
    targets = _targets(target or [], [out, data, net])
    processes.launch(devices)
    checkpoint = context.with_resource(processes.training(out, resume))
    settings = o.settings(config, steps=steps, batch_size=batch_size, seed=seed, device=device, precision=precision)
    from acclimate.model.opening import names_model

    images = acclimate.Data(data, noise=noise, limit=limit, labels=labels, skip_unreadable=skip_unreadable)
    trained = weights or classes or preprocessing or features or names_model(net)
    model = acclimate.train(
        images,
        o.open_model(context, net, images) if trained else net,
        targets={
            path.stem: acclimate.Data(source, limit=limit, skip_unreadable=skip_unreadable)
            for path, source in targets.items()
        },
        head_only=head_only,
        checkpoint=checkpoint,
        **({} if trained else o.given(task=task, inputs=inputs)),
        **settings,
    )
    if not processes.leads():
        return
    model.save(out)
    for path in targets:
        model.save_adapter(path.stem, path)
    about = acclimate.inspect(out)
    result = {
        "model": str(out),
        **{name: about[name] for name in ("net", "classes", "parameters", "bytes")},
        "images": about["training"]["images"],
        "steps": about["training"]["settings"]["steps"],
        "held_out": about["training"].get("held_out"),
        "adapters": [str(path) for path in targets],
        "seconds": time.perf_counter() - start,
    }
    display.show(result, json, display.train)


def _targets(pairs: list[str], others: list[Path | str]) -> dict[Path, str]:
    targets: dict[Path, str] = {}
    for pair in pairs:
        file, _, data = pair.partition("=")
        if not file or not data:
            raise InputError(f"--target {pair}: write ADAPTER=DATA, such as usps.safetensors=usps:train.")
        if Path(file).stem in (path.stem for path in targets):
            raise InputError(f"Two targets are named '{Path(file).stem}'; give them different file names.")
        o.check_output(Path(file), data, *others)
        targets[Path(file)] = data
    return targets


@app.command()
def adapt(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    out: Annotated[Path, Option(metavar="ADAPTER", help="The safetensors file to write; its stem names the domain.")],
    unlabelled: Annotated[bool, Option("--unlabelled", "--unlabeled", help="Never read DATA's labels.")] = False,
    method: Annotated[
        str | None,
        Option(
            help="With labels: supervised. Without: auto (default), adabn, tent, infomax, shot, consistency, infer. "
            "With --source: dann, dann-logits, rman, coral, associative, self-ensembling, vada or dirt-t."
        ),
    ] = None,
    kind: Annotated[str, Option(help="The kind of adapter: norm, transfer or residual.")] = "norm",
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="The most that a transfer adapter may take: 200KB.")
    ] = None,
    source: Annotated[str | None, Option(metavar="DATA", help="Labelled images of the model's own domain.")] = None,
    backbone: Annotated[
        str, Option(help="The shared weights stay frozen, train on source data alone, or joint on every loss.")
    ] = "frozen",
    out_model: Annotated[Path | None, Option(metavar="MODEL", help="Where to save a backbone that trains.")] = None,
    bank: Annotated[
        list[Path] | None, Option("--from", metavar="ADAPTER", help="For infer to mix. Repeatable.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page on what changed.")] = None,
    labels: o.Labels = None,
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
    steps: o.Steps = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = 1,
    precision: o.Precision = None,
    config: o.Config = None,
    resume: o.Resume = False,
) -> None:
    """Fit an adapter for a new domain."""
    read = [model, data, source, weights, labels, *(bank or [])]
    o.check_output(out, *read)
    if (backbone in ("source", "joint")) != (out_model is not None):
        raise InputError("--out-model is needed with --backbone source or joint, and only then.")
    if out_model:
        o.check_output(out_model, out, *read)
    if report:
        o.check_output(report, out, out_model, *read)
    processes.launch(devices)
    checkpoint = context.with_resource(processes.training(out, resume))
    from acclimate.api.adapting import adapter_for

    settings = o.settings(
        config, "adapter", steps=steps, batch_size=batch_size, seed=seed, device=device, precision=precision
    )
    adapter = adapter_for(kind, settings.pop("adapter", {}) | o.given(budget=budget), method, backbone)
    images = acclimate.Data(data, noise=noise, limit=limit, labels=labels, skip_unreadable=skip_unreadable)
    opened = o.open_model(context, model, images)
    adaptation = acclimate.adapt(
        opened,
        images,
        out.stem,
        method=method,
        unlabelled=unlabelled,
        kind=adapter,
        bank=[opened.load_adapter(path) for path in bank or []],
        report=report,
        source=source and acclimate.Data(source, skip_unreadable=skip_unreadable),
        checkpoint=checkpoint,
        **o.given(backbone=backbone),
        **settings,
    )
    if not processes.leads():
        return
    if out_model:
        opened.save(out_model)
    opened.save_adapter(out.stem, out)
    result = {"adapter": str(out), "bytes": out.stat().st_size, **asdict(adaptation)}
    del result["history"]
    result["model"] = out_model and str(out_model)
    display.show(result, json, display.adapt)


@app.command("eval")
def evaluate(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    adapter: Annotated[Path | None, Option(metavar="ADAPTER", help="Default: the model alone.")] = None,
    statistics: Annotated[str, Option(help="stored, or batch for each shuffled batch's own.")] = "stored",
    labels: o.Labels = None,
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
    images = acclimate.Data(data, noise=noise, limit=limit, labels=labels, skip_unreadable=skip_unreadable)
    opened = o.open_model(context, model, images)
    domain = opened.load_adapter(adapter) if adapter else opened.domains[0]
    flags = o.given(statistics=statistics, batch_size=batch_size, seed=seed, device=device, precision=precision)
    score = acclimate.evaluate(opened, images, domain, **flags)
    display.show(
        {**asdict(score), "task": opened.task.name, "domain": domain, "statistics": statistics}, json, display.evaluate
    )


@app.command()
def predict(
    context: typer.Context,
    model: o.ModelFile,
    data: o.DataSpec,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Gets item, domain, label and confidence.")],
    adapter: Annotated[list[Path] | None, Option(metavar="ADAPTER", help="Repeatable.")] = None,
    domain: Annotated[
        str | None,
        Option(metavar="NAME", help="An adapter's file stem, source, or auto. Default: the one adapter."),
    ] = None,
    online: Annotated[str | None, Option(metavar="tent|eata|sar", help="Adapt to the images as they come.")] = None,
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
    """Write predictions for images into a CSV file."""
    o.check_output(out, model, data, *adapter or [])
    images = acclimate.Data(data, noise=noise, limit=limit, skip_unreadable=skip_unreadable)
    opened = o.open_model(context, model, images)
    names = [opened.load_adapter(path) for path in adapter or []]
    if domain is None and len(names) > 1:
        raise InputError(f"Several adapters are loaded; choose with --domain: auto, {', '.join(opened.domains)}.")
    domain = opened.domains[-1] if domain is None else domain
    flags = o.given(online=online, batch_size=batch_size, seed=seed, device=device, precision=precision)
    predictions = acclimate.predict(opened, images, domain, **flags)
    predictions.save(out)
    result = {"predictions": str(out), "images": len(predictions.items), "domain": domain}
    display.show(result | {"domains": Counter(predictions.domains)}, json, display.predict)


@app.command()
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
    o.check_output(out, model, weights, *adapter or [])
    opened = o.open_model(context, model)
    result = acclimate.export(opened, out, [opened.load_adapter(path) for path in adapter or []])
    display.show(result, json, display.export)


@app.command()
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


@app.command()
def study(
    name: Annotated[str, Argument(metavar="digits|noise|unsupervised|transfer", help="Which study to run.")],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the records, figures and report.")],
    profile: Annotated[str, Option(help="quick (a smoke test), cpu, or paper (needs a GPU).")] = "cpu",
    seeds: Annotated[int, Option(min=1, help="Repeat with this many seeds.")] = 1,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Your own domains, net or steps.")] = None,
    json: o.Json = False,
    seed: o.Seed = None,
    device: o.Device = None,
    devices: o.Devices = 1,
    precision: o.Precision = None,
    resume: Annotated[bool, Option("--resume", hidden=True)] = False,  # a study always resumes
) -> None:
    """Reproduce a study and write its report. Run it again to continue after an interruption."""
    processes.launch(devices)
    flags = o.given(seed=seed, device=device, precision=precision)
    result = acclimate.study(name, out, profile=profile, seeds=seeds, config=config, **flags)
    if processes.leads():
        display.show(result, json, display.study)
