"""Checks for misread data: the wrong channel order, normalisation or class order.

A misreading looks like a domain shift, but differs in one way: undoing it leaves no shift at all. Other preprocessing
may bring a really shifted domain nearer to the source, but not all the way.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.preprocessing import Preprocessing, to_unit
from acclimate.engine.inference import measure
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.intervals import paired_mean
from acclimate.evaluation.pairing import mispairing
from acclimate.model import Adaptable
from acclimate.model.base import DUMMY
from acclimate.shift.drift import DISTANCE
from acclimate.shift.first_layer import expectation, misfit_to
from acclimate.summaries.traits import traits
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.rows import Stats
from acclimate.tasks.parts import Scoring

SAMPLE = 64, 32  # images, for a cheap and for a costly network
PAIRED = 400, 128  # labelled images for the check of the class order, likewise
SAMPLE_VALUES = 32 * 3 * 256 * 256
LEAST_IMAGES = 8
SCREENED = 4  # images: enough to rule out the readings that fit no better, as most do
SMALL, STRIDE = 64 * 64, 5  # of an image with more pixels, every fifth row and column shows its range well enough
NOTICED = 0.04  # deviations at the first layer: the least misfit that could matter
# Stored statistics are of augmented images, or of other ones, so no reading fits them exactly. No real shift changes
# the sign of an image's values, so a reading that does need only come near. Any other must come very near.
NEAR, VERY_NEAR = 0.75, 0.15
BETTER = 2.0  # how many times nearer to the source another reading must come
NEGATIVE = 0.05  # the share of values well below 0 that only normalising gives
OVERSHOOT = 0.3  # how far beyond 0 and 1 bicubic resizing can take an image of floats
FAR_HIGHER = 0.03  # the gain that another reading's lower bound must exceed, where only labels can tell
USUAL = {"ImageNet's mean and std": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "0.5 and 0.5": ((0.5,), (0.5,))}
ONCE_LESS = (
    "The images are normalised already. Give images from 0 to 1 that no loader has normalised, or say in "
    "--preprocessing what the network takes."
)
OVERRULE = "If the data is right as it is, add --no-check."


class Rereading(NamedTuple):
    """One possible preprocessing mistake, and how to undo it in a batch."""

    undo: Callable[[Tensor], Tensor]
    how: str
    cause: str  # with the remedy
    changes_sign: bool  # whether the network gets negative values under just one of the two readings


def stop_if_misread(model: Adaptable, images: Images, runtime: Runtime) -> None:
    """Raise if the inputs' preprocessing is clearly wrong. It takes a few passes up to the first layer."""
    if images.checked and (problem := misread_inputs(model, images, runtime)):
        raise InputError(f"{problem} {OVERRULE}")


def can_show_misreading(labelled: Images) -> bool:
    """Whether the labels can show a misreading. Disagreements cannot: a model may be wrong on all of those."""
    return labelled.drawn.kind != "disagreements"


def stop_if_mispaired(model: Adaptable, images: Images, stats: Stats | None) -> None:
    """Refuse labels that clearly belong to other classes."""
    if not images.checked or not stats or not can_show_misreading(images):
        return
    if problem := mispairing(model.task.scoring.confusion(stats), model.classes):
        raise InputError(f"{images.name}: {problem} {OVERRULE}")


def try_labels(model: Adaptable, images: Images, runtime: Runtime, seed: int) -> None:
    """Score the base on a sample of the labels, and raise if they clearly belong to other classes."""
    labelled = images.labelled().shuffled("pairing", seed)[: model.budget.images(*PAIRED)]
    if images.checked and len(labelled) and model.task.codec.holds_classes:
        stop_if_mispaired(model, labelled, measure(model, SOURCE, labelled, runtime, seed))


@torch.no_grad()
def misread_inputs(model: Adaptable, images: Images, runtime: Runtime) -> str | None:
    """Return a message if other preprocessing fits the source's statistics and the present one does not."""
    wanted = model.preprocessing
    if wanted is None or len(images.take_windows(LEAST_IMAGES)) < LEAST_IMAGES:
        return None
    model = model.on(runtime.device)
    fitting = max(LEAST_IMAGES, SAMPLE_VALUES // images.stored(slice(1)).numel())
    sample = images.shuffled("misreadings").take_windows(min(fitting, model.budget.images(*SAMPLE)))
    batch = to_unit(sample.stored(slice(None))).to(runtime.device)
    others = list(rereadings(batch, wanted))
    appearance = model.domain(SOURCE).appearance if model.has_traits else None
    if appearance is not None:
        drift = appearance.distance(traits(batch))
        most = min(DISTANCE, drift / BETTER)
        others = [one for one in others if drift > DISTANCE and appearance.distance(traits(one.undo(batch))) <= most]
    if not others:
        return None
    reference = expectation(model)
    if not reference and appearance is None:
        return _beyond_example(model, images, batch)
    if not reference:
        return f"{others[0].cause} {images.name} looks like the model's own images only {others[0].how}."

    misfit = misfit_to(reference, model, runtime)
    few = batch[:SCREENED]
    now = misfit(few)
    others = [other for other in others if misfit(other.undo(few)) < now]
    if not others or (now := misfit(batch)) < NOTICED:
        return None
    misfits = [misfit(other.undo(batch)) for other in others]
    for then, other in sorted(zip(misfits, others, strict=True), key=lambda pair: pair[0]):
        bound = now
        if appearance is None:
            bound = min(now / BETTER, NEAR if other.changes_sign else VERY_NEAR)
        if max(then, NOTICED) < bound:
            return (
                f"{other.cause} {images.name} does not fit the network as it is read: its first layer lies {now:.2f} "
                f"deviations from what it expects, and only {then:.2f} {other.how}."
            )
    return None


def better_by_labels(model: Adaptable, images: Images, runtime: Runtime) -> str | None:
    """Return a message if other preprocessing scores far higher on the labels. Each option takes a full pass."""
    if model.preprocessing is None or model.domain(SOURCE).appearance or not images.by_class:
        return None

    def errors_on(pixels: Tensor) -> Tensor:
        return model.task.scoring.errors_in(measure(model, SOURCE, images.with_pixels(pixels), runtime, 0))

    as_read = to_unit(images.stored(slice(None)))
    errors = errors_on(as_read)
    gains = []
    for other in rereadings(as_read, model.preprocessing):
        gain, (low, _) = paired_mean(errors, errors_on(other.undo(as_read)))
        if low > FAR_HIGHER:
            gains.append((gain, f"{other.cause} {images.name} scores {100 * gain:.0f} points higher {other.how}."))
    return max(gains)[1] if gains else None


def rereadings(images: Tensor, wanted: Preprocessing) -> Iterator[Rereading]:
    """Yield the common mistakes that these images may have. They are N×C×H×W, before the model's normalisation."""
    low, high = images.aminmax()
    images = images[:, :, ::STRIDE, ::STRIDE] if images[0, 0].numel() > SMALL else images

    def affine(scale: Tensor, offset: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda batch: torch.addcmul(offset, batch, scale)

    def by_channel(values: tuple[float, ...]) -> Tensor:
        column = images.new_tensor(values).view(-1, 1, 1)
        return column if len(column) <= images.shape[1] else column.mean(0, keepdim=True)

    def is_normalised(values: Tensor) -> bool:
        return bool((values < -0.2).float().mean() > NEGATIVE)

    if images.shape[1] == 3 and not torch.equal(images[:, 0], images[:, 2]):
        remedy = f"Give RGB images, or set bgr = {str(not wanted.bgr).lower()} in --preprocessing."
        yield Rereading(
            lambda x: x.flip(1), "with red and blue swapped", f"The channel order is wrong. {remedy}", False
        )
    own = wanted.mean, wanted.std
    usual = {name: tuple(map(by_channel, constants)) for name, constants in USUAL.items() if constants != own}
    own_mean, own_std = map(by_channel, own)
    if low < 0 or high > 1:
        negative = is_normalised(images)  # noise, too, takes a few values out of range
        applied = {"the model's own mean and std": (own_mean, own_std)} if wanted.normalises else {}
        for name, (mean, std) in (applied | usual).items():
            yield Rereading(affine(std, mean), f"with a normalisation by {name} undone", ONCE_LESS, negative)
        stretch = affine(1 / (high - low), -low / (high - low))
        yield Rereading(stretch, "when not normalised, but from 0 to 1", ONCE_LESS, negative)
    if low < -OVERSHOOT or high > 1 + OVERSHOOT:
        return

    options: dict[str, tuple[Tensor, ...]] = {}
    if wanted.normalises:
        options["when not normalised"] = by_channel((0.0,)), by_channel((1.0,))
    else:
        deviation, centre = torch.std_mean(images, (0, 2, 3), keepdim=True)
        usual["their own mean and std"] = centre, deviation.clamp(min=1e-6)
    options |= {f"when normalised by {name}": constants for name, constants in usual.items()}
    options["when scaled from 0 to 255"] = by_channel((0.0,)), by_channel((1 / 255,))
    as_read = (images - own_mean) / own_std
    for how, (mean, std) in options.items():
        values = (images - mean) / std
        if not torch.allclose(values, as_read, atol=0.05):
            centres, spreads = ([float(f"{value:.4g}") for value in one.flatten().tolist()] for one in (mean, std))
            cause = f"The normalisation is wrong. Give mean = {centres} and std = {spreads} in --preprocessing."
            undo = affine(own_std / std, own_mean - mean * own_std / std)
            yield Rereading(undo, how, cause, is_normalised(values) != is_normalised(as_read))


def untested(model: Adaptable, images: Images) -> list[str]:
    """Return a sentence for each test that these images should get, and cannot."""
    labelled = images.labelled()
    shows = len(labelled) >= LEAST_IMAGES and can_show_misreading(labelled)
    known = model.has_traits and model.domain(SOURCE).appearance is not None
    real_example = DUMMY in model.readings and not model.readings[DUMMY].value
    gaps = []
    if model.preprocessing is None:
        gaps.append("The inputs were not tested, since they are not images.")
    elif len(images.take_windows(LEAST_IMAGES)) < LEAST_IMAGES:
        gaps.append(f"The inputs were not tested, since the test needs {LEAST_IMAGES} images.")
    elif not (known or real_example or expectation(model) or (shows and labelled.by_class)):
        gaps.append(
            "The normalisation and the channel order were not tested, since the model has neither batch norm nor a "
            "profile. Run `profile` once, or give labelled images."
        )
    if len(labelled) and not (shows and type(model.task.scoring).confusion is not Scoring.confusion):
        gaps.append("The labels were not tested for swapped classes, as they are too few or are not classes.")
    return gaps


def _beyond_example(model: Adaptable, images: Images, batch: Tensor) -> str | None:
    """Return a message if only one of the batch and the model's example is normalised, going by negative values."""
    if DUMMY not in model.readings or model.readings[DUMMY].value:
        return None
    low, high = model.readings["input range"].value
    if low < -0.5 and batch.min() >= 0 and batch.max() <= 1 and batch.max() - batch.min() > 0.5:
        remedy = "Normalise them as the example was, or give that mean and std in a Preprocessing."
    elif low >= 0 and (batch < -0.25).float().mean() > 0.2:
        remedy = "Give them as the example was, without normalising."
    else:
        return None
    return (
        f"{images.name} runs from {batch.min():.2f} to {batch.max():.2f}, and the example from {low:.2f} to "
        f"{high:.2f}, so only one of them is normalised. {remedy}"
    )
