"""`drift` on 200 images of each site in the benchmark's reported half. Needs $ACCLIMATE_DATA and the extra `study`.

Prints the table in docs/fleet.md.
"""

from collections import Counter, defaultdict

import acclimate
from acclimate.studies.label_free import sites
from acclimate.studies.label_free.running import network

IMAGES, COSTLY = 200, 0.05


def main():
    causes = defaultdict(Counter)
    for plan in (plan for plan in sites.plans("report") if plan.seen == plan.scored):
        model, (images, labels) = network(plan.half, plan.source, plan.net), plan.images()
        kind = f"No shift, {'an even' if plan.mix == 'even' else 'another'} class mix"
        if plan.shifted:
            # What a shift costs is measured against unshifted images with the same class mix.
            pixels, classes = sites.part(plan.source, plan.half, "site")
            rows = sites._drawn(classes, plan.mix, IMAGES, sites.derive(plan.name), plan.source == "imagenet")
            home = acclimate.evaluate(model, (sites._at_size(pixels[rows], plan.source), classes[rows])).accuracy
            cost = home - acclimate.evaluate(model, (images[:IMAGES], labels[:IMAGES])).accuracy
            kind = "A shift that costs over 5 points" if cost > COSTLY else "A milder shift"
        causes[kind][acclimate.drift(model, images[:IMAGES]).cause] += 1
    print("| Sites | Count | `appearance` | `class-mix` | No drift |\n" + "|---" * 5 + "|")
    for kind, found in sorted(causes.items()):
        print(f"| {kind} | {found.total()} | {found['appearance']} | {found['class-mix']} | {found[None]} |")


if __name__ == "__main__":
    main()
