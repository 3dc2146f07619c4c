"""Average pooling to a given size, on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pooled(maps: Tensor, side: int) -> Tensor:
    """`adaptive_avg_pool2d`, as two products where the sizes do not divide, which mps cannot pool."""
    if maps.device.type == "cpu" or not (maps.shape[-2] % side or maps.shape[-1] % side):
        return F.adaptive_avg_pool2d(maps, side)
    down, across = (F.adaptive_avg_pool1d(torch.eye(length), side).to(maps) for length in maps.shape[-2:])
    return down.T @ maps @ across
