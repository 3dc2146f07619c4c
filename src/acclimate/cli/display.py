"""Each command's result, for people. The same mapping is what --json prints."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from acclimate.evaluation.words import before_and_after, change, figure, gain_in_words, metric, teacher_in_words, title
from acclimate.reports.advice import notes_on
from acclimate.reports.readings import reading_in_words
from acclimate.support.errors import listing, printable

Result = Mapping[str, Any]
Lines = Iterator[str | Table]
MOST_CLASSES = 15  # in a comparison, worst first
DRIFT_CAUSES = {
    "frozen": "Frozen camera (repeated images)",
    "appearance": "Appearance (light, colour, sharpness)",
    "content": "Content (the network's features)",
    "class-mix": "Class mix (predicted shares)",
}


def show(result: Result, as_json: bool, lines: Callable[[Result], Lines]) -> None:
    if as_json:
        print(json.dumps(result))
        return
    # Markup is off because file and class names may hold square brackets.
    console = Console(markup=False, highlight=False, emoji=False)
    for line in lines(result):
        console.print(printable(line) if isinstance(line, str) else line, soft_wrap=isinstance(line, str))


def demo(r: Result) -> Lines:
    yield f"Trained {r['net']} on printed digits ({_size(r['bytes'])}). Its accuracy is {_percent(r['accuracy'])}."
    yield f"At each new site, `label` chose {r['labels']} images, and `adapt` trained and measured with their labels."
    rows = [
        (site["domain"], site["verdict"], _percent(site["before"]), _percent(site["after"]), _size(site["bytes"]))
        for site in r["domains"]
    ]
    yield _table(["New site", "Verdict", "Accuracy before", "Accuracy after", "Adapter"], rows)
    yield f"The accuracies are on separate test images. See {r['picture']}; its folder also has the model and adapters."


def check(r: Result) -> Lines:
    yield _table(["Reading", "Value", "How acclimate knows"], map(reading_in_words, r["readings"]), "left")
    if r["images"]:
        yield f"There are {r['images']:,} images, of which {r['labelled']:,} have labels."
    for name, value in list(r["metrics"].items())[:1]:
        yield f"{title(name)} on a sample of the labelled images: {figure(name, value)}"
    yield from (f"Problem: {problem}" for problem in r["problems"])
    yield from r["untested"]
    if not r["problems"]:
        yield "The other tests found no problem." if r["untested"] else "No problem was found."


def train(r: Result) -> Lines:
    net = r["net"] or "your network"
    yield f"Trained {net} on {r['images']:,} images for {r['steps']:,} steps in {r['seconds']:.0f} s."
    if held := r["held_out"]:
        name, value = next(iter(held["metrics"].items()))
        yield f"{title(name)} on {held['images']:,} held-out images: {figure(name, value)}"
    yield f"Saved {r['model']} ({len(r['classes'])} classes, {r['parameters']:,} parameters, {_size(r['bytes'])})."
    yield from (f"Saved {path}." for path in r["adapters"])


def adapt(r: Result) -> Lines:
    return _sites(r) if "sites" in r else _adaptation(r)


def _adaptation(r: Result) -> Lines:
    yield f"Fitted the adapter '{r['domain']}' to {r['images']:,} images in {r['seconds']:.0f} s with {r['method']}."
    if r["chosen"]:
        yield f"The best candidate was: {r['chosen']}."
    if camera := r["rehearsal"]:
        yield f"{camera['summary']} A simulated camera reproduces {_percent(camera['explained'], 0)} of the difference."
    if r["teacher"]:
        yield teacher_in_words(r["teacher"])
    if r["weights"]:
        yield f"Mixed from: {listing(f'{name} {_percent(w, 0)}' for name, w in r['weights'].items())}."
    for name, value in list(r["after"]["metrics"].items())[: 0 if r["comparison"] else 1]:
        scope = "held-out images" if r["held_out"] else "labelled images, cross-validated"
        scores = before_and_after(name, r["before"]["metrics"][name], value)
        yield f"{title(name)} on {r['checked']:,} {scope}: {scores}."
    evidence = r["evidence"]
    if r["comparison"]:
        yield from _measured(r["comparison"])
    elif evidence and evidence["interval"]:
        gain = gain_in_words(evidence["gain"], evidence["interval"], evidence["unit"])
        yield f"Verdict: {r['verdict']}. The adapter {gain}."
    elif evidence:
        changed = f"The adapter changes {_percent(evidence['changed'])} of the predictions"
        unknown = ". Without labels, it is unknown whether they improve" if r["verdict"] == "unsure" else ""
        yield f"Verdict: {r['verdict']}. {changed}{unknown}."
    elif r["interval"]:
        name = next(iter(r["after"]["metrics"]))
        yield f"95 % interval after adapting: {' to '.join(figure(name, end) for end in r['interval'])}."
    if r["ranks"]:
        yield _table(
            ["Layer", "Ranks"], [(k, "{} × {}".format(*v) if v[0] else "shared") for k, v in r["ranks"].items()]
        )
    yield from (f"Note: {warning}" for warning in r["warnings"])
    yield f"Saved {r['adapter']} ({r['parameters']:,} parameters, {_size(r['bytes'])})."
    if r["model"]:
        yield f"Saved {r['model']}. The adapter belongs to this new model."
    if r["comparison"]:
        yield from _decision(r["comparison"] | {"next": r["next"]})
    elif r["next"]:
        yield (
            "To measure the gain, label some images and compare:"
            if r["verdict"] == "unsure"
            else "To adapt with a few labels:"
        )
        yield from (f"  {command}" for command in r["next"])


def _measured(r: Result) -> Lines:
    (adapter,) = r["adapters"]
    for name, value in list(adapter["scores"]["metrics"].items())[:1] if adapter["at_site"] else ():
        scores = before_and_after(name, adapter["base"]["metrics"][name], value)
        yield f"{title(name)} on {adapter['scores']['images']:,} labelled images that were not trained on: {scores}."
    yield f"Verdict: {adapter['verdict']}. The gain below is an estimate for all {r['images']:,} images."


def evaluate(r: Result) -> Lines:
    (first, value), *others = r["metrics"].items()
    heading = f"{title(first)} against predictions" if r["sample"] == "predicted" else title(first)
    adapter = "without an adapter" if r["domain"] == "source" else f"with the adapter '{r['domain']}'"
    yield f"{heading}: {figure(first, value, 2)} on {r['images']:,} images, {adapter}."
    if r["interval"]:
        yield f"95 % interval: {' to '.join(figure(first, end) for end in r['interval'])}."
    if r["sample"] == "predicted":
        yield "Note: the labels are acclimate's own predictions, so this figure only shows agreement with them."
    elif r["sample"] == "confirmed":
        yield "Note: only the confirmed labels were scored, and they may not represent the site."
    elif r["sample"] != "random":
        yield f"Note: `label` chose these images ({r['sample']}), so they may not represent the site. Run `compare`."
    yield from (f"{title(name)}: {figure(name, value, 2)}" for name, value in others)
    if r["per_class"]:
        rows = [(name, figure(first, value)) for name, value in r["per_class"].items()]
        yield _table([metric(first).each, title(first).removeprefix("Mean ")], rows)


def profile(r: Result) -> Lines:
    yield f"Profiled {r['images']:,} images in {r['groups']} {'classes' if r['by_class'] else 'clusters'}."
    yield f"Saved {r['model']} ({_size(r['bytes'])}). The weights are unchanged, so existing adapters still fit."


def label(r: Result) -> Lines:
    command = "adapt" if r["sample"] == "two-part" else "compare"
    if not r["chosen"]:
        yield f"The adapter changes no prediction among the {r['images']:,} images, except any that it was trained on."
        yield "So no file was written. For labels to train on, run `label` without --adapter."
        return
    if r["sample"] == "two-part":
        parts = f"{r['chosen'] - r['measuring']:,} varied ones to train on, and {r['measuring']:,} random ones"
        yield f"Chose {r['chosen']:,} of {r['images']:,} images: {parts} to measure with."
    elif r["typed"] and r["sample"] == "disagreements":
        yield f"The adapter changes the prediction for {r['disagreements']:,} of {r['images']:,} images."
        yield (
            "Chose all of those." if r["chosen"] == r["disagreements"] else f"Chose {r['chosen']:,} of those at random."
        )
    else:
        yield f"Chose {r['chosen']:,} of {r['images']:,} images to label."
    if r["answered"]:
        yield f"{r['answered']:,} of them have an answer already."
    if not r["typed"]:
        yield f"Label the images in {r['file']} in your labelling tool, in order. Then give its export to `{command}`."
    elif r["file"].lower().endswith(".html"):
        yield f"Open {r['file']} in a browser, label the images, and save the CSV. Give it to `{command}` as --labels."
    else:
        yield f"Fill in the column 'label' of {r['file']}, in order. Then give the file to `{command}` as --labels."


def compare(r: Result) -> Lines:
    rows = []
    for a in r["adapters"]:
        interval = " to ".join(change(end, r["unit"]) for end in a["interval"])
        labelled = f"{a['labelled']:,} of {a['disagreements']:,}"
        if a["skipped"]:
            labelled += f", {a['skipped']:,} skipped"
        rows.append([a["domain"], change(a["gain"], r["unit"]), interval, labelled, a["verdict"]])
    gain = "Gain (points)" if r["unit"] == "points" else r["unit"].capitalize()
    yield _table([f"Site ({r['images']:,} images)", gain, "95 % interval", "Labelled disagreements", "Verdict"], rows)
    if r["units"] < r["images"]:
        yield f"Related images, such as near-identical frames, form {r['units']:,} groups. This widens the interval."
    scored = [a for a in r["adapters"] if a["scores"]]
    # Adapters that learnt from some of the labels are scored on the rest, and so is the base beside them.
    for _, alike in groupby(scored, lambda a: a["base"]):
        yield _scores(list(alike), r["sample"], r["against"])
    yield from _decision(r)


def _decision(r: Result) -> Lines:
    for a in r["adapters"]:
        said = r["recommendation"] if len(r["adapters"]) == 1 else ""
        yield from (f"Note on '{a['domain']}': {note}" for note in notes_on(a) if note not in said)
    yield r["recommendation"]
    if r["met"] is not None:
        required = [f"--require {r['require']}"] if r["require"] else []
        if r["adapters"][0]["floors"]:
            required.append("the floors")
        yield _gate(" and ".join(required), r["met"])
    if r["next"]:
        yield "To label more images and measure again:"
        yield from (f"  {command}" for command in r["next"])


def _gate(required: str, met: bool) -> str:
    return f"Gate ({required}): {'passed' if met else 'not passed, so the exit status is 3'}."


def _scores(adapters: list[Result], sample: str, against: str) -> Table:
    base = adapters[0]["base"]
    sides = [base, *(a["scores"] for a in adapters)]
    first = next(iter(base["metrics"]))
    rows = [[title(key), *(figure(key, side["metrics"][key]) for side in sides)] for key in base["metrics"]]
    if base["calibration"]:
        rows.append(["Calibration error", *(_percent(side["calibration_error"]) for side in sides)])
    tables = [a["per_class"] for a in adapters]
    classes = [name for name in tables[0] if all(name in table for table in tables)]
    sign = metric(first).sign
    classes.sort(key=lambda name: min(sign * (table[name]["after"] - table[name]["before"]) for table in tables))
    shown = classes[: MOST_CLASSES if adapters[0]["at_site"] else 0]  # otherwise they would pass for the site's
    if shown:
        part = f", {len(shown)} of {len(classes):,}" if len(shown) < len(classes) else ""
        rows.append([f"By {metric(first).each.lower()}, worst change first{part}:"])
    for name in shown:
        values = [tables[0][name]["before"], *(table[name]["after"] for table in tables)]
        rows.append([f"  {name}", *(figure(first, value) for value in values)])
    kind = {"random": "labelled images", "disagreements": "labelled disagreements only"}.get(
        sample, "chosen images only"
    )
    names = ["Base" if against == "the base" else against, *(a["domain"] for a in adapters)]
    return _table([f"On {base['images']:,} {kind}", *names], rows)


def predict(r: Result) -> Lines:
    yield f"Wrote {r['images']:,} predictions for the domain '{r['domain']}' to {r['predictions']}."
    if r["domain"] == "auto":
        yield _table(["Routed to", "Images"], [(name, f"{count:,}") for name, count in r["domains"].items()])


def export(r: Result) -> Lines:
    names = [f"{index} = {name}" if len(r["domains"]) > 1 else name for index, name in enumerate(r["domains"])]
    yield f"Saved {r['file']} ({_size(r['bytes'])}) for: {listing(names)}."
    if r["difference"] is None:
        yield "Not checked: the detector finds no box in the test images. Compare a few of your photos yourself."
    else:
        yield f"Checked the export: its outputs are within {r['difference']:.1e} of the model's."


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


def _sites(r: Result) -> Lines:
    def score(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    rows = []
    for s in r["sites"]:
        words = [s[name] or "" for name in ("site", "status", "verdict", "method")]
        met = {True: "passed", False: "not passed", None: ""}[s.get("met")]
        rows.append([*words, score(s["before"]), score(s["after"]), met])
    width = 7 if any(row[6] for row in rows) else 6 if any(row[5] for row in rows) else 4
    headings = ["Site", "Status", "Verdict", "Method", "Before", "After", "Gate"]
    yield _table(headings[:width], [row[:width] for row in rows])
    yield from (f"'{site['site']}' failed: {site['note']}" for site in r["sites"] if site["status"] == "failed")
    yield f"Saved the adapters in {Path(r['table']).parent}. Each site's notes are in {r['table']}."


def serve(r: Result) -> Lines:
    yield f"Serving {listing(r['domains'])} at {r['url']}."


def drift(r: Result) -> Lines:
    yield _table(
        [f"On {r['images']:,} images, against '{r['domain']}'", "Score (over 1 is drift)"],
        [(DRIFT_CAUSES[cause], f"{score:.2f}") for cause, score in r["scores"].items()],
    )
    yield r["advice"]
    if r["require"]:
        yield _gate(f"--require {r['require']}", r["met"])


def cache(r: Result) -> Lines:
    yield _table([r["folder"], "Size"], [(part, _size(count)) for part, count in r["parts"].items()])
    yield (
        f"It holds {_size(r['bytes'])}, and its limit is {_size(r['limit'])}."
        + f" Freed {_size(r['freed'])}." * bool(r["freed"])
    )


def study(r: Result) -> Lines:
    yield from (f"{claim['verdict'].capitalize()}: {claim['claim']}" for claim in r["claims"])
    yield f"{r['records']:,} records are in {r['results']}. Open {r['report']}."


def _facts(file: Result) -> dict[str, str]:
    facts = {"parameters": f"{file['parameters']:,}"}
    if file["format"] == "checkpoint":
        return facts | {"step": f"{file['step']:,} of {file['settings']['steps']:,}"}
    net = file["net"] or "custom"
    if file["format"] == "model":
        facts |= {"net": net, "fingerprint": file["digest"][:12], "classes": listing(file["classes"])}
        facts |= {key: file[key] for key in ("task", "inputs", "features") if file[key]}
        if profiled := file["profile"]:
            facts["profile"] = f"{profiled['images']:,} images in {profiled['groups']} classes or clusters"
        facts["input"] = "×".join(map(str, file["input_shape"]))
        if scaling := file["preprocessing"]:
            facts["input"] += f", 0 to 1, then mean {listing(scaling['mean'])} and std {listing(scaling['std'])}"
    else:
        facts |= {"kind": file["kind"], "base": f"{net} {file['base'][:12]}"}
    if folded := (training := file["training"]).get("folded"):
        facts["folded from"] = listing(
            f"{k} {v[:12]}" for k, v in ({"base": folded["base"]} | folded["adapters"]).items()
        )
    elif training:
        facts["trained"] = (
            f"{training.get('method', 'with labels')}, {training['images']:,} images, "
            f"{training['settings']['steps']:,} steps, seed {training['settings']['seed']}"
        )
    if training.get("verdict"):
        facts["verdict"] = training["verdict"]
    return facts


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], justify: JustifyMethod = "right") -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for position, heading in enumerate(headings):
        table.add_column(printable(heading), justify=justify if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _percent(value: float, digits: int = 1) -> str:
    return f"{100 * value:.{digits}f} %"


def _size(count: int) -> str:
    power = min(3, max(1, (count.bit_length() - 1) // 10))
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB"
