"""Small networks of each task, trained on the handwriting that ships with scikit-learn."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import nn

import acclimate
from acclimate import Adaptable


class Hinge(acclimate.Task):
    """Labels of −1 and 1."""

    def loss(self, outputs, labels):
        return (1 - outputs[:, 0] * labels).relu().mean()

    def predict(self, outputs):
        return outputs.sign()

    def metrics(self, predictions, labels):
        return {"hits": (predictions[:, 0] == labels).float().mean()}


CASES = {
    "binary": ("binary", lambda y: (y > 4).long(), 1, "accuracy"),
    "multi-label": (
        "multi-label",
        lambda y: torch.stack([y > 4, y % 2 == 1, y % 3 == 0], 1),
        3,
        "mean_average_precision",
    ),
    "regression": ("regression", lambda y: y - 4.5, 1, "mae"),
    "own": (Hinge(), lambda y: 2 * (y > 4) - 1, 1, "hits"),
}


def plain_net(outputs=1):
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="replicate"), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*block(1, 8), *block(8, 16), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, outputs))


@functools.cache
def trained(case):
    """A model, real handwriting that it has not seen, and the labels."""
    task, label, outputs, _ = CASES[case]
    digits, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(digits.images[:, None] / 16).float()[order], label(torch.tensor(digits.target)[order])
    torch.manual_seed(0)
    untrained = Adaptable(plain_net(outputs), example=x, task=task)
    model = acclimate.train((x[:900], y[:900]), untrained, steps=300, backbone_rate=1e-2, precision="fp32")
    return model, x[900:], y[900:]


def hazy(images):
    return 0.25 * images + 0.6


@functools.cache
def pen_model():
    digits, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(digits.images[:, None] / 16).float()[order], torch.tensor(digits.target)[order]
    torch.manual_seed(0)
    model = acclimate.train(
        (x[:800], y[:800]), Adaptable(plain_net(10), example=x), steps=200, backbone_rate=1e-2, precision="fp32"
    )
    return model, x[800:], y[800:]


def score(model, x, y, domain="target"):
    return acclimate.evaluate(model, (x, y), domain).accuracy


def ten_outputs():
    return plain_net(10)
