"""The lead of residual transfer over shared weights, from SVHN to MNIST without its labels. Needs $ACCLIMATE_DATA.

    python -m benchmarks.papers.transfer [--steps N ...] [--seeds N] [--processes N]

Prints a table in docs/papers.md. Both methods start from one source, and a seed gives them the same batches, so their
difference is paired. Finished runs are kept in runs/transfer, and a stopped benchmark continues there.
"""

import argparse
import statistics
from functools import cache, partial
from itertools import product
from pathlib import Path

from joblib import Memory, Parallel, delayed
from scipy import stats

import acclimate
from acclimate import Norm, Transfer
from acclimate.engine.inputs import load_inputs
from acclimate.methods import METHODS
from acclimate.methods.adversarial import adversarial
from acclimate.objectives import Rman
from acclimate.studies.transfer import PAIRS, TRAINING
from benchmarks.formatting import markdown

FOLDER = Path("runs/transfer")
RAW_RMAN = adversarial(partial(Rman, raw=True, width=128), needs="classes")
# For each net and form: the loss, and whether the shared weights are constants inside the transform.
FORMS = {
    ("svhnet", "ours"): ("rman", True),
    ("svhnet", "published"): ("raw-rman", False),
    ("lenet", "ours"): ("dann-logits", True),
    ("lenet", "published"): ("dann-logits", False),
}


def train(net):
    if not (FOLDER / net).exists():
        acclimate.train("svhn:train", net, batch_size=64, **TRAINING[net]).save(FOLDER / net)


@cache
def decoded(net, spec):
    return load_inputs(acclimate.load(FOLDER / net), spec, labelled=True, seed=0)


def accuracy(net, method, detach, steps, seed):
    """With shared weights if `detach` is None. A run that diverges scores zero."""
    METHODS["raw-rman"] = RAW_RMAN
    model = acclimate.load(FOLDER / net)
    kind = Norm(affine=False) if detach is None else Transfer(affine=False, detach=detach)
    settings = PAIRS[net][1] | {"steps": steps, "seed": seed, "batch_size": 32}
    target, source = decoded(net, "mnist:train"), decoded(net, "svhn:train")
    try:
        acclimate.adapt(model, target, method=method, kind=kind, source=source, backbone="joint", **settings)
    except acclimate.TrainingError:
        return 0.0
    return 100 * acclimate.evaluate(model, decoded(net, "mnist:test"), "target").accuracy


def row(title, steps, shared, transfer):
    lead = stats.ttest_rel(transfer, shared).confidence_interval()
    means = [f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}" for scores in (shared, transfer)]
    return [title, f"{steps:,}", *means, f"{statistics.mean(lead):+.1f} ({lead.low:+.1f} to {lead.high:+.1f})"]


def main(lengths, seeds, processes):
    FOLDER.mkdir(parents=True, exist_ok=True)
    pairs = {}
    for ((net, form), (method, detach)), steps in product(FORMS.items(), lengths):
        pair = [[(net, method, how, steps, seed) for seed in range(seeds)] for how in (None, detach)]
        pairs[f"`{net}`, {form}", steps] = pair
    runs = list(dict.fromkeys(run for pair in pairs.values() for side in pair for run in side))
    remembered = Memory(FOLDER, verbose=0).cache(accuracy)
    with Parallel(processes, backend="multiprocessing", batch_size=1) as pool:
        pool(delayed(train)(net) for net in PAIRS)
        scores = dict(zip(runs, pool(delayed(remembered)(*run) for run in runs), strict=True))
    rows = [row(*key, *([scores[run] for run in side] for side in pair)) for key, pair in pairs.items()]
    print(*markdown(["Net and form", "Steps", "Shared weights", "Transfer", "Lead (95 % interval)"], rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", dest="lengths", type=int, nargs="+", default=[200, 600, 1800])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int, default=1)
    main(**vars(parser.parse_args()))
