"""auto, the source's profile, the verdict and infer."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import identical, small_net, state, toy_data
from helpers.digits import hazy, score, ten_outputs
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError, Norm
from acclimate.backbones.outputs import Outputs
from acclimate.engine.inputs import load_inputs
from acclimate.engine.rebasing import rebased
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.intervals import paired_mean
from acclimate.evaluation.observation import Observation
from acclimate.evaluation.verdict import separation, verdict_of
from acclimate.methods.auto.neighbours import nearest, propagate, relabel
from acclimate.methods.infer import convex_weights
from acclimate.objectives.shot import cluster
from acclimate.shift.alignment import Expected, align
from acclimate.summaries.profile import LayerProfile, Profile
from acclimate.tasks import Classification

GROUPS = torch.arange(120) % 4
POINTS = torch.eye(4)[GROUPS]


def seen(classes, features=POINTS):
    return Observation(Classification(), Outputs(9 * torch.eye(4)[classes], features))


def judged(before, after, labels=None):
    model = Adaptable(nn.Linear(4, 4), example=POINTS)
    images = load_inputs(model, (POINTS, labels), labelled=None, seed=0)
    return verdict_of(*(Observation.of(side.task, side.outputs, images) for side in (before, after)))


def test_separation_by_hand():
    # Class means of 1 and 5 explain 16 of the sum of squares, 20.
    assert separation(torch.tensor([[0.0], [2], [4], [6]]), torch.tensor([0, 0, 7, 7])) == pytest.approx(0.8)


def test_verdicts_by_hand():
    right, merged, one_class = seen(GROUPS), seen(GROUPS.clamp(max=2)), seen(0 * GROUPS)
    verdict, evidence = judged(merged, right)
    assert verdict == "unsure"  # however good it looks
    assert (evidence.changed, *evidence.separation, evidence.score) == pytest.approx(
        (0.25, 2 / 3, 1, 2 / 3 * 120 / 124)
    )
    assert (judged(right, merged)[0], judged(right, one_class)[0]) == ("unsure", "hurt")  # only a collapse
    assert judged(one_class, right)[0] == "unsure"
    assert judged(one_class, right, GROUPS)[0] == "helped"
    assert judged(right, right)[0] == "no-change"
    assert judged(right, seen((GROUPS + 1) % 4))[0] == "unsure"  # the same groups under other names
    assert judged(merged, right, merged.decisions.classes)[0] == "hurt"  # labels overrule


def test_the_interval_of_a_gain_by_hand():
    before, after = (torch.arange(18) >= 10).float(), (torch.arange(18) < 2).float()  # errors: 8 won, 2 lost
    width = 1.96 * math.sqrt(11 - 36 / 20) / 20
    assert paired_mean(before, after) == (pytest.approx(1 / 3), pytest.approx((0.3 - width, 0.3 + width)))


def test_a_mix_of_groups_by_hand():
    layer = LayerProfile(torch.tensor([[0.0], [4]]), torch.tensor([[1.0], [5]]), torch.zeros(1))
    assert [part.item() for part in layer.mixed(torch.tensor([0.75, 0.25]))] == [1, 2 + 3]


def test_the_distance_to_a_profile_by_hand():
    """The first group is 1 off its centre, the second is absent, and the deviation is 3 in place of 1."""
    profile = Profile(
        torch.ones(2) / 2, torch.ones(2), None, {}, torch.zeros(1), torch.eye(1), torch.tensor([[0.0], [20]])
    )
    assert profile.distance(torch.tensor([[-2.0], [4]])) == pytest.approx(1 + 4)


@pytest.mark.parametrize("adapter", [Norm(), Norm(statistics=False)])
def test_alignment_by_hand(adapter):
    """The site is twice the source, plus 8. The layer's stored mean of 1 and variance of 4 are not the source's."""
    net = nn.Sequential(nn.BatchNorm1d(2))
    net[0].running_mean.fill_(1), net[0].running_var.fill_(4)
    source = torch.tensor([[2.0, 2], [4, 4]]).repeat(5000, 1)[:512]
    model, expected = (
        Adaptable(net, example=source),
        Expected(torch.full((2,), 3.0), torch.ones(2), torch.zeros(2), math.inf),
    )
    site = load_inputs(model, 2 * source + 8, labelled=False, seed=0)
    runtime = Runtime.choose("cpu", "fp32")
    moved = align(model, adapter, site, {"0": expected}, ["0"], runtime)
    assert moved.outputs.logits[:2, 0].tolist() == pytest.approx([0.5, 1.5], abs=1e-3)
    if adapter.options()["statistics"]:
        assert [moved.adapter.tensors()[f"0.running_{name}"][0] for name in ("mean", "var")] == pytest.approx(
            [10, 16], abs=0.01
        )
        model.add("rewritten", rebased(model, moved.adapter, site, runtime, 0))
        assert model["rewritten"][0].running_mean.tolist() == [14, 14]
        torch.testing.assert_close(model["rewritten"](2 * source + 8), moved.outputs.logits)


@pytest.mark.parametrize("profiled", [True, False])
@pytest.mark.parametrize("classes", [range(10), (3, 5, 8)])
def test_auto_repairs_haze_under_any_mix_without_gradients(pen, classes, profiled, monkeypatch):
    model, x, y = pen
    x, y = (part[torch.isin(y, torch.tensor(classes))] for part in (x, y))
    model = model if profiled else model.bare()
    monkeypatch.setattr(torch.optim, "AdamW", None)
    result = acclimate.adapt(model, hazy(x), effort="quick")
    assert score(model, hazy(x), y, "source") < 0.6 < score(model, x, y, "source") - 0.04 < score(model, hazy(x), y)
    assert (result.verdict, result.expected_gain) == ("unsure", None)
    assert any("Run `profile`" in warning for warning in result.warnings) != profiled


def test_a_repair_by_adabn_is_neither_praised_nor_blamed(pen):
    model, x, y = pen
    assert acclimate.adapt(model, hazy(x), method="adabn").verdict == "unsure"
    assert score(model, hazy(x), y) > score(model, hazy(x), y, "source") + 0.3


def test_another_class_mix_is_no_shift_and_ends_after_one_pass(pen):
    model, x, y = pen
    result = acclimate.adapt(model, x[y < 2])
    assert (list(result.candidates), result.verdict) == (["unchanged"], "no-change")
    assert result.warnings[0].startswith("These images look like the source's")
    assert identical(state(model.fold("target")), state(model.net))


def test_a_shift_that_cannot_be_repaired_is_told_apart(pen):
    model, _, _ = pen
    result = acclimate.adapt(model, torch.full((100, 1, 8, 8), 0.7), effort="quick")
    assert result.chosen == "unchanged"
    assert "The base gives 100% of the images the class" in result.warnings[1]
    result = acclimate.adapt(model, torch.rand(100, 1, 8, 8), "static", effort="quick")
    assert result.warnings[0].startswith("Without labels, no candidate was shown to be safe")


def test_a_profile_travels_in_the_header_and_leaves_the_fingerprint(cli, pen):
    model, x, y = pen
    bare = model.bare()
    bare.save("base")
    acclimate.adapt(bare, hazy(x), "old", method="adabn")
    bare.save_adapter("old", "old")
    np.savez("source.npz", images=x)
    np.savez("site.npz", images=x[y < 2])
    net = "--net helpers.digits:ten_outputs"
    assert cli(f"profile base source.npz --out new --json {net}").json["groups"] == 10
    assert acclimate.inspect("new")["digest"] == acclimate.inspect("base")["digest"]
    assert "tensors" not in acclimate.inspect("new")["profile"]
    cli(f"predict new site.npz --adapter old --out a.csv {net}")
    for flags in ("new site.npz", "base site.npz --source source.npz"):
        assert "These images look like the source's" in cli(f"adapt {flags} --out a {net}").out
    stored = acclimate.load("new", ten_outputs()).domain("source").profile
    layer = Profile.restored(stored).layers["1"]
    torch.testing.assert_close(
        layer.mixed(Profile.restored(stored).shares)[0], model.net[0](x).mean((0, 2, 3)), atol=1e-3, rtol=0
    )
    with pytest.raises(InputError, match="profile is damaged"):
        Profile.restored(stored.model_copy(update={"tensors": stored.tensors[8:]}))


def test_a_profile_stays_small_with_a_thousand_classes():
    model = Adaptable(small_net(1000), example=torch.zeros(1, 3, 8, 8))
    assert acclimate.profile(model, (torch.rand(4000, 3, 8, 8), torch.arange(4000) % 1000)) == {
        "images": 2048,
        "groups": 32,
        "by_class": False,
    }
    assert len(model.domain("source").profile.tensors) < 8000


def test_training_the_backbone_retires_its_profile(pen):
    model = pen[0].bare()
    acclimate.profile(model, toy_data(shape=(1, 8, 8)))
    acclimate.adapt(model, pen[1][:64], method="tent", backbone="joint", steps=1)
    assert model.domain("source").profile is None


@pytest.mark.parametrize("adapter", [Norm(include=["1"]), Norm(statistics=False), Norm(affine=False)])
def test_auto_keeps_to_the_options_of_its_adapter(pen, adapter):
    model, x, y = pen
    model.add("asked", adapter)
    acclimate.adapt(model, hazy(x), kind=adapter, steps=10)
    assert model.adapter("target").options() == adapter.options()
    assert model.domain("target").tensors().keys() - {"8.logit_temperature"} == model.domain("asked").tensors().keys()
    assert score(model, hazy(x), y) > 0.85


def test_self_ensembling_keeps_an_unshifted_site(pen):
    model, x, y = pen
    acclimate.adapt(model, x[500:], method="self-ensembling", source=(x[:500], y[:500]), steps=100, average=0.9)
    assert score(model, x, y) > score(model, x, y, "source") - 0.1


def test_shots_clusters_correct_a_stray_prediction():
    features = torch.tensor([[9.0, 0], [9, 1], [8, 0], [0, 9], [1, 9]])
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.1, 0.9], [0.1, 0.9]])
    assert cluster(features, probabilities).tolist() == [0, 0, 0, 1, 1]


def test_labels_spread_to_neighbours_by_hand():
    near = nearest(torch.tensor([[9.0, 0], [9, 1], [9, 2], [0, 9], [1, 9], [2, 9]]), 2)
    assert near.sort().values.tolist() == [[1, 2], [0, 2], [0, 1], [4, 5], [3, 5], [3, 4]]
    first = torch.tensor([0.25, 0.9, 0.9, 0.1, 0.1, 0.1])
    probabilities = torch.stack([first, 1 - first], dim=1)
    assert propagate(probabilities, near, rounds=1)[0, 0] == pytest.approx((0.95 * 0.9 + 0.05 * 0.25) * 0.25**0.25)
    assert propagate(probabilities, near).argmax(1).tolist() == [0, 0, 0, 1, 1, 1]


def test_neighbours_improve_labels_unless_they_disagree_with_the_network(model, handwriting):
    images = load_inputs(model, handwriting.train, labelled=True, seed=0)
    arguments = images.without_labels(), "norm5", Runtime.choose()
    assert relabel(model, "source", *arguments) is None
    acclimate.adapt(model, images, "pen", method="supervised", steps=100)
    labels = relabel(model, "pen", *arguments).labels
    assert (labels == images.labels).float().mean() > acclimate.evaluate(model, images, "pen").accuracy


def test_auto_trains_where_that_pays_and_shows_why(cli, pen):
    """Statistics remove the haze, and only training learns that the digits lie a pixel to the right."""
    model, x, y = pen
    site = hazy(x.roll(1, -1))
    model.classes = ("<b>0</b>", *model.classes[1:])
    model.save("base.safetensors")
    np.savez("pen.npz", images=site)
    line = "adapt base.safetensors pen.npz --net helpers.digits:ten_outputs --out pen.safetensors --report pen.html"
    result = cli(f"{line} --json").json
    assert (result["method"], "consistency" in result["chosen"]) == ("auto", True)
    model.load_adapter("pen.safetensors")
    acclimate.adapt(model, site, "statistics", method="adabn")
    assert score(model, site, y, "pen") > score(model, site, y, "statistics") + 0.05
    assert (result["verdict"], result["expected_gain"]) == ("unsure", None)
    assert [command.split()[1] for command in result["next"]] == ["label", "compare"]
    page = Path("pen.html").read_text(encoding="utf-8")
    assert all(
        text in page for text in ("consistency (chosen)", "Layers that shifted most", "&lt;b&gt;0", "data:image/png")
    )
    assert "<b>0" not in page


def test_auto_does_no_harm_where_infomax_does(model, printed):
    x, y = (part[(printed[1] == 3) | (printed[1] == 7)] for part in printed)
    results = {m: acclimate.adapt(model, x, f"by {m}", method=m, steps=40) for m in ("auto", "infomax")}
    base, careful, careless = (acclimate.evaluate(model, (x, y), domain).accuracy for domain in model.domains)
    assert careless < base - 0.1 < base - 0.01 < careful
    assert results["infomax"].verdict != "helped"


def test_a_small_site_is_repaired(pen):
    model, x, y = pen
    acclimate.adapt(model, hazy(x[:32]))
    assert score(model, hazy(x), y) > 0.85


@pytest.mark.parametrize("norm", [nn.GroupNorm(1, 8), nn.LayerNorm(8)])
def test_auto_without_batch_norm(pen, norm):
    """The site adds a pattern that favours the first class, which a profile shows at the layer's output."""
    _, x, y = pen
    flat, labels = x.flatten(1), y % 3
    net = nn.Sequential(nn.Linear(64, 8), norm, nn.Linear(8, 3))
    model = acclimate.train((flat[:500], labels[:500]), Adaptable(net, example=flat), steps=200, backbone_rate=2e-2)
    cast = torch.linalg.pinv(model.net[0].weight.detach()) @ model.net[2].weight.detach()[0]
    site = flat[500:] + 1.5 * cast * model.net[0](flat).std().item() / model.net[2].weight[0].std().item() / 2
    result = acclimate.adapt(model, site)
    assert result.candidates.keys() >= {"statistics of the first layer", "TENT", "InfoMax"}
    assert score(model, site, labels[500:]) > score(model, site, labels[500:], "source") + 0.03


def test_a_few_labels_give_a_cross_validated_figure_and_beat_none(model, handwriting):
    x, y = (part[:300] for part in handwriting.train)
    few = np.where(np.arange(300) < 50, y, -1)
    result = acclimate.adapt(model, (x, few), "some")
    assert (result.method, result.cross_validated, result.evidence.labels) == ("auto", True, 50)
    truth = score(model, *handwriting.test, "some")
    assert result.interval[0] < result.after.accuracy < result.interval[1]
    assert result.after.accuracy < truth + 0.15
    acclimate.adapt(model, (x, few), "none", unlabelled=True)
    assert truth > score(model, *handwriting.test, "none")


def test_labels_that_are_ruled_out_change_nothing(pen):
    model, x, y = pen
    for name, data in (("a", (hazy(x), torch.where(torch.arange(len(y)) < 50, y, -1))), ("b", hazy(x))):
        result = acclimate.adapt(model, data, name, unlabelled=True, steps=5)
        assert (result.evidence.labels, any("consistency" in name for name in result.candidates)) == (0, True)
    assert identical(model.domain("a").tensors(), model.domain("b").tensors())


def test_a_new_head_is_chosen_saved_and_served(pen, tmp_path):
    """The site counts its sevens as ones, which no statistics can follow."""
    model, x, y = pen
    x, y = (part[torch.isin(y, torch.tensor([0, 1, 7]))] for part in (x, y))
    y = y.clamp(max=1)
    result = acclimate.adapt(model, (x, torch.where(torch.arange(len(y)) < 40, y, -1)), effort="quick")
    assert result.chosen.endswith("a new head")
    model.save_adapter("target", tmp_path / "again")
    model.load_adapter(tmp_path / "again")
    assert score(model, x, y, "again") > 0.9 > score(model, x, y, "source") + 0.2
    torch.testing.assert_close(model.predict(x[:2], ["again", "source"])[0], model.fold("target")(x[:1]).softmax(1)[0])


def test_memorised_labels_are_never_shown_as_a_result(pen):
    model, x, _ = pen
    random = torch.randint(10, (24,))
    result = acclimate.adapt(model, (x[:24], random), method="supervised", kind="residual", steps=200, factor_rate=0.05)
    assert result.after.accuracy + 0.2 < score(model, x[:24], random)
    result = acclimate.adapt(model.bare(), (x[:24], random), backbone="joint", steps=2)
    assert result.after.accuracy is None


def test_convex_weights_by_hand():
    assert convex_weights(np.array([[0.0], [4.0]]), np.array([1.0])) == pytest.approx([0.75, 0.25], abs=0.01)
    assert convex_weights(np.array([[0.0], [4.0]]), np.array([9.0])) == pytest.approx([0, 1])


def test_infer_mixes_the_neighbouring_noise_levels(cli, model, printed):
    model.save("base.safetensors")
    for level in (0.1, 0.3):
        noisy = Data(printed, noise=f"gaussian:{level}")
        acclimate.adapt(model, noisy, str(level), method="supervised", steps=60, batch_size=32)
        model.save_adapter(str(level), f"{level}.safetensors")
    np.savez("new.npz", images=printed[0][:64])
    line = "adapt base.safetensors new.npz --noise gaussian:0.2 --method infer --out new.safetensors --json"
    assert "--from" in cli(line, code=2).err
    weights = cli(line, "--from", "0.1.safetensors", "--from", "0.3.safetensors").json["weights"]
    assert min(weights["0.1"], weights["0.3"]) > 0.2
    model.load_adapter("new.safetensors")
    test = Data(printed, noise="gaussian:0.2", limit=1000)
    assert acclimate.evaluate(model, test, "new").accuracy > acclimate.evaluate(model, test).accuracy + 0.05


@pytest.mark.parametrize(("pretrained", "count"), [(False, 10), (True, 30), (True, 70)])
def test_labels_of_a_few_classes_do_not_undo_a_good_repair(pen, monkeypatch, pretrained, count):
    monkeypatch.setattr(Adaptable, "pretrained", pretrained)
    model, x, y = pen
    x, y = hazy(x[:400]), y[:400]
    few = (y < 3) & ((y < 3).cumsum(0) <= count)  # they miss seven classes
    acclimate.adapt(model, x, "none", kind=acclimate.Norm(head=True))
    result = acclimate.adapt(model, (x, torch.where(few, y, -1)), "ten", kind=acclimate.Norm(head=True))
    assert result.chosen.endswith("labels")
    assert score(model, x, y, "ten") > score(model, x, y, "none") - 0.02
