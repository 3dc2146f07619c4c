"""The values that masks hold. Each is one number: an index, a grey or a packed colour."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from acclimate.data.masks import FLAT

COLOUR = 1 << 24  # added to 0xRRGGBB, which sets a colour apart from an index
WHITE = 255
STRAYS = 0.01  # the share of a mask's pixels that may have unknown values
RINGING = 32  # how far JPEG may move a value where the mask is flat
MOST_MINOR = 4096

# Where in a file the values are: in what it shows, in its palette's indices, or in its alpha channel.
View = Literal["shown", "index", "alpha"]
VIEWS: tuple[View, ...] = ("shown", "index", "alpha")


def packed(rgb: np.ndarray) -> np.ndarray:
    """…×3 bytes as one number each. A grey is its level, so that it is the same value in every kind of file."""
    red, green, blue = (rgb[..., channel] for channel in range(3))
    grey = (red == green) & (green == blue)
    if grey.all():
        return red
    return np.where(grey, red, COLOUR + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue)


def unpacked(values: np.ndarray) -> np.ndarray:
    """…×3 channels."""
    values = values.astype(np.int32)[..., None]
    return np.where(values < COLOUR, values, (values >> np.array([16, 8, 0], np.int32)) & 255)


def as_text(value: int) -> str:
    """As `--mask-values` takes it."""
    return str(value) if value < COLOUR else f"#{value - COLOUR:06x}"


def counted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of H×W, and the pixels of each."""
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    counts = np.array(Image.fromarray(values).histogram())
    return counts.nonzero()[0], counts[counts > 0]


class Plane(NamedTuple):
    """One view of one mask."""

    stored: np.ndarray  # H×W
    lookup: np.ndarray | None = None  # the value of each stored byte, if it is not itself

    def values(self, stored: np.ndarray) -> np.ndarray:
        return stored if self.lookup is None else self.lookup[stored]

    def samples(self) -> np.ndarray:
        """5×h×w: the corners and the centre of squares of 5×5 pixels. Every patch of 8×8 holds one."""
        rows, columns = ((side - 1) // 4 * 4 for side in self.stored.shape)
        offsets = ((2, 2), (0, 0), (0, 4), (4, 0), (4, 4))
        return np.stack([self.stored[top : top + rows : 4, left : left + columns : 4] for top, left in offsets])


@dataclass(frozen=True)
class Stored:
    """One mask, as its file or array has it."""

    name: str
    values: np.ndarray  # H×W; indices if there is a palette
    palette: np.ndarray | None = None  # the value that each of 256 indices shows
    alpha: np.ndarray | None = None
    lossy: bool = False  # by its format
    own_palette: bool = False  # that of `predict`, whose colours always stand for the model's classes
    predicted: bool = False  # and no pixel has changed since

    def plane(self, view: View) -> Plane:
        if view == "alpha" and self.alpha is not None:
            return Plane(self.alpha)
        return Plane(self.values, self.palette if view != "index" or self.own_palette else None)


def rings(values: np.ndarray) -> bool:
    """Whether these are the values of a black and white mask that was once a JPEG, whatever it is now."""
    dark = (values > 0) & (values < RINGING // 2)
    light = (values < WHITE) & (values > WHITE - RINGING // 2)
    return min(int(dark.sum()), int(light.sum())) >= 3


class MaskHistogram(NamedTuple):
    """One mask's values, sorted by what they prove."""

    main: list[int]  # fill a patch, or more pixels than strays may
    minor: dict[int, int]  # the others, with their pixels
    blurred: list[int]  # in place of both for a JPEG: those of its flat patches

    @classmethod
    def of(cls, plane: Plane, lossy: bool) -> "MaskHistogram":
        stored, counts = counted(plane.stored)
        values = plane.values(stored)
        if lossy or rings(values):
            samples = plane.values(plane.samples())
            flat = np.ptp(unpacked(samples), axis=0).max(-1, initial=0) <= FLAT
            return cls([], {}, np.union1d(samples[0][flat], values[counts.argmax()]).tolist())
        main = counts > STRAYS * plane.stored.size
        if not main.all():
            samples = plane.samples()
            main |= np.isin(stored, samples[0][(samples == samples[0]).all(0)])
        minor = zip(values[~main][:MOST_MINOR].tolist(), counts[~main].tolist(), strict=False)
        return cls(values[main].tolist(), dict(minor), [])


@dataclass
class DatasetHistogram:
    """The histograms of a data set's masks in one view. A value goes with the first mask that has it."""

    main: dict[int, str] = field(default_factory=dict)
    minor: dict[int, int] = field(default_factory=dict)  # with its most pixels in one mask
    blurred: dict[int, str] = field(default_factory=dict)

    def add(self, mask: MaskHistogram, name: str) -> None:
        for value in mask.main:
            self.main.setdefault(value, name)
        for value in mask.blurred:
            self.blurred.setdefault(value, name)
        for value, pixels in mask.minor.items():
            if value < COLOUR or len(self.minor) < MOST_MINOR:
                self.minor[value] = max(pixels, self.minor.get(value, 0))

    def without(self, values: set[int]) -> "DatasetHistogram":
        """Also without negative values, which are void in every reading."""
        return DatasetHistogram(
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

    histograms: dict[View, DatasetHistogram] = field(
        default_factory=lambda: {view: DatasetHistogram() for view in VIEWS}
    )
    masks: int = 0
    lossy: str | None = None  # the first such mask
    shows: dict[int, int] = field(default_factory=dict)  # by each index that palettes use
    renumbered: str | None = None  # the first mask in which an index shows something else
    palette_values: set[int] = field(default_factory=set)
    own: set[int] = field(default_factory=set)  # the colours in masks with the palette of `predict`
    transparent: bool = False
    paints: set[int] = field(default_factory=set)  # up to two values of visible pixels, in files with alpha

    def add(self, mask: Stored) -> None:
        self.masks += 1
        by_view = dict.fromkeys(VIEWS, MaskHistogram.of(mask.plane("shown"), mask.lossy))
        if mask.lossy:
            self.lossy = self.lossy or mask.name
        if mask.own_palette:
            self.own.update(by_view["shown"].main, by_view["shown"].minor)
        elif mask.palette is not None:
            by_view["index"] = MaskHistogram.of(mask.plane("index"), mask.lossy)
            self._add_palette(mask.palette, by_view["index"].main, mask.name)
        if mask.alpha is not None:
            by_view["alpha"] = MaskHistogram.of(mask.plane("alpha"), mask.lossy)
            self._add_alpha(mask.values, mask.alpha)
        for view, histogram in by_view.items():
            self.histograms[view].add(histogram, mask.name)

    def _add_palette(self, palette: np.ndarray, used: list[int], name: str) -> None:
        if len(self.palette_values) < MOST_MINOR:
            self.palette_values.update(palette.tolist())
        for index in used:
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
        """Those in which the files may hold their values, the plainest first."""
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
