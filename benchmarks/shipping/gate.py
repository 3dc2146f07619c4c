"""Does the gate hold for how people label? A seeded simulation on real predictions. Needs $ACCLIMATE_DATA.

Prints the tables in docs/results.md. A site has two cameras, of which an adapter helps one and hurts the other. Their
shares set the site's true gain. Each trial draws a new folder from the site, labels it as some person would, and asks
for the interval. The gate's watch on each class can only refuse more, and is left out.
"""

import bisect
import io
import math
import sys

import numpy as np
import torch
from PIL import Image

from acclimate.engine.inputs import load_inputs
from acclimate.evaluation.gain import gain_at_one_look
from acclimate.evaluation.intervals import STAKE_WEIGHTS, STAKES
from acclimate.evaluation.sampling import informative
from acclimate.evaluation.tries import alpha_of_try
from acclimate.evaluation.units import shows_separate_items
from acclimate.summaries.duplicates import scenes
from acclimate.summaries.memory import Memory
from benchmarks.shipping.pools import every_pool, order_of

TRIALS, COST_TRIALS = 200, 21
HARM, HELP, CLEAR = -0.02, 0.05, 0.5  # in points, or where a gain has another unit, as shares of the base's error
HELP_IN_ERROR = 0.25  # a twentieth of the error would take thousands of labels under any interval
TRIES, CROWD = 10, 20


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


def fills_one_sheet(pool, rows, random):
    """The measuring part is drawn before there is an adapter, so it has agreeing images too."""
    return pool.lowest(rows, pool.order.images[: pool.sheet])


def tries_many(pool, rows, random):
    """Adapters that err independently give the most chances. Each is the one adapter on another folder."""
    folders = (random.choice(pool.harmful, len(rows)) for _ in range(TRIES))
    top = pool.order.images[: pool.sheet]
    return max(pool.lowest(own, top, alpha=alpha_of_try(number)) for number, own in enumerate(folders, 1))


def has_frames(pool, rows, random):
    """The scenes are found from the thumbnails, under noise of 0.02 a pixel."""
    frames = np.repeat(rows[:20], pool.folder // 20)
    noise = 0.02 / math.sqrt(pool.images.original(0)[0].numel() / 64)
    small = pool.small[frames] + noise * torch.from_numpy(random.normal(size=(len(frames), pool.small.shape[1])))
    return pool.lowest(frames, pool.drawn(frames), clusters=scenes(small))


def has_videos(pool, rows, random):
    """Each is one image repeated. Their lengths are exponential, so that a few hold much of the folder."""
    videos = random.choice(20, len(rows), p=random.dirichlet(np.ones(20)))
    return pool.lowest(rows[videos], pool.drawn(rows[videos]), clusters=videos)


def has_a_fixed_camera(pool, rows, random):
    """All thumbnails look alike, although each image shows another item."""
    view = np.zeros(len(rows), int)
    return pool.lowest(rows, pool.drawn(rows), clusters=None if shows_separate_items(view, pool.bounds[rows]) else view)


def has_one_crowded_photo(pool, rows, random):
    if pool.task.gain_scale.limit:
        return None
    times = np.where(random.permutation(len(rows)), 1, CROWD)
    return pool.lowest(rows, pool.drawn(rows, times=times), times=times)


def loses_on_crowded_photos(pool, rows, random):
    """The adapter helps on ordinary photos. The site's harm comes from a few crowded ones of the other camera."""
    if pool.task.gain_scale.limit:
        return None
    helped, hurt = np.arange(pool.helped), np.arange(pool.helped, len(pool.images))
    good, bad = pool.gains[helped].mean(), CROWD * pool.gains[hurt].mean()
    crowded = random.random(len(rows)) < (good - pool.gains[pool.harmful].mean()) / (good - bad)
    rows = np.where(crowded, random.choice(hurt, len(rows)), random.choice(helped, len(rows)))
    times = np.where(crowded, CROWD, 1)
    return pool.lowest(rows, pool.drawn(rows, times=times), times=times)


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
    "Fills the measuring part of one sheet": fills_one_sheet,
    "Tries ten adapters on that part": tries_many,
    "Has 20 scenes of many frames": has_frames,
    "Has 20 videos of uneven lengths": has_videos,
    "Has a fixed camera": has_a_fixed_camera,
    "Has crowded photos, which hold all the harm": loses_on_crowded_photos,
    "Reuses training labels, saved again as JPEG": reuses_labels,
    "Has a tenth of the images, all labelled": has_a_small_folder,
}
CIRCUMSTANCES = {
    "Labels the disagreements": lambda pool, rows, random: pool.lowest(rows, pool.drawn(rows)),
    "Fills the measuring part of one sheet": fills_one_sheet,
    "Has a fixed camera": has_a_fixed_camera,
    "Has one crowded photo": has_one_crowded_photo,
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
        gains = pool.measured[sheet[:count]]
        bound = pool.bounds[rows].max()
        values = gains / (bound if pool.task.scoring.is_bounded else 2 * np.abs(gains).max(initial=1e-12))
        remaining = (values - values.cumsum()) / (len(sheet) - np.arange(count))  # their mean, if the whole is 0
        odds = (1 + values) / np.maximum(1 + remaining, 1e-12)
        if STAKE_WEIGHTS @ np.exp(np.log1p(STAKES[:, None] * (odds - 1)).sum(1).clip(max=50)) >= 40:
            return count
    return math.inf


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
    print(*cells, sep=", ", file=sys.stderr, flush=True)


def passing(title, behaviours, pools, sites, random):
    row(title, *pools)
    print("|---" * (1 + len(pools)) + "|")
    row("(True gain)", *(f"{100 * gain:+.1f}" for _, gain in sites))
    for name, behaviour in behaviours.items():
        cells = []
        for pool, (site, _) in zip(pools.values(), sites, strict=True):
            lows = [behaviour(pool, random.choice(site, pool.folder), random) for _ in range(TRIALS)]
            cells.append("" if lows[0] is None else f"{np.mean(np.array(lows) >= 0):.1%}")
        row(name, *cells)
    print()


def main():
    pools = every_pool()
    random = np.random.default_rng(0)

    sites = [pool.site(HARM) for pool in pools.values()]
    for pool, (site, _) in zip(pools.values(), sites, strict=True):
        pool.harmful = site
    passing("A harmful adapter passes if the user", BEHAVIOURS, pools, sites, random)
    sites = [pool.site(CLEAR) for pool in pools.values()]
    passing("A good adapter passes if the user", CIRCUMSTANCES, pools, sites, random)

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
