"""Photos of any sizes with their boxes. Training and statistics see them through windows of one size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from acclimate.backbones.detectors.boxes import filled
from acclimate.data.images import Images, WholeImages, stacked
from acclimate.data.store import ArrayFile
from acclimate.tasks.detection.formats import Ids
from acclimate.tasks.detection.framing import Framing, Size

HELD_PIXELS = 2**23  # of the full-size photos in one batch


@dataclass(frozen=True, kw_only=True)
class Photos(WholeImages):
    """Photos with boxes, loaded on demand. `labels` are the boxes in each photo's window, or NaN if unlabelled."""

    batch_pixels = 2**21

    framing: Framing
    files: Sequence[Path]  # by row, unless they came from memory
    ids: Ids | None  # if a COCO file named them
    boxes: Mapping[int, Tensor] = field(default_factory=dict)  # of each labelled whole photo, by row
    # Subsets share these caches. A window is cut when it is first needed, and then kept in a temporary file.
    sizes: dict[int, Size]  # of the photos that have been opened, by row
    cuts: ArrayFile = field(default_factory=ArrayFile)
    places: dict[int, int] = field(default_factory=dict)  # of each row's window in `cuts`

    def most_at_once(self, pixels: int) -> int:
        return min(self.batch_pixels // math.prod(self.window), HELD_PIXELS // pixels)

    def whole_label(self, row: int) -> Tensor:
        return self.boxes[row]

    def relabelled(self, labels: Iterable[Tensor]) -> Images:
        return self.with_boxes(dict(zip(self.rows.tolist(), labels, strict=True)))

    def with_boxes(self, boxes: Mapping[int, Tensor]) -> Images:
        """Return a copy with these boxes of whole photos, by row. Other photos are unlabelled."""
        labels = torch.full((len(self), max([1, *map(len, boxes.values())]), 6), math.nan)
        self._cut(sorted((boxes.keys() & self.rows.tolist()) - self.sizes.keys()))
        for position, row in enumerate(self.rows.tolist()):
            if row in boxes:
                inside = self.framing.cut_labels(boxes[row], self.sizes[row], self.window, row)
                labels[position] = filled([inside], labels.shape[1])
        return replace(self, boxes=boxes, labels=labels, blank=math.nan)

    def _cut(self, rows: list[int]) -> None:
        for row, photo in zip(rows, self.reread(rows), strict=True):
            self.cuts.add(self.framing.cut(photo, self.window, row).contiguous().numpy())
            self.places[row] = len(self.places)
            self.sizes[row] = photo.shape[1], photo.shape[2]

    def stored(self, which: Tensor | slice) -> Tensor:
        rows = self.rows[which].tolist()
        self._cut(sorted(set(rows) - self.places.keys()))
        return stacked([torch.from_numpy(self.cuts[self.places[row]]) for row in rows])

    def with_pixels(self, pixels: Tensor) -> Images:
        """Return plain `Images` of these pixels, which are windows that then count as whole photos."""
        return Images(**{own.name: getattr(self, own.name) for own in fields(Images)}).with_pixels(pixels)
