"""CamVid from day to dusk. Needs Linux, timm and $ACCLIMATE_DATA.

    python -m benchmarks.tasks.segmentation [NET]... | memory

Prints the tables in docs/results.md. Adapters are fitted on dusk/train and scored on dusk/test.
"""

import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import acclimate
from acclimate import cli
from benchmarks.speed.main_job import run

ROOT = Path(os.environ["ACCLIMATE_DATA"], "camvid").resolve()
NETS, SEEDS, MASKS, VOID = ("unet", "timm:mobilenetv3_small_100.lamb_in1k"), range(3), 5, 255


def scenes(part):
    files = sorted((ROOT / part / "images").iterdir())
    images = np.stack([Image.open(file) for file in files])
    masks = np.stack([Image.open(ROOT / part / "masks" / f"{file.stem}.png") for file in files])
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks).long()


def iou(model, data):
    return 100 * acclimate.evaluate(model, data, model.domains[-1]).metrics["mean_iou"]


def adapted(base, data, **options):
    model = base.on(base.device)
    acclimate.adapt(model, data, **options)
    return model


def at_dusk(base, seed):
    """Each way to a model for dusk."""
    images, masks = scenes("dusk/train")
    chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))[:MASKS]
    five, some = (images[chosen], masks[chosen]), torch.full_like(masks, VOID).index_copy_(0, chosen, masks[chosen])
    return {
        "Base": lambda: base,
        "`adabn`": lambda: adapted(base, images, method="adabn", seed=seed),
        "`tent`": lambda: adapted(base, images, method="tent", seed=seed),
        "`auto`": lambda: adapted(base, images, seed=seed),
        "Five masks: `supervised`": lambda: adapted(base, five, seed=seed),
        "Five masks and the other images: `auto`": lambda: adapted(base, (images, some), seed=seed),
        "Five masks: all weights": lambda: acclimate.train(five, base, backbone_rate=1e-3, seed=seed),
    }


def by_day():
    """Sites without a shift: a part to adapt to, and a part to score. The second shows only the images' upper third."""
    images, masks = scenes("day/test")
    for title, rows in (("Day", slice(None)), ("Day, without the street", slice(60))):
        yield title, images[:80, :, rows], (images[80:, :, rows], masks[80:, rows])


def accuracy(net):
    results, tested = defaultdict(list), scenes("dusk/test")
    for seed in SEEDS:
        base = acclimate.train(ROOT / "day/train", net, task="segmentation", seed=seed)
        for name, make in at_dusk(base, seed).items():
            start = time.perf_counter()
            model, seconds = make(), time.perf_counter() - start
            results[name].append((iou(model, tested), seconds))
        for title, seen, scored in by_day():
            results[f"{title}: base"].append((iou(base, scored), 0))
            for method in ("adabn", "auto"):
                start = time.perf_counter()
                model, seconds = adapted(base, seen, method=method, seed=seed), time.perf_counter() - start
                results[f"{title}: `{method}`"].append((iou(model, scored), seconds))
        print(seed, {name: round(values[-1][0], 1) for name, values in results.items()}, file=sys.stderr, flush=True)
    print(f"\n| `{net}` | Mean IoU | Seconds |\n|---|---|---|")
    for name, values in results.items():
        scores, seconds = np.array(values).T
        print(f"| {name} | {scores.mean():.1f} ± {scores.std(ddof=1):.1f} | {seconds.mean():.0f} |", flush=True)


def memory():
    print("\n| Command | Images | Peak GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        run(f"train {ROOT}/day/train --task segmentation --limit 32 --steps 5 --out base", folder)
        for copies in (1, 10):
            for number in range(copies):
                for part in ("images", "masks"):
                    shutil.copytree(ROOT / "dusk/train" / part, Path(folder, f"site{copies}", part, str(number)))
            for line in ("adapt base {} --unlabelled --steps 10 --out adapter", "eval base {}"):
                peak = run(line.format(f"site{copies}"), folder)[2]
                print(f"| `{line.split()[0]}` | {62 * copies} | {peak:.2f} |", flush=True)
        Path(folder, "large").mkdir()
        Image.open(next((ROOT / "dusk/test/images").iterdir())).resize((4000, 3000)).save(f"{folder}/large/one.jpg")
        print(f"| `predict` | One of 4,000×3,000 | {run('predict base large --out masks', folder)[2]:.2f} |")


if __name__ == "__main__":
    cli._keep_freed_memory()
    for choice in sys.argv[1:] or NETS:
        memory() if choice == "memory" else accuracy(choice)
