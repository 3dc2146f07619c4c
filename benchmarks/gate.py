"""Does `compare`'s interval hold, and its gate? A seeded simulation on real predictions. Needs $ACCLIMATE_DATA.

Prints the table in docs/results.md. A plain network from `study label-free` reads 3,000 digits with and without an
adapter. Each trial labels a random sample of their disagreements, and looks after 20, 50 and 200 labels.
"""

import numpy as np

import acclimate
from acclimate.evaluation.intervals import Z, confidence_sequence
from acclimate.studies.label_free import sites
from acclimate.studies.label_free.running import network

LOOKS, TRIALS = (20, 50, 200), 400


def gains(model, x, y, classes, **options):
    """For each image: 1 if the adapter fixes it, −1 if it breaks it, 0 for two wrong answers, and NaN if they agree."""
    acclimate.adapt(model, x[y < classes][:400], "site", **options)
    before, after = (model.predict(x, name).argmax(1) for name in ("source", "site"))
    model.remove("site")
    return np.where(before != after, (after == y).float() - (before == y).float(), np.nan)


def main():
    model, (x, y) = network("report", "usps", "plain"), sites.source_images("mnist", "report")
    x, y, generator = x[:3000], y[:3000], np.random.default_rng(0)
    cases = {f"AdaBN on {classes} classes": gains(model, x, y, classes, method="adabn") for classes in (10, 7, 3)}
    first = cases["AdaBN on 10 classes"]
    differ = ~np.isnan(first)
    cases["The first, with some disagreements left out"] = np.concatenate(
        [first[~differ], first[differ][: (~differ).sum() // 9]]
    )
    print("| Adapter | Differ | True gain | Covered at 20, 50, 200 | At every look | Gate opens | Labels saved |")
    print("|---" * 7 + "|")
    for name, every in cases.items():
        differing = every[~np.isnan(every)]
        for sign, title in ((1, name), (-1, "Swapped")):
            values, share = sign * differing, len(differing) / len(every)
            looks = np.array([
                [confidence_sequence(drawn[:count], len(values)) for count in LOOKS]
                for drawn in (generator.permutation(values) for _ in range(TRIALS))
            ])  # fmt: skip
            covered = (looks[..., 0] <= values.mean() + 1e-9) & (values.mean() - 1e-9 <= looks[..., 1])
            # The labels that a random sample of all images needs for an ordinary interval as narrow as ours at 50.
            needed = (2 * Z * np.nan_to_num(every).std() / (share * np.diff(looks[:, 1]).mean())) ** 2
            cells = [
                f"{share:.0%}",
                f"{100 * share * values.mean():+.1f}",
                ", ".join(f"{c:.1%}" for c in covered.mean(0)),
            ]
            cells += [
                f"{covered.all(1).mean():.1%}",
                f"{(looks[..., 0] >= 0).any(1).mean():.1%}",
                f"{needed / 50:.1f}×",
            ]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
