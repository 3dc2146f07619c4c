"""What `adapt --start` saves after the base has changed. Needs $ACCLIMATE_DATA and the extra `dev`.

Prints the table in docs/results.md. A plain network learns SVHN and gets an adapter for USPS. It is then either trained
further on other SVHN images, or trained anew.
"""

import tempfile
import time

import numpy as np

import acclimate
from acclimate import Data, cli
from benchmarks.small import networks, sites

SEEDS, SITE = range(3), Data("usps:train", limit=600)


def main(folder):
    cli._keep_freed_memory()
    old, more = (sites.source_images("svhn", half) for half in ("tune", "report"))
    results = {}
    for seed in SEEDS:
        base, anew = (networks.trained("plain", 10, *images, 400, (seed, n)) for n, images in enumerate((old, more)))
        acclimate.adapt(base, SITE, "site", method="supervised", seed=seed)
        base.save_adapter("site", file := f"{folder}/old.safetensors")
        for title, new in {"Trained further": acclimate.train(more, base, steps=100), "Trained anew": anew}.items():
            for start in (None, file):
                began, model = time.perf_counter(), new.on(new.device)
                acclimate.adapt(model, SITE, "site", method="supervised", start=start, seed=seed)
                seconds = time.perf_counter() - began
                accuracy = 100 * acclimate.evaluate(model, "usps:test", "site").accuracy
                results.setdefault(title, {}).setdefault(start, []).append((accuracy, seconds))
    print("| The new base was | Afresh | Seconds | With `--start` | Seconds |\n" + "|---" * 5 + "|")
    for title, ways in results.items():
        runs = [np.array(values).T for values in ways.values()]
        print(f"| {title} | {' | '.join(f'{a.mean():.1f} ± {a.std(ddof=1):.1f} | {s.mean():.1f}' for a, s in runs)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
