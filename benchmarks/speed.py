"""Images a second and peak memory, each case in a process of its own, as ratios within one run. Needs Linux.

    python benchmarks/speed.py [digit-32] [digit] [torchvision:resnet18] [transfer] [serving] [MODEL.safetensors]

A MODEL trained on SVHN races to 97 % on MNIST, which needs $ACCLIMATE_DATA. peers.py says how to install the peers.
"""

import contextlib
import importlib.util
import itertools
import multiprocessing
import resource
import sys
import time
from functools import partial

import numpy as np
import peers
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import acclimate
from acclimate import cli, nets
from acclimate.data.stream import Stream
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.nets import hubs
from acclimate.objectives import Dann, Objective, Rman, Supervised

GOAL, MOST_STEPS, SEEDS = 0.97, 500, 5
BATCH, PHOTO_BATCH = 64, 16
LEAST_CALLS, LEAST_SECONDS, ROUNDS = 3, 4.0, 2
AS_IT_COMES = "plain loop"  # the one case that runs without the commands' allocator setting


def batch_of(name):
    return PHOTO_BATCH if hubs.is_named(name) else BATCH


def setup(name):
    if hubs.is_named(name):
        net, wanted = hubs.fetch(name, pretrained=False).net, {"size": 224}
    else:
        net, wanted = nets.build(name, 10), nets.input_of(name)
    model = acclimate.Adaptable(net, preprocessing=acclimate.Preprocessing(**wanted))
    images = torch.randint(256, (4 * batch_of(name), 3, *model.preprocessing.size), dtype=torch.uint8)
    return model, (images, torch.arange(len(images)) % 10)


class Reached(Exception):
    pass


class Clock(Objective):
    """Ends a case once it has had its time. As an objective without losses, it ticks once in each step of `fit`."""

    def __init__(self):
        super().__init__()
        self.ticks = []

    def forward(self, _=None):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())
        if len(self.ticks) > LEAST_CALLS and self.ticks[-1] - self.ticks[1] > LEAST_SECONDS:
            raise Reached
        return {}

    def fastest(self):
        """Other work on the machine only ever slows a call, so the fastest varies least between runs."""
        return min(later - earlier for earlier, later in itertools.pairwise(self.ticks))


def rate(call, images=BATCH):
    clock = Clock()
    with contextlib.suppress(Reached):
        while True:
            clock()
            call()
    return images / clock.fastest()


def fit_rate(model, data, objectives, backbone, batch_size):
    """Whole steps, data pipeline included. With two domains, a pair of images counts as one."""
    clock = Clock()
    with contextlib.suppress(Reached):
        acclimate.fit(model, data, [clock, *objectives], backbone=backbone, steps=10**6, batch_size=batch_size)
    return batch_size / clock.fastest()


def peer_step(make, name):
    model, (x, y) = setup(name)
    device = Runtime.choose().device
    step = make(model.net.to(device, memory_format=torch.contiguous_format).train())
    size = batch_of(name)
    return rate(lambda: step(x[:size].to(device) / 255, y[:size].to(device)), size)


def adapter_step(name):
    model, data = setup(name)
    model.add("a")
    return fit_rate(model, {"a": data}, [Supervised("a")], "frozen", batch_of(name))


def full_step(name):
    model, data = setup(name)
    return fit_rate(model, {"source": data}, [Supervised("source")], "source", batch_of(name))


def dann_step(name):
    model, data = setup(name)
    model.add("a", acclimate.Norm(affine=False))
    return fit_rate(model, {"source": data, "a": data}, [Supervised("source"), Dann("a")], "joint", batch_of(name))


def evaluation(name):
    model, data = setup(name)
    return rate(lambda: acclimate.evaluate(model, data, batch_size=batch_of(name)), len(data[0]))


def forward_limit(name):
    """The images a second if the whole forward pass ran as fast as one large convolution."""
    runtime, (model, (x, _)) = Runtime.choose(), setup(name)
    with FlopCounterMode(display=False) as counter:
        model.predict(x[:1])
    kind = {"device": runtime.device, "dtype": torch.bfloat16 if runtime.bf16 else torch.float32}
    inputs, weight = (
        torch.rand(shape).to(**kind, memory_format=torch.channels_last)
        for shape in ((BATCH, 128, 16, 16), (128, 128, 3, 3))
    )
    return rate(lambda: F.conv2d(inputs, weight, padding=1), 2 * inputs.numel() * 128 * 9) / counter.get_total_flops()


def two_streams(kind):
    model, data = setup("svhnet")
    model.add("a", kind())
    return fit_rate(model, {"source": data, "a": data}, [Supervised("source"), Rman("a")], "joint", batch_size=32)


def serving(domains):
    model, (x, _) = setup("digit-32")
    for number in range(domains):
        model.add(str(number))
    model.to(Runtime.choose().device)
    return rate(lambda: model.predict(x[:BATCH], model.domains[1:] or "source"))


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


def contenders():
    found = {AS_IT_COMES: peers.plain, "plain loop, freed memory kept": peers.plain}
    if importlib.util.find_spec("peft"):
        found["peft"] = peers.peft
        if Runtime.choose().bf16:
            found["peft, with bf16 and channels-last added"] = partial(peers.peft, by_hand=True)
    return found


def cases(name):
    """The first is what the others are compared with."""
    if name == "transfer":
        kinds = {"shared weights": acclimate.Norm, "transfer": acclimate.Transfer}
        return {f"svhnet with RMAN, {title}": partial(two_streams, kind) for title, kind in kinds.items()}
    if name == "serving":
        return {"digit-32, one domain": partial(serving, 0), "digit-32, 64 domains a batch": partial(serving, BATCH)}
    if name.endswith(".safetensors"):
        racers = contenders() | {"acclimate": None}
        return {f"seconds to {GOAL:.0%}, {title}": partial(race, make, name) for title, make in racers.items()}
    steps = {title: partial(peer_step, make) for title, make in contenders().items()}
    steps |= {"adapter step": adapter_step, "full step": full_step}
    if importlib.util.find_spec("pytorch_adapt"):
        steps["pytorch-adapt's DANN"] = partial(peer_step, peers.pytorch_adapt)
    steps |= {"DANN": dann_step, "eval": evaluation, "forward limit": forward_limit}
    return {f"{name}, {title}": partial(case, name) for title, case in steps.items()}


def with_seed(group, seed):
    return {title: partial(case, seed=seed) for title, case in group.items()}


def measure(title, case):
    if not title.endswith(AS_IT_COMES):
        cli._keep_freed_memory()
    return case(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    print("| Case | Images a second, or seconds | Ratio | Peak GB |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or ["digit-32", "digit", "torchvision:resnet18", "transfer", "serving"]:
            group, racing = cases(name), name.endswith(".safetensors")
            # Near GOAL, rounding alone can move the first crossing by 40 steps, so a race is a mean over seeds.
            turns = [with_seed(group, seed) for seed in range(SEEDS)] if racing else [group] * ROUNDS
            # The cases take turns, so that a slow minute cannot fall on one of them alone.
            rounds = [[pool.apply(measure, case) for case in turn.items()] for turn in turns]
            results = [np.mean(tries, axis=0) if racing else max(tries) for tries in zip(*rounds, strict=True)]
            for title, (value, memory) in zip(group, results, strict=True):
                ratio = value / results[0][0]
                print(f"| {title} | {value:,.{int(value < 100)}f} | {ratio:.2f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
