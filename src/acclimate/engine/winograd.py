"""Wide 3×3 convolutions with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).

In float32 on a CPU, convolutions take four fifths of a step and already run at the processor's peak, so only less
arithmetic makes them faster. For a 6×6 tile d and a kernel g, the tile's 4×4 outputs are

    y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

and the sum over input channels turns the product into 36 matrix products. Results differ from PyTorch's by
rounding, a few millionths of their size. bf16 has too few digits for this, and on a GPU cuDNN makes its own choice.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Measured against oneDNN with AVX2: with fewer channels the transforms cost what the products save, and with fewer
# tiles in a batch the kernel's own transform does.
MIN_CHANNELS, MIN_TILES = 128, 128
MAX_WASTE = 1.4  # outputs computed for each one kept, where 4 does not divide the sides
MAX_THREADS = 2  # on `digit`, the gain falls from 1.55 with one thread to 1.35 with two; more are unmeasured
CHUNK = 256  # tiles at a time, so that the temporaries stay in the cache


def _kronecker(rows: list[list[float]]) -> Tensor:
    """The matrix that gives M X Mᵀ from X, both flattened."""
    matrix = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(matrix, matrix)


# fmt: off
INPUT = _kronecker([[4,  0, -5,  0, 1, 0],
                    [0, -4, -4,  1, 1, 0],
                    [0,  4, -4, -1, 1, 0],
                    [0, -2, -1,  2, 1, 0],
                    [0,  2, -1, -2, 1, 0],
                    [0,  4,  0, -5, 0, 1]])
KERNEL = _kronecker([[ 1 / 4,       0,      0],
                     [-1 / 6,  -1 / 6, -1 / 6],
                     [-1 / 6,   1 / 6, -1 / 6],
                     [1 / 24,  1 / 12,  1 / 6],
                     [1 / 24, -1 / 12,  1 / 6],
                     [     0,       0,      1]])
OUTPUT = _kronecker([[1, 1,  1, 1,  1, 0],
                     [0, 1, -1, 2, -2, 0],
                     [0, 1,  1, 4,  4, 0],
                     [0, 1, -1, 8, -8, 1]])
# fmt: on


def accelerate(view: nn.Module) -> None:
    """Make the suitable convolutions of a private view use the Winograd algorithm."""
    for layer in view.modules():
        if isinstance(layer, nn.Conv2d) and type(layer)._conv_forward is nn.Conv2d._conv_forward and _supports(layer):
            vars(layer)["_conv_forward"] = partial(_forward, int(layer.padding[0]))


def _supports(layer: nn.Conv2d) -> bool:
    plain = (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
    padded = layer.padding_mode == "zeros" and layer.padding in ((0, 0), (1, 1))
    return plain and padded and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS


def _forward(padding: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The result is channels-last. Other networks may count on the default layout, with `view`.
    fits = x.ndim == 4 and x.is_cpu and x.dtype == torch.float32 and x.stride(1) == 1
    if fits and not torch.is_autocast_enabled("cpu") and torch.get_num_threads() <= MAX_THREADS:
        height, width = (side + 2 * padding - 2 for side in x.shape[2:])
        tiles = math.ceil(height / 4) * math.ceil(width / 4)
        if len(x) * tiles >= MIN_TILES and 16 * tiles <= MAX_WASTE * height * width:
            y: Tensor = Convolution.apply(x, weight, bias, padding)
            return y
    return F.conv2d(x, weight, bias, padding=padding)


class Convolution(torch.autograd.Function):
    """A Winograd convolution. It saves no more for the backward pass than PyTorch's own convolution does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        y = _convolve(x, weight, padding)
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted, padding = ctx.needs_input_grad, ctx.padding
        return (
            _convolve(dy, weight.flip(2, 3).transpose(0, 1), 2 - padding) if wanted[0] else None,
            _weight_gradient(x, dy, padding) if wanted[1] else None,
            dy.sum((0, 2, 3)) if wanted[2] else None,
            None,
        )


def _convolve(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """Convolve N×C×H×W inputs with K×C×3×3 kernels, giving N×K×H'×W'."""
    outputs, inputs = weight.shape[:2]
    height, width = (side + 2 * padding - 2 for side in x.shape[2:])
    rows, columns = math.ceil(height / 4), math.ceil(width / 4)
    kernels = (KERNEL @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, inputs, outputs)
    y = torch.empty(len(x), outputs, 4 * rows, 4 * columns, dtype=x.dtype, memory_format=torch.channels_last)
    for part in _chunks(len(x), rows * columns):
        products = _transformed(x[part], padding, rows, columns) @ kernels
        tiles = (OUTPUT @ products.view(36, -1)).view(4, 4, -1, rows, columns, outputs)
        y[part].view(-1, outputs, rows, 4, columns, 4).copy_(tiles.permute(2, 5, 3, 0, 4, 1))
    if y.shape[2:] == (height, width):
        return y
    return y[:, :, :height, :width].clone(memory_format=torch.channels_last)


def _weight_gradient(x: Tensor, dy: Tensor, padding: int) -> Tensor:
    """Return the kernel's gradient, by the forward pass's transforms with those of kernel and output transposed."""
    inputs, outputs = x.shape[1], dy.shape[1]
    rows, columns = (math.ceil(side / 4) for side in dy.shape[2:])
    total = x.new_zeros(36, outputs, inputs)
    for part in _chunks(len(x), rows * columns):
        slopes = (OUTPUT.T @ _tiles(dy[part], 0, rows, columns, 4)).view(36, -1, outputs)
        total.baddbmm_(slopes.mT, _transformed(x[part], padding, rows, columns))
    return (KERNEL.T @ total.view(36, -1)).view(3, 3, outputs, inputs).permute(2, 3, 0, 1)


def _transformed(x: Tensor, padding: int, rows: int, columns: int) -> Tensor:
    """Bᵀ d B for every tile, as 36×tiles×C."""
    return (INPUT @ _tiles(x, padding, rows, columns, 6)).view(36, -1, x.shape[1])


def _tiles(x: Tensor, padding: int, rows: int, columns: int, side: int) -> Tensor:
    """Squares of `side` that start at every fourth pixel, as side² × (tiles·C)."""
    below, right = (4 * (n - 1) + side - padding - own for n, own in zip((rows, columns), x.shape[2:], strict=True))
    pixels = x.permute(0, 2, 3, 1)
    if padding or below or right:
        pixels = F.pad(pixels, (0, 0, padding, right, padding, below))
    return pixels.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3).reshape(side * side, -1)


def _chunks(images: int, tiles: int) -> list[slice]:
    step = max(1, CHUNK // tiles)
    return [slice(start, start + step) for start in range(0, images, step)]
