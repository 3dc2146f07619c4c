"""A `digit-32` from SVHN meets four sites without labels, with the defaults. Needs $ACCLIMATE_DATA.

Prints the table in docs/results-auto.md. The base is trained into runs/svhn.safetensors, unless that file exists.
"""

import time
from pathlib import Path

from pretrained import table

import acclimate
from acclimate import Data, cli
from acclimate.data.loading import load_images

BASE = Path("runs/svhn.safetensors")
SEEN, SCORED, FIVES = 10_000, 5000, 400
NOISE = "salt-pepper:0.15"


def sites(model):
    """A title, the images to adapt to, those to score, and the source's images."""
    yield "MNIST", Data("mnist:train"), Data("mnist:test"), None
    noisy = Data("svhn:train", noise=NOISE, limit=SEEN), Data("svhn:test", noise=NOISE, limit=SCORED)
    yield "Salt and pepper 0.15, with source images", *noisy, "svhn:train"
    yield "Salt and pepper 0.15", *noisy, None
    digits = load_images(Data("mnist:test"), model.preprocessing, None, labelled=True)
    rows = (digits.labels == 5).nonzero()[:FIVES, 0]
    yield f"{FIVES} MNIST fives", digits.stored(rows), (digits.stored(rows), digits.labels[rows]), None


def row(model, title, seen, scored, source):
    acclimate.adapt(model, seen, "adabn", method="adabn", unlabelled=True, replace=True)
    start = time.process_time()
    result = acclimate.adapt(model, seen, "by auto", source=source, unlabelled=True, replace=True)
    seconds = time.process_time() - start
    scores = [
        f"{100 * acclimate.evaluate(model, scored, name).accuracy:.1f}" for name in ("source", "adabn", "by auto")
    ]
    expected = " to ".join(f"{100 * end:+.0f}" for end in result.expected_gain)
    return [title, *scores, expected, f"`{result.verdict}`", result.chosen, f"{seconds:.0f}"]


def main():
    cli._keep_freed_memory()
    if not BASE.exists():
        BASE.parent.mkdir(exist_ok=True)
        acclimate.train("svhn:train", "digit-32").save(BASE)
    model = acclimate.load(BASE)
    headings = ["Site", "Base", "`adabn`", "`auto`", "Expected gain", "Verdict", "Chosen", "CPU seconds"]
    table(headings, (row(model, *site) for site in sites(model)))


if __name__ == "__main__":
    main()
