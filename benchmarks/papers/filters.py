"""The kind `filter` beside a median filter, on noisy SVHN and on noisy photos. Needs timm and $ACCLIMATE_DATA.

    python -m benchmarks.papers.filters

Prints two tables in docs/papers.md. Finished runs are kept in runs/filters, and a stopped benchmark continues there.
"""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from joblib import Memory

import acclimate
from acclimate import Data, cli
from acclimate.data.noise import Effect
from acclimate.engine.inputs import load_inputs
from benchmarks.formatting import markdown
from benchmarks.league.sites import corrupted

FOLDER = Path("runs/filters")
PHOTOS = Path(os.environ["ACCLIMATE_DATA"], "imagenet-sample")
SEEDS = 3
SITE = 20_000  # of SVHN's training images
LABELS = {"method": "supervised", "steps": 800, "batch_size": 32}
FILTER = {"kind": "filter"}
# Each way's options for `adapt`, if it adapts, and whether a median filter comes first.
WAYS = {
    "Base": (None, False),
    "Median": (None, True),
    "`denoise`": (FILTER | {"method": "denoise"}, False),
    "`rehearse`": (FILTER | {"method": "rehearse", "source": "svhn:train", "steps": 400}, False),
    "Labels: `norm`": (LABELS, False),
    "Labels: median, `norm`": (LABELS, True),
    "Labels: `filter`": (LABELS | FILTER, False),
    "`auto --kind norm`": ({"unlabelled": True, "kind": "norm"}, False),
    "`auto`": ({"unlabelled": True}, False),
}
TABLES = {
    "digits": (("salt-pepper:0.36", "salt-pepper:0.15", "gaussian:0.3"), list(WAYS)[:7]),
    "photos": (("impulse_noise:3", "gaussian_noise:3", "shot_noise:3"), [*list(WAYS)[:3], *list(WAYS)[7:]]),
}
TITLES = {"digits": "SVHN", "photos": "Photos"}


class Median(Effect):
    """A 3×3 median filter after the images' own noise."""

    def apply(self, images, generator):
        windows = F.pad(images, [1, 1, 1, 1], mode="reflect").unfold(-2, 3, 1).unfold(-2, 3, 1)
        return windows.flatten(-2).median(-1).values


def base(table):
    if table == "photos":
        return acclimate.load("timm:resnet18.a1_in1k", size=160)
    if not (FOLDER / "svhn").exists():
        acclimate.train("svhn:train", "digit-32").save(FOLDER / "svhn")
    return acclimate.load(FOLDER / "svhn")


@cache
def site_and_test(table, noise):
    model = base(table)
    if table == "digits":
        parts = Data("svhn:train", noise=noise, limit=SITE), Data("svhn:test", noise=noise)
    else:
        clean = load_inputs(model, Data(PHOTOS / "images", labels=PHOTOS / "labels.csv"), labelled=True, seed=0)
        noisy = torch.stack(corrupted(clean.stored(torch.arange(len(clean))), noise))
        parts = ((noisy[half::2], clean.labels[half::2]) for half in (0, 1))
    return [load_inputs(model, part, labelled=True, seed=0) for part in parts]


def accuracy(table, noise, way, seed):
    options, median = WAYS[way]
    site, test = site_and_test(table, noise)
    if median:
        site, test = (replace(own, noise=Median("median", 0.0, earlier=own.noise)) for own in (site, test))
    model = base(table)
    if options:
        acclimate.adapt(model, site, seed=seed, **options)
    return 100 * acclimate.evaluate(model, test, model.domains[-1]).accuracy


def main():
    cli._keep_freed_memory()
    FOLDER.mkdir(parents=True, exist_ok=True)
    remembered = Memory(FOLDER, verbose=0).cache(accuracy)

    def cell(table, noise, way):
        if WAYS[way][0] is None:
            return f"{remembered(table, noise, way, 0):.1f}"
        scores = [remembered(table, noise, way, seed) for seed in range(SEEDS)]
        return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"

    for table, (noises, ways) in TABLES.items():
        rows = [[f"`{noise}`", *(cell(table, noise, way) for way in ways)] for noise in noises]
        print(*markdown([f"{TITLES[table]}, {SEEDS} seeds", *ways], rows), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
