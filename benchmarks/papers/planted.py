"""Does residual transfer find a change that is known? Needs no data.

Prints the table in docs/papers.md. One hidden layer of a random network is changed by a matrix of low rank, and an
adapter on the unchanged network learns the changed one's outputs. It starts with rank 8 in every layer.
"""

import copy
from unittest import mock

import torch
from torch import nn

import acclimate
from acclimate.adapters import lowrank
from acclimate.adapters.transfer import JOINT
from acclimate.objectives import Supervised

WIDTH, HIDDEN_LAYERS = 24, 4
GAIN = 1.3  # every singular value of the layers, and of the change
CHANGES = ((2, 1), (2, 2), (3, 4))  # the layer, counted from 1, and the rank
LENGTHS = (200, 600, 1800)


def recover(layer, rank, steps):
    """Each layer's ranks at the end, and the squared error as a share of the unadapted network's."""
    torch.manual_seed(0)
    net = nn.Sequential()
    for _ in range(HIDDEN_LAYERS):
        net.extend([nn.Linear(WIDTH, WIDTH), nn.Tanh()])
    net.append(nn.Linear(WIDTH, WIDTH))
    for linear in net[::2]:
        nn.init.orthogonal_(linear.weight, GAIN)

    changed = copy.deepcopy(net).requires_grad_(False)
    left, right = torch.linalg.qr(torch.randn(2, WIDTH, rank)).Q
    changed[::2][layer - 1].weight += GAIN * left @ right.T
    train, test = torch.randn(2, 2000, WIDTH)

    model = acclimate.Adaptable(net, example=train[:2], task="regression")
    model.add("changed", acclimate.Transfer(rank=8, penalty=JOINT[1]))
    acclimate.fit(model, {"changed": (train, changed(train))}, [Supervised("changed")], steps=steps, factor_rate=0.01)
    before, after = ((model.predict(test, name) - changed(test)).square().mean() for name in model.domains)
    return list(model.adapter("changed").ranks.values()), float(after / before)


def described(ranks, error):
    kept = [f"layer {number}: {left} × {right}" for number, (left, right) in enumerate(ranks, 1) if left]
    return f"{', '.join(kept) or 'None'} ({error:.1%})"


def main():
    lengths = " | ".join(f"{steps:,} steps" for steps in LENGTHS)
    print(f"| Planted | {lengths} | {LENGTHS[1]} steps, not diagonalised |\n" + "|---" * 5 + "|")
    for layer, rank in CHANGES:
        found = [recover(layer, rank, steps) for steps in LENGTHS]
        with mock.patch.object(lowrank, "diagonalise"):
            found.append(recover(layer, rank, LENGTHS[1]))
        print(f"| Rank {rank} in layer {layer} | {' | '.join(described(*result) for result in found)} |")


if __name__ == "__main__":
    main()
