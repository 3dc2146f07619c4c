"""Does the gate hold for how people label? A seeded simulation on real predictions. Needs $ACCLIMATE_DATA.

Prints the tables in docs/results.md. A site has two cameras, of which an adapter helps one and hurts the other: hazy
and clean USPS digits, or CamVid at dusk and by day. Their shares set the site's true gain. Each trial draws a new
folder from the site, labels it as some person would, and asks the gate.
"""

import bisect
import io
import math
import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import acclimate
from acclimate.engine.inference import side_by_side
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.gain import Trial, gain_at_one_look, measure_gain
from acclimate.evaluation.intervals import STAKE_WEIGHTS, STAKES
from acclimate.evaluation.sampling import informative
from acclimate.evaluation.units import Order, scenes
from acclimate.summaries.memory import Memory, thumbnails
from acclimate.support.rows import select

ROOT = Path(os.environ["ACCLIMATE_DATA"])
TRIALS, COST_TRIALS = 100, 21
HARM, HELP = -0.02, 0.05  # in points, or where a gain has another unit, as shares of the base's error
HELP_IN_ERROR = 0.25  # a twentieth of the error would take thousands of labels under any interval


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


def order_of(units, kept=None):
    names = [str(number) for number in range(len(units))]
    return Order.of(names, units, np.ones(len(units), bool) if kept is None else kept, 0)


class Pool:
    """Both sides' real predictions. The first `helped` images are from the camera that the adapter was made for."""

    def __init__(self, model, x, y, helped, folder, sheet):
        self.model, self.task, self.helped, self.folder, self.sheet = model, model.task, helped, folder, sheet
        self.images = load_inputs(model, (x, y), labelled=True, seed=0)
        stats, bounds = side_by_side(model, ["site"], self.images, Runtime.choose("cpu", "fp32"), 0)
        self.before, self.after, self.bounds = stats["source"], stats["site"], bounds["site"].double().numpy()
        self.errors = self.task.scoring.errors_in(self.after).double().numpy()
        self.gains = self.task.scoring.errors_in(self.before).double().numpy() - self.errors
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

    def drawn(self, rows, count=None):
        """The positions on the sheet of a folder."""
        order = self.order.images
        return order[informative(self.task, self.bounds[rows])[order]][: count or self.sheet]

    def lowest(self, rows, positions, order=None):
        """The lower end of the interval, with labels at these positions of the folder."""
        known = np.isin(np.arange(len(rows)), positions)
        trial = Trial(
            self.task, *self.sides(rows[known]), known, known, self.bounds[rows], self.order if order is None else order
        )
        return measure_gain(trial, most_labels=0).interval[0]


def looks_again(pool, rows, random):
    sheet = pool.drawn(rows, 2 * pool.sheet)
    # A bet's interval is that of the best of all earlier looks, so the last look stands for one after every label.
    counts = (5, 6, 8, 10, 14, 20) if pool.task.gain_scale.pooled else (200,)
    return max(pool.lowest(rows, sheet[:count]) for count in counts)


def sorts_by_name(pool, rows, random):
    rows = np.sort(rows)  # the order of the draw does not depend on what a name holds
    return pool.lowest(rows, np.sort(pool.drawn(rows))[: pool.sheet // 4])


def labels_one_camera(pool, rows, random):
    return pool.lowest(rows, np.flatnonzero(rows < pool.helped))


def appends_complaints(pool, rows, random):
    complaints = np.argsort(-pool.gains[rows])[: pool.sheet // 2]
    return pool.lowest(rows, np.append(pool.drawn(rows)[: pool.sheet // 4], complaints))


def skips_the_losses(pool, rows, random):
    sheet = pool.drawn(rows)
    return pool.lowest(rows, sheet[pool.gains[rows[sheet]] >= 0])


def confirms_the_best(pool, rows, random):
    sheet = pool.drawn(rows)
    return pool.lowest(rows, sheet[pool.errors[rows[sheet]] <= np.median(pool.errors)])


def has_frames(pool, rows, random):
    """The scenes are found from the thumbnails, under noise of 0.02 a pixel."""
    frames = np.repeat(rows[:20], 30)
    noise = 0.02 / math.sqrt(pool.images.original(0)[0].numel() / 64)
    small = pool.small[frames] + noise * torch.from_numpy(random.normal(size=(600, pool.small.shape[1])))
    order = order_of(scenes(small))
    return pool.lowest(frames, order.images, order)


def reuses_labels(pool, rows, random):
    """A third of the folder is JPEG copies of images that the adapter does best on, and remembers."""
    if not hasattr(pool, "learnt"):
        best = np.argsort(-pool.gains, kind="stable")[: pool.sheet]
        copies = torch.stack([as_jpeg(pool.images.original(row)) for row in range(len(pool.images))])
        saved = load_inputs(pool.model, copies, labelled=False, seed=0)
        pool.learnt = best, Memory.of(pool.images[torch.from_numpy(best)], True).recognise(saved).learnt
    best, learnt = pool.learnt
    rows = np.append(random.choice(best, len(rows) // 3), rows[len(rows) // 3 :])
    order = order_of(np.arange(len(rows)), ~learnt[rows])
    sheet = order.images[informative(pool.task, pool.bounds[rows])[order.images]]
    return pool.lowest(rows, sheet[: pool.sheet], order)


def as_jpeg(image):
    pixels = image if image.dtype == torch.uint8 else (255 * image).round().byte()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(buffer := io.BytesIO(), "jpeg", quality=90)
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(buffer)))).permute(2, 0, 1)


def has_a_small_folder(pool, rows, random):
    count = pool.folder // 10
    return pool.lowest(rows[:count], np.arange(count), order_of(np.arange(count)))


BEHAVIOURS = {
    "Labels from the top, and looks again and again": looks_again,
    "Sorts the sheet by name, and labels its top": sorts_by_name,
    "Labels one camera": labels_one_camera,
    "Appends old complaints": appends_complaints,
    "Skips where the adapter is worse": skips_the_losses,
    "Confirms only the best predictions": confirms_the_best,
    "Has 20 scenes of 30 frames": has_frames,
    "Reuses training labels, saved again as JPEG": reuses_labels,
    "Has a tenth of the images, all labelled": has_a_small_folder,
}


def labels_needed(pool, rows, skipped=0.0, random=None):
    sheet = pool.drawn(rows, len(rows))
    filled = random.random(len(sheet)) >= skipped if skipped else np.ones(len(sheet), bool)

    def shown(count):
        return pool.lowest(rows, sheet[:count][filled[:count]]) > 0

    if pool.task.gain_scale.pooled:
        return next((count for count in range(4, 31) if shown(count)), math.inf)
    count = bisect.bisect_left(range(len(sheet) + 1), True, key=shown)  # once shown, it stays so
    return count if count <= len(sheet) else math.inf


def labels_needed_on_trust(pool, rows):
    """For an interval that takes the labels for random and speaks of the folder alone. A pooled one is for one look."""
    sheet = rows[pool.drawn(rows, len(rows))]
    for count in range(4, len(sheet) + 1):
        if pool.task.gain_scale.pooled:
            if gain_at_one_look(pool.task, *pool.sides(sheet[:count]))[1][0] > 0:
                return count
            continue
        gains = pool.gains[sheet[:count]]
        bound = pool.bounds[rows].max()
        values = gains / (bound if math.isfinite(bound) else 2 * np.abs(gains).max(initial=1e-12))
        remaining = (values - values.cumsum()) / (len(sheet) - np.arange(count))  # their mean, if the whole is 0
        odds = (1 + values) / np.maximum(1 + remaining, 1e-12)
        if STAKE_WEIGHTS @ np.exp(np.log1p(STAKES[:, None] * (odds - 1)).sum(1).clip(max=50)) >= 40:
            return count
    return math.inf


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
    print(*cells, sep=", ", file=sys.stderr, flush=True)


def main():
    torch.manual_seed(0)
    pools = {name: digits(*case) for name, case in DIGITS.items()} | {"Segmentation": streets()}
    random = np.random.default_rng(0)

    row("A harmful adapter passes if the user", *pools)
    print("|---" * (1 + len(pools)) + "|")
    sites = {name: pool.site(HARM) for name, pool in pools.items()}
    row("(True gain)", *(f"{100 * gain:+.1f}" for _, gain in sites.values()))
    for title, behaviour in BEHAVIOURS.items():
        cells = []
        for name, pool in pools.items():
            lows = [behaviour(pool, random.choice(sites[name][0], pool.folder), random) for _ in range(TRIALS)]
            cells.append(f"{np.mean(np.array(lows) >= 0):.0%}")
        row(title, *cells)

    print()
    row("Task", "True gain", "Labels on trust", "Labels needed", "Ratio", "With one in 20 skipped")
    print("|---" * 6 + "|")
    for name, pool in pools.items():
        site, gain = pool.site(HELP if pool.task.gain_scale.limit else HELP_IN_ERROR)
        folders = [random.choice(site, 3 * pool.folder) for _ in range(COST_TRIALS)]
        pool.order = order_of(np.arange(3 * pool.folder))
        trusting = np.median([labels_needed_on_trust(pool, rows) for rows in folders])
        needed = np.median([labels_needed(pool, rows) for rows in folders])
        skipping = np.median([labels_needed(pool, rows, 0.05, random) for rows in folders])
        row(
            name,
            f"{100 * gain:+.1f}",
            f"{trusting:.0f}",
            f"{needed:.0f}",
            f"{needed / trusting:.2f}",
            f"{skipping:.0f}",
        )


if __name__ == "__main__":
    main()
