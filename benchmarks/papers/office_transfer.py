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


def accuracy(transfers, seed):
    model = acclimate.load(BASE)
    kind = Transfer(affine=False) if transfers else Norm(affine=False)
    acclimate.adapt(model, SITE, unlabelled=True, method="dann", kind=kind, source=SOURCE, backbone="joint", seed=seed)
    return 100 * acclimate.evaluate(model, SITE, "target").accuracy


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not BASE.exists():
        acclimate.train(SOURCE, acclimate.load("timm:resnet18.tv_in1k", size=128), head_only=True).save(BASE)
    before = 100 * acclimate.evaluate(acclimate.load(BASE), SITE).accuracy
    remembered = Memory(FOLDER, verbose=0).cache(accuracy)
    scores = np.array([[remembered(transfers, seed) for transfers in (False, True)] for seed in range(SEEDS)])
    headings = [f"ResNet-18, {SEEDS} seeds", "Source only", "Shared weights", "Transfer", LEAD]
    print(*markdown(headings, [["`dann`", f"{before:.1f}", *compared(*scores.T)]]), sep="\n")


if __name__ == "__main__":
    main()
