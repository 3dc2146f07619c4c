"""The values that masks hold. Each is one number: an index, a grey or a packed colour."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from PIL import Image

from acclimate.data.masks import FLAT

COLOUR = 1 << 24  # added to 0xRRGGBB, which sets a colour apart from an index
WHITE = 255
STRAYS = 0.01  # the share of a mask's pixels that may have unknown values
RINGING = 32  # how far JPEG may move a value where the mask is flat
MOST_MINOR = 4096

# Where a file holds its mask values: in the displayed colours, the palette's indices, or the alpha channel.
View = Literal["shown", "index", "alpha"]
VIEWS: tuple[View, ...] = ("shown", "index", "alpha")


def packed(rgb: np.ndarray) -> np.ndarray:
    """Pack …×3 RGB bytes into one integer each. A grey becomes its level, the same value as in a greyscale file."""
    red, green, blue = (rgb[..., channel] for channel in range(3))
    grey = (red == green) & (green == blue)
    if grey.all():
        return red
    return np.where(grey, red, COLOUR + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue)


def unpacked(values: np.ndarray) -> np.ndarray:
    """Return the …×3 RGB channels of packed values."""
    values = values.astype(np.int32)[..., None]
    return np.where(values < COLOUR, values, (values >> np.array([16, 8, 0], np.int32)) & 255)


def as_text(value: int) -> str:
    """Format a mask value as `--mask-values` takes it: a number, or #rrggbb."""
    return str(value) if value < COLOUR else f"#{value - COLOUR:06x}"


def counted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of an H×W array, and the pixel count of each."""
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    counts = np.array(Image.fromarray(values).histogram())
    return counts.nonzero()[0], counts[counts > 0]


@dataclass(frozen=True)
class RawMask:
    """One mask, as its file or array has it."""

    name: str
    values: np.ndarray  # H×W; indices if there is a palette
    palette: np.ndarray | None = None  # the value that each of 256 indices shows
    alpha: np.ndarray | None = None
    lossy: bool = False  # whether its file format is lossy
    own_palette: bool = False  # whether it has the palette of `predict`, whose colours mean the model's classes
    predicted: bool = False  # whether `predict` wrote it, and no pixel has changed since

    def in_view(self, view: View) -> "RawMask":
        """Return the mask with only the values of that view, or with its displayed ones if it has no such view."""
        if view == "alpha" and self.alpha is not None:
            return replace(self, values=self.alpha, palette=None)
        return replace(self, palette=None) if view == "index" and not self.own_palette else self

    def shown(self, stored: np.ndarray) -> np.ndarray:
        return stored if self.palette is None else self.palette[stored]

    def samples(self) -> np.ndarray:
        """5×h×w: the corners and the centre of squares of 5×5 pixels. Every patch of 8×8 holds one."""
        rows, columns = ((side - 1) // 4 * 4 for side in self.values.shape)
        offsets = ((2, 2), (0, 0), (0, 4), (4, 0), (4, 4))
        return np.stack([self.values[top : top + rows : 4, left : left + columns : 4] for top, left in offsets])


def rings(values: np.ndarray) -> bool:
    """Whether the values show JPEG ringing around black and white, whatever format the mask has now."""
    dark = (values > 0) & (values < RINGING // 2)
    light = (values < WHITE) & (values > WHITE - RINGING // 2)
    return min(int(dark.sum()), int(light.sum())) >= 3


@dataclass
class Histogram:
    """The values of one or more masks in one view: those that clearly mean something, and possible stray pixels."""

    # Values that fill a flat patch, or more than the share STRAYS of a mask, each with the first such mask's name.
    main: dict[int, str] = field(default_factory=dict)
    minor: dict[int, int] = field(default_factory=dict)  # the others, with their largest pixel count in one mask
    # For a JPEG, in place of both: the values of its flat patches, and its most frequent one.
    blurred: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, mask: RawMask) -> "Histogram":
        stored, counts = counted(mask.values)
        values = mask.shown(stored)
        if mask.lossy or rings(values):
            samples = mask.shown(mask.samples())
            flat = np.ptp(unpacked(samples), axis=0).max(-1, initial=0) <= FLAT
            return cls(blurred=dict.fromkeys(np.union1d(samples[0][flat], values[counts.argmax()]).tolist(), mask.name))
        main = counts > STRAYS * mask.values.size
        if not main.all():
            samples = mask.samples()
            main |= np.isin(stored, samples[0][(samples == samples[0]).all(0)])
        minor = zip(values[~main][:MOST_MINOR].tolist(), counts[~main].tolist(), strict=False)
        return cls(dict.fromkeys(values[main].tolist(), mask.name), dict(minor))

    def add(self, other: "Histogram") -> None:
        self.main |= {value: name for value, name in other.main.items() if value not in self.main}
        self.blurred |= {value: name for value, name in other.blurred.items() if value not in self.blurred}
        for value, pixels in other.minor.items():
            if value < COLOUR or len(self.minor) < MOST_MINOR:
                self.minor[value] = max(pixels, self.minor.get(value, 0))

    def without(self, values: set[int]) -> "Histogram":
        """Return a copy without `values` and without negative values, which are always void."""
        return Histogram(
            {value: name for value, name in self.main.items() if value >= 0 and value not in values},
            {value: count for value, count in self.minor.items() if value >= 0 and value not in values},
            self.blurred,
        )

    @property
    def found(self) -> set[int]:
        return {*self.main, *self.minor, *self.blurred}

    @property
    def white(self) -> int | None:
        """The value of white, if the masks are black and white."""
        tones = set(self.main)
        for channels in unpacked(np.array(list(self.blurred))):
            if channels.min() < WHITE - RINGING and channels.max() > RINGING:
                return None
            tones.add(0 if channels.max() <= RINGING else WHITE)
        whites = (white for white in (WHITE, 2**16 - 1) if tones <= {0, white} and white in {*tones, *self.minor})
        return next(whites, None)


@dataclass
class MaskStats:
    """What the masks of a data set hold, in each view. Its size does not grow with their number."""

    histograms: dict[View, Histogram] = field(default_factory=lambda: {view: Histogram() for view in VIEWS})
    lossy: str | None = None  # the name of the first mask in a lossy format
    shows: dict[int, int] = field(default_factory=dict)  # the colour of each palette index in use
    renumbered: str | None = None  # the first mask whose palette gives an index another colour
    palette_values: set[int] = field(default_factory=set)
    own: set[int] = field(default_factory=set)  # the colours in masks with the palette of `predict`
    transparent: bool = False
    paints: set[int] = field(default_factory=set)  # up to two values of visible pixels, in files with alpha

    def add(self, mask: RawMask) -> None:
        by_view = dict.fromkeys(VIEWS, Histogram.of(mask))
        if mask.lossy:
            self.lossy = self.lossy or mask.name
        if mask.own_palette:
            self.own.update(by_view["shown"].main, by_view["shown"].minor)
        elif mask.palette is not None:
            by_view["index"] = Histogram.of(mask.in_view("index"))
            self._add_palette(mask.palette, by_view["index"].main)
        if mask.alpha is not None:
            by_view["alpha"] = Histogram.of(mask.in_view("alpha"))
            self._add_alpha(mask.values, mask.alpha)
        for view, histogram in by_view.items():
            self.histograms[view].add(histogram)

    def _add_palette(self, palette: np.ndarray, used: dict[int, str]) -> None:
        if len(self.palette_values) < MOST_MINOR:
            self.palette_values.update(palette.tolist())
        for index, name in used.items():
            if self.shows.setdefault(index, int(palette[index])) != palette[index]:
                self.renumbered = self.renumbered or name

    def _add_alpha(self, values: np.ndarray, alpha: np.ndarray) -> None:
        transparent = bool(alpha.min() < WHITE)
        self.transparent |= transparent
        if len(self.paints) < 2 and alpha.any():
            paints, counts = np.unique(values[alpha > 0], return_counts=True)
            cut_out_photo = transparent and counts.max() < 0.1 * counts.sum()
            self.paints.update([] if cut_out_photo else paints[:2].tolist())

    @property
    def coloured_palette(self) -> bool:
        return any(value >= COLOUR for value in self.palette_values)

    def views(self, classes: int | None, by_colour: bool = False, given: bool = False) -> list[View]:
        """Return the views in which the files may hold their mask values, the most likely first."""
        if self.transparent and len(self.paints) < 2:
            return ["alpha", "shown"] if len(self.histograms["shown"].main) > 1 and self.paints else ["alpha"]
        if not self.shows or by_colour or (self.renumbered and not given):
            return ["shown"]
        greys = [value for _, value in sorted(self.shows.items())]
        if self.coloured_palette or (len(set(greys)) < len(greys) and not self.renumbered):
            return ["index", "shown"]
        # A program that shrinks a grey PNG also gives it a palette, but not one with a rising grey for each class.
        grey_a_class = greys == sorted(greys) and classes in (None, len(self.palette_values))
        return ["shown", "index"] if grey_a_class or given else ["shown"]
