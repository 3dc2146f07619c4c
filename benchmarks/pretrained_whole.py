"""Whole transformers at 112 and 128 pixels: accuracy, and time in passes of `predict`. Needs $ACCLIMATE_DATA and timm.

Prints the table in docs/results-auto.md. The images are the second half of each data set; nothing was tuned on those.
Time is the process's, so that other work on the machine does not count.
"""

import copy
import time

import torch
from pretrained import table, twenty_lines

import acclimate
from acclimate import cli
from acclimate.data.preprocessing import conform, normalise
from acclimate.studies.label_free.sites import SitePlan, source_images

VIT, DINO = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k", "timm:vit_small_patch14_dinov2.lvd142m"
IMAGES, SOURCE_IMAGES, LABELS = 200, 250, 30
SITES = [
    ("ViT-S", VIT, 128, "imagenet", "imagenet", "speckle_noise:3", "even"),
    ("DINOv2-small", DINO, 112, "amazon", "webcam", "", "even"),
]
WAYS = {
    "`auto`, quick": {"unlabelled": True, "effort": "quick"},
    "`auto`": {"unlabelled": True},
    "TENT": {"method": "tent", "steps": 2 * IMAGES // 32},
    f"`auto`, {LABELS} labels": {},
}


def timed(call, *arguments, **options):
    start = time.process_time()
    return call(*arguments, **options), time.process_time() - start


def base_of(name, size, source):
    pixels, labels = source_images(source, "report")
    every = max(1, len(labels) // SOURCE_IMAGES)
    data = pixels[::every], labels[::every]
    model = acclimate.load(name, size=size)
    if source != "imagenet":
        return acclimate.train(data, model, head_only=True), data[0]
    acclimate.profile(model, data)
    return model, data[0]


@torch.no_grad()
def by_hand(model, source, images):
    head, features = model.net.get_submodule(model.backbone.head), []
    plain = copy.deepcopy(model.net)
    plain.get_submodule(model.backbone.head).register_forward_pre_hook(lambda _, args: features.append(args[0]))
    for pixels in (source, images):
        plain(normalise(conform(pixels, model.preprocessing) / 255, model.preprocessing))
    return twenty_lines(features[1], features[0], head)


def measure(title, name, size, source, data, corruption, mix):
    model, own = base_of(name, size, source)
    images, labels = SitePlan("report", source, name, data, corruption, mix, IMAGES, IMAGES).images()
    few = labels.where(torch.arange(len(labels)) < LABELS, -1)

    def score(answers):
        return f"{100 * (answers == labels)[LABELS:].float().mean():.1f}"

    base, one_pass = timed(model.predict, images)
    row = [f"{title}, {source} to {' '.join(filter(None, (data, corruption)))}", score(base.argmax(1))]
    row.append(score(by_hand(model, own, images)))
    runs = [((images, few), options) for options in WAYS.values()]
    runs.append(((images[:LABELS], labels[:LABELS]), {"method": "supervised", "steps": 30, "batch_size": 16}))
    for given, options in runs:
        _, seconds = timed(acclimate.adapt, model, given, replace=True, **options)
        row.append(f"{score(model.predict(images, 'target').argmax(1))} ({seconds / one_pass:.1f})")
    return row


if __name__ == "__main__":
    cli._keep_freed_memory()
    rows = (measure(*site) for site in SITES)
    table(["Site", "Base", "Twenty lines", *WAYS, f"Norm tuning, {LABELS} labels"], rows)
