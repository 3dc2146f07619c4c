"""The photo setting of Rozantsev et al. (2018): Office-31, amazon to webcam. Needs timm and $ACCLIMATE_DATA.

    python -m benchmarks.papers.office_transfer

Prints a table in docs/papers.md. The base is a head on a ResNet-18 at 128 pixels, where the paper has a ResNet-50 at
224. Webcam has no split, so it is adapted to and scored on all its images, as is usual for this data set. Finished
runs are kept in runs/office, and a stopped benchmark continues there.
"""

import os
from pathlib import Path

import numpy as np
from joblib import Memory

import acclimate
from acclimate import Norm, Transfer
from acclimate.studies.transfer_report import LEAD
from benchmarks.formatting import markdown
from benchmarks.papers.transfer import compared

ROOT = Path(os.environ["ACCLIMATE_DATA"], "office31")
SOURCE, SITE = ROOT / "amazon", ROOT / "webcam"
FOLDER = Path("runs/office")
BASE = FOLDER / "base"
SEEDS = 3


def accuracy(transfers, seed, **settings):
    model = acclimate.load(BASE)
    kind = Transfer(affine=False) if transfers else Norm(affine=False)
    options = {"unlabelled": True, "method": "dann", "source": SOURCE, "backbone": "joint"}
    acclimate.adapt(model, SITE, kind=kind, seed=seed, **options, **settings)
    return 100 * acclimate.evaluate(model, SITE, "target").accuracy


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not BASE.exists():
        acclimate.train(SOURCE, acclimate.load("timm:resnet18.tv_in1k", size=128), head_only=True).save(BASE)
    before = 100 * acclimate.evaluate(acclimate.load(BASE), SITE).accuracy
    remembered = Memory(FOLDER, verbose=0).cache(accuracy)

    def scores(transfers, **settings):
        return np.array([remembered(transfers, seed, **settings) for seed in range(SEEDS)])

    # A transfer adapter's discriminator has this rate by default, and that of shared weights a lower one.
    shared = {"`dann`, defaults": scores(False), "`dann`, discriminators at 0.003": scores(False, objective_rate=3e-3)}
    rows = [[title, f"{before:.1f}", *compared(own, scores(True))] for title, own in shared.items()]
    headings = [f"ResNet-18, {SEEDS} seeds", "Source only", "Shared weights", "Transfer", LEAD]
    print(*markdown(headings, rows), sep="\n")


if __name__ == "__main__":
    main()
