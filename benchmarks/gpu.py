"""Check acclimate on a GPU, and time it there. It needs no data or download, and ends within eight minutes.

    python benchmarks/gpu.py [--pretend]

The record, docs/records/gpu.jsonl, is written after each part. `--pretend` tries this script on the tests' pretend
device, at a small size, and writes no record.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch
from formatting import markdown, tables_in
from measure import ROOT, commit_of, write_record

sys.path += [str(ROOT), str(ROOT / "tests")]

from helpers import detection, digits, segmentation
from pretend_gpu import pretending

import acclimate
from benchmarks.speed import architectures

PRETEND = "--pretend" in sys.argv[1:]


def tests():
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        # Some other files need libraries that a machine with a GPU may lack.
        files = [file for file in ROOT.glob("tests/test_*.py") if re.search(r"def test_.*\bgpu[,)]", file.read_text())]
        chosen = [*files, "-m", "gpu", "-k", "pretend" if PRETEND else "cuda"]
        subprocess.run([sys.executable, "-m", "pytest", "-q", *chosen, f"--junitxml={report}"], cwd=ROOT)
        counts = ElementTree.parse(report).find("testsuite").attrib
    columns = ("tests", "failures", "errors", "skipped")
    return ["Suite", *map(str.capitalize, columns)], [["Tests on the device", *(counts[name] for name in columns)]]


def sites():
    """For each task: a small model, a site's images to adapt to, others to score on, and the metric."""
    model, images, labels = digits.pen_model()
    hazy = digits.hazy(images)
    yield "classification", model, (hazy[:300], labels[:300]), (hazy[300:], labels[300:]), "accuracy"
    for task in ("binary", "multi-label", "regression"):
        model, images, labels = digits.trained(task)
        hazy = digits.hazy(images)
        yield task, model, (hazy[:300], labels[:300]), (hazy[300:], labels[300:]), digits.CASES[task][3]
    scenes = [segmentation.scenes(32, seed=seed) for seed in (0, 1)]
    yield "segmentation", segmentation.by_colour(), *((segmentation.dusk(x), y) for x, y in scenes), "mean_iou"
    scenes = [detection.scenes(32, seed=seed) for seed in (0, 1)]
    yield "detection", detection.own_detector(), *((x // 3, y) for x, y in scenes), "map_50"


def tasks():
    rows = []
    for task, model, site, test, metric in sites():
        cells = [f"{acclimate.evaluate(model, test, device='cpu').metrics[metric]:.3f}"]
        for device in ("cpu", "auto"):
            own = model.bare()
            acclimate.adapt(own, site, "site", device=device)
            cells.append(f"{acclimate.evaluate(own, test, 'site', device=device).metrics[metric]:.3f}")
        rows.append([f"{task}: `{metric}`", *cells])
    return ["Task and metric", "Base", "Adapted on the CPU", "Adapted on the GPU"], rows


def speed():
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default, which the tasks' runs in fp32 have turned off
    nets = architectures.NETS
    if PRETEND:
        nets = {name: (task, 64, 2) for name, (task, _, _) in nets.items() if "vit" not in name}
    return architectures.HEADINGS, [row for name, sizes in nets.items() for row in architectures.rows(name, *sizes)]


def main():
    if not PRETEND and not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device. To try this script without one, add --pretend.")
    tables = []
    for part in (tests, tasks, speed):
        start = time.monotonic()
        with pretending() if PRETEND else contextlib.nullcontext():
            lines = markdown(*part())
        print(*lines, f"{time.monotonic() - start:.0f} s", "", sep="\n", flush=True)
        tables += tables_in(lines)
        if not PRETEND:
            write_record("gpu", "python benchmarks/gpu.py", commit_of(ROOT), tables)


if __name__ == "__main__":
    main()
