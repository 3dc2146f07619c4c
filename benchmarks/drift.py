"""`drift` on 200 images of each site in the benchmark's reported half. Needs $ACCLIMATE_DATA and the extra `study`.

Prints the table in docs/fleet.md.
"""

from collections import Counter, defaultdict
from functools import partial

import torch

import acclimate
from acclimate.studies.label_free import sites
from acclimate.studies.label_free.running import network

IMAGES, DRAWS, COSTLY = 200, 5, 0.05


def unshifted(plan, rows):
    pixels, classes = sites.part(plan.source, plan.half, "site")
    rows = rows(classes)[:IMAGES]
    return sites._at_size(pixels[rows], plan.source), classes[rows]


def main():
    torch.manual_seed(0)
    causes, networks = defaultdict(Counter), set()
    for plan in (plan for plan in sites.plans("report") if plan.seen == plan.scored):
        model, (images, labels) = network(plan.half, plan.source, plan.net), plan.images()
        if (plan.source, plan.net) not in networks and plan.source not in sites.OFFICE:  # that has no unseen photos
            networks.add((plan.source, plan.net))
            for _ in range(DRAWS):
                home = unshifted(plan, lambda classes: torch.randperm(len(classes)))
                causes["No shift, drawn at random"][acclimate.drift(model, home[0]).cause] += 1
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
    print("| Sites | Count | `appearance` | `class-mix` | No drift |\n" + "|---" * 5 + "|")
    for kind, found in sorted(causes.items(), reverse=True):
        print(f"| {kind} | {found.total()} | {found['appearance']} | {found['class-mix']} | {found[None]} |")


if __name__ == "__main__":
    main()
