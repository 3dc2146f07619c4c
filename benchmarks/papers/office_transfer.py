"""The photo setting of Rozantsev et al. (2018): Office-31, amazon to webcam. Needs timm and $ACCLIMATE_DATA.

    python -m benchmarks.papers.office_transfer frozen|joint [SIZE]

Prints a table in docs/papers.md. The base is a head on a ResNet-18 at 64 pixels. Webcam has no split, so it is
adapted to and scored on all its images.
"""

import os
import sys
import tempfile
from pathlib import Path

import acclimate
from acclimate import Transfer, cli

ROOT = Path(os.environ["ACCLIMATE_DATA"], "office31")
DANN = {"method": "dann", "source": ROOT / "amazon"}
JOINT = DANN | {"backbone": "joint"}
GROUPS = {
    "frozen": {
        "The statistics of webcam's batches, and no training": DANN | {"steps": 0, "statistics": "batch"},
        "`dann`, a `norm` adapter alone": DANN,
    },
    "joint": {"`dann`, shared weights": JOINT, "`dann`, transfer": JOINT | {"kind": Transfer(affine=False)}},
}


def described(ranks):
    kept = {layer: pair for layer, pair in ranks.items() if min(pair)}
    if len(kept) > 4:
        return f"{sum(map(sum, kept.values())):,} in {len(kept)} layers"
    return ", ".join(f"`{layer}` {left} × {right}" for layer, (left, right) in kept.items()) or "None"


def main(folder, group, size=64):
    site = ROOT / "webcam"
    net = acclimate.load("timm:resnet18.tv_in1k", size=size)
    acclimate.train(ROOT / "amazon", net, head_only=True).save(base := f"{folder}/base")
    print("| Case | Accuracy | Verdict | Adapter, KB | Ranks left |\n" + "|---" * 5 + "|")
    print(f"| Source only | {100 * acclimate.evaluate(acclimate.load(base), site).accuracy:.1f} | | | |")
    for title, options in GROUPS[group].items():
        model, file = acclimate.load(base), Path(folder, "adapter")
        result = acclimate.adapt(model, site, "webcam", unlabelled=True, **options)
        model.save_adapter("webcam", file)
        accuracy = 100 * acclimate.evaluate(model, site, "webcam").accuracy
        ranks = described(result.ranks) if result.ranks else ""
        costs = f"{file.stat().st_size / 1000:,.0f} | {ranks}"
        print(f"| {title} | {accuracy:.1f} | `{result.verdict}` | {costs} |", flush=True)


if __name__ == "__main__":
    cli._keep_freed_memory()
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, sys.argv[1], *map(int, sys.argv[2:]))
