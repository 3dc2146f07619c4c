"""`drift` on 200 images of each site in the benchmark's reported half. Needs $ACCLIMATE_DATA and the extra `dev`.

Prints a table in docs/results-serving.md. With `cameras` it prints the other, on false alarms and faulty cameras.
"""

import sys
from collections import Counter, defaultdict
from functools import partial
from itertools import groupby
from typing import get_args

import torch

import acclimate
from acclimate.api.drifting import Cause
from benchmarks.small import sites
from benchmarks.small.networks import SMALL, network

IMAGES, DRAWS, COSTLY = 200, 5, 0.05


def unshifted(plan, rows):
    pixels, classes = sites.part(plan.source, plan.half, "site")
    rows = rows(classes)[:IMAGES]
    return sites._at_size(pixels[rows], plan.source), classes[rows]


def main():
    torch.manual_seed(0)
    causes = defaultdict(Counter)
    for plan in (plan for plan in sites.plans("report") if plan.seen == plan.scored):
        model = network(plan.half, plan.source, plan.net)
        images, labels = plan.images()
        kind = "No shift, under a set class mix"
        if plan.shifted:
            # What a shift costs is measured against unshifted images with the same class mix.
            same_mix = partial(
                sites._drawn,
                mix=plan.mix,
                most=IMAGES,
                seed=sites.derive(plan.name),
                one_a_class=plan.source == "imagenet",
            )
            home, away = unshifted(plan, same_mix), (images[:IMAGES], labels[:IMAGES])
            cost = acclimate.evaluate(model, home).accuracy - acclimate.evaluate(model, away).accuracy
            kind = "A shift that costs over 5 points" if cost > COSTLY else "A milder shift"
        causes[kind][acclimate.drift(model, images[:IMAGES]).cause] += 1
    show(causes)


def at_home(plan, model):
    """Images of the network's own domain: as they are, and from a camera with a fault."""
    small = plan.net in SMALL
    for _ in range(DRAWS if small else 1):  # there are hardly more photos than one draw takes
        images, _ = unshifted(plan, lambda classes: torch.randperm(len(classes)))
        yield "Unchanged, 200 images", acclimate.drift(model, images).cause
        yield "Unchanged, 32 images", acclimate.drift(model, images[:32]).cause
    for mix in sites.MIXES[1:] if small else ():
        mixed, _ = unshifted(plan, partial(sites._drawn, mix=mix, most=IMAGES, seed=0, one_a_class=False))
        yield "Unchanged, under another class mix", acclimate.drift(model, mixed).cause
    grain = 2 * torch.randn(images[:32].shape)
    yield "One frame, with grain", acclimate.drift(model, (images[0] + grain).clamp(0, 255).byte()).cause
    if plan.source not in sites.BLOOD:  # a cell has no top
        yield f"Upside-down {'digits' if small else 'photos'}", acclimate.drift(model, images.flip(2, 3)).cause


def cameras():
    torch.manual_seed(0)
    causes = defaultdict(Counter)
    plans = [plan for plan in sites.plans("report") if not plan.corruption or plan.net not in SMALL]
    for (source, net), own in groupby(plans, lambda plan: (plan.source, plan.net)):
        if source in sites.OFFICE:  # that has no unseen photos
            continue
        own = list(own)
        model = network("report", source, net)
        for kind, cause in at_home(own[0], model):
            causes[kind][cause] += 1
        for other in [other for other in own if other.data != source and other.mix == "skewed"][:1]:
            old, new = other.images()[0].chunk(2)
            site = model.on(model.device)
            acclimate.adapt(site, old, effort="quick")
            causes["Unchanged since adapting to a site"][acclimate.drift(site, new).cause] += 1
    show(causes)


def show(causes):
    print("| Sites | Count | `frozen` | `appearance` | `content` | `class-mix` | No drift |\n" + "|---" * 7 + "|")
    for kind, found in sorted(causes.items(), reverse=True):
        print(f"| {kind} | {found.total()} | {' | '.join(str(found[cause]) for cause in (*get_args(Cause), None))} |")


if __name__ == "__main__":
    cameras() if sys.argv[1:] == ["cameras"] else main()
