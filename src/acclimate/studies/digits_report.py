"""The report of the transfer matrix."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from acclimate.studies import claims
from acclimate.studies.analysis import BOTH, Results, matrices
from acclimate.studies.figures import COLOURS, heat_map, panels
from acclimate.studies.records import FINE_TUNE, LAST_LAYER, SUPERVISED, Manifest, Record
from acclimate.studies.report import Picture, Report, Section, Table, angle_section, matrix_departures

PAPER_DOMAINS = ("MNIST", "USPS", "SYNTH", "SVHN")
PAPER_FIG_2 = np.array(
    [[99.7, 97.2, 94.0, 81.4], [98.8, 99.9, 93.9, 81.7], [98.2, 96.3, 99.7, 93.1], [98.1, 96.1, 97.9, 95.8]]
)
METHODS = {LAST_LAYER: "last layer", SUPERVISED: "adapter", FINE_TUNE: "all weights"}
PLAIN = ("mnist", "usps")
COMPARABLE = "An adapter comes close to fine-tuning all weights."
CLOSE = 2.0  # points


def describe(manifest: Manifest, records: Sequence[Record]) -> Report:
    grids, noise = matrices(manifest, records)
    standard = not manifest.config.domains
    pairs = [(r, name) for r in grids for name in r.grid.targets]

    from_svhn = {name: r.find(name, name).accuracy for r, name in pairs if r.grid.source == "svhn"}
    plain = [r for r in grids if r.grid.source in PLAIN]
    ranked = [(rich, other) for rich in grids if rich not in plain for other in plain] if standard else []
    judged = [claims.harder(noise, from_svhn), claims.predictive(grids, BOTH), claims.richer(ranked)]

    sections = [
        Section(
            "Transfer matrix",
            "The backbone is trained on the row's domain. The adapter is fitted to the column's, and tested on it.",
            [Picture("transfer-matrix", "Adapted accuracy, as in Fig. 2.", partial(_transfer, grids, standard))],
            [_matrix_table(grids, standard)],
        ),
        Section(
            "Every cell",
            "Each panel is one backbone. Off the diagonal, an adapter is tested on a domain that it was not made for; "
            "the source's own row is the network without adaptation.",
            [Picture("all-cells", "All cells, as in Fig. S7.", partial(_all_cells, grids))],
        ),
    ]
    if manifest.config.compare:
        judged.append(_comparable(pairs))
        sections.append(_comparison(pairs))
    sections.append(angle_section(grids, "The triangles follow the order in which the domains are listed."))

    departures = ["Test images are normalised by stored statistics; the authors' code used each test batch's own."]
    if standard:
        departures.append(
            "USPS is tested on its test split; the paper's USPS column is accuracy on the training split."
        )
    if standard and "rendered" in manifest.domains:
        departures.append(
            "SYNTH was not available. The set named rendered takes its place, and is not comparable with it."
        )
    title = "Adaptation between digit sets" if standard else "Adaptation between your domains"
    return Report(title, judged, sections, departures + matrix_departures(manifest.config))


def _transfer(grids: Sequence[Results], beside_paper: bool) -> Figure:
    ours = np.array([r.accuracies().diagonal() for r in grids])
    columns = grids[0].grid.domains
    figure, axes = panels(1, 2 if beside_paper else 1, max(4.4, 0.8 * len(columns)), max(3.4, 0.5 * len(grids)))
    limits = (min(80.0, float(ours.min())), 100.0)
    meaning = ("trained on", "adapted to and tested on")
    heat_map(axes[0, 0], ours, [r.grid.source for r in grids], columns, ("This run", *meaning), limits, 1)
    if beside_paper:
        heat_map(axes[0, 1], PAPER_FIG_2, PAPER_DOMAINS, PAPER_DOMAINS, ("Schneider et al. 2018", *meaning), limits, 1)
    return figure


def _matrix_table(grids: Sequence[Results], beside_paper: bool) -> Table:
    def cell(results: Results, name: str) -> str:
        ours = results.find(name, name).text
        row, column = results.grid.source.upper(), name.upper()
        if beside_paper and row in PAPER_DOMAINS and column in PAPER_DOMAINS:
            return f"{ours} ({PAPER_FIG_2[PAPER_DOMAINS.index(row), PAPER_DOMAINS.index(column)]})"
        return ours

    names = grids[0].grid.domains
    rows = [[r.grid.source, *(cell(r, name) for name in names)] for r in grids]
    caption = "The paper's figures are in brackets." if beside_paper else "Adapted accuracy."
    return Table(caption, ["Trained on", *names], rows)


def _all_cells(grids: Sequence[Results]) -> Figure:
    names = grids[0].grid.domains
    across = min(4, len(grids))
    figure, axes = panels(math.ceil(len(grids) / across), across, max(3.4, 0.6 * len(names)), max(3, 0.5 * len(names)))
    for axis, r in zip(axes.flat, grids, strict=False):
        labels = (f"Trained on {r.grid.source}", "adapted to", "tested on")
        heat_map(axis, r.accuracies(), names, names, labels, digits=1)
    for axis in axes.flat[len(grids) :]:
        axis.remove()
    return figure


def _comparable(pairs: Sequence[tuple[Results, str]]) -> claims.Claim:
    gaps = [r.find(name, name, FINE_TUNE).accuracy - r.find(name, name).accuracy for r, name in pairs]
    leads = [r.find(name, name).accuracy - r.find(name, name, LAST_LAYER).accuracy for r, name in pairs]
    return claims.judge(
        COMPARABLE,
        [gap <= CLOSE for gap in gaps],
        f"It does in {sum(gap <= CLOSE for gap in gaps)} of {len(gaps)} pairs, and is at worst {max(gaps):.1f} points "
        f"behind. It beats the last layer alone in {sum(lead > 0 for lead in leads)}. "
        f"Rule: at most {CLOSE:.0f} points behind in every pair.",
    )


def _comparison(pairs: Sequence[tuple[Results, str]]) -> Section:
    first, target = pairs[0]
    sizes = {m: f"{title} ({first.find(target, target, m)[0].parameters:,} values)" for m, title in METHODS.items()}
    titles = [f"{r.grid.source} → {name}" for r, name in pairs]

    def draw() -> Figure:
        figure, [[axes]] = panels(1, 1, 8.5, 1.2 + 0.3 * len(pairs))
        rows = range(len(pairs))
        unadapted = [r.find(r.grid.source, name).accuracy for r, name in pairs]
        axes.plot(unadapted, rows, "x", color="grey", label="unadapted")
        for (method, label), marker, colour in zip(sizes.items(), "so|", (1, 0, 2), strict=True):
            values = [r.find(name, name, method).accuracy for r, name in pairs]
            axes.plot(values, rows, marker, color=COLOURS[colour], label=label, ms=12 if marker == "|" else 6, mew=2)
        axes.set_yticks(rows, titles)
        axes.set(xlabel="accuracy (%)", ylim=(len(pairs) - 0.5, -0.5))
        axes.grid(axis="y", color="#e8e8e8")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return figure

    rows = [
        [title, r.find(r.grid.source, name).text, *(r.find(name, name, method).text for method in METHODS)]
        for title, (r, name) in zip(titles, pairs, strict=True)
    ]
    return Section(
        "Adapter against fine-tuning",
        "The last layer and the whole network are fine-tuned from the same backbone, on the same labelled images, "
        "for as many steps as the adapter. The counts are the numbers that each new domain has to store.",
        [Picture("fine-tuning", "Three ways to adapt.", draw)],
        [Table("Accuracy on the target.", ["Source → target", "unadapted", *sizes.values()], rows)],
    )
