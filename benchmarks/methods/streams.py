"""The online methods on one stream of changing corruptions. Needs $ACCLIMATE_DATA and the extra `dev`.

Prints the table in docs/results.md. A plain MNIST network from benchmarks/small meets 1,200 images of each
corruption in turn, then clean ones, and is never told of a change.
"""

import torch

import acclimate
from benchmarks.small import sites
from benchmarks.small.networks import network

CORRUPTIONS = (*sites.SMALL_CORRUPTIONS["report"], "")


def main():
    model = network("report", "mnist", "plain")
    parts = [
        sites.SitePlan("report", "mnist", "plain", "mnist", name, "even", 1200, 1200).images() for name in CORRUPTIONS
    ]
    print(f"| `--online` | {' | '.join(name or 'clean' for name in CORRUPTIONS)} | Mean |\n" + "|---" * 8 + "|")
    for method in ("base", "tent", "eata", "sar", "roid"):
        predict = model.predict if method == "base" else acclimate.Online(model, method=method)
        scores = torch.stack([100 * (predict(x).argmax(1) == y).float().mean() for x, y in parts])
        title = "None" if method == "base" else f"`{method}`"
        print(f"| {title} | {' | '.join(f'{score:.1f}' for score in (*scores, scores.mean()))} |", flush=True)


if __name__ == "__main__":
    main()
