"""The report of the unsupervised solvers."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from acclimate.studies import claims
from acclimate.studies.analysis import TaskResults
from acclimate.studies.figures import COLOURS, panels
from acclimate.studies.records import SOURCE_ONLY, Manifest, Record
from acclimate.studies.report import Picture, Report, Section, Table, failed_runs
from acclimate.studies.trials import CURVE_IMAGES

# The first row is from each method's own paper, with its own network; the rest are from Schneider et al. 2018.
PUBLISHED = {
    "svhn to mnist": {"dann": 73.85, "rman": 81.0, "associative": 97.6, "vada": 94.5, "dirt-t": 99.4},
    "svhn to noisy svhn": {"associative": 69.0, "coral": 66.0, "self-ensembling": 84.4, "vada": 80.0},
    "synth to noisy synth": {"associative": 90.1, "coral": 87.1, "self-ensembling": 98.9, "vada": 98.8},
    "synth to svhn": {"associative": 88.1, "coral": 78.8, "self-ensembling": 89.7, "vada": 85.3},
}
FORMS = {"joint": "all weights", "frozen": "adapter only"}
HELPS = "Every solver improves on the source alone."
CONSISTENCY = "Under noise, self-ensembling and VADA beat associative adaptation and Deep CORAL."


def describe(manifest: Manifest, records: Sequence[Record]) -> Report:
    tasks = [TaskResults(grid, records) for grid in manifest.grids]
    tasks = [task for task in tasks if task.records]
    standard = not manifest.config.domains
    sections = [_section(number, task, standard) for number, task in enumerate(tasks, start=1)]
    departures = [
        "Every solver starts from one source, trained beforehand with seed 0. The paper trains each from scratch.",
        "The domains pass through the network separately and keep their own statistics; the paper shares one set.",
        "Weights and schedules are those of the manual's page on methods, which lists each solver's departures.",
        "Published figures come from other networks and far longer runs. Only confirmed ones are shown.",
    ]
    if standard and "rendered" in manifest.domains:
        departures.append("SYNTH was not available. The set named rendered takes its place, with no published figures.")
    judged = [_helps(tasks), _consistency([task for task in tasks if standard and "noisy" in task.grid.name])]
    return Report("Adaptation without target labels", judged, sections, departures)


def _helps(tasks: Sequence[TaskResults]) -> claims.Claim:
    gains = {
        f"{method} ({task.grid.name})": task.find(method, "joint").accuracy - task.find(SOURCE_ONLY).accuracy
        for task in tasks
        for method in task.methods
        if task.find(method, "joint")
    }
    failed = ", ".join(name for name, gain in gains.items() if gain <= 0) or "none"
    evidence = f"Runs of all weights that end at or below the source alone: {failed}."
    return claims.judge(HELPS, [gain > 0 for gain in gains.values()], evidence)


def _consistency(tasks: Sequence[TaskResults]) -> claims.Claim:
    leads = {}
    for task in tasks:
        scores = np.array([task.find(m, "joint").accuracy for m in ("self-ensembling", "vada", "associative", "coral")])
        if np.isfinite(scores).all():
            leads[task.grid.name] = scores[:2].min() - scores[2:].max()
    figures = "; ".join(f"{name}: {lead:+.1f}" for name, lead in leads.items()) or "no noisy task ran all four"
    evidence = f"The worse of self-ensembling and VADA minus the better of the other two, in points: {figures}."
    return claims.judge(CONSISTENCY, [lead > 0 for lead in leads.values()], evidence)


def _section(number: int, task: TaskResults, standard: bool) -> Section:
    published = PUBLISHED.get(task.grid.name, {}) if standard else {}
    rows = []
    for method in task.methods:
        runs = [task.find(method, backbone) for backbone in FORMS]
        times = [f"{np.mean([r.seconds for r in rs]):.0f}" if rs and rs[0].seconds else "–" for rs in runs]
        scores = [own.text for own in runs]
        rows.append([method, *scores, str(published.get(method, "–")), str(max(map(len, runs))), " / ".join(times)])
    headings = ["Method", "All weights (joint)", "Adapter only (frozen)", "Published", "Seeds", "Seconds"]
    pictures = []
    if any(record.curve for record in task.records):
        caption = (
            f"Accuracy on up to {CURVE_IMAGES} test images with batch statistics, and each run's total loss. "
            "The dashed line, like the table, is for the whole test set with stored statistics."
        )
        pictures.append(Picture(f"curves-{number}", caption, partial(_curves, task)))
    if any(record.points for record in task.records):
        caption = "t-SNE of test features, seed 0. Grey is the source; the target is coloured by its true class."
        pictures.append(Picture(f"features-{number}", caption, partial(_features, task)))
    text = f"The source is {task.grid.source}. No label of {task.grid.domains[-1]} reaches a run."
    return Section(
        task.grid.name, text, pictures, [Table("Accuracy on the target.", headings, rows), *failed_runs([task])]
    )


def _curves(task: TaskResults) -> Figure:
    forms = {form: title for form, title in FORMS.items() if any(r.curve and r.backbone == form for r in task.records)}
    figure, axes = panels(2, len(forms), 10 / len(forms), 2.9)
    methods = [method for method in task.methods if any(r.curve for r in task.records if r.method == method)]
    for (top, bottom), (backbone, title) in zip(axes.T, forms.items(), strict=True):
        top.axhline(task.find(SOURCE_ONLY).accuracy, color="grey", ls="--", lw=1)
        for method, colour in zip(methods, COLOURS, strict=False):
            for record in task.find(method, backbone):
                steps = [entry["step"] for entry in record.curve]
                top.plot(steps, [100 * entry["accuracy"] for entry in record.curve], ".-", color=colour, lw=1)
                losses = [sum(value for name, value in entry.items() if "/" in name) for entry in record.curve]
                bottom.plot(steps, losses, ".-", color=colour, lw=1)
        top.set(title=title, ylabel="accuracy (%)")
        bottom.set(xlabel="step", ylabel="loss")
    for axis in axes[0, 1:]:
        axis.sharey(axes[0, 0])
    lines = [axes[0, 0].plot([], [], color=c, label=m)[0] for m, c in zip(methods, COLOURS, strict=False)]
    lines += axes[0, 0].plot([], [], "--", color="grey", lw=1, label=SOURCE_ONLY)
    figure.legend(handles=lines, loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def _features(task: TaskResults) -> Figure:
    shown = [record for record in task.records if record.points]
    figure, axes = panels((len(shown) + 3) // 4, 4, 2.5, 2.2)
    for axis in axes.flat:
        axis.set_axis_off()
    for axis, record in zip(axes.flat, shown, strict=False):
        x, y, label, side = np.array(record.points).T
        axis.scatter(x[side == 0], y[side == 0], s=9, color="#cccccc", linewidths=0)
        axis.scatter(x[side == 1], y[side == 1], s=4, c=label[side == 1] % 10, cmap="tab10", vmin=0, vmax=9)
        name = "before" if record.method == SOURCE_ONLY else f"{record.method}, {record.backbone}"
        axis.set_title(f"{name}: {100 * record.accuracy:.1f}", size=9)
    return figure
