import copy

import pytest
import torch
from torch import nn

import acclimate
from acclimate.engine import depthwise, winograd
from acclimate.objectives import Supervised


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def close(ours, theirs):
    return ours.shape == theirs.shape and (ours - theirs).norm() < 2e-5 * theirs.norm()


@pytest.fixture
def calls(monkeypatch):
    """The inputs' shapes of every fast convolution."""
    seen, real = [], winograd._convolve
    monkeypatch.setattr(winograd, "_convolve", lambda x, *rest: seen.append(x.shape) or real(x, *rest))
    torch.manual_seed(0)
    return seen


def test_a_box_filter_gives_the_sums_worked_by_hand():
    image = torch.arange(36.0).view(1, 1, 6, 6)
    centres = torch.tensor([[7.0, 8, 9, 10], [13, 14, 15, 16], [19, 20, 21, 22], [25, 26, 27, 28]])
    found = winograd.Convolution.apply(image, torch.ones(1, 1, 3, 3), torch.tensor([0.5]), 0)
    torch.testing.assert_close(found[0, 0], 9 * centres + 0.5)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("size", [(4, 4), (7, 14), (16, 5), (3, 3), (41, 38)])
def test_outputs_and_two_orders_of_gradients_match_pytorch(size, padding):
    torch.manual_seed(0)
    given = [t.requires_grad_() for t in (channels_last(5, 3, *size), channels_last(2, 3, 3, 3), torch.randn(2))]

    def results(y):
        first = torch.autograd.grad(y.square().sum(), given, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), given)

    theirs = results(nn.functional.conv2d(*given, padding=padding))
    assert all(map(close, results(winograd.Convolution.apply(*given, padding)), theirs))


@pytest.mark.parametrize(
    ("options", "shape", "fast"),
    [
        ({}, (8, 128, 16, 16), True),
        ({"bias": False}, (8, 128, 14, 14), True),
        ({"padding": 0}, (8, 128, 18, 18), True),
        ({}, (7, 128, 16, 16), False),
        ({}, (32, 128, 5, 5), False),
        ({}, (8, 64, 16, 16), False),
        ({"stride": 2}, (8, 128, 16, 16), False),
        ({"dilation": 2}, (8, 128, 18, 18), False),
        ({"groups": 2}, (8, 128, 16, 16), False),
        ({"padding": (1, 0)}, (8, 128, 16, 16), False),
        ({"padding": "same"}, (8, 128, 16, 16), False),
        ({"padding_mode": "reflect"}, (8, 128, 16, 16), False),
    ],
)
def test_only_suitable_layers_take_the_fast_path(calls, options, shape, fast):
    plain, x = nn.Conv2d(shape[1], 128, 3, **{"padding": 1} | options), channels_last(*shape)
    layer = copy.deepcopy(plain)
    winograd.accelerate(layer)
    y = layer(x)
    assert close(y, plain(x))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert bool(calls) == fast


def test_other_layouts_precisions_and_many_threads_stay_with_pytorch(calls, monkeypatch):
    layer, x = nn.Conv2d(128, 128, 3, padding=1), channels_last(8, 128, 16, 16)
    winograd.accelerate(layer)
    assert layer(x.contiguous()).is_contiguous()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 3)
        layer(x)
    assert layer.double()(x.double()).dtype == torch.float64
    assert not calls


@pytest.mark.parametrize("kind", [acclimate.Norm, acclimate.Residual, acclimate.Transfer])
def test_a_run_uses_it_and_leaves_the_users_network_plain(calls, monkeypatch, kind):
    blocks = [(nn.Conv2d(c, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU(inplace=True)) for c in (3, 128)]
    net = nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 2))
    data = torch.rand(16, 3, 16, 16), torch.arange(16) % 2

    def loss():
        model = acclimate.Adaptable(net, example=data[0])
        model.add("a", kind())
        settings = {"steps": 3, "batch_size": 8, "precision": "fp32", "device": "cpu"}
        return acclimate.fit(model, {"a": data}, [Supervised("a")], **settings)[-1]

    fast = loss()
    assert calls
    assert "_conv_forward" not in vars(net[3])
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 10**6)
    assert fast == pytest.approx(loss(), rel=1e-3)


def test_a_strided_depthwise_convolution_trains_in_float32():
    layer = nn.Conv2d(4, 4, 3, stride=2, groups=4).requires_grad_(False)
    x = torch.randn(2, 4, 9, 9).bfloat16().requires_grad_()
    wanted = layer(x.float()).bfloat16()
    depthwise.accelerate(layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).equal(wanted)
