"""Networks with each kind of normalisation, and pretrained ones."""

import pytest
import torch
from torch import nn

import acclimate
from acclimate import InputError
from helpers import small_net


class NormAct(nn.BatchNorm2d):
    """A subclass with its own forward, like timm's BatchNormAct2d."""

    def forward(self, x):
        return super().forward(x).tanh()


class FrozenNorm(nn.Module):
    """Buffers only, like torchvision's FrozenBatchNorm2d."""

    def __init__(self, width):
        super().__init__()
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((width,), value))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


class HandWritten(nn.Module):
    """Flattens with .view, which channels-last breaks, and returns a mapping."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 3)

    def forward(self, x):
        return {"logits": self.head(self.norm(self.conv(x)).view(len(x), -1))}


def convolutional(norm):
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(40, 3))


IMAGE = (3, 8, 8)


FAMILIES = {
    "batch-1d": (lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)), (5,)),
    "batch-2d": (small_net, IMAGE),
    "batch-3d": (lambda: nn.Sequential(nn.BatchNorm3d(2), nn.Flatten(), nn.Linear(54, 3)), (2, 3, 3, 3)),
    "group": (lambda: convolutional(nn.GroupNorm(2, 4)), IMAGE),
    "layer": (lambda: convolutional(nn.LayerNorm([4, 6, 6])), IMAGE),
    "subclass": (lambda: convolutional(NormAct(4)), IMAGE),
    "frozen": (lambda: convolutional(FrozenNorm(4)), IMAGE),
    "hand-written": (HandWritten, IMAGE),
    "transformer": (transformer, (5, 8)),
}


def pretrained(name, **options):
    pytest.importorskip("timm" if name.startswith("timm") else "transformers")
    try:
        return acclimate.load(name, **options)
    except InputError as error:
        if "Cannot get" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")
