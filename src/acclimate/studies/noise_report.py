"""The report of the noise grids."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acclimate.studies import claims
from acclimate.studies.analysis import ABOVE, Results, coefficient, matrices
from acclimate.studies.figures import COLOURS, heat_map, panels, scatter
from acclimate.studies.records import Manifest, Record
from acclimate.studies.report import Picture, Report, Section, Table, angle_section, matrix_departures

# Adapted to and tested at level 9.
PAPER_LEVEL_9 = {
    "gaussian from low": 77,
    "gaussian from high": 85,
    "salt-pepper from low": 62,
    "salt-pepper from high": 96,
}
# Read from plots of an earlier run in the authors' repository: (source, adapter) to accuracy at each level.
AUTHORS_GAUSSIAN = {
    ("low", "level 1"): (96, 96, 95, 91, 87, 76, 66, 56, 48),
    ("low", "matching"): (96, 96, 96, 95, 93, 90, 86, 81, 76),
    ("low", "level 9"): (93, 93, 92, 92, 91, 89, 85, 81, 76),
    ("high", "level 1"): (96, 96, 95, 95, 94, 92, 89, 85, 81),
    ("high", "level 9"): (94, 94, 94, 94, 93, 92, 90, 88, 85),
}


def describe(manifest: Manifest, records: Sequence[Record]) -> Report:
    grids, digits = matrices(manifest, records)
    low, high = grids[0::2], grids[1::2]
    standard = not manifest.config.domains

    strongest = {n: r.find(n, n).accuracy for r in low for n in r.grid.domains[-1:]}
    judged = [
        claims.harder(strongest, digits),
        claims.predictive(low, ABOVE),
        claims.richer(list(zip(high, low, strict=True))),
    ]
    sections = [
        Section(
            "From low noise to high",
            "The backbone is trained at the lowest level. Above the diagonal, an adapter meets more noise than it "
            "was made for. Levels are σ for Gaussian noise, and the corrupted fraction for salt and pepper.",
            [Picture("low-to-high", "Accuracy and angles, as in Fig. 3.", partial(_headline, low))],
            [_level_9(grids, standard), _spearman(grids)],
        ),
        Section(
            "All four grids",
            "Stored statistics are what a deployed adapter uses. Batch statistics come from each test batch of 128, "
            "as in the authors' code, so only those cells off the diagonal are comparable with the paper's.",
            [
                Picture(f"grids-{family}", f"{title}, as in Fig. {number}.", partial(_grids, pair))
                for family, title, number, pair in (
                    ("gaussian", "Gaussian noise", "S1", grids[:2]),
                    ("salt-pepper", "Salt and pepper", "S2", grids[2:]),
                )
            ],
        ),
        angle_section(grids, "These follow Fig. S3 to S6. The paper finds a relation above the diagonal only.", _level),
    ]
    if standard:
        text = (
            "The authors' curves are read from plots of an earlier run in their repository. All use batch statistics."
        )
        picture = Picture("beside-paper", "Gaussian noise: this run and the authors'.", partial(_curves, *grids[:2]))
        sections.insert(2, Section("Beside the authors' run", text, [picture]))
    departures = ["Test noise is drawn once for each level; the authors' code draws it afresh for every test."]
    return Report("Adaptation to noise", judged, sections, departures + matrix_departures(manifest.config))


def _level(name: str) -> str:
    return name.partition(":")[2].lstrip("0")


def _accuracy_map(axes: Axes, results: Results, statistics: str) -> None:
    levels = [_level(name) for name in results.grid.domains]
    labels = (f"{results.grid.name}, {statistics} statistics", "adapted at", "tested at")
    heat_map(axes, results.accuracies(statistics), levels, levels, labels, limits=(20, 100))


def _headline(grids: Sequence[Results]) -> Figure:
    figure, axes = panels(len(grids), 3, 3.7, 3.3)
    for row, results in zip(axes, grids, strict=True):
        _accuracy_map(row[0], results, "stored")
        scatter(row[1], results, "scale", ABOVE)
        scatter(row[2], results, "offset", ABOVE)
    return figure


def _grids(pair: Sequence[Results]) -> Figure:
    figure, axes = panels(2, 2, 4.6, 3.7)
    for row, statistics in zip(axes, ("stored", "batch"), strict=True):
        for axis, results in zip(row, pair, strict=True):
            _accuracy_map(axis, results, statistics)
    return figure


def _curves(low: Results, high: Results) -> Figure:
    figure, [axes] = panels(1, 2, 4.8, 3.6)
    sigmas = [float(_level(name)) for name in low.grid.domains]
    for axis, source, results in zip(axes, ("low", "high"), (low, high), strict=True):
        matrix = results.accuracies("batch")
        ours = {"level 1": matrix[0], "matching": matrix.diagonal(), "level 9": matrix[-1]}
        for (adapter, values), colour in zip(ours.items(), COLOURS, strict=False):
            axis.plot(sigmas, values, "o-", ms=3, color=colour, label=f"{adapter} adapter")
            if theirs := AUTHORS_GAUSSIAN.get((source, adapter)):
                axis.plot(sigmas, theirs, "--", lw=1, color=colour)
        axis.plot([], [], "--", lw=1, color="grey", label="the authors' run")
        axis.set(title=f"Trained on {source} noise", xlabel="σ at test time", ylabel="accuracy (%)")
        axis.legend(frameon=False)
    axes[1].sharey(axes[0])
    return figure


def _spearman(grids: Sequence[Results]) -> Table:
    ways = {
        "Accuracy": ("stored", False),
        "With batch statistics": ("batch", False),
        "Less the matching adapter's": ("stored", True),
    }

    def cell(results: Results, statistics: str, relative: bool) -> str:
        found = [results.correlation(part, ABOVE, statistics, relative) for part in ("scale", "offset")]
        return ", ".join(coefficient(correlation.spearman) for correlation in found)

    caption = (
        "Spearman's coefficient with the scale and the offset angle, above the diagonal. More noise lowers accuracy "
        "under any adapter, which no angle can show; the last column takes that out."
    )
    rows = [[results.grid.name, *(cell(results, *way) for way in ways.values())] for results in grids]
    return Table(caption, ["Grid", *ways], rows)


def _level_9(grids: Sequence[Results], beside_paper: bool) -> Table:
    rows = []
    for results in grids:
        first, last = results.grid.domains[0], results.grid.domains[-1]
        paper = [str(PAPER_LEVEL_9[results.grid.name])] if beside_paper else []
        rows.append([results.grid.name, results.find(first, last).text, results.find(last, last).text, *paper])
    caption = "Tested at level 9, with stored statistics."
    headings = ["Grid", "Level 1 adapter", "Level 9 adapter"]
    if beside_paper:
        caption += " The paper's 96 equals its score on clean images, and none of its saved outputs confirms it."
        headings.append("Paper, level 9 adapter")
    return Table(caption, headings, rows)
