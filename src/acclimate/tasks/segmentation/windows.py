"""Images of any sizes, with a label for each pixel. Training and statistics see them through windows of one size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import Images, WholeImages, stacked
from acclimate.data.preprocessing import Preprocessing, conform, to_unit
from acclimate.data.store import ArrayFile
from acclimate.support.devices import sent
from acclimate.support.seeds import derive
from acclimate.tasks.segmentation.tiling import shown_part

VOID = 255
GRID = 32  # a window's outputs and labels are sampled at GRID×GRID points, for summaries and scoring


def on_grid(maps: Tensor) -> Tensor:
    """Sample …×H×W maps at …×GRID×GRID points, without interpolation."""
    rows, columns = (((torch.arange(GRID, device=maps.device) + 0.5) * side / GRID).long() for side in maps.shape[-2:])
    return maps[..., rows[:, None], columns]


@dataclass(frozen=True, kw_only=True)
class Windows(WholeImages):
    """Images with masks, loaded on demand. `labels` has each mask's window, sampled by `on_grid`.

    A row of `len(names)` or more is a further window of the image `row % len(names)`.
    """

    read_mask: Callable[[int], Tensor]  # H×W uint8, for each of `names`
    sizes: Tensor  # a height and a width for each of `names`
    masked: Tensor  # whether each has a mask
    padded_pixels: int  # of the network's own input size, to which a smaller image may be padded or resized
    shrink: Preprocessing | None = None  # how to resize, if a window is the whole image resized

    @property
    def items(self) -> list[str]:
        return [self.names[row % len(self.names)] for row in self.rows.tolist()]

    @property
    def known(self) -> Tensor:
        return self.masked[self.rows % len(self.names)] & (self.labels.ndim > 1)

    def most_at_once(self, pixels: int) -> int:
        return self.batch_pixels // max(pixels, self.padded_pixels)

    def whole_label(self, row: int) -> Tensor:
        return self.read_mask(row % len(self.names))

    def relabelled(self, labels: Iterable[Tensor]) -> Images:
        """Return a copy with these masks, each resized to its image. They are kept in a temporary file."""
        masks = ArrayFile()
        places = {row: place for place, row in enumerate(self.rows.tolist())}
        for mask in labels:
            masks.add(mask.numpy())

        def read_mask(row: int) -> Tensor:
            stored = torch.from_numpy(masks[places[row]])
            return F.interpolate(stored[None, None], self.sizes[row].tolist(), mode="nearest-exact")[0, 0]

        grids = torch.stack([self.label_of(read_mask(row), row) for row in places])
        return replace(self, read_mask=read_mask, masked=torch.ones_like(self.masked), labels=grids, blank=VOID)

    def label_of(self, mask: Tensor, row: int) -> Tensor:
        """Return the entry of `labels` for a row with this whole mask."""
        return on_grid(self._cut_mask(mask, self._region(row)))

    def take_windows(self, count: int) -> Images:
        """Return up to `count` windows. With too few images, large ones give several windows, without labels."""
        windows = 1 if self.shrink else round(float(self.sizes.prod(1).float().median()) / math.prod(self.window))
        rows = torch.cat([self.rows + len(self.names) * turn for turn in range(max(1, min(windows, count)))][:count])
        return self[:count] if len(rows) == len(self) else replace(self, rows=rows[:count]).without_labels()

    def stored(self, which: Tensor | slice) -> Tensor:
        return self._cut_images(which, [self._region(row) for row in self.rows[which].tolist()])

    def examples(self, which: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        rows = self.rows[which].tolist()
        regions = [self._region(row, random=True) for row in rows]
        masks = torch.full((len(which), *self.window), VOID, dtype=torch.uint8)
        for position in self.known[which].nonzero()[:, 0].tolist():
            masks[position] = self._cut_mask(self.whole_label(rows[position]), regions[position])
        images = to_unit(sent(self._cut_images(which, regions), device))
        return self.noise(images) if self.noise else images, sent(masks, device).long()

    def _region(self, row: int, random: bool = False) -> tuple[slice, slice]:
        """Return the rows and columns of an image that become its window: a fixed one for each row, or a random one."""
        size = self.sizes[row % len(self.names)].tolist()
        sides = shown_part(size, self.shrink) if self.shrink else self.window

        def span(axis: int) -> slice:
            room = size[axis] - sides[axis] + 1
            if room <= 1:
                return slice(None)
            start = int(torch.randint(room, ())) if random else derive("window", row, axis) % room
            return slice(start, start + sides[axis])

        return span(-2), span(-1)

    def _cut_mask(self, mask: Tensor, region: tuple[slice, slice]) -> Tensor:
        """Return the mask's window, padded with void beyond the mask's edges."""
        inside = mask[region]
        if self.shrink:
            return F.interpolate(inside[None, None], self.window, mode="nearest-exact")[0, 0]
        return F.pad(inside, (0, self.window[1] - inside.shape[1], 0, self.window[0] - inside.shape[0]), value=VOID)

    def _cut_images(self, which: Tensor | slice, regions: list[tuple[slice, slice]]) -> Tensor:
        cuts = {position: self._cut_image(image, regions[position]) for position, image in self[which].photos()}
        return stacked([cuts[position] for position in range(len(regions))])

    def _cut_image(self, image: Tensor, region: tuple[slice, slice]) -> Tensor:
        """Return the image's window, padded by reflection beyond the image's edges."""
        inside = image[:, region[0], region[1]]
        if self.shrink:
            return conform(inside[None], self.shrink)[0]
        for axis, side in zip((-2, -1), self.window, strict=True):
            if (length := inside.shape[axis]) < side:
                positions = torch.arange(side) % (2 * length)
                inside = inside.index_select(axis, positions.minimum(2 * length - 1 - positions))
        return inside.clone()  # a view would keep the whole image in memory
