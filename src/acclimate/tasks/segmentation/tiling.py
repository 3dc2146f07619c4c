"""Running a segmentation network on images of any size, by padding, tiling or resizing."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.data.preprocessing import Preprocessing, conform, in_graph
from acclimate.tasks.parts import Net

# A U-Net of 64 channels takes under a gigabyte for such a tile. Both are multiples of any usual stride, so that
# a tile's pooling windows are those of the whole image.
TILE, MARGIN = 768, 64
LEAST = 64  # the smallest padded side, so that the deepest layers still have positions
MAX_ASPECT = 4  # of an image that is resized whole and keeps its proportions, so that one pass fits in memory

Tile = tuple[slice, slice, Tensor]  # rows and columns of an image, and the outputs N×K×h×w for those pixels


@dataclass(frozen=True)
class Tiler:
    size: tuple[int, int]  # of the example
    multiple: int | None  # of the sides that the network takes; None if it takes `size` only
    whole: Preprocessing | None  # if each image is resized whole, and not cut into tiles

    @classmethod
    def of(cls, net: Callable[[Tensor], object], example: Tensor, whole: Preprocessing | None) -> "Tiler":
        """Find by trial which input sizes the network takes: multiples of a stride, or only the example's size.

        Skip connections fail unless each halving is exact, and position embeddings fail on any other size.
        """
        size = example.shape[2], example.shape[3]
        for multiple in (1, 2, 4, 8, 16, 32, 64):
            try:
                net(example.new_zeros(1, example.shape[1], LEAST + multiple, 2 * LEAST + multiple))
            except (RuntimeError, ValueError, AssertionError):
                continue
            return cls(size, multiple, whole)
        return cls(size, None, whole)

    def padded(self, height: int, width: int) -> tuple[int, int]:
        if self.multiple is None:
            return self.size
        least = (torch.sym_max(side, min(own, LEAST)) for side, own in zip((height, width), self.size, strict=True))
        high, wide = ((side + self.multiple - 1) // self.multiple * self.multiple for side in least)
        return cast("tuple[int, int]", (high, wide))  # symbolic while an export traces them

    def run(self, net: Net, inputs: Tensor) -> Tensor:
        """Run the network on inputs that fit one tile, and return outputs at the inputs' own resolution."""
        height, width = inputs.shape[2:]
        high, wide = self.padded(height, width)
        if torch.compiler.is_compiling() or (high, wide) != (height, width):
            inputs = F.pad(inputs, (0, wide - width, 0, high - height), mode="replicate")
        outputs = net(inputs)
        rows, columns = high - outputs.shape[2], wide - outputs.shape[3]
        if 0 < rows == columns < min(high, wide) // 2 - 1:  # convolutions without padding have trimmed the border
            outputs = F.pad(outputs, (rows // 2, rows - rows // 2) * 2, mode="replicate")
        elif rows or columns:
            outputs = F.interpolate(outputs, (high, wide), mode="bilinear")
        return outputs[:, :, :height, :width]

    def in_one_pass(self, run: Net, images: Tensor) -> Tensor:
        """Return the outputs for whole images without tiling, as an exported graph must."""
        if not self.whole:
            return run(images)
        size = resized_sides(images.shape[2:], self.whole)
        return F.interpolate(run(in_graph(images, size, self.whole)), images.shape[2:], mode="bilinear")

    def window(self, images: Tensor) -> Tensor:
        """Return a training window from the centre of images of any size."""
        high, wide = shown_part(images.shape[2:], self.whole) if self.whole else self.size
        top = max(0, images.shape[2] - high) // 2
        left = max(0, images.shape[3] - wide) // 2
        middle = images[:, :, top : top + high, left : left + wide]
        return conform(middle, self.whole) if self.whole else middle

    def tiles(self, run: Net, images: Tensor) -> Iterator[Tile]:
        """The outputs for whole images, a tile at a time."""
        if self.whole is None:
            return self._tiled(run, images)
        size = resized_sides(images.shape[2:], self.whole)
        return _enlarged(run(conform(images, self.whole.model_copy(update={"size": size}))), *images.shape[2:])

    def _tiled(self, run: Net, images: Tensor) -> Iterator[Tile]:
        """Yield the outputs of overlapping tiles, each cut to its inner part, where the network had context."""
        sides = self.size if self.multiple is None else tuple(max(TILE, side) for side in self.size)
        spans = (
            _spans(length, side, min(MARGIN, side // 8)) for length, side in zip(images.shape[2:], sides, strict=True)
        )
        for (rows, kept_rows), (columns, kept_columns) in itertools.product(*spans):
            outputs = run(images[:, :, rows, columns])
            yield kept_rows, kept_columns, outputs[:, :, _within(kept_rows, rows), _within(kept_columns, columns)]


def shown_part(size: Sequence[int], wanted: Preprocessing) -> list[int]:
    """Return how much of an image is resized to a window: all of it, or as much as keeps its proportions."""
    if not wanted.keep_aspect:
        return list(size)
    return [min(side, round(own * min(size) / min(wanted.size))) for side, own in zip(size, wanted.size, strict=True)]


def resized_sides(size: Sequence[int], wanted: Preprocessing) -> Any:
    """Return the size that a whole image is resized to. Its sides may be symbolic while an export traces them."""
    if not wanted.keep_aspect:
        return wanted.size
    shorter = min(wanted.size)
    return tuple(torch.sym_min(MAX_ASPECT * shorter, shorter * side // torch.sym_min(*size)) for side in size)


def _enlarged(outputs: Tensor, height: int, width: int) -> Iterator[Tile]:
    """Bilinear resizing, a tile at a time: all of a large image's logits would not fit in memory."""
    down, across = ((2 * torch.arange(side, device=outputs.device) + 1) / side - 1 for side in (height, width))
    for (rows, _), (columns, _) in itertools.product(_spans(height, TILE, 0), _spans(width, TILE, 0)):
        grid = torch.stack(torch.meshgrid(across[columns], down[rows], indexing="xy"), dim=-1)
        grid = grid.expand(len(outputs), -1, -1, -1)
        yield rows, columns, F.grid_sample(outputs, grid, padding_mode="border", align_corners=False)


def _spans(length: int, side: int, margin: int) -> list[tuple[slice, slice]]:
    """Return two slices for each tile along one axis: its input, and the part of its output that is kept."""
    starts = range(0, max(1, length - 2 * margin), side - 2 * margin)
    edges = [0, *(start + margin for start in starts[1:]), length]
    return [
        (slice(start, start + side), slice(*kept))
        for start, kept in zip(starts, itertools.pairwise(edges), strict=True)
    ]


def _within(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
