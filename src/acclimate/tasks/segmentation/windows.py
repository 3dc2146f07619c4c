"""Images of any sizes, with a label for each pixel. Training and statistics see them through windows of one size."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.images import CPU, Batch, Images, WholeImages, stacked
from acclimate.data.preprocessing import Preprocessing, conform, to_unit
from acclimate.data.store import ArrayFile
from acclimate.support.devices import sent
from acclimate.support.seeds import derive
from acclimate.tasks.segmentation.tiling import shown_part

VOID = 255
GRID = 32  # a window's outputs and labels are sampled at GRID×GRID points, for summaries and scoring


class Masked(NamedTuple):
    image: Tensor  # C×H×W, uint8 or float32
    mask: Tensor | None  # H×W uint8


def on_grid(maps: Tensor) -> Tensor:
    """Sample …×H×W maps at …×GRID×GRID points, without interpolation."""
    rows, columns = (((torch.arange(GRID, device=maps.device) + 0.5) * side / GRID).long() for side in maps.shape[-2:])
    return maps[..., rows[:, None], columns]


@dataclass(frozen=True)
class Windows(WholeImages):
    """Images with masks, loaded on demand by `read`. `labels` has each mask's window, sampled by `on_grid`.

    A row of `len(names)` or more is a further window of the image `row % len(names)`.
    """

    _: KW_ONLY
    read: Callable[[int, bool], Masked]  # by row; with the mask if asked
    sizes: Tensor  # a height and a width for each of `names`
    masked: Tensor  # whether each has a mask
    shrink: Preprocessing | None = None  # if a window is the whole image, resized

    @property
    def items(self) -> list[str]:
        return [self.names[row % len(self.names)] for row in self.rows.tolist()]

    @property
    def known(self) -> Tensor:
        return self.masked[self.rows % len(self.names)] & (self.labels.ndim > 1)

    def full_images(self, size: int, device: torch.device = CPU, seed: int = 0) -> Iterator[Batch]:
        """One image at a time, at its own size. It stays on the CPU, as only a tile of it may fit the device."""
        for row, known in zip(self.rows.tolist(), self.known.tolist(), strict=True):
            image, mask = self.read(row % len(self.names), known)
            yield Batch(self.with_noise(image, row, seed)[None], [mask], torch.tensor([known]))

    def relabelled(self, labels: Iterable[Tensor]) -> Images:
        """Return a copy with these masks, each resized to its image. They are kept in a temporary file."""
        masks = ArrayFile()
        places = {row: place for place, row in enumerate(self.rows.tolist())}
        for mask in labels:
            masks.add(mask.numpy())

        def mask_of(row: int) -> Tensor:
            stored = torch.from_numpy(masks[places[row]])
            return F.interpolate(stored[None, None], self.sizes[row].tolist(), mode="nearest-exact")[0, 0]

        def read(row: int, with_mask: bool) -> Masked:
            return Masked(self.read(row, False).image, mask_of(row) if with_mask else None)

        grids = [on_grid(self.cut_mask(mask_of(row), self.corner(self.sizes[row].tolist(), row))) for row in places]
        return replace(self, read=read, masked=torch.ones_like(self.masked), labels=torch.stack(grids), blank=VOID)

    def take_windows(self, count: int) -> Images:
        """Return up to `count` windows. With too few images, large ones give several windows, without labels."""
        windows = 1 if self.shrink else round(float(self.sizes.prod(1).float().median()) / math.prod(self.window))
        rows = torch.cat([self.rows + len(self.names) * turn for turn in range(max(1, min(windows, count)))][:count])
        return self[:count] if len(rows) == len(self) else replace(self, rows=rows[:count]).without_labels()

    def stored(self, which: Tensor | slice) -> Tensor:
        rows = self.rows[which].tolist()
        return stacked([self.cut(self.read(row % len(self.names), False), row).image for row in rows])

    def original(self, position: int) -> Tensor:
        return self.read(int(self.rows[position]) % len(self.names), False).image

    def examples(self, which: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        chosen = zip(self.rows[which].tolist(), self.known[which].tolist(), strict=True)
        cuts = [self.cut(self.read(row % len(self.names), known), None) for row, known in chosen]
        images = to_unit(sent(stacked([cut.image for cut in cuts]), device))
        void = torch.full(self.window, VOID, dtype=torch.uint8)
        masks = sent(torch.stack([void if cut.mask is None else cut.mask for cut in cuts]), device).long()
        return self.noise(images) if self.noise else images, masks

    def cut(self, pair: Masked, row: int | None) -> Masked:
        """Crop an image and its mask to the row's fixed window, or to a random one if `row` is None."""
        image, mask = pair
        corner = self.corner((image.shape[1], image.shape[2]), row)
        return Masked(self._cut_image(image, corner), None if mask is None else self.cut_mask(mask, corner))

    def corner(self, size: Sequence[int], row: int | None) -> list[int]:
        """The top and the left of a window in an image of that size."""
        starts = []
        for axis, length, side in zip((-2, -1), size, self._region(size), strict=True):
            room = length - side + 1
            if room <= 1:
                starts.append(0)
            elif row is None:
                starts.append(int(torch.randint(room, ())))
            else:
                starts.append(derive("window", row, axis) % room)
        return starts

    def cut_mask(self, mask: Tensor, corner: list[int]) -> Tensor:
        """Return the mask's window at `corner`, padded with void beyond the mask's edges."""
        top, left = corner
        high, wide = self._region(mask.shape)
        inside = mask[top : top + high, left : left + wide]
        if self.shrink:
            return F.interpolate(inside[None, None], self.window, mode="nearest-exact")[0, 0]
        return F.pad(inside, (0, wide - inside.shape[1], 0, high - inside.shape[0]), value=VOID)

    def _region(self, size: Sequence[int]) -> Sequence[int]:
        """The size of the part of an image that becomes its window."""
        return shown_part(size, self.shrink) if self.shrink else self.window

    def _cut_image(self, image: Tensor, corner: list[int]) -> Tensor:
        """Return the image's window at `corner`, padded by reflection beyond the image's edges."""
        if self.shrink:
            (top, left), (high, wide) = corner, self._region(image.shape[1:])
            return conform(image[None, :, top : top + high, left : left + wide], self.shrink)[0]
        for axis, start, side in zip((-2, -1), corner, self.window, strict=True):
            length = image.shape[axis]
            if length >= side:
                image = image.narrow(axis, start, side)
            else:
                positions = torch.arange(side) % (2 * length)
                image = image.index_select(axis, positions.minimum(2 * length - 1 - positions))
        return image
