"""Losses against values worked out by hand."""

import math
from types import SimpleNamespace

import pytest
import torch

from acclimate.core.outputs import Outputs
from acclimate.objectives import InfoMax, Passes, Supervised


def losses(objective, probabilities, labels=None):
    logits = torch.tensor(probabilities).log()
    branch = SimpleNamespace(outputs=lambda: Outputs(logits, logits), labels=torch.tensor(labels or []))
    passes = Passes({"a": branch}, objective.labelled, shield=False, step=0, steps=1)
    return {name: loss.item() for name, loss in objective(passes).items()}


def test_cross_entropy():
    p = [[0.5, 0.5], [0.75, 0.25]]
    assert losses(Supervised("a"), p, [0, 1]) == pytest.approx({"cross-entropy": 1.5 * math.log(2)})
    smoothed = (math.log(2) - 0.1 * math.log(0.75) - 0.9 * math.log(0.25)) / 2
    assert losses(Supervised("a", smoothing=0.2), p, [0, 1]) == pytest.approx({"cross-entropy": smoothed})


def test_infomax():
    # H(0.9, 0.1) = 0.325083, and the mean prediction is uniform.
    expected = {"entropy": 0.325083, "diversity": -math.log(2)}
    assert losses(InfoMax("a"), [[0.9, 0.1], [0.1, 0.9]]) == pytest.approx(expected, abs=1e-6)
