"""The drawings that the reports share."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acclimate.studies.analysis import ABOVE, BELOW, Results, coefficient

STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # users' names may hold dollar signs
    "pdf.fonttype": 42,
}
# Okabe and Ito: safe for colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """A figure with rows × columns axes, each about `width` × `height` inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def heat_map(
    axes: Axes,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    labels: tuple[str, str, str],
    limits: tuple[float, float] = (0, 100),
    digits: int = 0,
    colours: str = "viridis",
) -> None:
    """Draw a heat map with each cell's value. `labels` are the title, the y-axis label and the x-axis label."""
    image = axes.imshow(values, vmin=limits[0], vmax=limits[1], cmap=colours, aspect="auto")
    size = 10 if len(columns) <= 5 else 7.5
    for (i, j), value in np.ndenumerate(values):
        red, green, blue, _ = image.cmap(image.norm(value))
        dark = not np.isnan(value) and 0.299 * red + 0.587 * green + 0.114 * blue < 0.55
        text = "–" if np.isnan(value) else f"{value:.{digits}f}"
        colour = "white" if dark else "black"
        axes.text(j, i, text, ha="center", va="center", size=size, color=colour, in_layout=False)
    crowded = len(columns) * max(map(len, columns)) > 32
    rotation, alignment = (45, "right") if crowded else (0, "center")
    axes.set_xticks(range(len(columns)), columns, rotation=rotation, ha=alignment)
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
    axes.set(title=labels[0], ylabel=labels[1], xlabel=labels[2])


def scatter(axes: Axes, results: Results, part: str, cells: str) -> None:
    found = results.correlation(part, cells)
    colour = COLOURS[cells == BELOW]
    axes.scatter(found.angles, found.accuracies, s=16, color=colour, alpha=0.8, linewidths=0)
    if not np.isnan(found.pearson):
        ends = np.array([found.angles.min(), found.angles.max()])
        axes.plot(ends, np.polyval(np.polyfit(found.angles, found.accuracies, 1), ends), color=colour, lw=1)
    title = f"{cells}\nPearson {coefficient(found.pearson)}, Spearman {coefficient(found.spearman)}"
    axes.set_title(title, size=9)
    axes.set(xlabel=f"{part} angle (°)", ylabel="accuracy (%)")


def angle_figure(results: Results, short: Callable[[str], str] = str) -> Figure:
    """A column for each part: its angles, then angle against accuracy in each triangle."""
    names = [short(name) for name in results.grid.domains]
    figure, axes = panels(3, len(results.parts), max(2.9, 0.33 * len(names)), 2.7)
    for column, part in zip(axes.T, results.parts, strict=True):
        angles = results.angles(part)
        limits = (0, max(1.0, float(np.nanmax(angles))))
        heat_map(column[0], angles, names, names, (f"{part} angle (°)", "", ""), limits, colours="magma_r")
        scatter(column[1], results, part, ABOVE)
        scatter(column[2], results, part, BELOW)
    return figure
