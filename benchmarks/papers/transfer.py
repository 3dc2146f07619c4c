"""Residual transfer against shared weights, from SVHN to MNIST without its labels. Needs $ACCLIMATE_DATA.

    python -m benchmarks.papers.transfer [lenet|svhnet] [PICTURE]

Prints the tables in docs/papers.md, and draws the last run's ranks. Each seed trains its own base. `svhnet` is cut
short to fit a CPU; `acclimate study transfer` runs it at length.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict

from matplotlib.figure import Figure

import acclimate
from acclimate import Transfer, cli
from acclimate.studies.transfer import TRAINING
from benchmarks.formatting import markdown

TRANSFER = {"kind": Transfer(affine=False)}
FAST, SLOW = {"objective_rate": 3e-3}, {"objective_rate": 1e-4}
LOGITS = {"method": "dann-logits"}
LONG = LOGITS | {"steps": 3000}
RMAN = {"method": "rman", "steps": 150}
# Each case's options, and its seeds.
LENET = {
    "`dann`, discriminator at 0.003": ({"method": "dann"} | FAST, [0]),
    "`dann`": ({"method": "dann"} | SLOW, [0, 7]),
    "`rman`": ({"method": "rman"} | SLOW, [0, 7]),
    "`dann-logits`, shared weights": (LOGITS, [0, 7]),
    "`dann-logits`, transfer": (LOGITS | TRANSFER, [0, 7]),
    "`dann-logits` for 3,000 steps, shared weights": (LONG, [7]),
    "`dann-logits` for 3,000 steps, transfer": (LONG | TRANSFER, [7]),
}
SVHNET = {
    "`rman`, discriminator at 0.003, shared weights": (RMAN | FAST, [0]),
    "`rman`, discriminator at 0.003, transfer": (RMAN | FAST | TRANSFER, [0]),
}
# How each net's base trains, and its cases.
NETS = {"lenet": ({}, LENET), "svhnet": (TRAINING["svhnet"] | {"steps": 500}, SVHNET)}


def runs(net, base):
    """Each run's title, seed, accuracy and ranks."""
    training, cases = NETS[net]
    for seed in sorted({seed for _, seeds in cases.values() for seed in seeds}):
        model = acclimate.train("svhn:train", net, seed=seed, **training)
        model.save(base)
        yield "Source only", seed, acclimate.evaluate(model, "mnist:test").accuracy, None
        for title, (options, seeds) in cases.items():
            if seed in seeds:
                model = acclimate.load(base)
                run = acclimate.adapt(model, "mnist:train", source="svhn:train", backbone="joint", seed=seed, **options)
                yield title, seed, acclimate.evaluate(model, "mnist:test", "target").accuracy, run.ranks


def row(title, results):
    seeds, scores, ranks = zip(*results, strict=True)
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    each = ", ".join(f"{seed}: {score:.1f}" for seed, score in zip(seeds, scores, strict=True))
    left = [f"`{layer}` {'/'.join(str(min(run[layer])) for run in ranks)}" for layer in ranks[0] or ()]
    return [title, f"{statistics.mean(scores):.1f}{spread}", each, ", ".join(left)]


def draw(ranks, file):
    figure = Figure(figsize=(5, 2.6), layout="constrained")
    axis = figure.subplots()
    axis.bar(list(ranks), TRANSFER["kind"].options()["rank"], color="#e4e4e4", label="before")
    axis.bar_label(axis.bar(list(ranks), [min(pair) for pair in ranks.values()], label="after"))
    axis.set_ylabel("rank")
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=130)


def main(net, picture):
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for title, seed, accuracy, ranks in runs(net, f"{folder}/base"):
            print(title, seed, accuracy, ranks, file=sys.stderr, flush=True)
            results[title].append((seed, 100 * accuracy, ranks))
    headings = [f"`{net}`", "Accuracy", "By seed", "Ranks left of 32, by seed"]
    print(*markdown(headings, [row(*entry) for entry in results.items()]), sep="\n")
    if picture:
        draw(ranks, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("net", choices=NETS, nargs="?", default="lenet")
    parser.add_argument("picture", nargs="?")
    cli._keep_freed_memory()
    main(**vars(parser.parse_args()))
