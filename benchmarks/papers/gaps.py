"""Where our figures for SVHN to MNIST differ from the papers': one change at a time. Needs $ACCLIMATE_DATA.

    python -m benchmarks.papers.gaps [PROCESSES]

It needs a GPU. Each of three seeds trains its own bases. No test image is read: the runs are scored on 5,000 images
that are set aside from MNIST's training split.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from functools import partial
from typing import NamedTuple

import acclimate
from acclimate import Transfer, cli
from acclimate.engine.inputs import load_inputs
from acclimate.methods import METHODS
from acclimate.methods.adversarial import adversarial
from acclimate.objectives import Rman
from acclimate.studies import transfer
from acclimate.studies.workspace import BATCH_SIZE
from benchmarks.formatting import markdown

SEEDS = range(3)
SCORED = 5000
BASE = {"steps": 2000, "batch_size": BATCH_SIZE}  # stated, so that a costly net does not get less
METHODS["rman as published"] = adversarial(partial(Rman, raw=True, width=128), "classes")
METHODS["narrow rman"] = adversarial(partial(Rman, width=128), "classes")


class Run(NamedTuple):
    net: str
    method: str | None  # None scores the base
    settings: tuple = ()
    transfer: tuple | None = None  # the adapter's options; None shares all weights


def run(net, method=None, transfer=None, **settings):
    return Run(net, method, tuple(settings.items()), transfer and tuple(transfer.items()))


def solvers(net, times):
    return [run(net, name, steps=times * METHODS[name].run.steps) for name in ("associative", "dirt-t")]


def streams(net, method=None, options=None, **changes):
    """Shared weights and transfer, with the settings of `study transfer` but for the changes."""
    usual, settings = transfer.PAIRS[net]
    one = partial(run, net, method or usual, **settings | changes)
    return [one(), one(transfer={"affine": False, **(options or {})})]


def discriminators(net):
    seen = {
        "Nothing: the source alone": None,
        "RMAN as published: raw features times logits, projected to 128": "rman as published",
        "Unit-RMS features times probabilities, projected to 128": "narrow rman",
        "The same, projected to 1,024 (`rman`)": "rman",
        "The features (`dann`)": "dann",
        "The logits (`dann-logits`)": "dann-logits",
    }
    return {("The discriminator sees", "Accuracy"): {title: [run(net, method)] for title, method in seen.items()}}


STREAMS = ("Shared weights", "Transfer", "Ranks left")
TABLES = {
    ("Change", "Source only", "`associative`", "`dirt-t`"): {
        "None": [run("digit-32"), *solvers("digit-32", 1)],
        "Four times the steps": [run("digit-32"), *solvers("digit-32", 4)],
        "Four times the width": [run("digit"), *solvers("digit", 1)],
        "Both": [run("digit"), *solvers("digit", 4)],
    },
    ("Change to `svhnet`", *STREAMS): {
        "None": streams("svhnet"),
        "Four times the steps": streams("svhnet", steps=3200),
        "A rate of 0.00003": streams("svhnet", backbone_rate=3e-5),
        "RMAN as published": streams("svhnet", "rman as published"),
        "`detach = false`": streams("svhnet", options={"detach": False}),
        "`penalty = 0.2`": streams("svhnet", options={"penalty": 0.2}),
    },
} | discriminators("digit-32")


def train(folder, net, seed):
    acclimate.train("svhn:train", net, seed=seed, **BASE | transfer.TRAINING.get(net, {})).save(f"{folder}/{net}{seed}")


def score(folder, case, seed):
    """The accuracy, and the ranks of a transfer adapter."""
    model = acclimate.load(f"{folder}/{case.net}{seed}")
    ranks = None
    images = load_inputs(model, "mnist:train", labelled=True, seed=0).shuffled("gaps")
    if case.method:
        kind = "norm" if case.transfer is None else Transfer(**dict(case.transfer))
        options = {"method": case.method, "source": "svhn:train", "backbone": "joint", **dict(case.settings)}
        options["batch_size"] = METHODS[case.method].run.settings["batch_size"]  # whatever the net costs
        ranks = acclimate.adapt(model, images[SCORED:].without_labels(), kind=kind, seed=seed, **options).ranks
    accuracy = 100 * acclimate.evaluate(model, images[:SCORED], model.domains[-1]).accuracy
    print(case, seed, f"{accuracy:.1f}", ranks, file=sys.stderr, flush=True)
    return accuracy, ranks


def cells(results):
    accuracies, ranks = zip(*results, strict=True)
    yield f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"
    if ranks[0]:
        means = {layer: statistics.mean(sum(seed[layer]) for seed in ranks) for layer in ranks[0]}
        yield ", ".join(f"`{layer}` {mean:.0f}" for layer, mean in means.items() if mean) or "None"


def main(folder, tables, processes):
    cases = {case for table in tables.values() for row in table.values() for case in row}
    longest_first = sorted(cases, key=lambda case: (-dict(case.settings).get("steps", 0), str(case)))
    jobs = [(case, seed) for case in longest_first for seed in SEEDS]
    with multiprocessing.get_context("spawn").Pool(processes, cli._keep_freed_memory) as pool:
        pool.starmap(partial(train, folder), {(case.net, seed) for case, seed in jobs}, chunksize=1)
        found = dict(zip(jobs, pool.starmap(partial(score, folder), jobs, chunksize=1), strict=True))
    for headings, rows in tables.items():
        lines = []
        for title, row in rows.items():
            texts = [text for case in row for text in cells(found[case, seed] for seed in SEEDS)]
            lines.append([title, *texts])
        print("", *markdown(headings, lines), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("processes", type=int, nargs="?", default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, TABLES, arguments.processes)
