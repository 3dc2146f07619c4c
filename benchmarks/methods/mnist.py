"""A `digit-32` from SVHN meets MNIST and noise without labels. Needs $ACCLIMATE_DATA.

Prints the table in docs/results-auto.md. The base is trained once, into acclimate's cache.
"""

import time

import acclimate
from acclimate import Data, cli
from acclimate.data.loading import load_images
from acclimate.support.files import cache_folder

BASE = cache_folder() / "benchmarks" / "svhn.safetensors"
SEEN, SCORED, FIVES = 10_000, 5000, 400
NOISE = "salt-pepper:0.15"


def sites(model):
    """A title, the images to adapt to, those to score, and the options."""
    yield "MNIST, `--mix source`", Data("mnist:train"), Data("mnist:test"), {"mix": "source"}
    noisy = Data("svhn:train", noise=NOISE, limit=SEEN), Data("svhn:test", noise=NOISE, limit=SCORED)
    yield "Salt and pepper 0.15, `--source`", *noisy, {"source": "svhn:train"}
    digits = load_images(Data("mnist:test"), model.preprocessing, None, labelled=True)
    rows = (digits.labels == 5).nonzero()[:FIVES, 0]
    yield f"{FIVES} MNIST fives", digits.stored(rows), (digits.stored(rows), digits.labels[rows]), {}


def row(model, title, seen, scored, options):
    acclimate.adapt(model, seen, "adabn", method="adabn", unlabelled=True, replace=True)
    start = time.process_time()
    result = acclimate.adapt(model, seen, "by auto", unlabelled=True, replace=True, **options)
    seconds = time.process_time() - start
    scores = [100 * acclimate.evaluate(model, scored, name).accuracy for name in ("source", "adabn", "by auto")]
    return [title, *(f"{score:.1f}" for score in scores), result.chosen, f"{seconds:.0f}"]


def main():
    cli._keep_freed_memory()
    if not BASE.exists():
        acclimate.train("svhn:train", "digit-32").save(BASE)
    model = acclimate.load(BASE)
    print("| Site | Base | `adabn` | `auto` | Chosen | CPU seconds |\n|---|---|---|---|---|---|")
    for site in sites(model):
        print(f"| {' | '.join(row(model, *site))} |", flush=True)


if __name__ == "__main__":
    main()
