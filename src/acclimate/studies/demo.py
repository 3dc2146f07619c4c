"""The whole job on data that needs no download: train, choose images to label, adapt, and measure."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from acclimate.api.adapting import adapt
from acclimate.api.labelling import label
from acclimate.api.scoring import evaluate
from acclimate.api.training import train
from acclimate.data.images import CPU, Images
from acclimate.data.loading import Data
from acclimate.data.sheets import read_sheet
from acclimate.datasets.rendered import render
from acclimate.engine.inputs import load_inputs
from acclimate.model import Adaptable
from acclimate.reports.labelling.sheet import write_sheet
from acclimate.support import SOURCE
from acclimate.support.files import PathLike, atomic, check_writable

NET = "digit-16"
NOISE = "salt-pepper:0.15"
IMAGES, LABELS = 600, 60  # of each site
SHOWN = 10
RIGHT, WRONG = "#1a7f37", "#cf222e"


def run_demo(out: PathLike = "acclimate-demo", *, steps: int = 600, seed: int = 0, **settings: Any) -> dict[str, Any]:
    """Train on rendered digits, then adapt to handwriting and to noise from a few labels each.

    Args:
        out: The folder for the model, the adapters and a picture.
        steps: The length of the training.

    Example:
        >>> acclimate.run_demo("demo")["domains"]
    """
    out = Path(out)
    picture = check_writable(out / "demo.png")
    run: dict[str, Any] = {name: settings[name] for name in ("device", "precision") if name in settings}
    rendered, rendered_test = render(min(12_000, 64 * steps), ("demo", seed)), render(1000, "demo test")
    model = train(rendered, NET, steps=steps, seed=seed, **settings)
    model.save(out / "model.safetensors")

    # Alpaydin and Kaynak's 8×8 handwritten digits, which ship with scikit-learn.
    digits = load_digits()
    x, y = (digits.images / 16).astype(np.float32), digits.target
    sites = {
        "handwriting": (Data(x[:IMAGES]), y, (x[IMAGES:], y[IMAGES:])),
        "noise": (Data(rendered[0][:IMAGES], noise=NOISE), rendered[1], Data(rendered_test, noise=NOISE)),
    }
    rows, tests = [], {}
    for name, (site, truth, test) in sites.items():
        with tempfile.TemporaryDirectory() as folder:
            sheet = Path(folder, "labels.csv")
            label(model, site, sheet, [], count=LABELS, seed=seed, **run)
            answers = [replace(row, label=str(int(truth[int(row.item)]))) for row in read_sheet(sheet) or ()]
            write_sheet(sheet, answers)  # in place of a person
            labelled = replace(site, labels=sheet)
            verdict = adapt(model, labelled, name, steps=max(1, steps // 4), seed=seed, **settings).verdict
        path = out / f"{name}.safetensors"
        model.save_adapter(name, path)
        tests[name] = load_inputs(model, test, labelled=True, seed=seed)
        before, after = (evaluate(model, tests[name], domain, seed=seed, **run).accuracy for domain in (SOURCE, name))
        rows.append(
            {"domain": name, "verdict": verdict, "before": before, "after": after, "bytes": path.stat().st_size}
        )

    result = {
        "net": NET,
        "labels": LABELS,
        "accuracy": evaluate(model, rendered_test, seed=seed, **run).accuracy,
        "bytes": (out / "model.safetensors").stat().st_size,
        "domains": rows,
        "picture": str(picture),
    }
    with atomic(picture) as partial:
        _draw(model, rendered_test[0], tests, result).savefig(partial, format="png", dpi=110)
    return result


def _draw(model: Adaptable, source: torch.Tensor, tests: dict[str, Images], result: dict[str, Any]) -> Figure:
    """The first test images of each domain, with the digit that was read before and after adapting."""
    figure = Figure(figsize=(9, 4.9), layout="constrained")
    titles = [f"Trained on printed digits: {100 * result['accuracy']:.1f} %"] + [
        f"{row['domain'].capitalize()}: {100 * row['before']:.1f} % → {100 * row['after']:.1f} % "
        f"with {LABELS} labels, and an adapter of {row['bytes'] / 1024:.1f} KiB"
        for row in result["domains"]
    ]
    panels = figure.subfigures(len(titles), 1, height_ratios=[1] + [1.2] * len(tests), squeeze=False).ravel()
    for panel, title, name in zip(panels, titles, [SOURCE, *tests], strict=True):
        panel.suptitle(title, x=0.01, ha="left", fontweight="bold")
        images = source[:SHOWN] / 255 if name == SOURCE else next(tests[name].batches(SHOWN, CPU))
        axes = panel.subplots(1, SHOWN)
        for axis, image in zip(axes, images, strict=True):
            axis.imshow(image.permute(1, 2, 0).clamp(0, 1).numpy())
            axis.set_axis_off()
        if name == SOURCE:
            continue
        for x, domain in ((0.22, SOURCE), (0.78, name)):
            guesses = model.predict(images, domain).argmax(1).tolist()
            for axis, guess, true in zip(axes, guesses, tests[name].labels.tolist(), strict=False):
                style: dict[str, Any] = {"transform": axis.transAxes, "ha": "center", "va": "top", "size": 13}
                axis.text(x, -0.06, str(guess), color=RIGHT if guess == true else WRONG, weight="bold", **style)
                if domain == SOURCE:
                    axis.text(0.5, -0.06, "→", color="grey", **style)
    return figure
