"""A decoded data set, ready to be cut into batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from acclimate.data.labels import UNLABELLED
from acclimate.data.noise import Noise
from acclimate.data.preprocessing import to_unit
from acclimate.support.devices import sent
from acclimate.support.readings import Reading
from acclimate.support.rows import Rows
from acclimate.support.seeds import derive

CPU = torch.device("cpu")
LEAST_BATCH = 16  # below this, PyTorch's 1×1 convolutions take a slower path on one thread
ORIGINAL_VALUES = 2**20  # in one batch
NOISE_BLOCK = 64


class Batch(NamedTuple):
    """Whole images, as they are predicted and scored."""

    images: Tensor
    labels: Rows
    known: Tensor  # which of them have a label


class Sample(NamedTuple):
    """How `label` sampled the labelled images. Labels without such a record have the kind "random"."""

    kind: str = "random"  # or "two-part", "disagreements" or "varied"
    seed: int = 0  # of the random order
    adapters: tuple[str, ...] = ()  # for disagreements, the `draw_digest` of each adapter

    def __str__(self) -> str:
        """Return the text for a sheet's "sample" column. Every row repeats it, as a spreadsheet keeps only cells."""
        return " ".join([f"{self.kind} seed {self.seed}", *(f"of-{digest}" for digest in self.adapters)])


def stacked(images: list[Tensor]) -> Tensor:
    """Stack the images. They keep a shared dtype, and a mix of dtypes becomes float32 from 0 to 1."""
    alike = len({image.dtype for image in images}) == 1
    return torch.stack(images if alike else [to_unit(image) for image in images])


@dataclass(frozen=True)
class Images:
    range_sample: ClassVar[int] = 64  # number of images sampled to check the pixel range
    windowed: ClassVar[bool] = False  # whether `batches` show a part of each image, where `full_images` show all of it
    batch_pixels: ClassVar[int] = 2**20  # of the images, or of their windows, in one batch

    name: str
    pixels: Tensor  # uint8 or float32; subsets share it
    rows: Tensor  # this set's rows of `pixels`
    names: Sequence[str]  # one for each row of `pixels`
    labels: Tensor  # one for each of `rows`: such as a position in `classes`, or a row of values
    classes: tuple[str, ...]
    noise: Noise | None = None
    blank: float = UNLABELLED  # the value in `labels` for a missing label
    label_file: Path | None = None  # the list that gave the labels
    checked: bool = True  # whether a run stops if the data is clearly misread
    predicted: frozenset[str] = frozenset()  # the items whose label file marks the label as a prediction
    confirmed: frozenset[str] = frozenset()  # the items whose label a person has marked as checked
    drawn: Sample = field(default_factory=Sample)
    measuring: frozenset[str] = frozenset()  # the items whose labels are held out for evaluation, if any
    readings: Mapping[str, Reading] = field(default_factory=dict)  # how the data was interpreted while loading
    problems: tuple[str, ...] = ()  # messages about labels that had to be left out
    # Decodes ascending rows again from their files. It gives None for one that fails.
    reread: Callable[[Sequence[int]], Iterator[Tensor | None]] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def items(self) -> list[str]:
        return [self.names[row] for row in self.rows.tolist()]

    def __getitem__(self, which: Tensor | slice) -> "Images":
        return replace(self, rows=self.rows[which], labels=self.labels[which])

    @property
    def known(self) -> Tensor:
        """Which images have a label, or at least a part of one."""
        missing = self.labels.isnan() if self.labels.is_floating_point() else self.labels == self.blank
        return ~missing.flatten(1).all(1) if missing.ndim > 1 else ~missing

    @property
    def by_class(self) -> bool:
        """Whether every image is labelled with exactly one class."""
        return self.blank == UNLABELLED and bool(self.known.all())

    def among(self, items: frozenset[str]) -> Tensor:
        """Return a boolean mask of the images whose names are in `items`."""
        return torch.tensor([item in items for item in self.items], dtype=torch.bool)

    def labelled(self) -> "Images":
        return self[self.known]

    def without_labels(self) -> "Images":
        return replace(self, labels=torch.full((len(self),), UNLABELLED), blank=UNLABELLED)

    def relabelled(self, labels: Iterable[Tensor]) -> "Images":
        """Return a copy with a new label for each whole image."""
        return replace(self, labels=torch.stack(list(labels)))

    def permutation(self, *seed: object) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(derive("order", *seed)))

    def shuffled(self, *seed: object) -> "Images":
        return self[self.permutation(*seed)]

    def take_windows(self, count: int) -> "Images":
        """Return the first `count` images, for estimating statistics."""
        return self[:count]

    def stored(self, which: Tensor | slice) -> Tensor:
        """The pixels as they were read."""
        return self.pixels[sent(self.rows[which], self.pixels.device)]

    def original(self, position: int) -> Tensor:
        """One image, without noise."""
        return self.pixels[self.rows[position]]

    def photos(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each position with its image, C×H×W: at its own resolution if it has a file, and otherwise as stored.

        They come in the order of their files, so that a video is read once.
        """
        positions: dict[int, list[int]] = {}
        for position, row in enumerate(self.rows.tolist()):
            positions.setdefault(row % len(self.names), []).append(position)
        rows = sorted(positions)
        for row, photo in zip(rows, self.reread(rows) if self.reread else [None] * len(rows), strict=True):
            for position in positions[row]:
                yield position, self.original(position) if photo is None else photo

    def originals(self) -> Iterator[Tensor]:
        """Every whole image without noise, in batches."""
        size = max(1, ORIGINAL_VALUES // math.prod(self.pixels.shape[1:]))
        return (self.stored(slice(start, start + size)) for start in range(0, len(self), size))

    def sample(self, most: int = 64) -> Tensor:
        """Return the pixels of at most `most` evenly spaced images, as a cheap sample of a large data set."""
        return self.stored(slice(None, None, 1 + len(self) // most))

    def with_pixels(self, pixels: Tensor) -> "Images":
        """Return a copy with the same names and labels but other inputs, such as the images' features."""
        return replace(self, pixels=pixels, rows=torch.arange(len(self)), names=self.items, noise=None, reread=None)

    def examples(self, which: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """A training batch and its labels, with randomness from the global generator."""
        return self.take(which, device), sent(self.labels[which], device)

    def take(self, which: Tensor | slice, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
        """Float images from 0 to 1 on `device`, with noise from `generator` or the global one."""
        images = to_unit(sent(self.stored(which), device))
        return self.noise(images, generator) if self.noise else images

    def batch_size(self, most: int, device: torch.device) -> int:
        """Return `most`, or fewer large images on a CPU, where a larger batch takes more memory and is no faster."""
        if device.type != "cpu":
            return most
        return min(most, max(LEAST_BATCH, self.batch_pixels // math.prod(self.pixels.shape[2:])))

    def batches(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Tensor]:
        """Every image once, in order. A last batch of one joins its neighbour, as batch statistics need two.

        Noise is seeded by fixed blocks of images, so it does not depend on `size`.
        """
        blocks = (self._block(start, device, seed) for start in range(0, len(self), self._block_size))
        sizes = [min(size, len(self) - start) for start in range(0, len(self), size)]
        if size > 1 and len(sizes) > 1 and sizes[-1] == 1:
            sizes[-2:] = [size + 1]
        waiting: list[Tensor] = []
        for count in sizes:
            while sum(map(len, waiting)) < count:
                waiting.append(next(blocks))
            joined = torch.cat(waiting) if len(waiting) > 1 else waiting[0]
            yield joined[:count]
            waiting = [joined[count:]] if count < len(joined) else []

    def full_images(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Batch]:
        done = 0
        for images in self.batches(size, device, seed):
            part = self[done : done + len(images)]
            yield Batch(images, part.labels, part.known)
            done += len(images)

    @property
    def _block_size(self) -> int:
        return NOISE_BLOCK

    def _block(self, start: int, device: torch.device, seed: int) -> Tensor:
        # A generator of its own, since scoring must leave the global one to the user's other threads.
        generator = torch.Generator(device).manual_seed(derive("noise", seed, start)) if self.noise else None
        return self.take(slice(start, start + self._block_size), device, generator)


@dataclass(frozen=True, kw_only=True)
class WholeImages(Images):
    """Images of any sizes, which are read when they are needed. Training sees them through windows of one size."""

    range_sample = 4  # each is decoded again
    windowed = True

    window: tuple[int, int]
    reread: Callable[[Sequence[int]], Iterator[Tensor]] = field()  # uint8 or float32; raises if an image fails
    looks: dict[str, Any] = field(default_factory=dict)  # cached thumbnails and digests; subsets share them

    def batch_size(self, most: int, device: torch.device) -> int:
        return most  # their batches are limited as they are read, when the sizes are known

    def batches(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Tensor]:
        return super().batches(min(size, self._block_size), device, seed)

    def full_images(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Batch]:
        """Only consecutive images of one size share a batch, so none is padded. They stay on the CPU."""
        rows = self.rows.tolist()
        noisy = (self.with_noise(image[0], row, seed) for image, row in zip(self.originals(), rows, strict=True))
        entries = zip(rows, self.known.tolist(), noisy, strict=True)
        for shape, alike in itertools.groupby(entries, lambda entry: entry[2].shape):
            while batch := list(itertools.islice(alike, max(1, min(size, self.most_at_once(math.prod(shape[1:])))))):
                labels = [self.whole_label(row) if known else None for row, known, _ in batch]
                _, known, images = zip(*batch, strict=True)
                yield Batch(stacked(list(images)), labels, torch.tensor(known))

    def most_at_once(self, pixels: int) -> int:
        """Return how many whole images of this many pixels may share a batch."""
        raise NotImplementedError

    def whole_label(self, row: int) -> Tensor:
        raise NotImplementedError

    def original(self, position: int) -> Tensor:
        return next(self.reread([int(self.rows[position]) % len(self.names)]))

    def originals(self) -> Iterator[Tensor]:
        """Yield each image as a batch. Ascending rows are read in one call, as a video's frames must be."""
        rows = (self.rows % len(self.names)).tolist()
        runs = [rows] if rows == sorted(set(rows)) else [[row] for row in rows]
        return (image[None] for run in runs for image in self.reread(run))

    def with_noise(self, image: Tensor, row: int, seed: int) -> Tensor:
        if self.noise is None:
            return image
        return self.noise(to_unit(image), torch.Generator().manual_seed(derive("noise", seed, row)))

    @property
    def _block_size(self) -> int:
        return max(2, min(64, self.batch_pixels // math.prod(self.window)))
