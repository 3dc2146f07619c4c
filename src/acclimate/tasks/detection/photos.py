"""Photos of any sizes with their boxes. Training and statistics see them through windows of one size."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import filled
from acclimate.data.images import CPU, Batch, Images, WholeImages, stacked
from acclimate.data.store import ArrayFile
from acclimate.tasks.detection.formats import Ids
from acclimate.tasks.detection.framing import Framing, Size

BATCH_PIXELS = 2**20  # of the network's inputs
HELD_PIXELS = 2**23  # of the full-size photos in one batch

Read = Callable[[Sequence[int]], Iterator[Tensor]]  # C×H×W for each of some ascending rows


class Cuts:
    """A cache of each photo's window, which is cut when it is first needed and then kept in a temporary file."""

    def __init__(self, read: Read, framing: Framing, window: Size) -> None:
        self.window = window
        self._read = read
        self._framing = framing
        self._file = ArrayFile()
        self._places: dict[int, int] = {}
        self._sizes: dict[int, Size] = {}

    def __call__(self, rows: list[int]) -> Tensor:
        new = sorted(set(rows) - self._places.keys())
        for row, photo in zip(new, self._read(new), strict=True):
            self._file.add(self._framing.cut(photo, self.window, row).contiguous().numpy())
            self._places[row] = len(self._places)
            self._sizes[row] = photo.shape[1], photo.shape[2]
        return stacked([torch.from_numpy(self._file[self._places[row]]) for row in rows])

    def of_boxes(self, boxes: Tensor, row: int) -> Tensor:
        """Convert a whole photo's boxes to the coordinates of its window."""
        self([row])  # its size is known once it has been cut
        return self._framing.cut_labels(boxes, self._sizes[row], self.window, row)


@dataclass(frozen=True)
class Photos(WholeImages):
    """Photos with boxes, loaded on demand. `labels` are the boxes in each photo's window, or NaN if unlabelled."""

    batch_pixels = 2 * BATCH_PIXELS

    _: KW_ONLY
    read: Read
    cuts: Cuts
    boxes: Sequence[Tensor | None]  # of each whole photo, by row
    files: Sequence[Path]  # by row, unless they came from memory
    ids: Ids | None = None  # if a COCO file named them

    def full_images(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Batch]:
        """Yield batches of whole photos. Only consecutive photos of one size share a batch, so none is padded."""
        entries = zip(self.rows.tolist(), self.known.tolist(), self._each(seed), strict=True)
        for shape, alike in itertools.groupby(entries, lambda entry: entry[2].shape):
            most = max(1, min(size, BATCH_PIXELS // math.prod(self.window), HELD_PIXELS // math.prod(shape[1:])))
            while batch := list(itertools.islice(alike, most)):
                rows, known, photos = zip(*batch, strict=True)
                labels = [self.boxes[row] if has else None for row, has in zip(rows, known, strict=True)]
                yield Batch(stacked(list(photos)), labels, torch.tensor(known))

    def relabelled(self, labels: Iterable[Tensor]) -> Images:
        boxes = dict(zip(self.rows.tolist(), labels, strict=True))
        inside = [self.cuts.of_boxes(own, row) for row, own in boxes.items()]
        by_row = [boxes.get(row) for row in range(len(self.names))]
        return replace(self, boxes=by_row, labels=filled(inside, max([1, *map(len, inside)])), blank=math.nan)

    def _each(self, seed: int) -> Iterator[Tensor]:
        """Yield each whole photo. Ascending rows are read in one call, as a video's frames must be."""
        rows = self.rows.tolist()
        runs = [rows] if rows == sorted(set(rows)) else [[row] for row in rows]
        for row, photo in zip(rows, itertools.chain.from_iterable(map(self.read, runs)), strict=True):
            yield self.with_noise(photo, row, seed)

    def stored(self, which: Tensor | slice) -> Tensor:
        return self.cuts(self.rows[which].tolist())

    def original(self, position: int) -> Tensor:
        return next(self.read([int(self.rows[position])]))

    def originals(self) -> Iterator[Tensor]:
        return (photo[None] for photo in replace(self, noise=None)._each(0))

    def with_pixels(self, pixels: Tensor) -> Images:
        """Return plain `Images` of these pixels, which are windows that then count as whole photos."""
        return Images(**{field.name: getattr(self, field.name) for field in fields(Images)}).with_pixels(pixels)
