"""Where `--domain auto` sends the test images of SVHN, MNIST and USPS, and images like none of them.

    python benchmarks/routing.py MODEL

MODEL is trained on SVHN. Needs $ACCLIMATE_DATA.
"""

import sys
from collections import Counter

import acclimate
from acclimate import Data
from acclimate.engine.inputs import load_inputs

WANTED = {
    "svhn": ("source", Data("svhn:test")),
    "mnist": ("mnist", Data("mnist:test")),
    "usps": ("usps", Data("usps:test")),
    "rendered, unknown": ("source", Data("rendered:test", limit=2000)),
    "noisy mnist, unknown": ("source", Data("mnist:test", noise="gaussian:0.3", limit=2000)),
}


def main(path):
    model = acclimate.load(path)
    for name in ("mnist", "usps"):
        acclimate.adapt(model, Data(f"{name}:train", limit=2000), name, method="adabn")
    print("| Images | Belong to | Routed there, % |\n|---|---|---|")
    for title, (domain, data) in WANTED.items():
        images = load_inputs(model, data, labelled=False, seed=0)
        routes = Counter(name for batch in images.batches(256) for name in model.route(batch))
        print(f"| {title} | {domain} | {100 * routes[domain] / len(images):.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
