"""The photo setting of Rozantsev et al. (2018): Office-31, amazon to webcam. Needs timm and $ACCLIMATE_DATA.

Prints the table in docs/papers.md. The base is a head on a ResNet-18 at 128 pixels. Webcam has no split, so it is
adapted to and scored on all its images. Give a seed to replace 0.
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
# A run on photos is too short for the default penalty to prune. With dslr as the target, twice this pruned everything.
PRUNING = {"penalty": 16, "every": 5}
CASES = {
    "`dann`, shared weights": JOINT,
    "`dann`, transfer": JOINT | {"kind": Transfer(affine=False)},
    "`dann`, transfer with `penalty = 16`": JOINT | {"kind": Transfer(affine=False, **PRUNING)},
    "`dann`, a `norm` adapter alone": DANN,
    "`auto`, a `norm` adapter alone": {},
}


def described(ranks):
    kept = {layer: pair for layer, pair in ranks.items() if min(pair)}
    if len(kept) > 4:
        return f"{sum(map(sum, kept.values())):,} in {len(kept)} layers"
    return ", ".join(f"`{layer}` {left} × {right}" for layer, (left, right) in kept.items()) or "None"


def main(folder, seed=0):
    hub, site = acclimate.load("timm:resnet18.tv_in1k"), ROOT / "webcam"
    small = hub.preprocessing.model_copy(update={"size": (128, 128)})
    net = acclimate.load("timm:resnet18.tv_in1k", preprocessing=small)
    acclimate.train(ROOT / "amazon", net, head_only=True, seed=seed).save(base := f"{folder}/base")
    print("| Case | Accuracy | Verdict | Adapter, KB | Ranks left | Seconds |\n" + "|---" * 6 + "|")
    print(f"| Source only | {100 * acclimate.evaluate(acclimate.load(base), site).accuracy:.1f} | | | | |")
    for title, options in CASES.items():
        model, file = acclimate.load(base), Path(folder, "adapter")
        result = acclimate.adapt(model, site, "webcam", unlabelled=True, seed=seed, **options)
        model.save_adapter("webcam", file)
        accuracy = 100 * acclimate.evaluate(model, site, "webcam").accuracy
        ranks = described(result.ranks) if result.ranks else ""
        costs = f"{file.stat().st_size / 1000:,.0f} | {ranks} | {result.seconds:.0f}"
        print(f"| {title} | {accuracy:.1f} | `{result.verdict}` | {costs} |", flush=True)


if __name__ == "__main__":
    cli._keep_freed_memory()
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, *map(int, sys.argv[1:]))
