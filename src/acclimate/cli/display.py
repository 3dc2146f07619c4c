"""Each command's result, for people. The same mapping is what --json prints."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from acclimate.reports.words import figure, title
from acclimate.support.errors import listing

Result = Mapping[str, Any]
Lines = Iterator[str | Table]
SHOWN = ("confidence", "commonest")


def show(result: Result, as_json: bool, lines: Callable[[Result], Lines]) -> None:
    if as_json:
        print(json.dumps(result))
        return
    # Markup is off because file and class names may hold square brackets.
    console = Console(markup=False, highlight=False, emoji=False)
    for line in lines(result):
        console.print(line, soft_wrap=isinstance(line, str))


def demo(r: Result) -> Lines:
    yield f"Trained {r['net']} on rendered digits: {_percent(r['accuracy'])} on unseen ones, {_size(r['bytes'])}."
    rows = [(d["domain"], _percent(d["before"]), _percent(d["after"]), _size(d["bytes"])) for d in r["domains"]]
    yield _table(["New domain", "Before", "After", "Adapter"], rows)
    yield f"Accuracies are on test images. See {r['picture']}; the model and adapters lie beside it."


def train(r: Result) -> Lines:
    net = r["net"] or "your network"
    yield f"Trained {net} on {r['images']:,} images for {r['steps']:,} steps in {r['seconds']:.0f} s."
    if held := r["held_out"]:
        name, value = next(iter(held["metrics"].items()))
        yield f"{title(name)} on {held['images']:,} held-out images: {figure(name, value)}"
    yield f"Saved {r['model']} ({len(r['classes'])} classes, {r['parameters']:,} values, {_size(r['bytes'])})."
    yield from (f"Saved {path}." for path in r["adapters"])


def adapt(r: Result) -> Lines:
    yield f"Adapted to '{r['domain']}' ({r['method']}, {r['images']:,} images, {r['seconds']:.0f} s)."
    before, after = ({**r[when]["metrics"], **{key: r[when][key] for key in SHOWN}} for when in ("before", "after"))
    rows = [
        (title(key), figure(key, before[key]), figure(key, after[key])) for key in before if before[key] is not None
    ]
    if evidence := r["evidence"]:
        rows.append(("Steady under a small warp", *map(_percent, evidence["steadiness"])))  # type: ignore[arg-type]
    yield _table([f"On {r['checked']:,} {'held-out' if r['held_out'] else 'training'} images", "Before", "After"], rows)
    if r["chosen"]:
        marks = {name: " (chosen)" * (name == r["chosen"]) for name in r["candidates"]}
        yield _table(["Candidate", "Verdict"], [(name + marks[name], v) for name, v in r["candidates"].items()])
    if r["weights"]:
        yield f"Mixed from: {listing(f'{name} {_percent(w, 0)}' for name, w in r['weights'].items())}."
    if evidence:
        yield f"Verdict: {r['verdict']}. {_percent(evidence['changed'])} of the predictions changed."
    if evidence and evidence["interval"]:
        gain, low, high = (f"{100 * value:+.1f}" for value in (evidence["gain"], *evidence["interval"]))
        yield f"On {evidence['labels']} labelled images: {gain} points (95 % interval: {low} to {high})."
    if r["ranks"]:
        yield _table(
            ["Layer", "Ranks"], [(k, "{} × {}".format(*v) if v[0] else "shared") for k, v in r["ranks"].items()]
        )
    yield from (f"Note: {warning}" for warning in r["warnings"])
    yield f"Saved {r['adapter']} ({r['parameters']:,} values, {_size(r['bytes'])})."
    if r["model"]:
        yield f"Saved {r['model']}. The adapter belongs to this new model."


def evaluate(r: Result) -> Lines:
    (first, value), *others = r["metrics"].items()
    yield f"{title(first)}: {figure(first, value, 2)} on {r['images']:,} images, domain '{r['domain']}'."
    yield from (f"{title(name)}: {figure(name, value, 2)}" for name, value in others)
    if r["per_class"]:
        rows = [(name, figure(first, value)) for name, value in r["per_class"].items()]
        yield _table(["Output" if r["task"] == "regression" else "Class", title(first).removeprefix("Mean ")], rows)


def predict(r: Result) -> Lines:
    yield f"Wrote {r['images']:,} predictions for the domain '{r['domain']}' to {r['predictions']}."
    if r["domain"] == "auto":
        yield _table(["Routed to", "Images"], [(name, f"{count:,}") for name, count in r["domains"].items()])


def export(r: Result) -> Lines:
    names = [f"{index} = {name}" if len(r["domains"]) > 1 else name for index, name in enumerate(r["domains"])]
    yield f"Saved {r['file']} ({_size(r['bytes'])}) for: {listing(names)}."
    yield f"Checked: its logits are within {r['difference']:.1e} of the model's."


def inspect(r: Result) -> Lines:
    for file in r["files"]:
        yield f"{file['file']}: {file['format']}, format {file['version']}, {_size(file['bytes'])}"
        yield from (f"  {name:<14}{value}" for name, value in _facts(file).items())
    names = [Path(file["file"]).stem for file in r["files"]]
    for part, matrix in r.get("angles", {}).items():
        cells = [["-" if angle is None else f"{angle:.1f}°" for angle in row] for row in matrix]
        yield _table([f"Angle: {part}", *names], [[name, *row] for name, row in zip(names, cells, strict=True)])
    if "note" in r:
        yield r["note"]


def study(r: Result) -> Lines:
    yield from (f"{claim['verdict'].capitalize()}: {claim['claim']}" for claim in r["claims"])
    yield f"{r['records']:,} records are in {r['results']}. Open {r['report']}."


def _facts(file: Result) -> dict[str, str]:
    facts = {"values": f"{file['parameters']:,}"}
    if file["format"] == "checkpoint":
        return facts | {"step": f"{file['step']:,} of {file['settings']['steps']:,}"}
    net = file["net"] or "custom"
    if file["format"] == "model":
        facts |= {"net": net, "fingerprint": file["digest"][:12], "classes": listing(file["classes"])}
        facts |= {key: file[key] for key in ("task", "inputs", "features") if file[key]}
        facts["input"] = "×".join(map(str, file["input_shape"]))
        if scaling := file["preprocessing"]:
            facts["input"] += f", 0 to 1, then mean {listing(scaling['mean'])} and std {listing(scaling['std'])}"
    else:
        facts |= {"kind": file["kind"], "base": f"{net} {file['base'][:12]}"}
    if training := file["training"]:
        facts["trained"] = (
            f"{training.get('method', 'with labels')}, {training['images']:,} images, "
            f"{training['settings']['steps']:,} steps, seed {training['settings']['seed']}"
        )
    if training.get("verdict"):
        facts["verdict"] = training["verdict"]
    return facts


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for position, heading in enumerate(headings):
        table.add_column(heading, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _percent(value: float, digits: int = 1) -> str:
    return f"{100 * value:.{digits}f} %"


def _size(count: int) -> str:
    return f"{count / 1024:.1f} KiB" if count < 2**20 else f"{count / 2**20:.1f} MiB"
