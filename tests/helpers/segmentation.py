"""A segmenter that answers by colour, and scenes for it."""

import torch
from torch import nn

from acclimate import Adaptable

CLASSES = ["red", "green", "blue"]


def scenes(count=24, size=(24, 32), seed=0, classes=3):
    """Blocks of three colours, with grain."""
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randint(classes, (count, 1, 3, 4), generator=generator).float()
    masks = nn.functional.interpolate(blocks, size)[:, 0].long()
    images = 0.25 + 0.4 * nn.functional.one_hot(masks, 3).permute(0, 3, 1, 2)
    return (255 * (images + 0.2 * torch.rand(images.shape, generator=generator))).byte(), masks


def dusk(images):
    return (images * torch.tensor([0.25, 0.3, 0.6]).view(3, 1, 1)).byte()


def by_colour(outputs=3, **options):
    """Answers each pixel with its brightest channel."""
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, outputs, 1, bias=False))
    net[1].weight.data = 20 * (torch.eye(3) if outputs == 3 else torch.tensor([[-1.0, 1, 0]])).view(outputs, 3, 1, 1)
    return Adaptable(net, example=torch.zeros(1, 3, 24, 32), task="segmentation", **options)
