"""The papers' digit networks: two of Schneider et al. (2018), and LeNet and the SVHN net of Rozantsev et al. (2018).

All are built from stock layers only. The last two have no other normalisation than that of their input.
"""

from collections import OrderedDict

import torch
from torch import nn


def digit_net(classes: int, width: int = 128, printed: bool = False) -> nn.Sequential:
    """N×3×32×32 to N×classes, through nine convolutions with batch norm.

    The default is the network behind the paper's supervised results. `printed` is the one in its appendix:
    it drops single elements in place of channels, ends half as wide, and pads its 1×1 convolutions, so that
    its one 6×6 pooling window covers only 16 of the 36 real positions.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict(standardise=nn.InstanceNorm2d(3))
    pad = int(printed)
    last = width if printed else 2 * width
    # (outputs, kernel, padding)
    plan = 3 * [(width, 3, 1)] + 3 * [(2 * width, 3, 1)] + [(4 * width, 3, 0), (2 * width, 1, pad), (last, 1, pad)]
    # The paper's 0.5 at its width of 128; narrower networks have too few channels to lose half.
    rate = min(0.5, width / 256)
    inputs = 3
    for number, (outputs, kernel, padding) in enumerate(plan, start=1):
        layers[f"conv{number}"] = nn.Conv2d(inputs, outputs, kernel, padding=padding)
        layers[f"norm{number}"] = nn.BatchNorm2d(outputs)
        if number in (3, 6):
            # Pooling commutes with ReLU, which then has a quarter of the values to see.
            layers[f"pool{number}"] = nn.MaxPool2d(2)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        if number in (3, 6):
            layers[f"drop{number}"] = nn.Dropout(rate) if printed else nn.Dropout2d(rate)
        inputs = outputs
    # At 32×32 the first pool leaves one position. The second is for other sizes.
    whole = nn.Sequential(nn.AvgPool2d(6, ceil_mode=True), nn.AdaptiveAvgPool2d(1))
    layers.update(
        pool=nn.AvgPool2d(6) if printed else whole,
        flatten=nn.Flatten(),
        classifier=nn.Linear(last, classes),
    )
    # Instance norm may hand back the default layout; channels-last weights restore the fast one.
    return nn.Sequential(layers).to(memory_format=torch.channels_last)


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
