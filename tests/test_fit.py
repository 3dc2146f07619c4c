"""The training loop: isolation, repeatability, statistics and failure."""

import pytest
import torch
from helpers import identical, small_model, state, toy_data
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError, TrainingError, fit
from acclimate.engine import checkpoint
from acclimate.engine.settings import Settings
from acclimate.objectives import InfoMax, Objective, Supervised

RUN = {"steps": 8, "batch_size": 8, "dropout": True, "device": "cpu"}


class Bridge(Objective):
    """Reads source and target together, as alignment losses do."""

    def __init__(self, target):
        super().__init__("source", target)

    def forward(self, passes):
        source, target = self.domains
        again = passes.rerun(source, passes.images(source) + torch.rand(()))
        return {"gap": (passes[source].features + again.features - passes[target].features).square().mean()}


class FailsAt(Objective):
    def __init__(self, domain):
        super().__init__(domain)
        self.plan = {}

    def forward(self, passes):
        return {"extra": self.plan.get(passes.step, lambda: torch.zeros(()))()}


def interrupt():
    raise KeyboardInterrupt


def joint_run(targets, objectives, backbone="source", **settings):
    model = small_model()
    for name in targets:
        model.add(name)
    data = {**targets, "source": Data(toy_data(), noise="gaussian:0.1")}
    fit(model, data, [*objectives, Supervised("source")], backbone=backbone, **RUN | settings)
    return model


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("objective", [Supervised, InfoMax, Bridge])
def test_the_backbone_is_bit_identical_whatever_the_targets_hold(objective, precision):
    alone = state(joint_run({}, [], precision=precision).net)
    assert not identical(alone, state(small_model().net))
    for targets in (
        {"a": toy_data(seed=1)},
        {"b": Data(toy_data(7, seed=2), noise="salt-pepper:0.5"), "a": toy_data(100, seed=3)},
    ):
        model = joint_run(targets, [objective(name) for name in targets], precision=precision)
        # The state holds the source's own scales, offsets and statistics too.
        assert identical(state(model.net), alone)
        assert not torch.equal(model.domain("a").tensors()["1.weight"], torch.ones(4))


def test_a_joint_backbone_does_learn_from_targets():
    joint = joint_run({"a": toy_data(seed=1)}, [Supervised("a")], backbone="joint")
    assert not torch.equal(joint.net[0].weight, joint_run({}, []).net[0].weight)


def test_a_seed_repeats_a_run_whatever_the_domain_is_called():
    model, generator = small_model(), torch.get_rng_state()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        acclimate.adapt(model, Data(toy_data(), noise="gaussian:0.2"), name, seed=seed, **RUN)
    assert identical(model.domain("a").tensors(), model.domain("b").tensors())
    assert not identical(model.domain("a").tensors(), model.domain("c").tensors())
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("method", ["adabn", "tent", "infomax", "shot", "consistency"])
def test_labels_cannot_reach_a_method_that_needs_none(method):
    model, (x, y) = small_model(), toy_data()
    for name, data in (("none", x), ("true", (x, y)), ("nonsense", (x, y + 0.5))):
        acclimate.adapt(model, data, name, method=method, **RUN)
        assert identical(model.domain(name).tensors(), model.domain("none").tensors())


def test_an_objective_gets_only_what_it_declared():
    class Peeks(Objective):
        def forward(self, passes):
            return {"loss": passes.labels("a").sum()}

    model = small_model()
    model.add("a")
    with pytest.raises(InputError, match="without declaring"):
        fit(model, {"a": toy_data()}, [Supervised("a"), Peeks("a")], **RUN)


def test_adabn_pools_the_spread_between_batches():
    model = Adaptable(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2)), example=torch.zeros(1, 1))
    acclimate.adapt(model, torch.arange(9.0).view(9, 1), "a", method="adabn", batch_size=2, prior=0, precision="fp32")
    own = model.domain("a").tensors()
    assert (own["0.running_mean"].item(), own["0.running_var"].item()) == pytest.approx((4, 60 / 9))
    assert (own["0.weight"].item(), own["0.bias"].item()) == (1, 0)
    # Nine images against a prior of three at mean 0 and variance 1.
    acclimate.adapt(model, torch.arange(9.0).view(9, 1), "b", method="adabn", prior=3, precision="fp32")
    own = model.domain("b").tensors()
    assert (own["0.running_mean"].item(), own["0.running_var"].item()) == pytest.approx((3, 5.25))


def test_adabn_refuses_a_network_without_statistics():
    model = Adaptable(nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2)), example=torch.zeros(1, 2))
    with pytest.raises(InputError, match="needs batch norm"):
        acclimate.adapt(model, torch.rand(20, 2), method="adabn")
    assert model.domains == ("source",)


def test_stored_statistics_stay_as_they_are():
    model = small_model()
    acclimate.adapt(model, toy_data(), "a", method="supervised", statistics="stored", **RUN)
    assert torch.equal(model.domain("a").tensors()["1.running_mean"], model.net[1].running_mean)
    assert not torch.equal(model.domain("a").tensors()["1.bias"], model.net[1].bias)


def test_the_schedule_rises_then_falls():
    factors = [Settings(steps=100).schedule_at(step) for step in (0, 4, 9, 55, 99)]
    assert factors == pytest.approx([0.1, 0.5, 1, 0.5, 1 / 90])


def test_divergence_is_reported_and_undone():
    model, bomb = small_model(), FailsAt("source")
    bomb.plan[3] = lambda: torch.tensor(torch.nan)
    before = state(model.net)
    with pytest.raises(TrainingError, match="source/extra was not finite"):
        fit(model, {"source": toy_data()}, [Supervised("source"), bomb], backbone="source", **RUN)
    assert identical(state(model.net), before)


def test_training_the_backbone_under_other_adapters_is_refused():
    model = small_model()
    model.add("fog")
    with pytest.raises(InputError, match="invalidate the adapters of fog"):
        fit(model, {"source": toy_data()}, [Supervised("source")], backbone="source")


def test_a_resumed_run_is_bit_identical(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    path = tmp_path / "run.checkpoint"

    def run(stop_at=None, **settings):
        model, stopper = small_model(), FailsAt("a")
        model.net.to(memory_format=torch.channels_last)
        model.add("a")
        stopper.plan[stop_at] = interrupt
        data = {"source": toy_data(), "a": Data(toy_data(seed=1), noise="gaussian:0.1")}
        objectives = [Supervised("source"), InfoMax("a"), stopper]
        history = fit(model, data, objectives, backbone="joint", checkpoint=path, **RUN | {"steps": 25} | settings)
        return state(model.net) | model.domain("a").tensors(), state(model.net), history

    expected = run()
    with pytest.raises(KeyboardInterrupt):
        run(stop_at=15)
    with pytest.raises(InputError, match="another run: they differ in seed"):
        run(seed=1)
    resumed = run(stop_at=0)  # step 0 is behind it
    assert identical(resumed[0], expected[0])
    assert identical(resumed[1], expected[1])
    assert resumed[2] == expected[2]
    assert not path.exists()

    # Slow steps are saved between the history's entries too.
    monkeypatch.setattr(checkpoint, "SLOW", 0)
    with pytest.raises(KeyboardInterrupt):
        run(stop_at=7)
    assert 0 < acclimate.inspect(path)["step"] <= 7
    assert identical(run(stop_at=0)[0], expected[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"stpes": 3}, "unknown key 'stpes'"), ({"batch_size": 1}, "batch_size"), ({"device": "cuda:99"}, "cuda:99")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        acclimate.adapt(small_model(), toy_data(), **settings)
