"""Images at their original sizes, for tasks with spatial labels such as masks and boxes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from acclimate.data.batches import WHERE, as_array, as_inputs, check_finite
from acclimate.data.labels import numerals
from acclimate.data.loading import Data, Request, scaled_array
from acclimate.data.preprocessing import Preprocessing, at_own_size
from acclimate.data.raw import Raw, Unreadable, skip_or_raise
from acclimate.data.readers.decode import AXES, REDUCED_PIXELS, from_pil, open_image, tagged_turn
from acclimate.data.readers.memory import samples_of
from acclimate.data.store import ArrayFile
from acclimate.support import progress
from acclimate.support.errors import InputError

Size = tuple[int, int]  # a height and a width


class Header(NamedTuple):
    """What an image file says of its pixels. It is empty for a format that Pillow cannot open."""

    stored_size: Size | None = None  # None for a TIFF, whose pages may differ
    turn: Image.Transpose | None = None  # by its EXIF tag

    @classmethod
    def of(cls, file: Path) -> "Header":
        with suppress(Exception), open_image(file, REDUCED_PIXELS) as image:  # decoding will name any fault
            return cls(None if image.format == "TIFF" else image.size[::-1], tagged_turn(image))
        return cls()

    @property
    def size(self) -> Size | None:
        """The size of the upright image."""
        return self.stored_size and (self.stored_size[::-1] if AXES[self.turn][0] else self.stored_size)


class Originals(NamedTuple):
    """The names of a DATA argument's images, and a function that reads them at full size."""

    items: Sequence[str]
    read: Callable[[Sequence[int]], Iterator[Tensor | Unreadable]]  # C×H×W for each of some ascending rows
    files: Sequence[Path] = ()
    header: Callable[[int], Header] = lambda row: Header()

    @classmethod
    def of_files(cls, raw: Raw, request: Request) -> "Originals":
        assert request.wanted is not None
        header = cache(Header.of)
        return cls(raw.items, partial(_read, raw, wanted=request.wanted), raw.files, lambda row: header(raw.files[row]))

    @classmethod
    def from_memory(cls, data: Data, request: Request, noun: str, take_label: Callable[[Any], None]) -> "Originals":
        """Keep the images in a temporary file, and pass each one's label, or None, to `take_label`.

        `noun` is what the task calls its labels.
        """
        images = ArrayFile()
        count = 0
        array = scaled_array(data, request)
        for image, label in _pairs(data.source, noun):
            if array is not None:
                (batch,) = array.read(np.array([count]))
                image = as_array(batch)[0]
            pixels = from_pil(image) if isinstance(image, Image.Image) else as_array(image)[None]
            whole = as_inputs(as_array(pixels), request.wanted, at_own_size)
            check_finite(whole, data.name, [count])
            images.add(whole[0].contiguous().numpy())
            take_label(label if request.reads_labels else None)
            count += 1
        return cls(numerals(count), lambda rows: (torch.from_numpy(images[row]) for row in rows))

    def sizes(self, rows: Sequence[int], data: Data, request: Request) -> dict[int, Size]:
        """Return the size of each readable image among these rows.

        Images for training are decoded, so that no long run fails halfway. For a single pass, a header will do.
        """
        trusts_headers = request.split == "test" and not data.skip_unreadable
        sizes = {row: size for row in rows if trusts_headers and (size := self.header(row).size)}
        rest = [row for row in rows if row not in sizes]
        with progress.bar("Reading images", len(rest)) as advance:
            for row, image in zip(rest, self.read(rest), strict=True):
                if isinstance(image, Unreadable):
                    skip_or_raise(image, data.skip_unreadable)
                else:
                    check_finite(image[None], data.name, [self.items[row]])
                    sizes[row] = image.shape[1], image.shape[2]
                advance()
        if not sizes:
            raise InputError(f"{data.name} holds no readable images.")
        return dict(sorted(sizes.items()))

    def images(self, rows: Sequence[int]) -> Iterator[Tensor]:
        for image in self.read(rows):
            if isinstance(image, Unreadable):
                skip_or_raise(image, skip=False)
            else:
                yield image


def _read(raw: Raw, rows: Sequence[int], wanted: Preprocessing) -> Iterator[Tensor | Unreadable]:
    for pixels in raw.read(np.array(rows, np.int64)):
        assert isinstance(pixels, Tensor | Unreadable)
        yield pixels if isinstance(pixels, Unreadable) else at_own_size(pixels, wanted)[0]


def _pairs(source: Any, noun: str) -> Iterator[tuple[Any, Any]]:
    """Yield (image, label) from two parallel arrays or lists, from images alone, or from a source of pairs."""
    arrays = Tensor | np.ndarray
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], arrays | list):
        images, labels = source
        if isinstance(labels, dict):  # as a loader collates dictionaries
            labels = [dict(zip(labels, values, strict=True)) for values in zip(*labels.values(), strict=True)]
        if labels is not None and len(labels) != len(images):
            raise InputError(f"{WHERE} has {len(images)} images and {len(labels)} {noun}.")
        yield from zip(images, [None] * len(images) if labels is None else labels, strict=True)
    elif isinstance(source, arrays):
        if source.ndim == 3 and source.shape[2] in (1, 3, 4):
            raise InputError(f"{WHERE} of shape {tuple(source.shape)} is one image. Make it a batch, as image[None].")
        yield from ((image, None) for image in source)
    else:
        for image, label, batched in samples_of(source):
            several = list(image) if isinstance(image, tuple) else image
            yield from _pairs((several, label), noun) if batched else [(image, label)]
