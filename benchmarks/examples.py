"""Run the examples in the manual's guides, and write what they print into the pages.

    python benchmarks/examples.py [PAGE]...

In a `console` block, a line that starts with $ is a command, and the lines after it are its output. A `python` block
runs too, and a `text` block straight after it is its output. The guides run in order in runs/examples, so each finds
the files of those before it. The last three need $ACCLIMATE_DATA, and so does the PAGE `picture`, which draws the
README's picture.
"""

import csv
import io
import os
import random
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from matplotlib.figure import Figure
from PIL import Image

import acclimate
from acclimate import cli
from acclimate.studies.demo import RIGHT, WRONG
from acclimate.support.files import write_text

ROOT = Path(__file__).resolve().parents[1]
GUIDES = ("tutorial", "checking", "adapting", "shipping", "deploying", "transformers", "segmentation", "detection")
DATA = {"office31": "office31", "camvid": "camvid", "cells": "detection/cells"}
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```\n(\n```text\n.*?^```\n)?", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
WIDTH = 100
ADDRESS = "127.0.0.1:8000"
SHOWN = 12  # images in the picture


class Session(ExitStack):
    """Runs examples in the current folder. A server that one starts lasts as long as the session."""

    address = ADDRESS

    def page(self, text):
        return BLOCK.sub(self.block, text)

    def block(self, match):
        language, code, output = match.groups()
        if language == "console":
            transcript = "".join(f"$ {line}\n{self.command(line)}" for line in COMMAND.findall(code))
            return f"```console\n{transcript}```\n{output or ''}"
        with redirect_stdout(io.StringIO()) as printed:
            exec(code, {})
        return f"```python\n{code}```\n" + (f"\n```text\n{printed.getvalue()}```\n" if output else "")

    def command(self, line):
        """What it prints. It must succeed."""
        line = line.replace("\\\n", " ").replace(ADDRESS, self.address)
        program, *words = shlex.split(line)
        if program != "acclimate":
            printed = subprocess.check_output(line, shell=True, text=True)
        elif words[-1] == "&":
            printed = self.serve(words[:-1])
        else:
            printed = self.acclimate(words)
        return tidied(printed.replace(self.address, ADDRESS))

    def acclimate(self, words):
        """In this process, so that torch is imported once."""
        with (
            patch.object(sys, "argv", ["acclimate", *words]),
            patch.dict(os.environ, COLUMNS=str(WIDTH)),
            redirect_stdout(io.StringIO()) as printed,
        ):
            try:
                cli.main()
            except SystemExit as stop:
                if stop.code:
                    raise RuntimeError(f"{shlex.join(words)} exited with {stop.code}:\n{printed.getvalue()}") from stop
        return printed.getvalue()

    def serve(self, words):
        """On a free port, which then stands in for the default one."""
        command = [sys.executable, "-m", "acclimate", *words, "--port", "0"]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.terminate)
        announcement = server.stdout.readline()
        self.address = re.search(r"127\.0\.0\.1:\d+", announcement)[0]
        return announcement


def tidied(printed):
    """As a terminal would wrap it, without the blank lines that pad each table."""
    lines = (part for line in printed.splitlines() for part in textwrap.wrap(line, WIDTH, break_on_hyphens=False))
    return "".join(f"{line}\n" for line in lines)


def picture():
    """The README's commands on a reported pair of the league. The accuracies are over all test images."""
    blood = Path(os.environ["ACCLIMATE_DATA"], "blood")
    source, site, test = blood / "bccd/train", blood / "raabin/train", blood / "raabin/test"
    model = acclimate.train(acclimate.Data(source, limit=800), "timm:resnet18.a1_in1k", head_only=True, size=96)
    Path("cells.csv").unlink(missing_ok=True)
    acclimate.label(model, acclimate.Data(site, limit=600), "cells.csv", count=60)
    heading, *rows = csv.reader(Path("cells.csv").read_text().splitlines())
    with Path("cells.csv").open("w", newline="") as sheet:
        csv.writer(sheet).writerows([heading, *((item, Path(item).parent, sample) for item, _, sample in rows)])
    print(acclimate.adapt(model, acclimate.Data(site, limit=600, labels="cells.csv"), "site"))

    figure = Figure(figsize=(10, 2.7), layout="constrained")
    grid = figure.subplots(4, SHOWN, height_ratios=[3, 3, 1, 1])

    def fill(row, caption):
        row[0].text(-0.15, 0.5, caption, transform=row[0].transAxes, ha="right", va="center", size=11)
        for axis in row:
            axis.set_axis_off()
        return row

    for row, folder, caption in zip(grid, (source, test), ("Training images", "New laboratory"), strict=False):
        classes = [sorted((folder / name).iterdir()) for name in ("red", "white")]  # 98 % of the site
        shown = [file for files in classes for file in random.Random(0).sample(files, SHOWN // len(classes))]
        for axis, file in zip(fill(row, caption), shown, strict=True):
            axis.imshow(Image.open(file), interpolation="bicubic")
    for row, (domain, when) in zip(grid[2:], {"source": "Before", "site": "After"}.items(), strict=True):
        predictions = acclimate.predict(model, test, domain)
        answers = {test / item: label for item, label in zip(predictions.items, predictions.labels, strict=True)}
        accuracy = sum(file.parent.name == label for file, label in answers.items()) / len(answers)
        for axis, file in zip(fill(row, f"{when}: {100 * accuracy:.0f} % right"), shown, strict=True):
            text, colour = (
                (answers[file], RIGHT) if answers[file] == file.parent.name else (f"{answers[file]} ✗", WRONG)
            )
            axis.text(0.5, 0.4, text, color=colour, ha="center", va="center", size=9, weight="bold")
    figure.savefig(ROOT / "docs" / "before-after.png", dpi=110)


def main(names):
    folder = ROOT / "runs" / "examples"
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in DATA.items():
        if "ACCLIMATE_DATA" in os.environ and not (folder / name).exists():
            (folder / name).symlink_to(Path(os.environ["ACCLIMATE_DATA"], source).resolve())
    with chdir(folder), Session() as session:
        for name in names:
            if name == "picture":
                picture()
                continue
            page = ROOT / "docs" / f"{name}.md"
            write_text(page, session.page(page.read_text("utf-8")))


if __name__ == "__main__":
    main(sys.argv[1:] or [*GUIDES, "picture"])
