"""Adapting while predicting."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import identical, state
from helpers.digits import hazy, trained
from helpers.objectives import branch, losses
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, Online
from acclimate.objectives.streams import Roid


def accuracy(predictions, labels):
    return np.mean(np.array(predictions.labels, dtype=int) == np.asarray(labels))


@pytest.mark.parametrize("method", ["tent", "eata", "sar", "roid"])
def test_online_helps_at_any_batch_size_and_leaves_the_model(model, printed, method):
    x, y = (part[:1500] for part in printed)
    x, before = x / 255 + 0.2 * torch.randn(x.shape), state(model.net)
    assert accuracy(acclimate.predict(model, x, online=method), y) > accuracy(acclimate.predict(model, x), y)
    assert identical(state(model.net), before)
    assert model.domains == ("source",)
    whole, pieces = (Online(model, method=method, precision="fp32") for _ in range(2))
    parts = torch.cat([pieces(part) for part in x[:140].split([1, 1, 70, 68])])
    torch.testing.assert_close(parts, whole(x[:140]), atol=1e-3, rtol=0)


def test_online_survives_sorted_input_and_a_collapse(model, printed):
    x, y = (part[printed[1][:1500].argsort()] for part in printed)
    assert accuracy(acclimate.predict(model, x, online="tent"), y) > accuracy(acclimate.predict(model, x), y) - 0.02
    stream = Online(model, rate=50)
    stream(printed[0][:640])
    assert stream.resets
    with pytest.raises(InputError, match="Unknown online method"):
        Online(model, method="magic")


def test_a_model_with_many_classes_learns_from_a_site_that_has_a_dozen():
    net = nn.Sequential(nn.BatchNorm1d(100), nn.Linear(100, 100, bias=False))
    nn.init.eye_(net[1].weight)
    x = 5 * torch.eye(100)[torch.arange(64) % 12]
    stream = Online(Adaptable(net, example=x))
    assert not torch.allclose(stream(x), stream(x))


def test_a_stream_recovers_from_a_shift_that_leaves_one_class():
    model, x, y = trained("binary")
    faint = hazy(hazy(x))
    assert model.predict(faint).argmax(1).float().std() < 0.3
    assert (Online(model)(faint).argmax(1) == y)[64:].float().mean() > 0.85


def test_roid_by_hand():
    """The first image is the more certain and the further from an even mix, so it alone counts, with e^(1/τ)."""
    parameter = nn.Parameter(torch.zeros(1))
    objective, a = Roid("a", [parameter]), branch([[0.9, 0.1], [0.5, 0.5]])
    parameter.detach().fill_(1)
    found = losses(objective, a=SimpleNamespace(**vars(a) | {"images": torch.zeros(2, 1, 8, 8)}))
    weight = math.exp(3) / 2
    assert found == pytest.approx(
        {"likelihood ratio": -0.8 * math.log(9) * weight, "consistency": 0.325083 * weight}, rel=1e-4
    )
    assert parameter.item() == pytest.approx(0.99)
