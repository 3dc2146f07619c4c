"""Detectors' speed and memory, and DETR in fog. Needs Linux, the extras hf and study, and $ACCLIMATE_DATA.

    python -m benchmarks.tasks.detection [speed | detr | picture]...

Prints a table in docs/results.md. Trained detectors and finished runs are kept in acclimate's cache, so a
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

import numpy as np
import torch
from PIL import Image, ImageDraw

import acclimate
from acclimate import Data, cli
from acclimate.backbones.detectors.boxes import SCORE, targets_of
from acclimate.engine.inference import predictor
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.support.files import cache_folder

ROOT = Path(os.environ["ACCLIMATE_DATA"], "detection").resolve()
PACKAGE = Path(acclimate.__file__).parent
KEPT = cache_folder() / "benchmarks" / "detection"
DETR, DETR_SIZE, DETR_SEEN, DETR_SCORED = "facebook/detr-resnet-50", 224, 24, 40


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


def scored(model, data):
    found, labels = results(model, data)
    by_class = model.task.scoring.per_class(model.task.scoring.stats(found, labels))
    return {"map_50": 100 * np.mean(list(by_class.values()))}


def adapted(base, data, **options):
    model = base.on(base.device)
    result = acclimate.adapt(model, data, **options)
    return model, {"chosen": result.chosen, "verdict": result.verdict}


@cache
def detector(lab, seed):
    data = ROOT / "cells" / lab / "train"
    return saved(f"{lab}-{seed}", partial(acclimate.train, data, "centernet", size=128, steps=500, seed=seed))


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
    from transformers import AutoImageProcessor

    from benchmarks.speed.main_job import run as command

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
    parts = {part.__name__: part for part in (speed, detr)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    asked = parser.parse_args()
    for name in asked.parts or parts:
        picture() if name == "picture" else parts[name]()
