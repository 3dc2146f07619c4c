"""Detectors at other laboratories and in fog. Needs Linux, the extras hf and study, and $ACCLIMATE_DATA.

    python -m benchmarks.tasks.detection [cells | few | gate | speed | detr | picture]... [--seeds N]

Prints the tables in docs/results-detection.md. Trained detectors and finished runs are kept in acclimate's cache, so a
stopped run continues. Those of `auto` are made again whenever the code of the methods or the tasks has changed.
"""

import argparse
import hashlib
import itertools
import json
import os
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

import acclimate
from acclimate import Data, Norm, cli
from acclimate.backbones.detectors.boxes import CLASS, SCORE, iou, targets_of
from acclimate.engine.inference import predictor
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.gain import Trial, measure_gain
from acclimate.evaluation.units import Order
from acclimate.support.files import cache_folder

ROOT = Path(os.environ["ACCLIMATE_DATA"], "detection").resolve()
PACKAGE = Path(acclimate.__file__).parent
KEPT = cache_folder() / "benchmarks" / "detection"
PAIRS = list(itertools.permutations(("pbc", "bccd", "raabin"), 2))
SEEDS, SEEN, SCORED, FEW = range(3), 60, 60, 5
LEAST_OBJECTS = 20  # of a class among the scored photos, since six platelets must not decide a third of a figure
DETR, DETR_SIZE, DETR_SEEN, DETR_SCORED = "facebook/detr-resnet-50", 224, 24, 40
SIMULATED_PHOTOS, SIMULATED_LABELS, RUNS = 200, 40, 30


def kept(name, measure):
    if "auto" in name:
        code = sorted(file for room in ("methods", "tasks") for file in (PACKAGE / room).rglob("*.py"))
        name += " " + hashlib.sha256(b"".join(file.read_bytes() for file in code)).hexdigest()[:8]
    file = KEPT / f"{name}.json"
    if not file.exists():
        start = time.process_time()
        value = measure()
        KEPT.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(value))
        print(name, value.get("map_50"), value.get("chosen"), f"{time.process_time() - start:.0f} s", file=sys.stderr)
    return json.loads(file.read_text())


def saved(name, make):
    if not (file := KEPT / f"{name}.safetensors").exists():
        make().save(file)
    return acclimate.load(file)


def photos(model, data, fault=None):
    """In memory, as lists of images and of targets."""
    images, targets = [], []
    for row, (batch, (labels,), _) in enumerate(load_inputs(model, data, labelled=True, seed=0).full_images(1)):
        images.append(fault(batch[0], row) if fault else batch[0])
        (target,) = targets_of(labels.abs()[None], *batch.shape[2:])
        targets.append(target | {"iscrowd": labels[:, SCORE] < 0})
    return images, targets


def haze(image, row):
    return (0.45 * image + 0.55 * 210).byte()


def noise(image, row):
    grain = torch.randn(image.shape, generator=torch.Generator().manual_seed(row))
    return (0.7 * image + 30 * grain).clamp(0, 255).byte()


def fog(image, row):
    from imagecorruptions import corrupt

    np.random.seed(row)
    return torch.from_numpy(corrupt(image.permute(1, 2, 0).numpy(), corruption_name="fog", severity=3)).permute(2, 0, 1)


def results(model, data):
    predict = predictor(model, model.domains[-1], Runtime.choose())
    batches = list(load_inputs(model, data, labelled=True, seed=0).full_images(16))
    return [found for batch in batches for found in predict(batch.images)], [own for b in batches for own in b.labels]


def scored(model, data, least=0):
    found, labels = results(model, data)
    objects = torch.cat([own[:, CLASS] for own in labels]).long().bincount()
    by_class = model.task.scoring.per_class(model.task.scoring.stats(found, labels))
    return {"map_50": 100 * np.mean([value for number, value in by_class.items() if objects[number] >= least])}


def adapted(base, data, **options):
    model = base.on(base.device)
    result = acclimate.adapt(model, data, **options)
    return model, {"chosen": result.chosen, "verdict": result.verdict}


# Blood cells


@cache
def detector(lab, seed):
    data = ROOT / "cells" / lab / "train"
    return saved(f"{lab}-{seed}", partial(acclimate.train, data, "centernet", size=128, steps=500, seed=seed))


class Site(NamedTuple):
    source: str
    target: str
    seed: int
    fault: object

    def __str__(self):
        return f"{self.source} {self.target} {self.seed} {self.fault.__name__ if self.fault else 'clean'}"

    @property
    def base(self):
        return detector(self.source, self.seed)

    def part(self, split, count):
        return part_of(self.target, split, count, self.fault)


@cache
def part_of(lab, split, count, fault):
    return photos(detector(lab, 0), Data(ROOT / "cells" / lab / split, limit=count), fault)


def sites():
    """Each pair under each seed. Half of them have a faulty camera, and each pair occurs with and without one."""
    for seed, (number, pair) in itertools.product(SEEDS, enumerate(PAIRS)):
        yield Site(*pair, seed, (None, haze, None, noise)[(number + seed) % 4])


def run(site, way):
    """One way to a model for the site, and its score there."""

    def measure():
        model, facts = WAYS[way](site)
        return facts | scored(model, site.part("test", SCORED), LEAST_OBJECTS)

    return kept(f"{site} {way.replace('`', '').replace(':', '')}", measure)


def unlabelled(site, **options):
    return adapted(site.base, (site.part("train", SEEN)[0], None), seed=site.seed, **options)


def few_labels(site):
    """The photos, with boxes for those that `label` chooses."""
    images, targets = site.part("train", SEEN)
    with tempfile.TemporaryDirectory() as folder:
        acclimate.label(site.base, (images, None), f"{folder}/chosen.csv", count=FEW, seed=site.seed)
        chosen = [int(line.split(",")[0]) for line in Path(folder, "chosen.csv").read_text().splitlines()[1:]]
    return images, [target if row in chosen else None for row, target in enumerate(targets)]


WAYS = {
    "Base": lambda site: (site.base, {}),
    "`adabn`": partial(unlabelled, method="adabn"),
    "First-layer statistics": partial(unlabelled, method="adabn", kind=Norm(include=["fine.0.*"])),
    "`auto`": unlabelled,
    "Five photos: `auto`": lambda site: adapted(site.base, few_labels(site), seed=site.seed),
    "Five photos: all weights": lambda site: (acclimate.train(few_labels(site), site.base, seed=site.seed), {}),
    "All labels: `supervised`": lambda site: adapted(site.base, site.part("train", SEEN), seed=site.seed),
}


def table(title, ways, chosen):
    scores = np.array([[run(site, way)["map_50"] for way in ways] for site in chosen]).T
    faulty = np.array([site.fault is not None for site in chosen])
    seeds = np.array([site.seed for site in chosen])
    repeated = len(chosen) > len(PAIRS)  # otherwise each seed has other pairs
    whole = "All, ± over seeds" if repeated else "All"
    print(f"\n| {title} | {(~faulty).sum()} clean | {faulty.sum()} faulty | {whole} | Worst change |")
    print("|---|---|---|---|---|")
    for way, row in zip(ways, scores, strict=True):
        by_seed = [row[seeds == seed].mean() for seed in SEEDS]
        means = f"{row[~faulty].mean():.1f} | {row[faulty].mean():.1f} | {row.mean():.1f}"
        spread = f" ± {np.std(by_seed, ddof=1):.1f}" if repeated else ""
        print(f"| {way} | {means}{spread} | {(row - scores[0]).min():+.1f} |", flush=True)


def cells():
    table("Without labels", list(WAYS)[:4], list(sites()))


def few():
    """Each pair once, under one of the first two seeds."""
    chosen = [site for site in sites() if PAIRS.index(site[:2]) // 2 % 2 == site.seed]
    table("With labels", list(WAYS), chosen)


# The gate


def disputes(site):
    """For each scored photo, of the first layer's statistics against the base. The true boxes answer the page."""
    data = site.part("test", SCORED)
    task = site.base.task
    before, labels = results(site.base, data)
    after, _ = results(WAYS["First-layer statistics"](site)[0], data)
    answers = []
    for old, new, truth in zip(before, after, labels, strict=True):
        votes = []
        for question in task.annotations.labelling.questions(old, new, site.base.classes):
            objects, settled = (own[own[:, CLASS] == question.box[CLASS]] for own in (truth, question.settled))
            free = objects[(iou(objects[:, None], settled) < 0.5).all(1)]
            votes.append(question.side * (1 if (iou(free, question.box) >= 0.5).any() else -1))
        answers.append([sum(votes), len(votes)])
    gains = task.errors(before, labels) - task.errors(after, labels)
    return {
        "Drawn boxes": torch.stack([gains, task.scoring.largest_change(before, after)], 1).tolist(),
        "The page": answers,
    }


def simulated(task, gains, bounds, random):
    """One site of such photos, and `compare` on the top of its draw."""
    rows = random.integers(len(gains), size=SIMULATED_PHOTOS)
    everything = np.arange(SIMULATED_PHOTOS)
    trusted = everything < SIMULATED_LABELS
    order = Order(everything, everything)
    trial = Trial(task, {}, {}, everything < 0, trusted, bounds[rows], order, gains.clip(-bounds, bounds)[rows])
    return measure_gain(trial, most_labels=0)


def gate():
    """The truth is each site's mean fall in false boxes plus misses. For no gain, each photo's gets a random sign."""
    measured = [kept(f"{site} disputes", partial(disputes, site)) for site in sites()]
    random = np.random.default_rng(0)
    task = acclimate.Detection()
    verdicts = "`helped` without a gain | `helped` at a gain of 1 to 3 | At more"
    print(f"\n| Gate, {SIMULATED_LABELS} photos | Covers the truth | {verdicts} |")
    print("|---|---|---|---|---|")
    for form in measured[0]:
        covered, false, shown = [], [], {False: [], True: []}
        for site in measured:
            truth = np.array(site["Drawn boxes"])[:, 0].mean()
            gains, bounds = np.array(site[form], float).T
            for _ in range(RUNS):
                gain = simulated(task, gains, bounds, random)
                covered.append(gain.interval[0] <= truth <= gain.interval[1])
                if truth >= 1:
                    shown[truth > 3].append(gain.verdict == "helped")
                false.append(simulated(task, np.append(gains, -gains), np.tile(bounds, 2), random).verdict == "helped")
        shares = [f"{100 * np.mean(own):.1f} % of {len(own)}" for own in (covered, false, *shown.values())]
        print(f"| {form} | {' | '.join(shares)} |", flush=True)


# DETR


@cache
def profiled_detr():
    def make():
        model = acclimate.load(f"hf:{DETR}", size=DETR_SIZE)
        acclimate.profile(model, Data(ROOT / "everyday/train2017", limit=DETR_SEEN))
        return model

    return saved("detr", make)


def everyday(fault, method):
    """The photos that are adapted to are not those that are scored."""
    model = profiled_detr()
    images, targets = photos(model, Data(ROOT / "everyday/val2017", limit=DETR_SEEN + DETR_SCORED), fault)
    order = np.random.default_rng(0).permutation(len(images)).tolist()
    images, targets = ([own[row] for row in order] for own in (images, targets))
    facts = {}
    if method:
        model, facts = adapted(model, (images[:DETR_SEEN], None), method=method)
    return facts | scored(model, (images[DETR_SEEN:], targets[DETR_SEEN:]))


def detr():
    print("\n| DETR | Clean | Fog |\n|---|---|---|")
    for method in (None, "auto"):
        runs = [
            kept(f"detr {method} {name}", partial(everyday, fault, method))
            for name, fault in (("clean", None), ("fog", fog))
        ]
        name = f"`{method}`" if method else "Base"
        figures = [f"{own['map_50']:.1f}" + (f" ({own['chosen']})" if own.get("chosen") else "") for own in runs]
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


def speed():
    """CPU time, in turns. The publisher's pipeline is its processor, the network and its post-processing."""
    from main_job import run as command
    from transformers import AutoImageProcessor

    def against_publisher():
        model = profiled_detr()
        size = {"shortest_edge": DETR_SIZE, "longest_edge": round(DETR_SIZE * model.preprocessing.longest)}
        processor = AutoImageProcessor.from_pretrained(DETR, size=size)
        pattern = ROOT / "everyday/val2017" / "*[05].jpg"
        files = sorted(pattern.parent.glob(pattern.name))

        @torch.no_grad()
        def theirs(files):
            for file in files:
                photo = Image.open(file).convert("RGB")
                outputs = model["source"](**processor(photo, return_tensors="pt"))
                processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])

        theirs(files[:1])
        times = []
        for job in (partial(theirs, files), partial(acclimate.predict, model, str(pattern))):
            start = time.process_time()
            job()
            times.append(time.process_time() - start)
        return {"photos": len(files), "ratio": times[0] / times[1]}

    def memory():
        detector("pbc", 0)
        peaks = {}
        with tempfile.TemporaryDirectory() as folder:
            for copies in (1, 10):
                for number, file in itertools.product(range(copies), (ROOT / "cells/pbc/test/images").iterdir()):
                    (link := Path(folder, str(copies), f"{number}-{file.name}")).parent.mkdir(exist_ok=True)
                    link.symlink_to(file)
                line = f"predict {KEPT}/pbc-0.safetensors {copies} --out {copies}.json"
                peaks[len(list(link.parent.iterdir()))] = command(line, folder)[2]
        return peaks

    pace = kept("speed", against_publisher)
    print("\n| `predict` | |\n|---|---|")
    print(f"| DETR on {pace['photos']} photos: speed, as a share of its publisher's pipeline's | {pace['ratio']:.0%} |")
    for count, peak in kept("memory", memory).items():
        print(f"| The built-in detector on {int(count):,} photos: peak memory | {peak:.2f} GB |")


def drawn_parts(count, seed):
    """Rings and plates on a belt."""
    random = np.random.default_rng(seed)
    images, targets = [], []
    for _ in range(count):
        photo = Image.new("RGB", (288, 288), (70, 78, 74))
        pen = ImageDraw.Draw(photo)
        boxes, labels = [], random.integers(2, size=6).tolist()
        for cell, label in zip(random.permutation(9).tolist(), labels, strict=False):
            side = random.integers(44, 72)
            left, top = (96 * place + random.integers(4, 92 - side) for place in divmod(cell, 3))
            boxes.append([left, top, left + side, top + side])
            metal = tuple((random.integers(150, 220) + np.array([20, 10, -10])).tolist())
            if label:
                pen.rounded_rectangle(boxes[-1], 6, metal)
            else:
                pen.ellipse(boxes[-1], outline=metal, width=side // 4)
        images.append(torch.from_numpy(np.array(photo)).permute(2, 0, 1))
        targets.append({"boxes": torch.tensor(np.array(boxes)), "labels": torch.tensor(labels)})
    return images, targets


def picture():
    """Writes docs/detection.jpg."""
    train = partial(acclimate.train, drawn_parts(64, 0), "centernet", size=64, inputs="photos", steps=200)
    base = saved("parts", train)
    images, targets = drawn_parts(24, 1)
    foggy = [haze(noise(image, row), row) for row, image in enumerate(images)]
    model, _ = adapted(base, (foggy[1:], None), method="adabn")
    panels = {"Its own camera": (base, images), "A new camera": (base, foggy), "With an adapter": (model, foggy)}
    sheet = Image.new("RGB", (3 * 328 - 8, 350), "white")
    for column, (caption, (own, shown)) in enumerate(panels.items()):
        (found,), _ = results(own, (shown[:1], targets[:1]))
        pixels = own.task.display.draw(shown[0], {caption: found}, None, own.classes).pictures[caption]
        sheet.paste(Image.fromarray(pixels.permute(1, 2, 0).numpy()), (328 * column, 0))
        ImageDraw.Draw(sheet).text((328 * column, 326), caption, "black", font_size=17)
    sheet.save(Path(__file__).parents[2] / "docs" / "detection.jpg", quality=80)


if __name__ == "__main__":
    cli._keep_freed_memory()
    parts = {part.__name__: part for part in (cells, few, gate, speed, detr)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    asked = parser.parse_args()
    SEEDS = range(asked.seeds)
    for name in asked.parts or parts:
        picture() if name == "picture" else parts[name]()
