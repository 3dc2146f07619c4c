"""Draw the README's plot and the first paper's supplementary figures, from the records in docs/records."""

import json

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from measure import RECORDS, ROOT
from tables import report_of

from acclimate.studies.figures import STYLE
from acclimate.support.files import atomic

# For each record, the pictures of its report and their numbers in the paper.
FIGURES = {
    "study-digits": {"all-cells": "s7"},
    "study-noise": {"grids-gaussian": "s1", "grids-salt-pepper": "s2"}
    | {f"angles-{number}": f"s{number + 2}" for number in (1, 2, 3, 4)},
}


def each_site(name):
    """Return a league's table of sites, as {site: {heading: [our score, the best script's]}}."""
    _, *tables = map(json.loads, (RECORDS / f"{name}.jsonl").read_text("utf-8").splitlines())
    table = next(table for table in tables if table["headings"][0].startswith("Each site"))
    rows = (dict(zip(table["headings"], row, strict=True)) for row in table["rows"])
    return {json.dumps(row.pop(table["headings"][0])): row for row in rows}


def headline():
    """Mean accuracy at the reported sites that have met both labels and teachers."""
    taught = each_site("league-teachers")
    labelled = each_site("league")
    sites = [labelled[site] | row for site, row in taught.items()]

    def mean(heading, side=0):
        return np.mean([site[heading]["values"][side] for site in sites])

    counts = ["10 labels", "30 labels", "100 labels"]
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axis = figure.subplots()
    dino = [mean("DINOv2, `--source`"), mean("DINOv2, `--source`, 30 labels")]
    axis.plot([0, 2], dino, "s--", color="#009e73", label="acclimate, with DINOv2 as teacher and source images")
    axis.plot([0], [mean("SigLIP")], "D", color="#cc79a7", label="acclimate, with SigLIP as teacher")
    axis.plot([1, 2, 3], list(map(mean, counts)), "o-", color="#0072b2", label="acclimate, from the labels alone")
    scripts = [mean("SigLIP", 1), *(mean(count, 1) for count in counts)]
    axis.plot(scripts, "^-", color="#d55e00", label="The best short script at each site")
    axis.axhline(mean("Base"), color="grey", linestyle=":", label="The network without adapting")
    axis.set_xticks(range(4), ["0", "10", "30", "100"])
    axis.set(xlabel="Labelled images for training", ylabel=f"Mean accuracy at {len(sites)} sites, %")
    axis.legend(loc=(0.33, 0.09), frameon=False)
    return figure


def main():
    with matplotlib.rc_context(STYLE), atomic(ROOT / "docs" / "labels.png") as file:
        headline().savefig(file, format="png", dpi=110)
    for name, numbers in FIGURES.items():
        head, *rows = map(json.loads, (RECORDS / f"{name}.jsonl").read_text("utf-8").splitlines())
        pictures = {picture.name: picture for part in report_of(head, rows).sections for picture in part.pictures}
        for picture, number in numbers.items():
            with matplotlib.rc_context(STYLE), atomic(ROOT / "docs" / f"figure-{number}.png") as file:
                pictures[picture].draw().savefig(file, format="png", dpi=80)


if __name__ == "__main__":
    main()
