"""Images a second and peak memory, as ratios within one run. Needs Linux.

    python -m benchmarks.speed.step [NET[@BATCH]]... [transfer] [serving]

Prints the tables in docs/speed.md. peers.py says how to install the peers. On a CPU, each case has a process of its
own. On a GPU, the memory is the card's.
"""

import contextlib
import gc
import importlib.util
import itertools
import multiprocessing
import resource
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import acclimate
from acclimate import cli
from acclimate.backbones import builtin, hubs
from acclimate.engine import winograd
from acclimate.engine.runtime import Runtime
from acclimate.objectives import Dann, Objective, Rman, Supervised
from benchmarks.speed import peers

GPU = torch.cuda.is_available()
NETS = ("digit-32", "digit", "torchvision:resnet18", "timm:vit_small_patch16_224")
NETS = (*NETS, "digit@1024", f"{NETS[2]}@256") if GPU else NETS
BATCH, PHOTO_BATCH = 64, 16
LEAST_CALLS, LEAST_SECONDS, ROUNDS = 3, 0.2 if GPU else 4.0, 2
AS_IT_COMES = "Norms: plain loop"  # the one case that runs without the commands' allocator setting
OURS, LIMIT = "Norms: **acclimate**", "Norms: the limit"


def batch_of(name):
    return int(name.partition("@")[2] or (PHOTO_BATCH if hubs.is_named(name) else BATCH))


def setup(name):
    name, count = name.partition("@")[0], 4 * batch_of(name)
    if hubs.is_named(name):
        net, wanted = hubs.fetch(name, pretrained=False).net, {"size": 224}
    else:
        net, wanted = builtin.build(name, 10), builtin.input_of(name)
    model = acclimate.Adaptable(net, preprocessing=acclimate.Preprocessing(**wanted))
    images = torch.randint(256, (count, 3, *model.preprocessing.size), dtype=torch.uint8)
    return model, (images, torch.arange(len(images)) % 10)


class Reached(Exception):
    pass


class Clock(Objective):
    """Ends a case once it has had its time. As an objective without losses, it ticks once in each step of `fit`."""

    def __init__(self):
        super().__init__()
        self.ticks = []

    def forward(self, _=None):
        if GPU:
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
    return rate(partial(step, x[:size].to(device) / 255, y[:size].to(device)), size)


def adapter_step(name):
    model, data = setup(name)
    model.add("a")
    return fit_rate(model, {"a": data}, [Supervised("a")], "frozen", batch_of(name))


def direct_adapter_step(name):
    winograd.MIN_CHANNELS = sys.maxsize
    return adapter_step(name)


def full_step(name):
    model, data = setup(name)
    return fit_rate(model, {"source": data}, [Supervised("source")], "source", batch_of(name))


def dann_step(name):
    model, data = setup(name)
    model.add("a", acclimate.Norm(affine=False))
    return fit_rate(model, {"source": data, "a": data}, [Supervised("source"), Dann("a")], "joint", batch_of(name))


def evaluation(name):
    model, data = setup(name)
    model.to(Runtime.choose().device)
    return rate(lambda: acclimate.evaluate(model, data, batch_size=batch_of(name)), len(data[0]))


def limit(name, training):
    """The images a second if only convolutions and matrix products took time, at one large convolution's rate."""
    runtime, (model, (x, _)) = Runtime.choose(), setup(name)
    model.net.requires_grad_(False)
    for layer in peers.norms(model.net).values():
        layer.requires_grad_()
    with FlopCounterMode(display=False) as counter:
        loss = model.net.eval()(x[:1] / 255).sum()
        if training:
            loss.backward()
    kind = {"device": runtime.device, "dtype": torch.bfloat16 if runtime.bf16 else torch.float32}
    inputs, weight = (
        torch.rand(shape, **kind).contiguous(memory_format=torch.channels_last)
        for shape in ((16384 if GPU else BATCH, 128, 16, 16), (128, 128, 3, 3))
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


def contenders():
    found = {AS_IT_COMES: peers.plain} | ({} if GPU else {"Norms: freed memory kept": peers.plain})
    if importlib.util.find_spec("peft"):
        found["Norms: peft"] = peers.peft
        if Runtime.choose().bf16:
            found["Norms: peft, bf16 and channels-last"] = partial(peers.peft, by_hand=True)
    return found


def cases(name):
    """The first is what the others are compared with."""
    if name == "transfer":
        kinds = {"shared weights": acclimate.Norm, "a `transfer` adapter": acclimate.Transfer}
        return {f"`svhnet` with `rman`: {title}": partial(two_streams, kind) for title, kind in kinds.items()}
    if name == "serving":
        counts = {"one domain": 0, f"{BATCH} domains in each batch": BATCH}
        return {f"`digit-32` serving {title}": partial(serving, count) for title, count in counts.items()}
    steps = {title: partial(peer_step, make) for title, make in contenders().items()}
    if not Runtime.choose().bf16 and not GPU:
        steps["Norms: acclimate without Winograd"] = direct_adapter_step
    steps |= {OURS: adapter_step, LIMIT: partial(limit, training=True), "All weights: **acclimate**": full_step}
    if importlib.util.find_spec("pytorch_adapt"):
        steps["DANN: pytorch-adapt"] = partial(peer_step, peers.pytorch_adapt)
    steps |= {"DANN: **acclimate**": dann_step, "`eval`: **acclimate**": evaluation}
    steps |= {"`eval`: the limit": partial(limit, training=False)}
    return {title: partial(case, name) for title, case in steps.items()}


def measure(title, case):
    if title != AS_IT_COMES:
        cli._keep_freed_memory()
    return case(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_on_gpu(title, case):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return case(), torch.cuda.max_memory_allocated() / 1e9


def cells(name, pool):
    """Each case's rate, its ratio to the first, and its peak memory."""
    group = cases(name)
    # The cases take turns, so that a slow minute cannot fall on one of them alone.
    rounds = [[measure_on_gpu(*c) if GPU else pool.apply(measure, c) for c in group.items()] for _ in range(ROUNDS)]
    best = dict(zip(group, map(max, zip(*rounds, strict=True)), strict=True))
    first = next(iter(best.values()))[0]
    found = {title: f"{rate:,.{int(rate < 100)}f}, {rate / first:.2f}, {gb:.1f}" for title, (rate, gb) in best.items()}
    for title in (title for title in found if "the limit" in title):
        found[title] = found[title].rpartition(",")[0]
    if LIMIT in best:
        found["The norms' step, as a share of its limit"] = f"{100 * best[OURS][0] / best[LIMIT][0]:.0f} %"
    return found


def main(names):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = {name: cells(name, pool) for name in names}
    others = [results.pop(name) for name in ("transfer", "serving") if name in results]
    if results:
        print(f"| Case | {' | '.join(f'`{name}`' for name in results)} |\n" + "|---" * (1 + len(results)) + "|")
        for title in next(iter(results.values())):
            print(f"| {title} | {' | '.join(column[title] for column in results.values())} |")
    if others:
        print("\n| Case | Images a second, ratio, peak GB |\n|---|---|")
        print("\n".join(f"| {title} | {cell} |" for found in others for title, cell in found.items()))


if __name__ == "__main__":
    main(sys.argv[1:] or [*NETS, "transfer", "serving"])
