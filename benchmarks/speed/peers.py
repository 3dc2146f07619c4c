"""Other ways to do our jobs. Each function takes a network and returns its training step.

The peers are not dependencies. pytorch-adapt pins releases too old for today's PyTorch, so skip its pins:

    pip install peft pytorch-metric-learning torchmetrics && pip install --no-deps pytorch-adapt
"""

import copy
import re

import torch
import torch.nn.functional as F
from torch import nn

from acclimate.objectives.adversarial import HIDDEN

RATE = 0.05


def norms(net):
    return {path: layer for path, layer in net.named_modules() if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm)}


def _supervised(net, parameters, by_hand=False):
    optimiser = torch.optim.Adam(parameters, RATE)

    def step(x, y):
        net.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=by_hand):
            loss = F.cross_entropy(net(x.contiguous(memory_format=torch.channels_last) if by_hand else x), y)
        loss.backward()
        optimiser.step()

    return step


def plain(net):
    """Float32 in the default layout. Like salad, it computes every gradient and steps only the adapter."""
    return _supervised(net, [p for layer in norms(net).values() for p in layer.parameters()])


def peft(net, by_hand=False):
    """peft leaves the loop to its user. `by_hand` adds bf16 and channels-last to it."""
    from peft import LNTuningConfig, inject_adapter_in_model

    paths = "|".join(map(re.escape, norms(net)))  # a list would also match each path's namesakes in other blocks
    inject_adapter_in_model(LNTuningConfig(target_modules=paths), net)
    net.to(memory_format=torch.channels_last if by_hand else torch.contiguous_format)
    return _supervised(net, [p for p in net.parameters() if p.requires_grad], by_hand)


def pytorch_adapt(net):
    """DANN on all weights, with a discriminator like ours. `x` serves as the source and as the target."""
    from pytorch_adapt.hooks import DANNHook

    body = copy.deepcopy(net)
    path, head = [(path, layer) for path, layer in body.named_modules() if isinstance(layer, nn.Linear)][-1]
    body.set_submodule(path, nn.Identity())
    layers = nn.Linear(head.in_features, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
    models = {"G": body, "C": head, "D": nn.Sequential(*layers, nn.Flatten(0)).to(head.weight.device)}
    hook = DANNHook([torch.optim.Adam(part.parameters()) for part in models.values()])

    def step(x, y):
        domains = {"src_domain": torch.zeros_like(y), "target_domain": torch.ones_like(y)}
        hook({**models, "src_imgs": x, "src_labels": y, "target_imgs": x.flip(0), **domains})

    return step
