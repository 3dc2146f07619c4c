"""On a CPU, the backward pass of a strided depthwise convolution is 20 to 100 times slower in bf16 than in float32.

A MobileNet has four such layers, and in bf16 they would take two thirds of its training step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def accelerate(view: nn.Module) -> None:
    """Make the strided depthwise convolutions of a private view train in float32 on a CPU."""
    for layer in view.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 and max(layer.stride) > 1:
            vars(layer)["_conv_forward"] = partial(_forward, layer._conv_forward)


def _forward(convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (x.is_cpu and x.requires_grad and x.dtype == torch.bfloat16 and weight.dtype == torch.float32):
        return convolve(x, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return convolve(x.float(), weight, bias).to(x.dtype)
