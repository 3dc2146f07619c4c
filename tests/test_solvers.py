"""The methods that see the source, on the one training loop."""

import numpy as np
import pytest
import torch
from helpers import identical, small_model, small_net, state, toy_data
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, methods
from acclimate.methods.base import Method, Recipe
from acclimate.objectives import Objective

SOLVERS = [name for name, method in methods.METHODS.items() if method.source == "required" and method.trains_backbone]
RUN = {"steps": 6, "batch_size": 6, "device": "cpu"}


def solve(method, backbone, target, **settings):
    model = small_model()
    with torch.no_grad():
        model.net[-1].weight *= 30  # confident enough for a teacher's threshold
    acclimate.adapt(model, target, "a", method=method, source=toy_data(), backbone=backbone, **RUN | settings)
    return model


@pytest.mark.parametrize("method", SOLVERS)
def test_frozen_moves_the_adapter_alone_whatever_the_labels(method):
    x, y = toy_data(13, seed=1)  # one more than two batches
    plain, mislabelled = (solve(method, "frozen", data, precision="bf16") for data in (x, (x, y + 7)))
    assert identical(plain.domain("a").tensors(), mislabelled.domain("a").tensors())
    assert not torch.equal(plain.domain("a").tensors()["1.weight"], plain.net[1].weight)
    assert identical(state(plain.net[:-1]), state(small_model().net[:-1]))


@pytest.mark.parametrize("method", SOLVERS)
def test_the_target_reaches_the_backbone_under_joint_only(method):
    targets = [toy_data(13, seed=1)[0], 1 - toy_data(40, seed=2)[0]]
    first, second = (solve(method, "source", x, dropout=True).net for x in targets)
    assert identical(state(first), state(second))
    assert not torch.equal(first[0].weight, small_model().net[0].weight)
    first, second = (solve(method, "joint", x).net for x in targets)
    assert not torch.equal(first[0].weight, second[0].weight)


def test_joint_works_without_normalisation_layers():
    model = Adaptable(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), example=torch.zeros(1, 4))
    data = toy_data(shape=(4,))
    result = acclimate.adapt(model, data, method="coral", source=data, backbone="joint", **RUN)
    assert result.parameters == 0
    assert model.domain("target").training["settings"]["backbone_rate"] == 1e-4
    assert result.history[-1].keys() == {"step", "source/cross-entropy", "target/coral"}


@pytest.mark.parametrize(("method", "rates"), [("tent", (5e-3, 1e-3)), ("dann", (0.02, 3e-3))])
def test_a_method_keeps_its_own_rates(method, rates):
    model = small_model()
    acclimate.adapt(model, toy_data(), "a", method=method, source=toy_data() if method == "dann" else None, **RUN)
    used = model.domain("a").training["settings"]
    assert (used["adapter_rate"], used["backbone_rate"]) == pytest.approx(rates)


def without_batch_norm(method, **settings):
    """The settings of a joint run."""
    model = Adaptable(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), example=torch.zeros(1, 4))
    data = toy_data(shape=(4,))
    acclimate.adapt(model, data, method=method, source=data, backbone="joint", **RUN | settings)
    return model.domain("target").training["settings"]


@pytest.mark.parametrize(("method", "rate"), [("dann", 1e-4), ("rman", 1e-4), ("dirt-t", 1e-4), ("dann-logits", 3e-3)])
def test_a_discriminator_of_features_does_not_outrun_a_pretrained_backbone(monkeypatch, method, rate):
    monkeypatch.setattr(Adaptable, "pretrained", True)
    used = without_batch_norm(method)
    assert (used["backbone_rate"], used["objective_rate"]) == (1e-4, rate)


def test_low_rank_residuals_do_not_outrun_a_discriminator(monkeypatch):
    monkeypatch.setattr(Adaptable, "pretrained", True)
    assert without_batch_norm("dann", kind="transfer")["objective_rate"] == 3e-3


@pytest.mark.parametrize("method", ["dann", "rman"])
def test_a_discriminator_of_features_has_no_default_without_batch_norm(method):
    with pytest.raises(InputError, match="Use --method dann-logits"):
        without_batch_norm(method)
    assert without_batch_norm(method, objective_rate=2e-3)["objective_rate"] == 2e-3


def test_the_kind_of_adapter_changes_no_setting_of_dann_logits():
    shared, transferred = (without_batch_norm("dann-logits", kind=kind) for kind in ("norm", "transfer"))
    assert shared == transferred
    assert shared["backbone_rate"] == 5e-4


@pytest.mark.parametrize("backbone", ["frozen", "joint"])
@pytest.mark.parametrize(("contrast", "statistics"), [(1, "batch"), (2, "stored")])
def test_statistics_that_are_not_the_sources_are_kept(monkeypatch, backbone, contrast, statistics):
    monkeypatch.setattr(Adaptable, "pretrained", True)
    net, (x, y) = small_net().eval(), toy_data(96)
    for layer in (net[1], net[5]):
        layer.train().momentum = 1
    net(contrast * x)  # the pretraining data
    model = Adaptable(net.eval(), example=x)
    acclimate.adapt(model, toy_data(seed=1)[0], method="dann", source=(x, y), backbone=backbone, **RUN)
    kept = torch.equal(model.domain("target").tensors()["1.running_mean"], net[1].running_mean)
    assert (model.domain("target").training["settings"]["statistics"], kept) == (statistics, statistics == "stored")


def test_collapse_is_reported_and_undone(model, handwriting, monkeypatch):
    class AllZeros(Objective):
        def forward(self, passes):
            return {"loss": -passes["target"].logits.log_softmax(1)[:, 0].mean()}

    monkeypatch.setitem(methods.METHODS, "doomed", Method(Recipe(lambda site: [AllZeros(site.name)], steps=40)))
    images = handwriting.train[0][:300]
    result = acclimate.adapt(model, images, method="doomed", batch_size=16)
    assert "collapsed" in result.warnings[0]
    assert result.verdict == "hurt"
    assert identical(state(model.fold("target")), state(model.net))
    result = acclimate.adapt(model.bare(), images, method="doomed", backbone="joint", batch_size=16)
    assert result.verdict == "hurt"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dann"}, "give --source"),
        ({"method": "supervised", "source": toy_data()}, "no use for a source"),
        ({"method": "adabn", "backbone": "joint"}, "cannot train the backbone"),
        ({"method": "self-ensembling", "source": toy_data(), "average": 0}, "needs a teacher"),
    ],
)
def test_mismatched_options(options, message):
    with pytest.raises(InputError, match=message):
        acclimate.adapt(small_model(), toy_data(), **options)


def test_a_trained_backbone_is_saved_beside_its_adapter(cli, model, handwriting):
    model.save("old.safetensors")
    np.savez("pen.npz", images=handwriting.test[0], labels=handwriting.test[1])
    line = "adapt old.safetensors pen.npz --source pen.npz --method dann --backbone joint --steps 2 --out a"
    assert "--out-model" in cli(line, code=2).err
    cli(line, "--out-model", "new.safetensors")
    assert "Accuracy" in cli("eval new.safetensors pen.npz --adapter a").out
    assert "another base" in cli("eval old.safetensors pen.npz --adapter a", code=2).err


@pytest.mark.parametrize("method", SOLVERS)
def test_each_solver_beats_the_source_on_noisy_handwriting(model, printed, handwriting, method):
    images, test = (acclimate.Data(data, noise="gaussian:0.2") for data in (handwriting.train[0], handwriting.test))
    short = {"steps": 100 if method == "coral" else 60, "batch_size": 32, "backbone_rate": 3e-3, "calibration": 512}
    if "average" in methods.METHODS[method].run.settings:
        short["average"] = 0.9  # a slower average would hardly leave its start in so few steps
    before = acclimate.evaluate(model, test).accuracy
    acclimate.adapt(model, images, "pen", method=method, source=printed, backbone="joint", **short)
    assert acclimate.evaluate(model, test, "pen").accuracy > before
