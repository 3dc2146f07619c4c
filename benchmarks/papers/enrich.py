"""What `train --enrich` changes at the source, at other sites, and after adapting. Needs timm and $ACCLIMATE_DATA.

    python -m benchmarks.papers.enrich

Prints a table in docs/papers.md. The photos are the league's reported pairs, with all classes. Finished runs are kept
in runs/enrich, and a stopped benchmark continues there.
"""

from pathlib import Path

import numpy as np
import torch
from joblib import Memory

import acclimate
from acclimate import Data, cli
from benchmarks.formatting import markdown
from benchmarks.league.sites import PAIRS, Site, site_images, source_images

FOLDER = Path("runs/enrich")
SIDE = 96
DIGIT_SEEDS = 3
LABELS = 30
NETWORKS = {
    "ResNet-18, fine-tuned": ("timm:resnet18.a1_in1k", {"size": SIDE}),
    "ViT-S, head only": ("timm:vit_small_patch16_224.augreg_in21k_ft_in1k", {"size": SIDE, "head_only": True}),
}


def accuracy(model, data):
    return 100 * acclimate.evaluate(model, data, model.domains[-1]).accuracy


def digits(enrich, seed):
    """The accuracy on MNIST, on SVHN, and on SVHN with a `norm` adapter from its labels, as in the paper."""
    model = acclimate.train("mnist:train", "digit-32", enrich=enrich, seed=seed)
    before = accuracy(model, "mnist:test"), accuracy(model, "svhn:test")
    acclimate.adapt(model, Data("svhn:train"), method="supervised", seed=seed)
    return [*before, accuracy(model, "svhn:test")]


def photos(network, source, sites, enrich):
    """For each site, the accuracy on the source's unseen photos, at the site, and there after `auto` with 30 labels."""
    name, options = NETWORKS[network]
    images, labels = source_images(source, SIDE)
    cut = 3 * len(images) // 4
    model = acclimate.train((images[:cut], labels[:cut]), name, enrich=enrich, **options)
    at_source = accuracy(model, (images[cut:], labels[cut:]))
    rows = []
    for site in sites:
        (images, labels), test = site_images(site, SIDE)
        before = accuracy(model, test)
        acclimate.adapt(model, (images, labels.where(torch.arange(len(labels)) < LABELS, -1)))
        rows.append([at_source, before, accuracy(model, test)])
        model.remove("target")
    return rows


def row(title, plain, rich):
    """Each mean without and with `--enrich`, and the standard error of their paired difference."""
    errors = (np.subtract(rich, plain)).std(0, ddof=1) / np.sqrt(len(plain))
    means = zip(np.mean(plain, 0), np.mean(rich, 0), errors, strict=True)
    return [title, *(f"{old:.1f} → {new:.1f} (± {error:.1f})" for old, new, error in means)]


def main():
    cli._keep_freed_memory()
    remembered = Memory(FOLDER, verbose=0).cache
    by_source = {}
    for source, target, corruption, _ in PAIRS["reported"]:
        by_source.setdefault(source, []).append(Site("reported", "", source, target, corruption, "even"))
    rows = []
    for network in NETWORKS:
        sides = [
            [own for source, sites in by_source.items() for own in remembered(photos)(network, source, sites, enrich)]
            for enrich in (False, True)
        ]
        rows.append(row(f"{network}, {len(sides[0])} sites", *sides))
    sides = [[remembered(digits)(enrich, seed) for seed in range(DIGIT_SEEDS)] for enrich in (False, True)]
    rows.append(row(f"MNIST to SVHN, {DIGIT_SEEDS} seeds", *sides))
    print(*markdown(["Plain → enriched", "At the source", "At the site", "After adapting"], rows), sep="\n")


if __name__ == "__main__":
    main()
