"""The networks of Rozantsev et al. (2018). They have no normalisation layers, so each standardises its input."""

from collections import OrderedDict

import torch
from torch import nn


def lenet(classes: int) -> nn.Sequential:
    """N×1×28×28 to N×classes."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(standardise=nn.InstanceNorm2d(1))
    layers.update(conv1=nn.Conv2d(1, 20, 5), pool1=nn.MaxPool2d(2), relu1=nn.ReLU(inplace=True))
    layers.update(conv2=nn.Conv2d(20, 50, 5), pool2=nn.MaxPool2d(2), relu2=nn.ReLU(inplace=True))
    layers.update(flatten=nn.Flatten(), full3=nn.Linear(800, 500), relu3=nn.ReLU(inplace=True))
    layers.update(classifier=nn.Linear(500, classes))
    return nn.Sequential(layers).to(memory_format=torch.channels_last)


def svhnet(classes: int) -> nn.Sequential:
    """N×3×32×32 to N×classes: the variant that DANN uses, as the paper does not say which it means."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(standardise=nn.InstanceNorm2d(3))
    for number, (inputs, outputs) in enumerate(((3, 64), (64, 64), (64, 128)), start=1):
        layers[f"conv{number}"] = nn.Conv2d(inputs, outputs, 5, padding=2)
        if number < 3:
            layers[f"pool{number}"] = nn.MaxPool2d(3, stride=2, padding=1)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
    layers["flatten"] = nn.Flatten()
    for number, (inputs, outputs) in enumerate(((8192, 3072), (3072, 2048)), start=4):
        layers[f"full{number}"] = nn.Linear(inputs, outputs)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        layers[f"drop{number}"] = nn.Dropout(0.5)
    layers["classifier"] = nn.Linear(2048, classes)
    return nn.Sequential(layers).to(memory_format=torch.channels_last)
