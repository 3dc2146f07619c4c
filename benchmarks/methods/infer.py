"""`infer` from 64 unlabelled images at each noise level that is left out of a bank of labelled adapters.

Prints the table in docs/results.md. Give a MODEL that was trained on SVHN, or it trains one. Needs $ACCLIMATE_DATA.
"""

import sys

import acclimate
from acclimate import Data
from acclimate.engine.inputs import load_inputs

LEVELS = {"gaussian": (0.1, 0.2, 0.3), "salt-pepper": (0.05, 0.15, 0.25)}
STEPS, TESTED = 300, 5000


def main(path=None):
    model = acclimate.load(path) if path else acclimate.train("svhn:train")
    noises = [f"{family}:{level}" for family, levels in LEVELS.items() for level in levels]
    names = {noise: noise.replace(":", " ") for noise in noises}
    for noise, name in names.items():
        acclimate.adapt(model, Data("svhn:train", noise=noise), name, method="supervised", steps=STEPS)

    print("| Left out | Unadapted | `adabn` | `infer` | Labelled | Seconds |\n" + "|---" * 6 + "|")
    for noise in noises[1::3]:
        few = load_inputs(model, Data("svhn:train", noise=noise, limit=64), labelled=False, seed=0)
        bank = [name for other, name in names.items() if other != noise]
        seconds = acclimate.adapt(model, few, "inferred", bank=bank).seconds
        acclimate.adapt(model, few, "statistics", method="adabn")
        test = Data("svhn:test", noise=noise, limit=TESTED)
        scores = [
            acclimate.evaluate(model, test, d).accuracy for d in ("source", "statistics", "inferred", names[noise])
        ]
        print(f"| {noise} | {' | '.join(f'{100 * score:.1f}' for score in scores)} | {seconds:.2f} |", flush=True)
        model.remove("inferred")
        model.remove("statistics")


if __name__ == "__main__":
    main(*sys.argv[1:])
