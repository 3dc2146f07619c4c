"""Seconds until an adapter takes a network from SVHN to 97 % on MNIST, beside other loops. Needs $ACCLIMATE_DATA.

Prints the table in docs/speed.md. Give a MODEL that was trained on SVHN, or it trains one.
"""

import multiprocessing
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch

import acclimate
from acclimate.data.stream import Stream
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.objectives import Supervised
from benchmarks.speed import peers
from benchmarks.speed.step import BATCH, OURS, Reached, contenders, measure

GOAL, MOST_STEPS = 0.97, 500
SEEDS = 5  # near GOAL, rounding alone can move the first crossing by 40 steps


def race(make, path, seed):
    """Training seconds until GOAL, under one recipe. Scoring, after every ten steps, is not counted."""
    model, device = acclimate.load(path), Runtime.choose().device
    train, test = (load_inputs(model, f"mnist:{split}", labelled=True, seed=0) for split in ("train", "test"))
    test, spent, last = test.shuffled(0)[:1000], 0.0, 0.0

    def check(score):
        nonlocal spent, last
        spent += time.perf_counter() - last
        if score() >= GOAL:
            raise Reached
        last = time.perf_counter()
        return {}

    def ours():
        return acclimate.evaluate(model, test, "a").accuracy

    @torch.no_grad()
    def theirs():
        guesses = torch.cat([net.eval()(batch).argmax(1).cpu() for batch in test.batches(BATCH, device)])
        return (guesses == test.labels).float().mean()

    try:
        if make is None:
            model.add("a")
            recipe = {"adapter_rate": peers.RATE, "schedule": "constant", "betas": (0.9, 0.999), "steps": MOST_STEPS}
            acclimate.fit(model, {"a": train}, [Supervised("a")], steps=1, adapter_rate=1e-9, calibration=0)  # imports
            last = time.perf_counter()
            acclimate.fit(model, {"a": train}, [Supervised("a")], monitor=lambda _: check(ours), seed=seed, **recipe)
        else:
            net, stream = (
                model.net.to(device, memory_format=torch.contiguous_format),
                Stream(train, BATCH, device, (seed, 1)),
            )
            step, last = make(net), time.perf_counter()
            for number in range(MOST_STEPS):
                for layer in net.modules():
                    layer.training = not isinstance(layer, torch.nn.Dropout2d)
                step(*stream.batch(number))
                if number % 10 == 9:
                    check(theirs)
    except Reached:
        return spent
    return float("inf")


def main(path):
    racers = contenders() | {OURS: None}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rounds = [
            [pool.apply(measure, (title, partial(race, make, path, seed))) for title, make in racers.items()]
            for seed in range(SEEDS)
        ]
    means, spreads = np.mean(rounds, axis=0), np.std(rounds, axis=0, ddof=1)
    print("| Case | Seconds | Ratio | Peak GB |\n" + "|---" * 4 + "|")
    for title, (seconds, memory), (spread, _) in zip(racers, means, spreads, strict=True):
        print(f"| {title} | {seconds:.1f} ± {spread:.1f} | {seconds / means[0, 0]:.2f} | {memory:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if not sys.argv[1:]:
            acclimate.train("svhn:train").save(f"{folder}/base")
        main(*sys.argv[1:] or [f"{folder}/base"])
