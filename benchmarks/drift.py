"""`drift` on 200 images of each site in the benchmark's reported half. Needs $ACCLIMATE_DATA and the extra `study`.

Prints the table in docs/fleet.md. With the argument `tune`, the reported half's images meet the networks of the tuning
half, which spares training the others. Office-31 is then left out, as its halves have different kinds of network.
"""

import sys
from collections import Counter, defaultdict
from functools import partial
from typing import get_args

import torch

import acclimate
from acclimate.api.drifting import Cause
from acclimate.studies.label_free import sites
from acclimate.studies.label_free.networks import SMALL
from acclimate.studies.label_free.running import network

IMAGES, DRAWS, COSTLY = 200, 5, 0.05


def unshifted(plan, rows):
    pixels, classes = sites.part(plan.source, plan.half, "site")
    rows = rows(classes)[:IMAGES]
    return sites._at_size(pixels[rows], plan.source), classes[rows]


def at_home(plan, model):
    """Random draws of the network's own domain: as they are, and from a camera with a fault."""
    small = plan.net in SMALL
    for _ in range(DRAWS if small else 1):  # there are hardly more photos than one draw takes
        images, _ = unshifted(plan, lambda classes: torch.randperm(len(classes)))
        yield "No shift, drawn at random", acclimate.drift(model, images).cause
        if small:
            yield "No shift, 32 images", acclimate.drift(model, images[:32]).cause
    grain = 2 * torch.randn(images[:32].shape)
    yield "Frozen on one frame, with grain", acclimate.drift(model, (images[0] + grain).clamp(0, 255).byte()).cause
    if plan.source not in sites.BLOOD:  # a cell has no top
        kind = "digits" if small else "photos"
        yield f"Upside-down {kind}", acclimate.drift(model, images.flip(2, 3)).cause


def adapted(model, images):
    """An adapter's record is of the images that it was fitted on, and new ones must still pass."""
    model = model.on(model.device)
    acclimate.adapt(model, images[: len(images) // 2], effort="quick")
    return acclimate.drift(model, images[len(images) // 2 :]).cause


def main(half="report"):
    torch.manual_seed(0)
    causes, networks = defaultdict(Counter), set()
    for plan in (plan for plan in sites.plans("report") if plan.seen == plan.scored):
        if half != plan.half and plan.source in sites.OFFICE:
            continue
        model, (images, labels) = network(half, plan.source, plan.net), plan.images()
        if model.domain("source").appearance.content is None:  # an earlier release left it in the cache
            acclimate.profile(model, sites.source_images(plan.source, half))
        if (plan.source, plan.net) not in networks and plan.source not in sites.OFFICE:  # that has no unseen photos
            networks.add((plan.source, plan.net))
            for kind, cause in at_home(plan, model):
                causes[kind][cause] += 1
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
        if plan.shifted and plan.mix == "skewed" and plan.net in SMALL:
            causes["No shift since adapting to the site"][adapted(model, images)] += 1
    print("| Sites | Count | `frozen` | `appearance` | `content` | `class-mix` | No drift |\n" + "|---" * 7 + "|")
    for kind, found in sorted(causes.items(), reverse=True):
        print(f"| {kind} | {found.total()} | {' | '.join(str(found[cause]) for cause in (*get_args(Cause), None))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
