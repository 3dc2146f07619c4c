"""What tests share. No test imports another."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from acclimate import Adaptable

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Reads printed digits fairly well: `train(printed, "digit-8", steps=400)`.
PRINTED = FIXTURES / "printed.safetensors"


def small_net(classes=3):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Conv2d(4, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, classes),
    )


def small_model(**options):
    torch.manual_seed(0)
    return Adaptable(small_net(), example=torch.zeros(1, 3, 8, 8), **options)


def toy_data(count=48, seed=0, shape=(3, 8, 8)):
    """Three classes that differ in brightness."""
    labels = torch.arange(count) % 3
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))
    return 0.5 * noise + 0.25 * labels.view(-1, *[1] * len(shape)), labels


def state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def identical(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def write_images(root, names, size=(8, 8), mode="RGB"):
    rng = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (*size, 3), dtype=np.uint8)).convert(mode).save(root / name)
    return root


def as_served(model, given):
    """The images that the server makes of a request's array, or of its files' bytes."""
    from acclimate.serving.requests import images_of, sizes_of

    given = list(map(io.BytesIO, given)) if isinstance(given, list) else given
    return torch.stack(images_of(model, given, sizes_of(model, given)))
