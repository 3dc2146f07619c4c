"""Draw the first paper's supplementary figures for docs/papers.md, from the records in docs/records."""

import json

import matplotlib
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


def main():
    for name, numbers in FIGURES.items():
        head, *rows = map(json.loads, (RECORDS / f"{name}.jsonl").read_text("utf-8").splitlines())
        pictures = {picture.name: picture for part in report_of(head, rows).sections for picture in part.pictures}
        for picture, number in numbers.items():
            with matplotlib.rc_context(STYLE), atomic(ROOT / "docs" / f"figure-{number}.png") as file:
                pictures[picture].draw().savefig(file, format="png", dpi=80)


if __name__ == "__main__":
    main()
