"""Each command against the bare work of decoding its images and running the network. Needs Linux and $ACCLIMATE_DATA.

    python -m benchmarks.speed.commands [--workloads PATTERN] [--commands NAME ...] [--usual-only] [--profile]

Every cell is a process of its own with an empty cache. It first runs the command on a few other images, so start-up
is left out. Times are CPU seconds of all threads. The inputs are kept in runs/commands. So are the finished cells
of this code, so a stopped run continues.
"""

import argparse
import contextlib
import cProfile
import hashlib
import io
import json
import multiprocessing
import os
import pstats
import re
import tempfile
import threading
import time
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import acclimate
from acclimate import cli
from acclimate.backbones.weights import load_weights
from acclimate.engine.runtime import Runtime
from acclimate.model import formats, model_file
from acclimate.support.files import write_text
from benchmarks.formatting import markdown
from benchmarks.speed.workloads import FOLDER, WORKLOADS, pictures_in

PASSES = {"predict": 1, "eval": 1, "label": 2, "compare": 2}  # the base, and the adapter where there are two
WARM_UP, BATCH = 24, 16  # images


@torch.inference_mode()
def bare(model, folder, command):
    """Decode once, and run the plain network at the command's precision, as far as its classes or boxes."""
    runtime = Runtime.choose()
    net = model.net.to(runtime.device, memory_format=torch.channels_last)
    detector = model.backbone.detector

    def resized(picture):
        size = model.task.framing.size_for(picture.size[::-1]) if detector else model.inputs.shape[1:]
        return picture if model.task.name == "segmentation" else picture.resize(size[::-1], Image.BILINEAR)

    arrays = map(np.asarray, map(resized, pictures_in(folder)))
    while batch := list(islice(arrays, BATCH)):
        images = torch.from_numpy(np.stack(batch)).to(runtime.device).permute(0, 3, 1, 2) / 255
        with runtime.autocast(model.backbone):
            for _ in range(PASSES[command]):
                detector.detect(net, images) if detector else net(images).max(1)
    for mask in folder.glob("masks/*") if command in ("eval", "compare") else ():
        Image.open(mask).load()


def bare_page(folder, count):
    """Decode `count` photos again and encode them. A page shows them whole, and they are too large to keep."""
    for picture in islice(pictures_in(folder), count):
        picture.save(io.BytesIO(), "jpeg", quality=85)


def bare_opening(path):
    """Build the network and load its weights, as a script must before its first image."""
    header, tensors = formats.read(path, formats.ModelHeader)
    load_weights(model_file._rebuilt(header, path), tensors, path, resize=True)


def label_file(model, count, scratch):
    return scratch / f"{count}{'.csv' if model.task.name == 'segmentation' else '.html'}"


def photos_on_page(workload, model):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ACCLIMATE_CACHE"] = scratch
        out = label_file(model, workload.usual, Path(scratch))
        chosen = acclimate.label(model, workload.folder(workload.usual), out, count=WARM_UP)["chosen"]
        return chosen if out.suffix == ".html" else 0


def in_python(workload, model, command, count, scratch):
    folder = workload.folder(count)
    labelled = acclimate.Data(folder, labels=workload.sheet(count))
    if command == "predict":
        acclimate.predict(model, folder, "site")
    elif command == "eval":
        acclimate.evaluate(model, labelled, "site")
    elif command == "label":
        acclimate.label(model, folder, label_file(model, count, scratch), count=WARM_UP)
    else:
        acclimate.compare(model, labelled)


def on_command_line(workload, model, command, count, scratch):
    """Unlike the call in Python, this also opens the model and writes the predictions."""
    sheet = ["--labels", workload.sheet(count)] if workload.sheet(count) else []
    predictions = scratch / f"{count}{'.csv' if sheet else ''}"
    flags = {
        "predict": ["--out", predictions],
        "label": ["--out", label_file(model, count, scratch), "--count", WARM_UP],
    }
    words = [command, workload.base, workload.folder(count), "--adapter", workload.adapter, *flags.get(command, sheet)]
    with contextlib.redirect_stdout(io.StringIO()):
        cli.app(list(map(str, words)), standalone_mode=False)


INTERFACES = {"Python": in_python, "Command line": on_command_line}


@contextlib.contextmanager
def peak_memory():
    """Yield a list whose one value rises to the most anonymous memory seen. That leaves out the file cache."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


def cpu_seconds(job, *arguments):
    start = time.process_time()
    job(*arguments)
    return time.process_time() - start


def cell(number, interface, command, count, profiled):
    """Return the command's seconds, those of the bare work at the usual size, and the command's peak memory."""
    workload, run = WORKLOADS[number], INTERFACES[interface]
    cli._keep_freed_memory()
    model = acclimate.load(workload.base)
    model.load_adapter(workload.adapter)
    plain = acclimate.load(workload.base)  # its own copy, as `bare` changes the weights' layout
    profile = cProfile.Profile()

    def ours(count):
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            os.environ["ACCLIMATE_CACHE"] = scratch
            return cpu_seconds(run, workload, model, command, count, Path(scratch))

    def theirs(count):
        opening = cpu_seconds(bare_opening, workload.base) if run is on_command_line else 0
        page = cpu_seconds(bare_page, workload.folder(count), shown)
        return opening + cpu_seconds(bare, plain, workload.folder(count), command) + page

    ours(WARM_UP)
    with peak_memory() as peak, profile if profiled else contextlib.nullcontext():
        first = ours(count)
    if profiled:
        pstats.Stats(profile).sort_stats("cumulative").print_stats("acclimate", 40)
    if count != workload.usual:
        return first, None, peak[0]
    shown = photos_on_page(workload, model) if command == "label" else 0
    # They take turns, and the fastest run of each counts, since other work on the machine only ever slows one.
    times = [first, *(side(count) for side in (theirs, ours, theirs, ours, theirs))]
    return min(times[::2]), min(times[1::2]), peak[0]


def main(workloads, commands, interfaces, usual_only, profile):
    files = [*Path(acclimate.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")]
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
    factors = (1,) if usual_only else (1, 10)
    headings = ["Over the bare work", "Command", *interfaces]
    headings += [] if usual_only else ["Ten times the images: time", "Further MB"]
    print(*markdown(headings, []), sep="\n", flush=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:

        def measured(*arguments):
            file = FOLDER / "cells" / hashlib.sha256(repr((code, profile, arguments)).encode()).hexdigest()[:16]
            if profile or not file.exists():
                write_text(file, json.dumps(pool.apply(cell, (*arguments, profile))))
            return json.loads(file.read_text())

        for number, workload in enumerate(WORKLOADS):
            if not fnmatch(str(workload), workloads):
                continue
            workload.prepare([WARM_UP, *(factor * workload.usual for factor in factors)])
            for command in commands:
                usual = [measured(number, way, command, workload.usual) for way in interfaces]
                cells = [f"{ours / theirs:.2f}" for ours, theirs, _ in usual]
                if not usual_only:
                    ours, _, peak = measured(number, interfaces[-1], command, 10 * workload.usual)
                    cells += [f"{ours / usual[-1][0]:.1f}", f"{(peak - usual[-1][2]) / 1e6:.0f}"]
                row = [f"{workload}: {workload.usual:,}", f"`{command}`", *cells]
                print(markdown(headings, [row])[-1], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workloads", default="*", help='A pattern, such as "*video*".')
    parser.add_argument("--commands", nargs="+", choices=PASSES, default=list(PASSES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--usual-only", action="store_true", help="Leave out the runs on ten times the images.")
    parser.add_argument("--profile", action="store_true", help="Print where each command's time goes.")
    main(**vars(parser.parse_args()))
