"""The adapters that change weights: residual parameter transfer, and residual adapters."""

import copy
import importlib
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import identical, small_model, small_net, state, toy_data
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import acclimate
from acclimate import Adaptable, InputError, Residual, Transfer, methods
from acclimate.adapters import lowrank, sizes
from acclimate.backbones import builtin
from acclimate.support.files import parse_size

RUN = {"steps": 20, "batch_size": 8, "device": "cpu", "precision": "fp32"}
KINDS = {"transfer": Transfer(rank=3), "parallel": Residual(), "series": Residual(form="series")}


def grouped():
    return nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), stride=2, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2),
        nn.Flatten(),
        nn.Linear(48, 7),
        nn.ReLU(),
        nn.Linear(7, 3),
    )


def attention():
    """Its parents read the weights of their linear layers without calling them."""
    layer = nn.TransformerEncoderLayer(36, 2, 16, batch_first=True)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2), layer, nn.Flatten(), nn.Linear(144, 3))


def test_the_transform_by_hand():
    # Θ = [2, 1], so T = 1·(2·1 + 1·3) − 4 = 1 and Δ = 2·relu(1)·[5, 7].
    factors = map(torch.tensor, ([[1.0]], [[1.0], [3.0]], [[2.0]], [[5.0], [7.0]], [[-4.0]], [True], [True]))
    transform, theta = lowrank.Transform(*factors, torch.relu), (torch.tensor([[2.0]]), torch.tensor([1.0]))
    assert (transform.weight(*theta).item(), transform.bias(*theta).item()) == (12, 15)
    assert transform.linear(torch.tensor([[3.0]]), *theta).item() == 3 * 12 + 15
    assert transform.energy(*theta).item() == 10**2 + 14**2
    assert lowrank.stream_loss(torch.tensor(2.0)).item() == pytest.approx(2 - math.log(2))


def test_the_proximal_step_by_hand():
    shrunk = lowrank.shrink(torch.tensor([[3, 0.3], [4, 0.4]]), 1, 1)
    torch.testing.assert_close(shrunk, torch.tensor([[1.4, 0], [2.2, 0]]))
    assert [mask.tolist() for mask in lowrank.survivors(shrunk)] == [[True, True], [True, False]]
    assert not lowrank.shrink(torch.zeros(2, 2), 0, 1).any()


def test_the_refit_by_hand():
    one = torch.ones(1, 1)
    assert [a.item() for a in lowrank.refit(2 * one, one, one, one)] == pytest.approx([0.6, 55 / 61])
    assert [a.item() for a in lowrank.refit(2 * one, one, one, 2 * one)] == [1, 1]


@pytest.mark.parametrize(("c", "n", "left", "right"), [(5, 7, 2, 3), (3, 9, 6, 2), (8, 2, 4, 5)])
def test_the_refit_equals_dense_least_squares(c, n, left, right):
    shapes = ((c, n), (c, left), (n, right), (left, right))
    theta, a1, a2, goal = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    first = torch.linalg.lstsq(torch.cat([torch.eye(c), (theta @ a2).T]), torch.cat([a1, goal.T])).solution
    second = torch.linalg.lstsq(torch.cat([torch.eye(n), first.T @ theta]), torch.cat([a2, goal])).solution
    torch.testing.assert_close(lowrank.refit(theta, a1, a2, goal), (first, second))


@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_diagonalising_keeps_the_residual_and_shows_its_rank(activation):
    factors = [torch.randn(shape) for shape in ((3, 5), (8, 4), (3, 5), (8, 4), (5, 4))]
    rows, columns = torch.tensor([True, False, True, True, True]), torch.ones(4, dtype=torch.bool)
    transform, theta = lowrank.Transform(*factors, rows, columns, activation), (torch.randn(3, 7), torch.randn(3))

    def residual():
        return lowrank.as_matrix(transform.weight(*theta), transform.bias(*theta)) - lowrank.as_matrix(*theta)

    before = residual()
    lowrank.diagonalise([(transform, theta)])
    torch.testing.assert_close(residual(), before, atol=1e-3, rtol=1e-4)
    values = torch.linalg.svdvals(before)
    expected = torch.zeros(5, 4)
    expected[[0, 2, 3], [0, 1, 2]] = lowrank.STRONGEST * values / values[0]
    torch.testing.assert_close(transform.inner(*theta), expected, atol=1e-4, rtol=1e-4)


def test_diagonalising_does_not_amplify_the_steps_of_the_shared_weights():
    """Δ = 0.1 · relu(2 · Θ · 3) · 0.2 at Θ = 5, so dΔ/dΘ is 0.12, and the target's weight moves 1.12 times as far."""
    factors = [torch.tensor([[value]]) for value in (2.0, 3.0, 0.1, 0.2, 0.0)]
    kept = torch.ones(1, dtype=torch.bool)
    transform = lowrank.Transform(*factors, kept, kept, torch.relu, detach=False)
    weight = torch.tensor([[5.0]], requires_grad=True)
    with torch.no_grad():
        lowrank.diagonalise([(transform, (weight, None))])
    target = transform.weight(weight, None)
    assert target.item() == pytest.approx(5.6)
    assert torch.autograd.grad(target.sum(), weight)[0].item() == pytest.approx(1.12)


@pytest.mark.parametrize(("layer", "rank"), [(2, 2), (3, 4)])
def test_a_planted_change_is_found_with_its_rank(monkeypatch, layer, rank):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    ranks, error = importlib.import_module("benchmarks.papers.planted").recover(layer, rank, steps=200)
    assert ranks == [[rank, rank] if number == layer else [0, 0] for number in (1, 2, 3, 4)]
    assert error < 0.05


def test_the_penalty_does_not_depend_on_the_length_of_the_run():
    def shrunk(steps, every=None):
        """Nothing trains, so only the penalty moves the residuals."""
        torch.manual_seed(0)
        net, adapter = small_net(), Transfer(rank=4, penalty=0.3, every=every)
        adapter.build(net, "9")
        adapter.start(net, joint=False)
        for step in sizes.proximal_steps(steps, every):
            adapter.after_step(net, step, steps)
        plain = copy.deepcopy(net)
        adapter.fold(plain)
        return sum(
            (new - old).square().sum().item() for new, old in zip(plain.parameters(), net.parameters(), strict=True)
        )

    usual = shrunk(600)
    assert 0.1 < usual < 0.7  # it starts at 1
    assert [shrunk(10), shrunk(100_000), shrunk(600, every=100)] == pytest.approx(3 * [usual], rel=0.1)


def test_a_run_that_diverges_under_a_penalty_says_so():
    with pytest.raises(acclimate.TrainingError, match="diverged"):
        acclimate.adapt(small_model(), toy_data(), kind=Transfer(penalty=1), factor_rate=1e30, **RUN)


def test_the_second_papers_networks():
    for name, shape, count in (("lenet", (1, 28, 28), 431_080), ("svhnet", (3, 32, 32), 31_795_146)):
        net = builtin.build(name, 10)
        assert sum(p.numel() for p in net.parameters()) == count
        assert net(torch.rand(2, *shape)).shape == (2, 10)


@pytest.mark.parametrize("make", [small_net, grouped, attention])
@pytest.mark.parametrize("kind", KINDS)
def test_adapter_contract(kind, make, tmp_path):
    net, (x, y) = make(), toy_data()
    model, before = Adaptable(net, example=x), state(net)
    model.add("new", KINDS[kind])
    base = model.predict(x)
    torch.testing.assert_close(model.predict(x, "new"), base)

    acclimate.adapt(model, (x, y), "site", kind=KINDS[kind], **RUN)
    adapted = model.predict(x, "site")
    assert adapted[range(len(y)), y].log().mean() > base[range(len(y)), y].log().mean()
    assert identical(state(net), before)
    assert all(p.grad is None for p in net.parameters())

    model.save_adapter("site", tmp_path / "again")
    torch.testing.assert_close(model.predict(x, model.load_adapter(tmp_path / "again")), adapted)
    plain = model.fold("site")
    assert [type(layer) for layer in plain.modules()] == [type(layer) for layer in net.modules()]
    assert not torch.equal(plain[0].weight, net[0].weight)
    torch.testing.assert_close(plain(x).softmax(1), adapted)


@pytest.mark.parametrize("detach", [True, False])
def test_a_step_computes_each_core_once_and_loses_no_gradient(monkeypatch, detach):
    calls, core = [], lowrank.Transform.core
    monkeypatch.setattr(lowrank.Transform, "core", lambda *args: calls.append(1) or core(*args))

    def solve():
        # Gradients, not weights: Adam turns the rounding error in a gradient of zero into a whole step.
        gradients = []

        def record(optimiser, *_):
            gradients.extend(p.grad.clone() for group in optimiser.param_groups for p in group["params"])

        model, kind = small_model(), Transfer(rank=2, penalty=0, detach=detach)
        options = {"method": "coral", "source": toy_data(), "backbone": "joint", "precision": "fp32"}
        with register_optimizer_step_pre_hook(record):
            acclimate.adapt(model, toy_data(seed=1)[0], "a", kind=kind, **RUN | options | {"steps": 1})
        assert sum(bool(gradient.abs().max() > 1e-3) for gradient in gradients) > 10
        return gradients, len(calls)

    reused, few = solve()
    monkeypatch.setattr(Transfer, "one_step", acclimate.Norm.one_step)
    recomputed, both = solve()
    torch.testing.assert_close(reused, recomputed, atol=1e-5, rtol=1e-3)
    assert few < both - few


def test_factors_start_where_the_stream_loss_is_least():
    model = small_model()
    result = acclimate.adapt(model, toy_data(), kind=Transfer(stream=1), **RUN | {"steps": 1})
    assert result.history[0]["target/stream"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("weights", ["layer", "group"])
def test_a_strong_penalty_leaves_shared_layers(tmp_path, weights):
    model, kind = small_model(), Transfer(penalty=1e4, stream=1, every=5, affine=False, weights=weights)
    result = acclimate.adapt(model, toy_data(), "a", method="supervised", kind=kind, statistics="stored", **RUN)
    assert result.ranks == {"0": [0, 0], "4": [0, 0]}
    assert (result.history[-1]["a/stream"], result.parameters) == (0, 2 * (4 + 6))
    model.save_adapter("a", tmp_path / "b")
    assert identical(state(model.fold(model.load_adapter(tmp_path / "b"))), state(model.net))


@pytest.mark.parametrize("steps", [1, 30])
@pytest.mark.parametrize("budget", [6000, "12KB"])
def test_a_budget_is_kept_and_the_sliced_file_is_exact(tmp_path, budget, steps):
    model, (x, y) = small_model(), toy_data()
    result = acclimate.adapt(model, (x, y), "a", kind=Transfer(budget=budget), **RUN | {"steps": steps})
    model.save_adapter("a", tmp_path / "b")
    assert (tmp_path / "b").stat().st_size <= parse_size(str(budget))
    assert 0 < sum(map(sum, result.ranks.values())) < 4 * 32
    assert acclimate.inspect(tmp_path / "b")["parameters"] == result.parameters
    torch.testing.assert_close(model.predict(x, model.load_adapter(tmp_path / "b")), model.predict(x, "a"))


def test_an_impossible_budget_names_the_smallest(cli, model, handwriting):
    model.save("base.safetensors")
    np.savez("pen.npz", images=handwriting.test[0], labels=handwriting.test[1])
    line = "adapt base.safetensors pen.npz --out a --steps 4 --kind transfer --json --budget"
    least = cli(line, "1KB", code=2).err.partition("(")[2].partition(")")[0]
    assert cli(line, least).json["bytes"] <= parse_size(least)
    assert "as a size" in cli(line, "much", code=2).err
    assert "no option 'budget'" in cli(line.replace("transfer", "norm"), "1MB", code=2).err
    Path("rank.toml").write_text("[adapter]\nrank = 2\ninclude = ['conv1']")
    assert cli(line, "1MB", "--config", "rank.toml").json["ranks"] == {"conv1": [2, 2]}


def test_tied_weights_are_refused():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    net[1].weight = net[0].weight
    with pytest.raises(InputError, match="Layer '0' shares its weight"):
        Adaptable(net, example=torch.zeros(1, 3)).add("a", Transfer())


@pytest.mark.parametrize(
    "method", [n for n, m in methods.METHODS.items() if m.source == "required" and m.trains_backbone]
)
@pytest.mark.parametrize("kind", [Transfer(rank=2, stream=1, every=2, detach=False), Residual(form="series")])
def test_every_solver_trains_them_and_only_joint_reaches_the_backbone(kind, method):
    def solve(backbone, seed):
        model, target = small_model(), toy_data(13, seed)[0]
        with torch.no_grad():
            model.net[-1].weight *= 30  # confident enough for a teacher's threshold
        settings = RUN | {"steps": 4, "precision": "bf16"}
        acclimate.adapt(model, target, "a", method=method, source=toy_data(), backbone=backbone, kind=kind, **settings)
        return state(model.net), model.fold("a")[0].weight

    (first, folded), (second, other) = solve("source", 1), solve("source", 2)
    assert identical(first, second)
    assert not torch.equal(folded, other)
    assert not identical(solve("joint", 1)[0], first)


def test_the_two_stream_method_prunes_and_helps_with_its_defaults(real_data):
    source, target = acclimate.Data("svhn:train", limit=8000), acclimate.Data("mnist:train", limit=4000)
    model, test = acclimate.train(source, "lenet", steps=500), acclimate.Data("mnist:test", limit=1000)
    before = acclimate.evaluate(model, test).accuracy
    result = acclimate.adapt(model, target, method="dann-logits", kind="transfer", source=source, backbone="joint")
    assert sum(map(sum, result.ranks.values())) <= 192 / 4
    assert acclimate.evaluate(model, test, "target").accuracy > before + 0.05


@pytest.mark.parametrize("kind", [Transfer(rank=8), Residual(), Residual(form="series")])
def test_they_beat_normalisation_under_heavy_noise(model, handwriting, kind):
    train, test = (acclimate.Data(part, noise="salt-pepper:0.6") for part in (handwriting.train, handwriting.test))
    for name, adapter in (("norm", "norm"), ("more", kind)):
        acclimate.adapt(
            model, train, name, method="supervised", kind=adapter, steps=60, batch_size=32, adapter_rate=0.02
        )
    assert acclimate.evaluate(model, test, "more").accuracy > acclimate.evaluate(model, test, "norm").accuracy
