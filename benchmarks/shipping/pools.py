"""Real predictions of a base and an adapter, for each task, from which gate.py draws its sites."""

import bisect
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import acclimate
from acclimate.backbones.detectors.boxes import CLASS, iou
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.baseline import Baseline, side_by_side
from acclimate.evaluation.disputes import counts_of, disputes_for
from acclimate.evaluation.gain import Trial, measure_gain
from acclimate.evaluation.intervals import ALPHA
from acclimate.evaluation.sampling import decisive, informative
from acclimate.evaluation.units import Order
from acclimate.summaries.duplicates import thumbnails
from acclimate.support.rows import select
from benchmarks.league.sites import cell_photos

ROOT = Path(os.environ["ACCLIMATE_DATA"])
RUNTIME = Runtime.choose("cpu", "fp32")


class Hinge(acclimate.Task):
    def loss(self, outputs, labels):
        return self.errors(outputs, labels).mean()

    def errors(self, outputs, labels):
        return (1 - outputs[:, 0] * labels).relu()

    def metrics(self, predictions, labels):
        return {"hinge": self.loss(predictions, labels)}


# A task, its labels from the digit, and its number of outputs.
DIGITS = {
    "Classes": ("classification", lambda y: y, 10),
    "Binary": ("binary", lambda y: (y > 4).long(), 1),
    "Multi-label": ("multi-label", lambda y: torch.stack([y > 4, y % 2 == 1, y % 3 == 0], 1), 3),
    "Regression": ("regression", lambda y: y - 4.5, 1),
    "Own task": (Hinge(), lambda y: 2 * (y > 4) - 1, 1),
}


def unchecked(source):
    """The shift is meant, and is no misreading."""
    return acclimate.Data(source, check=False)


def usps(split):
    data = np.load(ROOT / "usps" / f"{split}.npz")
    return torch.tensor(data["images"]).permute(0, 3, 1, 2) / 255, torch.tensor(data["labels"]).long()


def digits(task, label, outputs):
    def block(inputs, width):
        convolution = nn.Conv2d(inputs, width, 3, padding=1, padding_mode="replicate")
        return [convolution, nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]

    x, y = usps("train")
    net = nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(256, outputs))
    untrained = acclimate.Adaptable(net, example=x[:8], task=task)
    model = acclimate.train(
        unchecked((x[:3000], label(y[:3000]))), untrained, steps=150, backbone_rate=1e-2, precision="fp32"
    )
    acclimate.adapt(model, unchecked(0.4 * x[:400] + 0.4), "site", method="adabn", precision="fp32")
    x, y = usps("test")
    return Pool(model, torch.cat([0.4 * x + 0.4, x]), label(y.repeat(2)), len(x), folder=1000, sheet=100)


def camvid(part):
    files = sorted((ROOT / "camvid" / part / "images").iterdir())
    images = np.stack([Image.open(file).reduce(3) for file in files])
    masks = np.stack([Image.open(ROOT / "camvid" / part / "masks" / f"{file.stem}.png") for file in files])
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks[:, 1::3, 1::3]).long()


def streets():
    model = acclimate.train(camvid("day/train"), "unet", steps=120, batch_size=4, calibration=32, precision="fp32")
    dusk, day = camvid("dusk/test"), camvid("day/test")
    acclimate.adapt(model, unchecked(camvid("dusk/train")[0]), "site", method="adabn", precision="fp32")
    return Pool(model, torch.cat([dusk[0], day[0]]), torch.cat([dusk[1], day[1]]), len(dusk[0]), folder=100, sheet=20)


def cells():
    """One pool with every box drawn, and one whose labels are the answers to the page."""
    model = acclimate.train(ROOT / "detection/cells/pbc/train", "centernet", size=128, steps=500, precision="fp32")
    foggy = cell_photos("pbc/train", 60, "fog:3")[0]
    acclimate.adapt(model, unchecked((foggy, None)), "site", method="adabn", precision="fp32")
    foggy, targets = cell_photos("pbc/test", 120, "fog:3")
    data = foggy + cell_photos("pbc/test", 120)[0], targets * 2, len(foggy)
    drawn, asked = (Pool(model, *data, folder=200, sheet=40) for _ in range(2))
    found = disputes_for(asked.baseline, model, ["site"], asked.images, RUNTIME, 0)["site"]
    truths = [own for batch in asked.images.full_images(1) for own in batch.labels]
    asked.bounds = counts_of(found)
    asked.measured = np.array([answered(*pair) for pair in zip(found, truths, strict=True)], float)
    return {"Boxes drawn": drawn, "Boxes on the page": asked}


def answered(disputes, truth):
    """A photo's gain, if a box is right where it fits a true one that no settled box has taken."""
    gain = 0
    for question in disputes.questions:
        objects = truth[truth[:, CLASS] == question.number]
        free = objects[(iou(objects[:, None], torch.tensor(question.settled).view(-1, 4)) < 0.5).all(1)]
        gain += question.side * (1 if (iou(free, torch.tensor(question.corners)) >= 0.5).any() else -1)
    return gain


def every_pool():
    torch.manual_seed(0)
    return {name: digits(*case) for name, case in DIGITS.items()} | {"Masks": streets()} | cells()


def order_of(units, kept=None):
    names = [str(number) for number in range(len(units))]
    return Order.of(names, units, np.ones(len(units), bool) if kept is None else kept, 0)


class Pool:
    """Both sides' real predictions. The first `helped` images are from the camera that the adapter was made for."""

    def __init__(self, model, x, y, helped, folder, sheet):
        self.model, self.task, self.helped, self.folder, self.sheet = model, model.task, helped, folder, sheet
        self.images = load_inputs(model, (x, y), labelled=True, seed=0)
        self.baseline = Baseline.of(model, None, None, 0)
        stats, bounds, *_ = side_by_side(self.baseline, model, ["site"], self.images, RUNTIME, 0)
        self.before, self.after, self.bounds = stats["source"], stats["site"], bounds["site"].double().numpy()
        self.errors = self.task.scoring.errors_in(self.after).double().numpy()
        self.gains = self.task.scoring.errors_in(self.before).double().numpy() - self.errors
        self.measured = self.gains  # what a label shows of that gain
        if self.task.scoring.is_bounded:
            self.measured = self.gains.clip(-self.bounds, self.bounds)
        self.small = thumbnails(self.images).flatten(1)
        self.order = order_of(np.arange(folder))

    def sides(self, rows):
        return (select(side, torch.from_numpy(rows)) for side in (self.before, self.after))

    def site(self, wanted):
        """The images of a site whose true gain is near the `wanted` one, and that gain."""
        size = 2 * len(self.images)
        random = np.random.default_rng(0)
        helped = np.resize(random.permutation(self.helped), size)
        hurt = np.resize(self.helped + random.permutation(len(self.images) - self.helped), size)

        def mixed(count):
            return np.append(helped[:count], hurt[count:])

        def gain(count):
            rows = mixed(count)
            if self.task.gain_scale.pooled:
                before, after = map(self.task.scoring.leading_metric, self.sides(rows))
                return after - before
            return self.gains[rows].mean() / (self.task.gain_scale.limit or (self.gains + self.errors)[rows].mean())

        count = min(size, bisect.bisect_left(range(size), wanted, key=gain))
        return mixed(count), gain(count)

    def drawn(self, rows, count=None, times=1):
        """The positions on the sheet of a folder."""
        order = self.order.images
        bounds = times * self.bounds[rows]
        order = order[informative(self.task, bounds)[order]]
        return order[np.argsort(~decisive(bounds)[order], kind="stable")][: count or self.sheet]

    def lowest(self, rows, positions, order=None, clusters=None, alpha=ALPHA, times=1):
        """The lower end of the interval, with labels at these positions of the folder.

        `times` multiplies each image's errors, as if it held that many times the objects.
        """
        known = np.isin(np.arange(len(rows)), positions)
        pooled = self.task.gain_scale.pooled
        trial = Trial(
            self.task,
            *(self.sides(rows[known]) if pooled else ({}, {})),
            scored=known,
            trusted=known,
            bounds=times * self.bounds[rows],
            order=self.order if order is None else order,
            answered=None if pooled else times * self.measured[rows],
            clusters=clusters,
            familiar=np.zeros(len(rows), bool),
        )
        return measure_gain(trial, alpha, most_labels=0).interval[0]
