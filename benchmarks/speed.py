"""Images a second and peak memory, each case in a process of its own, as ratios within one run. Needs Linux.

python benchmarks/speed.py [digit-32] [digit] [torchvision:resnet18] [transfer] [serving]
"""

import multiprocessing
import resource
import statistics
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import acclimate
from acclimate import cli, nets
from acclimate.engine.runtime import Runtime
from acclimate.nets import hubs
from acclimate.objectives import Rman, Supervised

BATCH = 64


def setup(name):
    if hubs.is_named(name):
        net, wanted = hubs.fetch(name, pretrained=False).net, {"size": 224}
    else:
        net, wanted = nets.build(name, 10), nets.input_of(name)
    model = acclimate.Adaptable(net, preprocessing=acclimate.Preprocessing(**wanted))
    images = torch.randint(256, (4 * BATCH, 3, *model.preprocessing.size), dtype=torch.uint8)
    return model, (images, torch.arange(len(images)) % 10)


def rate(call, images=BATCH, repeats=7):
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return images / statistics.median(seconds[1:])


def fit_rate(model, data, objectives, backbone, **settings):
    """From step 10 to step 30, data pipeline included."""
    clock = {"monitor": lambda _: {"time": time.perf_counter()}, "steps": 30, "calibration": 0}
    history = acclimate.fit(model, data, objectives, backbone=backbone, **clock, **settings)
    return 20 * settings.get("batch_size", BATCH) / (history[-1]["time"] - history[0]["time"])


def plain_loop(name):
    """Float32 in the default layout. It computes every gradient, and steps only the adapter."""
    model, (x, y) = setup(name)
    device = Runtime.choose().device
    net = model.net.to(device, memory_format=torch.contiguous_format).train()
    optimiser = torch.optim.Adam([p for p in net.parameters() if p.ndim == 1])

    def step():
        net.zero_grad()
        F.cross_entropy(net(x[:BATCH].to(device) / 255), y[:BATCH].to(device)).backward()
        optimiser.step()

    return rate(step)


def adapter_step(name):
    model, data = setup(name)
    model.add("a")
    return fit_rate(model, {"a": data}, [Supervised("a")], "frozen")


def full_step(name):
    model, data = setup(name)
    return fit_rate(model, {"source": data}, [Supervised("source")], "source")


def evaluation(name):
    model, data = setup(name)
    return rate(lambda: acclimate.evaluate(model, data), 4 * BATCH, 3)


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
    return rate(lambda: model.predict(x[:BATCH], model.domains[1:] or "source"), repeats=31)


def cases(name):
    """The first is what the others are compared with."""
    if name == "transfer":
        kinds = {"shared weights": acclimate.Norm, "transfer": acclimate.Transfer}
        return {f"svhnet with RMAN, {title}": partial(two_streams, kind) for title, kind in kinds.items()}
    if name == "serving":
        return {"digit-32, one domain": partial(serving, 0), "digit-32, 64 domains a batch": partial(serving, BATCH)}
    steps = (plain_loop, adapter_step, full_step, evaluation, forward_limit)
    return {f"{name}, {case.__name__.replace('_', ' ')}": partial(case, name) for case in steps}


def measure(case):
    cli._keep_freed_memory()  # as the commands do, and for every case alike
    return case(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    print("| Case | Images a second | Ratio | Peak GB |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or ["digit-32", "digit", "torchvision:resnet18", "transfer", "serving"]:
            first = None
            for title, case in cases(name).items():
                speed, memory = pool.apply(measure, [case])
                first = first or speed
                print(f"| {title} | {speed:,.0f} | {speed / first:.2f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
