"""One self-contained HTML page, and its figures as PNG and PDF."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from acclimate.reports.pages import templates_in
from acclimate.studies import figures
from acclimate.studies.analysis import ABOVE, BELOW, Results, TaskResults, coefficient
from acclimate.studies.claims import Claim
from acclimate.studies.config import Config
from acclimate.studies.jobs import duration
from acclimate.studies.records import Manifest
from acclimate.support.files import atomic, write_text


class Picture(NamedTuple):
    name: str  # of its files
    caption: str
    draw: Callable[[], Figure]


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Report:
    title: str
    claims: list[Claim]
    sections: list[Section]
    departures: list[str] = field(default_factory=list)
    paper: str = (
        "Schneider, Ecker, Macke and Bethge (2018), “Multi-Task Generalization and Adaptation between Noisy Digit "
        "Datasets: An Empirical Study”"
    )


def matrix_departures(config: Config) -> list[str]:
    """Return the departures from the paper that the digit and the noise study share."""
    notes = ["Scales start at 1; the authors' version of PyTorch probably drew them at random, which widens angles."]
    if config.net != "digit":
        notes.append(f"The network is {config.net}; the paper's is digit, 128 wide, with dropout 0.5.")
    if config.joint:
        notes.append("Within a step, targets see the shared weights before that step's update, not after it.")
    else:
        notes.append(
            "The backbone is trained first, with label smoothing and weight decay, and each adapter afterwards, "
            "from the source's, without dropout. Rates rise and fall, a twentieth of the training images (at most "
            "1,000) is held out, and statistics are estimated again at the end. The paper trains all of them "
            "together from scratch, at a constant rate, for far longer."
        )
    return notes


def angle_section(grids: Sequence[Results], text: str, short: Callable[[str], str] = str) -> Section:
    grids = [results for results in grids if results.parts]
    pictures = [
        Picture(f"angles-{number}", f"Angles: {r.grid.name}.", partial(figures.angle_figure, r, short))
        for number, r in enumerate(grids, start=1)
    ]
    rows = []
    for results in grids:
        for part in results.parts:
            found = [results.correlation(part, cells) for cells in (ABOVE, BELOW)]
            rows.append([results.grid.name, part, *(coefficient(v) for c in found for v in (c.pearson, c.spearman))])
    headings = ["Grid", "Part", "Pearson above", "Spearman above", "Pearson below", "Spearman below"]
    table = Table("Correlation of angle with accuracy in each triangle, with stored statistics.", headings, rows)
    lead = "An angle compares one kind of vector, joined across all layers, between two adapters. "
    return Section("Parameter angles", lead + text, pictures, [table])


def failed_runs(tasks: Sequence[TaskResults]) -> list[Table]:
    rows = [
        [f"{r.grid}: {r.method}, {r.backbone}, {r.kind}", str(r.seed), warning]
        for task in tasks
        for r in task.records
        for warning in r.warnings
    ]
    return [Table("Runs that collapsed or diverged.", ["Run", "Seed", "What happened"], rows)] if rows else []


def write_report(out: Path, manifest: Manifest, records: Sequence[Any], report: Report) -> None:
    pictures = {p.name: _save(p, out / "figures") for section in report.sections for p in section.pictures}
    page = (
        templates_in("acclimate.studies")
        .get_template("report.html")
        .render(
            report=report,
            manifest=manifest,
            pictures=pictures,
            seeds=sorted({record.seed for record in records}),
            time=duration(manifest.seconds or sum(record.seconds for record in records)),
        )
    )
    write_text(out / "report.html", page)


def _save(picture: Picture, folder: Path) -> str:
    """Save the picture as PNG and PDF, and return the PNG in base64."""
    with matplotlib.rc_context(figures.STYLE):  # type: ignore[arg-type]
        figure = picture.draw()
        for suffix in ("png", "pdf"):
            with atomic(folder / f"{picture.name}.{suffix}") as partial_file:
                figure.savefig(partial_file, format=suffix, dpi=120)
            figure.set_layout_engine("none")  # solving the layout again would double the time
    return base64.b64encode((folder / f"{picture.name}.png").read_bytes()).decode()
