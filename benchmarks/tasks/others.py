"""Each task on a real shift: blood cells from one laboratory to another. Needs $ACCLIMATE_DATA.

Prints the table in docs/results.md. A plain network learns each task on `pbc`, is adapted on `bccd`'s training split,
and is scored on its test split. A multi-label image shows two cells, and the regression counts its white cells.
"""

import os
from pathlib import Path

import torch
import torch.nn.functional as F

import acclimate
from acclimate.data.loading import load_images
from benchmarks.small.networks import untrained

WHITE = 2


def cells(laboratory, split, task):
    folder = Path(os.environ["ACCLIMATE_DATA"], "blood", laboratory, split)
    images = load_images(folder, acclimate.Preprocessing(size=24), None, labelled=True).shuffled(0)
    x, y = images.pixels[images.rows], images.labels
    if task == "binary":
        return x, y == WHITE
    pairs = F.interpolate(torch.cat([x, x.roll(1, 0)], dim=3) / 255, 24, mode="bilinear", antialias=True)
    counts = F.one_hot(y) + F.one_hot(y.roll(1, 0))
    return pairs, counts > 0 if task == "multi-label" else counts[:, WHITE].float()


def main():
    print("| Task | Metric | At `pbc` | At `bccd` | Adapted without labels | With labels |\n" + "|---" * 6 + "|")
    for task, outputs in (("binary", 1), ("multi-label", 3), ("regression", 1)):
        torch.manual_seed(0)
        source, site, test = cells("pbc", "train", task), cells("bccd", "train", task), cells("bccd", "test", task)
        net = acclimate.Adaptable(untrained("plain", outputs).net, example=source[0], task=task)
        model = acclimate.train(source, net, steps=300, backbone_rate=5e-3)
        acclimate.adapt(model, site, "without", unlabelled=True, steps=150)
        acclimate.adapt(model, site, "with", steps=150)
        runs = [(cells("pbc", "test", task), "source"), *((test, domain) for domain in model.domains)]
        scores = [acclimate.evaluate(model, data, domain).metrics for data, domain in runs]
        for metric in ("balanced_accuracy", "auroc", "mean_average_precision", "f1", "mae"):
            if metric in scores[0]:
                print(
                    f"| `{task}` | `{metric}` | {' | '.join(f'{score[metric]:.3f}' for score in scores)} |", flush=True
                )


if __name__ == "__main__":
    main()
