"""Inferring the input range of a plain module from its batch norm statistics."""

import torch
from torch import Tensor, nn

from acclimate.backbones.layers import has_statistics
from acclimate.backbones.views import make_view

EDGE = 0.03  # standardised images have a mean of about 0, which black ones would have too
MOST_VARIANCE = 0.25  # of values from 0 to 1


@torch.no_grad()
def takes_unit_range(net: nn.Module, shape: tuple[int, ...]) -> str | None:
    """Return the evidence that the network takes images from 0 to 1, as text; None if there is none.

    A flat image of level x reaches the first batch norm as a + g·x. Least squares over the channels then give the
    training images' mean from the running means, a + g·μ, and their variance from the running variances, g²·v.
    """
    view = make_view(net, {})
    seen: list[tuple[nn.Module, Tensor]] = []
    for layer in filter(has_statistics, view.modules()):
        layer.register_forward_pre_hook(lambda layer, args: seen.append((layer, args[0].clone())))
    levels = torch.tensor([0.0, 0.5, 1.0]).to(next(net.parameters(), torch.empty(0)))
    view(levels.view(3, 1, 1, 1).repeat(1, *shape))
    if not seen:
        return None
    first, values = seen[0]
    mean = first.get_buffer("running_mean")
    variance = first.get_buffer("running_var")
    if not mean.any() and (variance == 1).all():
        return "its batch norms have seen no images yet"
    black, grey, white = values.reshape(3, len(mean), -1).mean(2)
    gain = white - black
    if not torch.allclose(grey, black + gain / 2, atol=1e-3 * float(gain.abs().max())):
        return None
    level = (mean - black) @ gain / (gain @ gain)
    spread = variance @ gain.square() / gain.pow(4).sum()
    fits = EDGE < level < 1 - EDGE and spread < MOST_VARIANCE
    return "the statistics of its first batch norm" if fits else None
