"""The photo setting of Rozantsev et al. (2018): Office-31, amazon to webcam. Needs timm, a GPU and $ACCLIMATE_DATA.

    python benchmarks/office_transfer.py [PROCESSES]

Prints the table in docs/papers.md. Each of three seeds trains its own head on a ResNet-18. Webcam has no split, so it
is adapted to and scored on all its images. The settings were chosen with dslr as the target.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import acclimate
from acclimate import Transfer

ROOT, SEEDS = Path(os.environ["ACCLIMATE_DATA"], "office31"), range(3)
DANN = {"method": "dann", "source": ROOT / "amazon"}
JOINT = DANN | {"backbone": "joint"}
CASES = {
    "Source only": None,
    "`dann`, shared weights": JOINT,
    "`dann`, transfer": JOINT | {"kind": Transfer(affine=False)},
    "`dann`, a `norm` adapter alone": DANN,
    "`auto`, a `norm` adapter alone": {},
}


def train(folder, seed):
    acclimate.train(ROOT / "amazon", "timm:resnet18.tv_in1k", head_only=True, seed=seed).save(f"{folder}/{seed}")


def score(folder, options, seed, site="webcam"):
    """The accuracy, the verdict, the adapter's KB and its ranks."""
    model, facts = acclimate.load(f"{folder}/{seed}"), ("", 0, None)
    if options is not None:
        result = acclimate.adapt(model, ROOT / site, site, unlabelled=True, seed=seed, **options)
        with tempfile.TemporaryDirectory() as own:
            model.save_adapter(site, file := Path(own, "adapter"))
            facts = f"`{result.verdict}`", file.stat().st_size / 1000, result.ranks
    return 100 * acclimate.evaluate(model, ROOT / site, model.domains[-1]).accuracy, *facts


def described(ranks):
    kept = {layer: pair for layer, pair in ranks.items() if min(pair)}
    if len(kept) > 3:
        return f"{sum(map(sum, kept.values())):,} in {len(kept)} layers"
    return ", ".join(f"`{layer}` {left} × {right}" for layer, (left, right) in kept.items()) or "None"


def main(folder, processes=1):
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.map(partial(train, folder), SEEDS, chunksize=1)
        runs = {
            title: [pool.apply_async(score, (folder, options, seed)) for seed in SEEDS]
            for title, options in CASES.items()
        }
        print("| Case | Accuracy | Verdicts | Adapter, KB | Ranks left, by seed |\n" + "|---" * 5 + "|")
        for title, seeds in runs.items():
            accuracies, verdicts, sizes, ranks = zip(*(run.get() for run in seeds), strict=True)
            cells = [
                f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}",
                ", ".join(sorted(set(verdicts))),
                f"{statistics.mean(sizes):,.0f}" if sizes[0] else "",
                "; ".join(map(described, filter(None, ranks))),
            ]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, *map(int, sys.argv[1:]))
