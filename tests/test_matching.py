"""Activation matching against the source's profile."""

import math

import pytest
import torch
from helpers import small_model, toy_data
from torch import nn

import acclimate
from acclimate import Adaptable, InputError
from acclimate.backbones.moments import Moments
from acclimate.objectives.matching import at_output, centre_gap, moment_gap
from acclimate.summaries.profile import LayerProfile


def test_the_gap_of_moments_by_hand():
    """Under an even mix the source has mean 1 and variance 3 + 1, and the two images have 4 and 15 + 1."""
    layer = LayerProfile(torch.tensor([[0.0], [2.0]]), torch.full((2, 1), 3.0), torch.zeros(1))
    moments = Moments(torch.tensor([[3.0], [5.0]]), torch.full((2, 1), 15.0), torch.ones(2))
    expected = 3 / math.sqrt(4.04) + math.log(16.04 / 4.04) / 2
    assert moment_gap(moments, layer, torch.tensor([0.5, 0.5])).item() == pytest.approx(expected)
    second_class = Moments(torch.tensor([[2.0]]), torch.tensor([[3.0]]), torch.ones(1))
    assert moment_gap(second_class, layer, torch.tensor([0.0, 1.0])) == 0


def test_the_gap_of_centres_by_hand():
    points = torch.tensor([[2.0, 4.0], [4.0, 4.0], [1.0, 1.0]])
    members = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    centres = torch.tensor([[0.0, 0.0], [1.0, 1.0], [9.0, 9.0]])
    assert centre_gap(points, members, centres).item() == pytest.approx(2 / 3 * 5 / math.sqrt(2), abs=1e-5)


def test_matching_helps_a_group_norm_network_on_hazy_handwriting(handwriting):
    layers = [nn.Conv2d(1, 16, 3), nn.GroupNorm(2, 16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.GroupNorm(2, 16), nn.ReLU()]
    blank = Adaptable(nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)), example=torch.zeros(1, 1, 8, 8))
    x, y = handwriting.train
    model = acclimate.train((x[:600], y[:600]), blank, steps=100, backbone_rate=0.01)
    acclimate.adapt(model, 0.6 + 0.3 * x[600:], "hazy", method="match")
    x, y = handwriting.test
    before, after = (acclimate.evaluate(model, (0.6 + 0.3 * x, y), name).accuracy for name in model.domains)
    assert after > before + 0.1


def test_a_batch_norm_is_matched_at_its_output():
    layer = nn.BatchNorm1d(1, eps=0.0)
    for name, value in {"running_mean": 1, "running_var": 4, "weight": 6, "bias": 5}.items():
        getattr(layer, name).data.fill_(value)
    assert at_output(layer, torch.tensor([3.0]), torch.tensor([2.0])) == (3 * 2 + 5, 9 * 2)


def test_it_repairs_a_regression_without_batch_norm(handwriting):
    net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.GroupNorm(1, 16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 1))
    model = Adaptable(net, example=torch.zeros(1, 1, 8, 8), task="regression")
    source, scenes = torch.from_numpy(handwriting.train[0][:600]).chunk(2)
    site = 0.6 + 0.3 * scenes
    acclimate.adapt(model, site, method="match", source=source)
    before, after = ((model.predict(site, name) - model.predict(scenes)).square().mean() for name in model.domains)
    assert after < before / 2


def test_it_trains_a_segmenter():
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    model = Adaptable(net, example=torch.zeros(1, 3, 8, 8), task="segmentation")
    x = toy_data(16)[0]
    history = acclimate.adapt(model, 0.3 * x, method="match", source=(x, (x[:, 0] > 0.5).long()), steps=30).history
    assert history[-1]["target/moments"] < history[0]["target/moments"]


def test_it_runs_on_a_gpu(gpu):
    model = small_model()
    acclimate.adapt(model, 0.5 * toy_data()[0], method="match", source=toy_data(), steps=2)
    assert not torch.equal(model["target"][1].weight, model.net[1].weight)


def test_without_a_profile_it_says_how_to_get_one():
    with pytest.raises(InputError, match="run `profile`, or give --source"):
        acclimate.adapt(small_model(), toy_data(), method="match")
