"""The adapter contract, over families of networks."""

import pytest
import torch
from helpers import identical, small_model, small_net, state, toy_data
from helpers.networks import FAMILIES
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, Norm, Preprocessing
from acclimate.backbones import builtin
from acclimate.objectives import Supervised


def logits(net, x):
    with torch.no_grad():
        output = net(x)
    return output["logits"] if isinstance(output, dict) else output


@pytest.mark.parametrize("family", FAMILIES)
def test_adapter_contract(family, tmp_path):
    make, shape = FAMILIES[family]
    net, (x, y) = make(), toy_data(shape=shape)
    model, before = Adaptable(net, example=x), state(net)
    model.add("other")
    base = logits(model["source"], x)
    assert type(model["other"]) is type(net)
    assert torch.equal(logits(model["other"], x), base)

    acclimate.adapt(model, (x, y), "site", steps=30)
    adapted = logits(model["site"], x)
    assert nn.functional.cross_entropy(adapted, y) < nn.functional.cross_entropy(base, y)
    assert identical(state(net), before)
    assert net.training
    assert all(p.requires_grad and p.grad is None for p in net.parameters())
    assert torch.equal(logits(model["other"], x), base)

    model.save(tmp_path / "model")
    model.save_adapter("site", tmp_path / "site.v2.safetensors")
    reopened = acclimate.load(tmp_path / "model", make())
    assert reopened.load_adapter(tmp_path / "site.v2.safetensors") == "site.v2"
    assert torch.equal(logits(reopened["site.v2"], x), adapted)

    plain = model.fold("site")
    assert torch.equal(logits(plain, x), adapted)
    assert plain.state_dict().keys() == before.keys()
    for tensor in plain.state_dict().values():
        tensor.zero_()
    assert torch.equal(logits(model["site"], x), adapted)


def test_conditional_batch_norm_by_hand():
    model = Adaptable(nn.Sequential(nn.BatchNorm1d(2, eps=1.0)), example=torch.zeros(1, 2))
    model.add("c")
    values = {"running_mean": [1, 2], "running_var": [3, 8], "weight": [4, 6], "bias": [0.5, -1]}
    model.adapter("c").restore({f"0.{name}": torch.tensor(value) for name, value in values.items()})
    # 4·(3 − 1)/√4 + 0.5 and 6·(5 − 2)/√9 − 1
    assert model["c"](torch.tensor([[3.0, 5.0]]))[0].tolist() == pytest.approx([4.5, 5.0])


@pytest.mark.parametrize(
    ("name", "shared", "channels"), [("digit", 3_153_930, 2176), ("digit-printed", 3_119_754, 2048)]
)
def test_the_papers_parameter_counts(name, shared, channels):
    net = builtin.build(name, 10)
    assert sum(layer.num_features for layer in net if isinstance(layer, nn.BatchNorm2d)) == channels
    assert sum(p.numel() for p in net.parameters()) - 2 * channels == shared
    assert net.eval()(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_a_folded_digit_net_has_only_stock_layers(model):
    assert all(type(layer).__module__.startswith("torch.nn") for layer in model.fold("source").modules())


def test_views_follow_a_cast_of_the_network(two_sites):
    model, x = two_sites
    expected = model["source"](x)
    model.net.double()
    torch.testing.assert_close(model["source"](x.double()).float(), expected)


def test_preprocessing_is_applied_and_travels(tmp_path):
    wanted = Preprocessing(size=8, mean=(0.1, 0.2, 0.3), std=(0.5,))
    model, x = Adaptable(small_net(), preprocessing=wanted, classes=["a", "b", "c"]), toy_data()[0]
    model.save(tmp_path / "model")
    reopened = acclimate.load(tmp_path / "model", small_net())
    assert (reopened.preprocessing, reopened.classes) == (wanted, ("a", "b", "c"))
    expected = model["source"]((x - torch.tensor(wanted.mean).view(3, 1, 1)) / 0.5).softmax(1)
    torch.testing.assert_close(reopened.predict(x), expected)


def test_patterns_choose_layers_and_the_rest_stay_shared():
    model = small_model()
    before = state(model.net)
    model.add("late", Norm(include=["5"], affine=True))
    acclimate.fit(model, {"late": toy_data()}, [Supervised("late")], steps=3)
    assert {key.partition(".")[0] for key in model.domain("late").tensors()} == {"5"}
    assert identical(state(model.net), before)
    with pytest.raises(InputError, match="matches no normalisation layer"):
        model.add("typo", Norm(exclude=["layer9.*"]))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: m["fgo"], "Unknown domain 'fgo'.*source, fog"),
        (lambda m: m.predict(torch.rand(2, 3, 8, 8), ["fog", "x"]), "Unknown domain 'x'"),
        (lambda m: m.predict(torch.rand(2, 3, 8, 8), ["fog"]), "1 domain names for 2 images"),
        (lambda m: m.predict(torch.full((2, 3, 8, 8), torch.nan)), "image 0 has NaN"),
        (lambda m: m.add("fog"), "taken"),
        (lambda m: m.remove("source"), "no adapter of its own"),
        (lambda m: Adaptable(m.net), "example"),
        (lambda m: Adaptable(m.net, example=torch.zeros(1, 5, 8, 8)), "fails on an input"),
        (lambda m: Adaptable(m.net, example=torch.zeros(1, 3, 8, 8), classes="ab"), "3 outputs"),
    ],
)
def test_misuse_is_named(action, message):
    model = small_model()
    model.add("fog")
    with pytest.raises(InputError, match=message):
        action(model)


def test_a_patched_forward_is_refused():
    net = small_net()
    original = net[1].forward
    net[1].forward = lambda x: original(x)
    with pytest.raises(InputError, match="Layer '1' has a patched"):
        Adaptable(net, example=torch.zeros(1, 3, 8, 8))
