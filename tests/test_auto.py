"""The parts of auto: its rule, its scores, and the candidates that act on kept features and activations."""

import importlib
import math
from pathlib import Path

import pytest
import torch
from test_label_free import pen, score  # noqa: F401
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, Norm
from acclimate.backbones.tail import tail_of
from acclimate.methods.auto import denoising, late, scores
from acclimate.methods.auto.clusters import by_centroids, evened, regroup
from acclimate.methods.auto.head import Head, refitted
from acclimate.methods.auto.rule import Forecast, Rule, Weights, fitted_rule, merit, select
from acclimate.methods.auto.terms import MEAN, SPREAD
from acclimate.shift.alignment import as_stored
from acclimate.studies.label_free.refitting import chosen, fit_rule
from acclimate.tasks import Classification
from acclimate.tasks.records import Decisions

normal = Forecast.normal


def test_labels_update_a_forecast_by_hand():
    assert normal(0.1, 0.03).updated(normal(0.2, 0.04)) == pytest.approx(normal(0.136, 0.024))
    assert Forecast.measured(0.1, (0.002, 0.198)) == pytest.approx((0.1 - 0.08225, 0.1, 0.1 + 0.08225))


def test_the_rule_by_hand():
    """tanh(1 ∓ 0.5) is 0.4621 and 0.9051, and tanh(1) is 0.7616."""
    mean = Weights(constant=0.4, terms={"changes go to common classes": 2.0})
    rule = Rule(mean=mean, spread=Weights(constant=math.log(0.5 / 1.645), terms={}))
    assert rule.forecast({"changed": 0.47, "share": 0.3}) == pytest.approx((0.2311, 0.3808, 0.4526), abs=1e-4)
    assert rule.forecast({"changed": 0.02, "share": 0.3}) == (0.02, 0.02, 0.02)  # no more than it changes


def test_the_scores_by_hand():
    """Two tight groups of six. The base gives two of the second the first's class, and the candidate mends that."""
    groups = torch.arange(12) // 6
    features = 10 * torch.eye(2)[groups] + 0.01 * torch.randn(12, 2)
    old, new = (
        Decisions(40 * torch.eye(2)[classes], features, 1) for classes in ((torch.arange(12) > 7).long(), groups)
    )
    assert scores.coherence(features, old.classes) == pytest.approx((6 + 2 * 1 / 5 + 4 * 3 / 5) / 12)
    wanted = {"separation": 12 / 14, "coherence": 1, "pixel coherence": 1, "entropy": 0, "variety": 1, "evenness": 1}
    assert scores.of_decisions(new, old, features) == pytest.approx(wanted | {"commonest": 0.5}, abs=1e-4)
    assert scores.clarity(new) == pytest.approx(12 / 14 - 0 + 0.3, abs=1e-4)
    assert scores.of_changes(new, old, old) == pytest.approx({"votes": 1, "share": 0, "witness": -1, "classes": 2})


@pytest.fixture(scope="module")
def records():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
        return importlib.import_module("refit").read()


def test_the_shipped_rule_is_the_one_that_its_records_give(records):
    refit, shipped = fit_rule(records), fitted_rule()
    for new, old in ((refit.mean, shipped.mean), (refit.spread, shipped.spread)):
        assert (new.constant, new.terms) == (pytest.approx(old.constant, abs=0.02), pytest.approx(old.terms, abs=0.02))
    gains = [chosen(shipped, record).gain for record in records]
    assert sum(gain < -0.02 for gain in gains) <= len(gains) / 30


@pytest.mark.parametrize(("part", "term"), [("mean", name) for name in MEAN] + [("spread", name) for name in SPREAD])
def test_each_term_decides_some_site(records, part, term):
    rule = fitted_rule()
    weights = getattr(rule, part)
    without = rule.model_copy(update={part: weights.model_copy(update={"terms": weights.terms | {term: 0.0}})})
    assert any(chosen(rule, record).gain != chosen(without, record).gain for record in records)


def test_the_rule_takes_the_best_middle_whose_low_end_is_acceptable():
    forecasts = {"base": normal(0, 0), "timid": normal(0.01, 0.001), "sound": normal(0.05, 0.04)}
    assert select(forecasts | {"bold": normal(0.3, 0.25)}) == "sound"
    assert [Forecast(low, 0.2, 0.4).is_acceptable for low in (-0.039, -0.041)] == [True, False]
    assert [Forecast(low, 0.8, 0.9).is_acceptable for low in (-0.049, -0.051)] == [True, False]
    assert select({"base": normal(0, 0), "bold": normal(0.3, 0.25), "bad": normal(-0.01, 0)}) == "base"


def test_masks_must_become_clearer_the_more_they_change():
    found = [merit({"clarity": 0.5, "base clarity": 0.4, "changed": changed}, False) for changed in (0.2, 0.4)]
    assert found == pytest.approx([0.01, -0.06])


def test_the_verdict_is_the_range():
    assert [normal(mean, 0.05).verdict(0.3) for mean in (0.09, 0.08, -0.09)] == ["helped", "unsure", "hurt"]
    assert normal(0.005, 0.001).verdict(0.005) == "no-change"


def test_a_new_head_learns_its_labels_and_leaves_other_classes_alone():
    groups = torch.arange(60) % 3
    features = 4 * torch.eye(3)[groups] + 0.1 * torch.randn(60, 3)
    old = Head(torch.eye(3)[[1, 0, 2]], torch.zeros(3))  # it swaps the first two
    known = torch.tensor([0, 1, 2, 3, 4, 5])
    assert refitted(old, Classification(), features[known], groups[known])(features).argmax(1).equal(groups)


def test_centroids_and_anchors_by_hand():
    features = torch.tensor([[9.0, 0], [9, 1], [8, 0], [0, 9], [1, 9]])
    first = torch.tensor([0.9, 0.9, 0.4, 0.1, 0.1])
    assert by_centroids(features, torch.stack([first, 1 - first], 1)).tolist() == [0, 0, 0, 1, 1]
    assert evened(torch.tensor([[0.9, 0.1], [0.5, 0.5]])).flatten().tolist() == pytest.approx([0.75, 0.25, 0.25, 0.75])

    groups = torch.arange(24) // 12
    features = 5 * torch.eye(8)[groups] + 0.3 * torch.randn(24, 8)
    unsure = torch.tensor([0.52, 0.48]).expand(24, 2)
    rows = torch.tensor([0, 1, 2, 12, 13, 14])
    assert regroup(features, unsure, anchors=(rows, 1 - groups[rows])).equal(1 - groups)


def test_the_filters_by_hand():
    image = torch.zeros(1, 1, 5, 5).index_put_(tuple(torch.tensor([[0], [0], [2], [2]])), torch.tensor(16.0))
    assert not denoising.median(image).any()
    assert denoising.blur(image)[0, 0, 1:4, 1:4].tolist() == [[1, 2, 1], [2, 4, 2], [1, 2, 1]]
    noise = torch.rand(2, 3, 6, 6)
    windows = nn.functional.pad(noise, (1, 1, 1, 1), mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    assert denoising.median(noise).equal(windows.flatten(-2).median(-1).values)


class Block(nn.Module):
    runs = 0

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        Block.runs += 1
        return x + 0.2 * self.linear(self.norm(x))


def blocks(classes=4):
    return nn.Sequential(Block(), Block(), Block(), nn.LayerNorm(16), nn.Linear(16, classes))


def test_a_tail_is_cut_where_nothing_bypasses_it_and_skips_the_rest():
    x = torch.randn(5, 16)
    model = Adaptable(blocks(), example=x)
    tail = tail_of(model.net, model.backbone, "2.linear", x[:2])
    assert tail.cut == "1"  # not 2.norm, around which the block's input goes
    activations, wanted = model.net[:2](x), model.net(x)
    Block.runs = 0
    torch.testing.assert_close(tail(activations), wanted)
    assert Block.runs == 1


@pytest.fixture
def drawings(monkeypatch):
    """A network that keeps each class together at a site where an offset makes its head merge two of them."""
    monkeypatch.setattr(Adaptable, "pretrained", True)
    labels = torch.arange(400) % 4
    x = 3 * torch.eye(16)[labels] + 0.5 * torch.randn(400, 16)
    model = acclimate.train((x[:200], labels[:200]), Adaptable(blocks(), example=x), head_only=True, precision="fp32")
    return model, x[200:] + 2.7 * torch.eye(16)[0], labels[200:]


def test_quick_repairs_a_head_from_one_pass(drawings, tmp_path):
    model, x, y = drawings
    seen = []
    model.net[0].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    result = acclimate.adapt(model, x, effort="quick", precision="fp32")
    assert sum(seen) <= 2.1 * len(x)  # a cheap network also sees a warped copy of each
    gain = score(model, x, y) - score(model, x, y, "source")
    assert gain > 0.1
    assert result.expected_gain[0] <= gain
    model.save_adapter("target", tmp_path / "again")
    model.load_adapter(tmp_path / "again")
    torch.testing.assert_close(model.predict(x[:2], ["again", "source"])[0], model.fold("target")(x[:1]).softmax(1)[0])


@pytest.mark.parametrize("in_memory", [2**28, 0])
def test_late_layers_learn_the_clusters_where_the_head_is_not_the_adapters(drawings, monkeypatch, in_memory):
    model, x, y = drawings
    monkeypatch.setattr(late, "IN_MEMORY", in_memory)
    monkeypatch.setattr("acclimate.methods.auto.whole.can_train", lambda *_: False)  # or matching would repair it
    result = acclimate.adapt(model, x, kind=Norm(statistics=False), precision="fp32")
    assert result.chosen.endswith("in the late layers")
    assert "4.weight" not in model.domain("target").tensors()
    assert score(model, x, y) > score(model, x, y, "source") + 0.1


def test_an_adapter_may_own_the_bias_alone(drawings, tmp_path):
    model, _, _ = drawings
    model.add("bias", Norm(head="bias"))
    model.save_adapter("bias", tmp_path / "again")
    model.load_adapter(tmp_path / "again")
    assert [name for name in model.domain("again").tensors() if name.startswith("4.")] == ["4.bias"]


def test_a_frozen_layers_statistics_are_never_taken_for_the_sources(pen):  # noqa: F811
    """They are far from the images' own, as after fine-tuning around them, and the network relies on that."""
    ops = pytest.importorskip("torchvision.ops")
    trained, x, y = pen
    frozen = ops.FrozenBatchNorm2d(1)
    frozen.running_var.fill_(1 - frozen.eps)
    model = Adaptable(nn.Sequential(frozen, trained.net), example=x)
    assert "0" not in as_stored(model.net)
    with pytest.raises(InputError, match="frozen"):
        acclimate.adapt(model, x, method="adabn")
    acclimate.profile(model, (x[:500], y[:500]))
    acclimate.adapt(model, 0.3 * x[500:] + 0.5, method="adabn")
    assert model["target"][0].running_var.item() == pytest.approx(0.09, abs=0.01)
    assert score(model, 0.3 * x + 0.5, y) > score(model, x, y, "source") - 0.02


@pytest.mark.parametrize(
    ("steadiness", "before", "more", "sound"),
    [(0.6, 0.5, {}, True), (0.82, 0.99, {}, True), (0.71, 0.96, {}, False), (0.9, 0.5, {"clusters": 1.0}, False)],
)
def test_only_a_steady_rehearsal_by_itself_has_its_own_terms(steadiness, before, more, sound):
    found = {"rehearse": 1.0, "steadiness": steadiness, "base steadiness": before, "changed": 0.5, **more}
    assert MEAN["rehearsal: changes many answers"].of(found) == pytest.approx(0.1 if sound else 0)
    assert MEAN["rehearse"].of(found) == (0 if sound else 1)
