"""The report of residual parameter transfer."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from acclimate.studies import claims
from acclimate.studies.analysis import Runs, TaskResults, paired_lead
from acclimate.studies.figures import COLOURS, panels
from acclimate.studies.records import SOURCE_ONLY, SUPERVISED, Manifest, Record
from acclimate.studies.report import Picture, Report, Section, Table, failed_runs

UNPRUNED = "unpruned"
PAPER = "Rozantsev, Salzmann and Fua (2018), “Residual Parameter Transfer for Deep Domain Adaptation”"
# Source only, shared weights, transfer. The second row is known to us only from a summary of the paper.
PUBLISHED = {"svhnet": ("–", "81.0 ± 0.77", "84.6 ± 1.26"), "lenet": ("60.1", "80.7 ± 1.58", "84.7 ± 0.17")}
LEAD = "Transfer's lead (95 % interval)"
MARKERS = {"norm": "o", "residual": "s", "transfer": "^-", "filter": "D"}
BETTER = "Transferring parameters beats sharing them."
SMALLER = "The ranks shrink at little cost."


def describe(manifest: Manifest, records: Sequence[Record]) -> Report:
    tasks = [TaskResults(grid, records) for grid in manifest.grids]
    tasks = [task for task in tasks if len(task.methods) > 1]
    pairs = [task for task in tasks if task.grid.net]
    sizes = [task for task in tasks if not task.grid.net]
    sections = [_pairs(pairs)] if pairs else []
    if sizes:
        sections.append(_sizes(sizes, manifest.config.net))
    departures = [
        "The paper's rates, batch size, length, initialisation and pruning threshold are unknown; these are ours.",
        "The shared weights are constants inside the transform's core, and the row weight of the penalty is √C.",
        "Each proximal step acts on the residual's singular directions, and its threshold follows the strongest one.",
        "The discriminator is 256 wide, and steps together with the network. RMAN fuses scaled features with "
        "probabilities, 1,024 wide. On lenet, DANN's discriminator sees the logits, not the hidden features.",
        "Each net's source is trained once, with seed 0.",
    ]
    return Report("Residual parameter transfer", _claims(pairs), sections, departures, PAPER)


def _runs(task: TaskResults) -> tuple[Runs, Runs, Runs]:
    """Return the runs with shared weights, with transfer, and with unpruned transfer."""
    find = partial(task.find, task.methods[-1], "joint")
    return find(), find("transfer"), find("transfer", UNPRUNED)


def _rank_sum(runs: Runs) -> float:
    return float(np.mean([sum(map(sum, record.ranks.values())) for record in runs]))


def _claims(tasks: Sequence[TaskResults]) -> list[claims.Claim]:
    if not tasks:
        return [claims.judge(claim, [], "This needs the task svhnet or lenet.") for claim in (BETTER, SMALLER)]
    leads, kept, costs = {}, {}, {}
    for task in tasks:
        name = task.grid.name
        shared, pruned, unpruned = _runs(task)
        leads[name] = pruned.accuracy - shared.accuracy
        costs[name] = unpruned.accuracy - pruned.accuracy
        kept[name] = _rank_sum(pruned) / max(1, _rank_sum(unpruned))
    gains = "; ".join(f"{name}: {lead:+.1f}" for name, lead in leads.items())
    shrunk = "; ".join(f"{name}: {kept[name]:.0%} and {costs[name]:+.1f}" for name in kept)
    return [
        claims.judge(
            BETTER,
            [lead > claims.MARGIN for lead in leads.values()],
            f"Transfer's lead over shared weights, in points: {gains}. Rule: more than a point on each net.",
        ),
        claims.judge(
            SMALLER,
            [kept[name] <= 0.5 and costs[name] <= claims.MARGIN for name in kept],
            f"The share of the ranks that pruning keeps, and the points of accuracy that it costs: {shrunk}. "
            "Rule: at most half, for at most a point.",
        ),
    ]


def _lead(task: TaskResults) -> str:
    shared, transfer = ({r.seed: 100 * r.accuracy for r in runs} for runs in _runs(task)[:2])
    seeds = shared.keys() & transfer.keys()
    return paired_lead([transfer[seed] for seed in seeds], [shared[seed] for seed in seeds])


def _pairs(tasks: Sequence[TaskResults]) -> Section:
    rows = []
    for task in tasks:
        scores = [runs.text for runs in (task.find(SOURCE_ONLY), *_runs(task))]
        rows.append([f"{task.grid.name} with {task.methods[-1]}", *scores, _lead(task)])
        rows.append(["published", *PUBLISHED[task.grid.name], "–", "–"])
    headings = ["Net and loss", "Source only", "Shared weights", "Transfer", "Transfer, unpruned", LEAD]
    return Section(
        "SVHN to MNIST without target labels",
        "Both streams train together, and the target's weights are a function of the source's.",
        [Picture("ranks", "Each layer's ranks, as in the supplement's Fig. 1.", partial(_ranks, tasks))],
        [Table("As in the supplement's Table 2.", headings, rows), *failed_runs(tasks)],
    )


def _ranks(tasks: Sequence[TaskResults]) -> Figure:
    figure, [axes] = panels(1, len(tasks), 5, 3.2)
    for axis, task in zip(axes, tasks, strict=True):
        after, before = ([r.ranks for r in runs if r.ranks] for runs in _runs(task)[1:])
        layers = list(before[0]) if after and before else []
        for side, name in enumerate(("rows, l", "columns, r")):
            x = np.arange(len(layers)) + 0.4 * side - 0.2
            label = "before" if side else ""  # once in the legend
            axis.bar(x, [before[0][layer][side] for layer in layers], 0.36, color="#e4e4e4", label=label)
            means = [np.mean([ranks[layer][side] for ranks in after]) for layer in layers]
            axis.bar_label(axis.bar(x, means, 0.36, color=COLOURS[side], label=f"after: {name}"), fmt="%.0f")
        axis.set_xticks(range(len(layers)), layers)
        axis.set(title=task.grid.name, ylabel="rank, mean over seeds")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _values(runs: Runs) -> float:
    """Return the adapter's size in values. Its file also grows with the number of labels, whose hashes it holds."""
    return float(np.mean([record.parameters for record in runs]))


def _sizes(tasks: Sequence[TaskResults], net: str) -> Section:
    keys = list(dict.fromkeys((r.kind, r.variant) for r in tasks[0].records if r.method != SOURCE_ONLY))
    adapters = [{key: task.find(SUPERVISED, "frozen", *key) for key in keys} for task in tasks]

    def draw() -> Figure:
        figure, [axes] = panels(1, len(tasks), 5, 3.5)
        for axis, task, own in zip(axes, tasks, adapters, strict=True):
            for kind, colour in zip(dict.fromkeys(kind for kind, _ in keys), COLOURS, strict=False):
                points = {key[1]: (_values(runs), runs.accuracy) for key, runs in own.items() if key[0] == kind}
                axis.plot(*zip(*points.values(), strict=True), MARKERS[kind], color=colour, label=kind)
                # The kinds' points lie close together, so their names go to opposite sides.
                offset, side = ((-2, 6), "right") if kind == "residual" else ((4, -10), "left")
                for variant, point in points.items():
                    axis.annotate(variant, point, offset, textcoords="offset points", ha=side, size=8, color=colour)
            title = f"{task.grid.domains[-1]} (unadapted: {task.find(SOURCE_ONLY).text})"
            axis.set(title=title, xscale="log", xlabel="values in the adapter", ylabel="accuracy (%)")
            axis.xaxis.set_major_formatter("{x:,.0f}")  # the default needs mathtext, which is off
            axis.xaxis.set_minor_formatter("")
            axis.margins(0.15)
        axes[0].legend(frameon=False)
        return figure

    headings = ["Adapter"]
    rows = [["none"], *([" ".join(key).strip()] for key in keys)]
    for task, own in zip(tasks, adapters, strict=True):
        headings += [task.grid.domains[-1], "Values"]
        rows[0] += [task.find(SOURCE_ONLY).text, "–"]
        for row, runs in zip(rows[1:], own.values(), strict=True):
            row += [runs.text, f"{_values(runs):,.0f}"]
    return Section(
        "Accuracy against size",
        f"Each adapter is fitted with labels, over one frozen {net} from SVHN.",
        [Picture("sizes", "Accuracy against the number of values in the adapter.", draw)],
        [Table("Accuracy and size.", headings, rows)],
    )
