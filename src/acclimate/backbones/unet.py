"""A small segmenter: a decoder over the maps of its own encoder, or of a pretrained one."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 48  # of the decoder


def block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3, dilation: int = 1) -> nn.Sequential:
    """Return a convolution, a batch norm and a ReLU."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Encoder(nn.Module):
    """Maps at a quarter, an eighth and a sixteenth of the image's sides."""

    channels = (24, 48, 80)

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            [
                nn.Sequential(block(3, 16, stride=2), block(16, 24, stride=2), block(24, 24)),
                nn.Sequential(block(24, 48, stride=2), block(48, 48)),
                nn.Sequential(block(48, 80, stride=2), block(80, 80), block(80, 80, dilation=2)),
            ]
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class UNet(nn.Module):
    """N×3×H×W of any size to N×classes×H×W. From the coarsest map up, each is added to the next (Lin et al. 2017)."""

    def __init__(
        self, classes: int, encoder: nn.Module | None = None, channels: Sequence[int] = Encoder.channels
    ) -> None:
        super().__init__()
        self.encoder = Encoder() if encoder is None else encoder
        self.skips = nn.ModuleList(block(count, WIDTH, kernel=1) for count in channels)
        # The finest map has the most positions, so it gets no 3×3 convolution.
        self.merges = nn.ModuleList(block(WIDTH, WIDTH, kernel=3 if level else 1) for level in range(len(channels) - 1))
        self.classifier = nn.Conv2d(WIDTH, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        *finer, x = (skip(maps) for skip, maps in zip(self.skips, self.encoder(images), strict=True))
        for merge, maps in zip(reversed(self.merges), reversed(finer), strict=True):
            x = merge(maps + F.interpolate(x, maps.shape[2:], mode="bilinear"))
        return F.interpolate(self.classifier(x), images.shape[2:], mode="bilinear")
