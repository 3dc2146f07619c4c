"""Scaling pixel values of more than 8 bits to 0..1, with one range for a whole data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from acclimate.data.raw import Deep, Range, Raw, Unreadable
from acclimate.support.errors import InputError
from acclimate.support.readings import Origin, Reading, ambiguous, settle

UNIT = (0, 1)
CENTRED = (-1, 1)
BYTES = (0, 255)
TWELVE_BITS = (0, 4095)
SIXTEEN_BITS = (0, 65535)
SAMPLE = 256  # images, evenly spaced through the whole data set
OUTLIERS = 0.01  # hot pixels and markers make up less of an image than this
OVERSHOOT = 0.25  # share of a range's upper end by which resampled or noisy floats may exceed the range
FRACTIONS = 2  # values up to this are taken for fractions, not integer intensities
REMEDY = "Give --range LOW HIGH, the stored values that stand for 0 and 1. train and profile save it in the model."


class Choice(NamedTuple):
    range: Range
    origin: Origin
    basis: str


@dataclass
class PixelStats:
    """Statistics of the pixel values in the sampled images."""

    least: float = np.inf
    most: float = -np.inf
    past_twelve_bits: bool = False  # in more than stray pixels of some image
    values: int = 0
    outside: int = 0  # values beyond the range that the model remembers

    def add(self, images: np.ndarray, remembered: Range) -> None:
        values = images[np.isfinite(images)]
        if not values.size:
            return
        self.least = min(self.least, float(values.min()))
        self.most = max(self.most, float(values.max()))
        self.past_twelve_bits |= bool((images > TWELVE_BITS[1]).mean((1, 2, 3)).max() > OUTLIERS)
        self.values += values.size
        self.outside += int(((values < remembered[0]) | (values > remembered[1])).sum())


class Scale:
    """Scales a data set's high-bit-depth images by (x − low) / (high − low). `sample` yields images to find these."""

    def __init__(
        self,
        given: Range | None = None,
        remembered: Mapping[str, Reading] | None = None,
        sample: Callable[[], Iterable[object]] = tuple,
    ) -> None:
        self.given = Choice((given[0], given[1]), "given", "--range") if given else None
        self.remembered = None
        if (reading := (remembered or {}).get("range")) and reading.value:
            self.remembered = Choice(tuple(reading.value), reading.origin, "the model remembers it")
        self._sample = sample
        self._inferred: dict[object, Choice] = {}
        self._used: set[Range] = set()

    def __call__(self, deep: Deep) -> Tensor:
        if deep.window and not self.given and not self.remembered:
            settle("range", None, "declared", "each file's own window")
            return scale_to_unit(replace(deep, values=deep.window(deep.values)), UNIT, clip=True)
        choice = self._choose(deep)
        self._used.add(choice.range)
        if len(self._used) == 1:
            settle("range", list(choice.range), choice.origin, choice.basis)
        elif deep.physical:
            first, second = map(_describe, sorted(self._used)[:2])
            raise ambiguous(f"{deep.where} is rescaled unlike other files, so their range", first, second, REMEDY)
        else:
            settle("range", None, "declared", "the files differ in depth, and each has its own")
        if choice is not self.given:
            _check(deep, choice)
        # A range inferred from the values is not clipped to, since any overshoot is signal too.
        return scale_to_unit(deep, choice.range, clip=choice.origin != "proven")

    def _choose(self, deep: Deep) -> Choice:
        if self.given:
            return self.given
        if deep.declared and not self._prefers_remembered(deep, deep.declared):
            return Choice(deep.declared, "declared", deep.basis)
        kind = _group_key(deep)
        if kind not in self._inferred:
            self._inferred[kind] = self._from_values(deep, self._sample_stats(deep))
        return self._inferred[kind]

    def _prefers_remembered(self, deep: Deep, declared: Range) -> bool:
        """Return whether the model's saved range is considered before the file's. It is if the user gave it, if the
        units are physical (CT), or if the file declares all 16 bits, which is often only the container's size."""
        if self.remembered is None:
            return False
        return self.remembered.origin == "given" or deep.physical or declared[1] - declared[0] == SIXTEEN_BITS[1]

    def _sample_stats(self, first: Deep) -> PixelStats:
        stats = PixelStats()
        remembered = self.remembered.range if self.remembered else UNIT
        for deep in self._sample():
            if isinstance(deep, Deep) and _group_key(deep) == _group_key(first):
                stats.add(deep.values, remembered)
        if not stats.values:
            stats.add(first.values, remembered)
        return stats

    def _from_values(self, deep: Deep, stats: PixelStats) -> Choice:
        if not stats.values:
            raise InputError(f"{deep.where} has only NaN or infinite pixels. Repair or remove it.")
        found = f"values from {stats.least:.6g} to {stats.most:.6g}"
        what = f"{deep.where}: the data has {found}, so its range"
        proven = None if deep.declared else _infer_range(deep, stats)
        known = self.remembered
        if known and _are_fractions(*known.range) == _are_fractions(stats.least, stats.most):
            spans_its_own = proven == (stats.least, stats.most) and proven != known.range
            if _fits(known, stats) and (known.origin == "given" or not spans_its_own):
                return known
            if known.origin == "given" or deep.physical:
                first = f"{_describe(known.range)}, as the model remembers, which cuts them off"
                raise ambiguous(what, first, _describe(proven or (stats.least, stats.most)), REMEDY)
        if deep.declared:
            return Choice(deep.declared, "declared", deep.basis)
        if proven is None:
            raise ambiguous(what, *_plausible_ranges(stats), REMEDY)
        return Choice(proven, "proven", found)


def scaled(raw: Raw, given: Range | None, remembered: Mapping[str, Reading]) -> Raw:
    """Wrap `raw` so that `read` scales each `Deep` batch to a tensor. The range is chosen at the first such batch."""

    def sample() -> Iterable[object]:
        count = len(raw.items)
        return raw.read(np.linspace(0, count - 1, min(count, SAMPLE)).round().astype(int))

    scale = Scale(given, remembered, sample)

    def read(rows: np.ndarray) -> Iterator[Tensor | Unreadable]:
        return (scale(batch) if isinstance(batch, Deep) else batch for batch in raw.read(rows))

    if raw.version is None:
        return replace(raw, read=read)
    return replace(raw, read=read, version=(raw.version, scale.given, scale.remembered))


def scale_to_unit(deep: Deep, span: Range, clip: bool) -> Tensor:
    """Scale `span` to 0..1 as N×C×H×W float32. Plain integers with the span 0 to 255 are returned as uint8."""
    low, high = span
    if span == BYTES and deep.values.dtype.kind in "ui" and not deep.inverted and deep.opacity is None:
        return torch.from_numpy(deep.values.clip(low, high).astype(np.uint8))
    images = torch.from_numpy(deep.values.astype(np.float32)).sub_(low).div_(high - low)
    if clip and np.isfinite(images.numpy()).all():  # or infinite pixels would pass for white
        images.clamp_(0, 1)
    if deep.inverted:
        images = 1 - images
    if deep.opacity is not None:
        images = 1 + torch.from_numpy(deep.opacity) * (images - 1)
    return images


def _group_key(deep: Deep) -> object:
    """Return the key that groups images which share a range. Float image files are kept apart from integer ones."""
    return deep.declared, deep.values.dtype.kind == "f" and not deep.from_array


def _infer_range(deep: Deep, stats: PixelStats) -> Range | None:
    """Infer the range from the dtype and the sampled values, or return None if it is ambiguous.

    An image file's dtype allows only one range, so a darker data set is refused and never stretched.
    An array, unless uint16, may also hold 0 to 1, -1 to 1, or 0 to 255 if its values pass half of that range.
    """
    dtype = deep.values.dtype
    is_float = dtype.kind == "f"
    if stats.past_twelve_bits and _within(SIXTEEN_BITS, stats.least, stats.most, is_float):
        return SIXTEEN_BITS if deep.from_array or not is_float else None
    if not deep.from_array:
        return UNIT if is_float and _within(UNIT, stats.least, stats.most, is_float) else None
    if dtype.kind == "u" and dtype.itemsize == 2:
        return None
    if _within(UNIT, stats.least, stats.most, is_float):
        return UNIT
    if _within(CENTRED, stats.least, stats.most, is_float) and stats.least <= -0.5:
        return CENTRED
    overshoots = is_float and stats.least < OVERSHOOT * BYTES[1]
    if _within(BYTES, stats.least, stats.most, overshoots) and stats.most > BYTES[1] / 2:
        return BYTES
    return None


def _plausible_ranges(stats: PixelStats) -> tuple[str, str]:
    """Describe two plausible ranges, for the error message when none can be inferred."""
    if stats.least < 0 or not FRACTIONS <= stats.most <= SIXTEEN_BITS[1]:
        return _describe((stats.least, stats.most)), "another, such as a window or that of the unstandardised images"
    if stats.most <= BYTES[1]:
        return "0 to 255 (8 bits) or less", "0 to 4095 or 65535 (12 or 16 bits, with dark images)"
    if stats.most <= TWELVE_BITS[1]:
        return "0 to 4095 (12 bits, or fewer)", "0 to 65535 (16-bit, with dark images)"
    return "0 to 65535 (16-bit)", "less, such as 0 to 4095 with a few hot pixels"


def _fits(known: Choice, stats: PixelStats) -> bool:
    """Return whether the values fit the model's saved range. A window, as in CT, is meant to clip most of them."""
    if known.origin == "proven":
        return _within(known.range, stats.least, stats.most, True)
    low, high = known.range
    is_depth = low == 0 and np.log2(high + 1) % 1 == 0 and high > 1
    return stats.outside / stats.values <= (OUTLIERS if is_depth else 1 - OUTLIERS)


def _check(deep: Deep, choice: Choice) -> None:
    """Refuse images whose values contradict the range that was chosen from other images."""
    if deep.declared:
        return
    least = float(deep.values.min())
    most = float(deep.values.max())
    if not np.isfinite(least + most):
        return  # the caller names the image
    is_float = deep.values.dtype.kind == "f"
    beyond = choice.origin == "proven" and not _within(choice.range, least, most, is_float)
    faint = is_float and not _are_fractions(*choice.range) and most > 0 and _within(CENTRED, least, most, True)
    if beyond or faint:
        what = f"{deep.where} has values from {least:.6g} to {most:.6g}, so its range"
        raise ambiguous(what, f"{_describe(choice.range)}, as for the other images", "one of its own", REMEDY)


def _within(span: Range, least: float, most: float, overshoots: bool) -> bool:
    slack = OVERSHOOT * span[1] if overshoots else 0
    return span[0] - slack <= least and most <= span[1] + slack


def _are_fractions(least: float, most: float) -> bool:
    """Return whether the values are small enough to be fractions. All zeros do not count, as they fit any range."""
    return 0 < max(abs(least), abs(most)) <= FRACTIONS


def _describe(span: Range) -> str:
    return f"{span[0]:.6g} to {span[1]:.6g}"
