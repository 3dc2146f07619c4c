"""`rehearse` and `match` beside plain baselines. Needs $ACCLIMATE_DATA.

    python -m benchmarks.methods.rehearse                          rehearsal
    python -m benchmarks.methods.rehearse match [CORRUPTION]...    matching, which downloads a transformer

Prints the tables in docs/results-auto.md. Both methods were tuned on other images, and on other corruptions.
"""

import copy
import functools
import math
import sys
import time

import torch

import acclimate
from acclimate import Data
from acclimate.data.loading import load_images
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.methods import match
from benchmarks.small import networks, sites

NORMS = {"plain": "batch", "group": "group"}
UNMODELLED = ("jpeg_compression:5", "pixelate:5", "elastic_transform:1", "frost:2")
LABORATORIES = (("pbc", "plain", "bccd"), ("bccd", "group", "pbc"))
PHOTO_CORRUPTIONS = ("shot_noise:3", "defocus_blur:2", "contrast:4")
VIT = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"
PHOTOS, VIT_SIDE = 80, 112
SEEDS = 2


def heading(*cells):
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def row(*cells):
    print(f"| {' | '.join(cells)} |")


def timed(function, *args, **options):
    began = time.process_time()
    return function(*args, **options), time.process_time() - began


def accuracy(model, data, domain="source"):
    return f"{100 * acclimate.evaluate(model, data, domain).accuracy:.1f}"


def adapted(model, site, test, **options):
    """The accuracy, the result, and the CPU seconds of `adapt`."""
    model = copy.copy(model)
    result, seconds = timed(acclimate.adapt, model, site, **options)
    return accuracy(model, test, "target"), result, seconds


def small_site(name, source, net, site, test):
    model = networks.network("tune", source, net)
    adabn = adapted(model, site, test, method="adabn")[0] if net == "plain" else "–"
    options = {"method": "rehearse", "source": sites.source_images(source, "tune")}
    runs = [adapted(model, site, test, **options, seed=seed) for seed in range(SEEDS)]
    _, result, seconds = runs[0]
    scores = ", ".join(run[0] for run in runs)
    row(name, NORMS[net], accuracy(model, test), adabn, scores, f"{result.rehearsal.explained:.0%}", f"{seconds:.0f}")


def small(pixels):
    return conform(pixels, Preprocessing(size=sites.SMALL_SIDE))


def small_networks():
    heading("Site", "Norm", "Base", "`adabn`", "`rehearse`, by seed", "Explained", "CPU seconds")
    digits = load_images(Data("svhn:test", limit=1400), Preprocessing(size=32), None, labelled=True)
    for number, corruption in enumerate(UNMODELLED):
        pixels = small(sites._corrupted(digits.stored(slice(None)), corruption, 0))
        test = pixels[400:], digits.labels[400:]
        small_site(f"SVHN, {corruption}", "svhn", list(NORMS)[number % 2], pixels[:400], test)
    for source, net, laboratory in LABORATORIES:
        pixels, labels = sites.part(laboratory, "report", "site")
        test = small(pixels[labels != 1]), labels[labels != 1]
        small_site(f"`{source}` to `{laboratory}`, no red cells", source, net, test[0], test)


def photos(role, corruption=""):
    pixels, labels = (part[:PHOTOS] for part in sites.part("imagenet", "report", role))
    return sites._corrupted(pixels, corruption, 0), labels


def in_passes(model, site, **options):
    """The base's accuracy, the adapter's, and the time of `adapt` in passes of the base over the site."""
    base, one_pass = timed(accuracy, model, site)
    score, _, seconds = adapted(model, site[0], site, **options)
    return base, score, f"{seconds / one_pass:.0f}"


@functools.cache
def profiled_transformer():
    model = acclimate.load(VIT, size=VIT_SIDE)
    acclimate.profile(model, photos("source"))
    return model


def transformer(corruption):
    """All three take the same steps, which for `tent` and `infomax` are fewer than their default."""
    model = profiled_transformer()
    length = {"steps": math.ceil(match.EPOCHS * PHOTOS / match.COSTLY_BATCH), "batch_size": match.COSTLY_BATCH}
    site = photos("site", corruption)
    others = [adapted(model, site[0], site, method=method, **length)[0] for method in ("tent", "infomax")]
    base, *matched = in_passes(model, site, method="match")
    row(corruption, base, *others, *matched)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["match"]:
        heading("ViT-S", "Base", "`tent`", "`infomax`", "`match`", "Passes of `match`")
        for name in sys.argv[2:] or PHOTO_CORRUPTIONS:
            transformer(name)
    else:
        small_networks()
