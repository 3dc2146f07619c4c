"""Residual transfer in its published form against shared weights, from SVHN to MNIST. Needs $ACCLIMATE_DATA.

    python -m benchmarks.papers.transfer svhnet|lenet [--steps N ...] [--seeds N] [--processes N]

Prints a table in docs/papers.md. Both methods start from one source, and a seed gives them the same batches, so their
difference is paired. Finished runs are kept in runs/transfer, and a stopped benchmark continues there.
"""

import argparse
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from joblib import Memory, Parallel, delayed

import acclimate
from acclimate import Norm, Transfer
from acclimate.engine.inputs import load_inputs
from acclimate.methods import METHODS
from acclimate.methods.adversarial import adversarial
from acclimate.objectives import Rman
from acclimate.studies.analysis import paired_lead
from acclimate.studies.transfer import PAIRS, TRAINING
from acclimate.studies.transfer_report import LEAD
from benchmarks.formatting import markdown

FOLDER = Path("runs/transfer")
RAW_RMAN = adversarial(partial(Rman, raw=True, width=128), needs="classes")
LOSSES = {"svhnet": "raw-rman", "lenet": "dann-logits"}


def train(net):
    if not (FOLDER / net).exists():
        acclimate.train("svhn:train", net, batch_size=64, **TRAINING[net]).save(FOLDER / net)


@cache
def decoded(net, spec):
    return load_inputs(acclimate.load(FOLDER / net), spec, labelled=True, seed=0)


def accuracy(net, steps, transfers, seed):
    METHODS["raw-rman"] = RAW_RMAN
    model = acclimate.load(FOLDER / net)
    kind = Transfer(affine=False, detach=False) if transfers else Norm(affine=False)
    settings = PAIRS[net][1] | {"steps": steps, "seed": seed, "batch_size": 32}
    target, source = decoded(net, "mnist:train"), decoded(net, "svhn:train")
    acclimate.adapt(model, target, method=LOSSES[net], kind=kind, source=source, backbone="joint", **settings)
    return 100 * acclimate.evaluate(model, decoded(net, "mnist:test"), "target").accuracy


def compared(shared, transfer):
    means = [f"{scores.mean():.1f} ± {scores.std(ddof=1):.1f}" for scores in (shared, transfer)]
    return [*means, paired_lead(transfer, shared)]


def main(net, lengths, seeds, processes):
    FOLDER.mkdir(parents=True, exist_ok=True)
    remembered = Memory(FOLDER, verbose=0).cache(accuracy)
    with Parallel(processes, backend="multiprocessing", batch_size=1) as pool:
        pool([delayed(train)(net)])  # a process that has used CUDA cannot fork
        scores = pool(delayed(remembered)(net, *run) for run in product(lengths, (False, True), range(seeds)))
    pairs = np.reshape(scores, (len(lengths), 2, seeds))
    rows = [[f"{steps:,} steps", *compared(*pair)] for steps, pair in zip(lengths, pairs, strict=True)]
    print(*markdown([f"`{net}`, {seeds} seeds", "Shared weights", "Transfer", LEAD], rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("net", choices=LOSSES)
    parser.add_argument("--steps", dest="lengths", type=int, nargs="+", default=[100, 200, 400])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int, default=1)
    main(**vars(parser.parse_args()))
