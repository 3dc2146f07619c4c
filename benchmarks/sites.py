"""Label-free methods on 48 sites: accuracy against the base, and whether the verdict was right.

Change `auto` only in the light of the design half, which is scored on training splits, and quote only the report half.
Each finished site is kept in OUT, so the same command continues after a stop. Needs $ACCLIMATE_DATA; Office-31 sites
also need --office.
"""

import argparse
import json
import multiprocessing
import os
from dataclasses import replace
from pathlib import Path

import torch

import acclimate
from acclimate import cli
from acclimate.data.noise import Noise
from acclimate.engine.inputs import load_inputs

# A site is DATA, its noise, its class mix, and its number of images. A mix is "all", "sorted", "tail" or digits.
HALVES = {
    "design": """
        mnist - all 10000, mnist - all 300, mnist - all 16, mnist - tail 1200, mnist - 38 2000, mnist - 1 500,
        mnist - sorted 2000, mnist gaussian:0.5 all 2000, usps - 069 1000, usps - tail 400, svhn - all 2000,
        svhn - 38 2000, svhn salt-pepper:0.15 all 2000, svhn salt-pepper:0.25 tail 2000, svhn gaussian:0.25 38 2000,
        svhn gaussian:0.1 all 500, svhn gaussian:0.3 5 300, svhn salt-pepper:0.05 sorted 64, rendered - all 2000,
        rendered - 147 1000, rendered gaussian:0.2 tail 1000, amazon - all 800, dslr - all 400, dslr - tail 100""",
    "report": """
        usps - all 7000, usps - all 500, usps - all 16, usps - sorted 2000, usps - 4 400, usps - 27 1000,
        mnist - 259 2000, mnist salt-pepper:0.3 tail 2000, mnist - all 1000, mnist - 6 200, svhn - all 10000,
        svhn - tail 1000, svhn - 2 500, svhn salt-pepper:0.15 all 10000, svhn salt-pepper:0.36 all 2000,
        svhn gaussian:0.15 38 2000, svhn gaussian:0.2 sorted 2000, svhn gaussian:0.3 tail 1000, rendered - tail 500,
        rendered salt-pepper:0.2 all 2000, rendered - 05 64, webcam - all 795, webcam - 012 60, webcam - tail 150""",
}
OFFICE = ("amazon", "dslr", "webcam")
TESTED = 2000


def site(model, text, half):
    """Images to adapt on and to score on. Office-31 has no split, so there they are the same, as is usual."""
    name, noise, mix, count = text.split()

    def read(split):
        data = Path(os.environ["ACCLIMATE_DATA"], "office31", name) if name in OFFICE else f"{name}:{split}"
        images, classes = load_inputs(model, data, labelled=True, seed=0).shuffled(text), len(model.classes)
        if mix == "tail":
            share = 0.02 ** (torch.arange(classes) * 3 % classes / (classes - 1))
            images = images[torch.rand(len(images), generator=torch.Generator().manual_seed(0)) < share[images.labels]]
        elif mix.isdecimal():
            images = images[torch.isin(images.labels, torch.tensor([int(digit) for digit in mix]))]
        return replace(images, noise=None if noise == "-" else Noise.parse(noise))

    pool = read("train")
    train = pool[: int(count)]
    scored = train if name in OFFICE else pool[int(count) :] if half == "design" else read("test")
    return train[train.labels.argsort(stable=True)] if mix == "sorted" else train, scored[:TESTED]


def measure(job):
    path, text, half, methods, steps = job
    model = acclimate.load(path)
    train, scored = site(model, text, half)
    before, runs = 100 * acclimate.evaluate(model, scored).accuracy, []
    for method in methods:
        length = {"steps": steps} if steps and method in ("tent", "infomax") else {}
        result = acclimate.adapt(model, train, f"by {method}", method=method, unlabelled=True, **length)
        after = (
            before if result.chosen == "unchanged" else 100 * acclimate.evaluate(model, scored, result.domain).accuracy
        )
        facts = {"before": before, "after": after, "verdict": result.verdict, "chosen": result.chosen}
        runs.append({"site": text, "method": method, **facts, "seconds": result.seconds})
    return runs


def prepare(threads):
    cli._keep_freed_memory()  # as the commands do
    torch.set_num_threads(threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="digit-32 trained on SVHN")
    parser.add_argument("out", type=Path, help="a JSONL file")
    parser.add_argument("--office", help="a model with a head for Office-31's amazon")
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--methods", nargs="+", default=["auto", "adabn", "tent", "infomax"])
    parser.add_argument("--steps", type=int, help="for tent and infomax, in place of their defaults")
    parser.add_argument("--most", type=int, default=10_000, help="leave out sites with more images")
    parser.add_argument("--processes", type=int, default=1, help="runs at a time")
    args = parser.parse_args()

    runs = [json.loads(line) for line in args.out.read_text().splitlines()] if args.out.exists() else []
    sites = [text.strip() for text in HALVES[args.half].split(",")]
    done = {(run["site"], run["method"]) for run in runs}
    jobs = [
        (path, text, args.half, methods, args.steps)
        for text in sites
        if (path := args.office if text.startswith(OFFICE) else args.model)
        and int(text.split()[-1]) <= args.most
        and (methods := [method for method in args.methods if (text, method) not in done])
    ]
    threads = max(1, torch.get_num_threads() // args.processes)
    with multiprocessing.get_context("spawn").Pool(args.processes, prepare, [threads]) as pool:
        for finished in pool.imap_unordered(measure, jobs):
            runs += finished
            with args.out.open("a") as file:
                file.writelines(json.dumps(run) + "\n" for run in finished)

    print("| Method | Sites | Mean gain | Worst | Helped, of a loss | Helped, of gains over 5 |\n" + "|---" * 6 + "|")
    for method in args.methods:
        gains = [(r["after"] - r["before"], r["verdict"]) for r in runs if r["method"] == method and r["site"] in sites]
        wrong = sum(gain < 0 and verdict == "helped" for gain, verdict in gains)
        large = [verdict == "helped" for gain, verdict in gains if gain > 5]
        spread = f"{sum(gain for gain, _ in gains) / len(gains):+.1f} | {min(gains)[0]:+.1f}"
        print(f"| {method} | {len(gains)} | {spread} | {wrong} | {sum(large)} of {len(large)} |")


if __name__ == "__main__":
    main()
