"""Office-31's six pairs at 224 pixels, where only the last layers adapt. Needs $ACCLIMATE_DATA and timm.

Prints the tables in docs/results-auto.md. Each photo passes through a network once, and its result is kept in the
cache. So `auto` sees the network as a fixed trunk, its last normalisation if it has one, and a head. The photos are
the second half of each class, at most 20 of them; nothing was tuned on those.
"""

import hashlib
import os
from collections import defaultdict
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch import nn

import acclimate
from acclimate.data.loading import Data, load_images
from acclimate.studies.label_free.sites import MIXES, OFFICE, _drawn
from acclimate.support.files import cache_folder

NETS = {"DINOv2-small": "vit_small_patch14_dinov2.lvd142m", "ResNet-50": "resnet50.a1_in1k"}
SIDE, PER_CLASS, LABELS = 224, 20, (10, 30, 100)
WANTED = acclimate.Preprocessing(size=(SIDE, SIDE), crop=1.0, interpolation="bicubic")


def photos(domain):
    images = load_images(Data(Path(os.environ["ACCLIMATE_DATA"], "office31", domain)), WANTED, None, labelled=True)
    by_class = [(images.labels == label).nonzero()[:, 0] for label in range(31)]
    rows = torch.cat([rows[(len(rows) + 1) // 2 :][:PER_CLASS] for rows in by_class])
    return images.stored(rows), images.labels[rows]


def key_of(image):
    return hashlib.sha256((255 * image).round().byte().numpy().tobytes()).hexdigest()


def kept_trunk(name):
    """A function from images to features that runs the network only on those that it has not met, and the last norm."""
    transformer = "vit" in name
    net = timm.create_model(name, pretrained=True, num_classes=0, **({"img_size": SIDE} if transformer else {})).eval()
    last = nn.Identity()
    if transformer:
        last, net.norm = net.norm, last
    mean, std = (torch.tensor(net.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    path = cache_folder() / f"office-{name}.safetensors"
    known = load_file(path) if path.exists() else {}

    @torch.no_grad()
    def trunk(images):
        keys = [key_of(image) for image in images.detach()]
        for image, key in zip(images, keys, strict=True):
            if key not in known:
                known[key] = net((image[None] - mean) / std)[0].clone()
        return torch.stack([known[key] for key in keys])

    return trunk, last, net.num_features, lambda: save_file(known, path)


def network(trunk, last, width):
    class Trunk(nn.Module):
        def forward(self, images):
            return trunk(images)

    return acclimate.Adaptable(nn.Sequential(Trunk(), last, nn.Linear(width, 31)), preprocessing=WANTED)


def as_pretrained(model, name):
    """The trunk hides the network's size and cost, which `auto` would otherwise see."""
    model.origin = replace(model.origin, net=f"timm:{name}")
    model.backbone = replace(model.backbone, cost=1e10)
    return model


def twenty_lines(features, source, head):
    """Move the site's mean to the source's, then five rounds of nearest centroids by cosine."""
    features = features - features.mean(0) + source.mean(0)
    unit = F.normalize(features)
    members = head(features).softmax(1)
    for _ in range(5):
        members = F.one_hot((unit @ F.normalize(members.T @ unit).T).argmax(1), members.shape[1]).float()
    return members.argmax(1)


def logistic_regression(source, labelled, features):
    """On the source's features and the labelled ones, which count as much in all as the source does."""
    weights = [1.0] * len(source[1]) + [len(source[1]) / len(labelled[1])] * len(labelled[1])
    x, y = (torch.cat(pair) for pair in zip(source, labelled, strict=True))
    fitted = LogisticRegression(C=10, max_iter=200).fit(F.normalize(x) * 8, y, sample_weight=weights)
    return torch.from_numpy(fitted.predict(F.normalize(features) * 8))


def measure(model, source, images, labels, results, counts):
    """Adds each method's accuracy at one site to `results`. With labels, only the other images are scored."""
    features, own = (model.net[:2](x / 255).detach() for x in (images, source[0]))
    head = model.net[2]

    def by_auto(given):
        acclimate.adapt(model, (images, given), replace=True, method="auto")
        return model.predict(images, "target").argmax(1)

    answers = {"Base": head(features).argmax(1), "Twenty lines": twenty_lines(features, own, head)}
    answers["`auto`"] = by_auto(torch.full_like(labels, -1))
    for name, found in answers.items():
        results[name].append(100 * (found == labels).float().mean().item())
    for count in counts:
        few = features[:count], labels[:count]
        answers = {"Logistic regression": logistic_regression((own, source[1]), few, features)}
        answers["`auto`"] = by_auto(labels.where(torch.arange(len(labels)) < count, -1))
        for name, found in answers.items():
            results[name, count].append(100 * (found == labels)[count:].float().mean().item())


def table(headings, rows):
    print("\n".join([f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]))
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main():
    data = {domain: photos(domain) for domain in OFFICE}
    found = defaultdict(lambda: defaultdict(list))
    for title, name in NETS.items():
        trunk, last, width, save = kept_trunk(name)
        untrained = as_pretrained(network(trunk, last, width), name)
        bases = {
            domain: as_pretrained(acclimate.train(data[domain], untrained, head_only=True), name) for domain in OFFICE
        }
        save()
        for source, target in permutations(OFFICE, 2):
            images, labels = data[target]
            for mix in MIXES:
                rows = _drawn(labels, mix, 31 * PER_CLASS, 0, one_a_class=False)
                measure(
                    bases[source], data[source], images[rows], labels[rows], found[title, mix], LABELS * (mix == "even")
                )
        save()

    methods = ("Base", "Twenty lines", "`auto`")
    rows = []
    for (title, mix), results in found.items():
        better = fmean(map(max, results["Base"], results["Twenty lines"]))
        worst = min(new - old for old, new in zip(results["Base"], results["`auto`"], strict=True))
        rows.append(
            [title, mix, *(f"{fmean(results[name]):.1f}" for name in methods), f"{better:.1f}", f"{worst:+.1f}"]
        )
    table(["Network", "Mix", *methods, "The better of the first two", "`auto`'s worst change"], rows)
    rows = []
    for title in NETS:
        for name in ("Logistic regression", "`auto`"):
            means = (fmean(found[title, "even"][name, count]) for count in LABELS)
            rows.append([title, name, *(f"{mean:.1f}" for mean in means)])
    table(["Network", "With labels", *map(str, LABELS)], rows)


if __name__ == "__main__":
    main()
