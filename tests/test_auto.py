"""The parts of auto: its evidence, its pseudo-labels, its new head, and its confidences."""

import math
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import FIXTURES, small_net
from helpers.digits import hazy, score
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, Norm, Transfer
from acclimate.backbones.outputs import Outputs
from acclimate.evaluation.observation import Observation
from acclimate.methods.auto import evidence, pseudo_labels, tuning
from acclimate.methods.auto.candidate import Candidate, Step
from acclimate.methods.auto.confidence import temperature_for
from acclimate.methods.auto.head import Head, refitted
from acclimate.methods.auto.search import Search
from acclimate.objectives.entropy import imbalance
from acclimate.shift.alignment import as_stored
from acclimate.tasks import Classification, Inputs
from acclimate.tasks.records import Decisions


def few(labels, count):
    return torch.where(torch.arange(len(labels)) < count, labels, -1)


def confidence(model, x, domain="target"):
    return model.predict(x, domain).amax(1).mean().item()


def test_kappa_by_hand():
    """Three of four agree, and chance is ½·¼ + ½·¾."""
    assert evidence.kappa(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 1, 1])) == pytest.approx(0.25 / 0.52)
    assert evidence.kappa(torch.zeros(4).long(), torch.zeros(4).long()) == 0


def test_a_photos_copy_for_steadiness_keeps_its_pixels():
    torch.manual_seed(0)
    ramp = torch.arange(96.0).expand(8, 1, 96, 96)
    copies = Inputs.of((1, 96, 96)).displace(ramp)
    assert torch.isin(copies, ramp).all()
    assert (copies[..., 12:84].diff() == -1).all()
    assert len(copies[:, 0, 0, 48].unique()) > 1


@pytest.mark.parametrize("statistics", ["stored", "batch"])
def test_tuning_shows_half_of_the_photos_with_their_own_noise(statistics):
    torch.manual_seed(0)
    noise = torch.randint(2, (8, 1, 96, 96)).float()
    model = SimpleNamespace(inputs=Inputs.of((1, 96, 96)), pretrained=True)
    shown = tuning._augment(SimpleNamespace(model=model, classifies=True), statistics)(noise)
    assert torch.isin(shown, noise).flatten(1).all(1).tolist() == [False, True] * 4


@pytest.mark.parametrize(
    ("mix", "step", "rise", "steadiness", "wins"),
    [
        ("unknown", Step.MATCHING, 0.05, 0.8, True),
        ("unknown", Step.MATCHING, 0.01, 0.9, False),
        ("unknown", Step.MATCHING, 0.01, 0.95, True),  # it has removed false boxes
        ("unknown", Step.MATCHING, -0.02, 0.95, False),  # it has lost hard objects
        ("source", Step.MATCHING, -0.02, 0.85, True),
        ("source", Step.MATCHING, -0.1, 0.85, False),
        ("source", Step.FIRST_LAYER, -0.02, 0.85, False),
    ],
)
def test_a_detectors_repair_needs_less_evidence_under_the_sources_mix(mix, step, rise, steadiness, wins):
    base, repair = (SimpleNamespace(step=step, seen=SimpleNamespace(steadiness=own)) for own in (0.9, steadiness))
    search = SimpleNamespace(base=base, site=SimpleNamespace(mix=mix))
    assert evidence._has_steadier_boxes(search, repair, base, rise) == wins


def answering(classes, features=None, step=Step.MATCHING, late_shift=None):
    """A candidate that gives these classes. Its neighbours are by `features`, which by default say nothing."""
    classes = torch.tensor(classes)
    features = (
        torch.randn(len(classes), 8, generator=torch.Generator().manual_seed(0)) if features is None else features
    )
    outputs = Outputs(5 * torch.eye(4)[classes], features)
    return Candidate(step, None, None, Observation(Classification(), outputs), late_shift=late_shift)


MOSTLY_ONE, RENAMED, CLEANER = [0] * 28 + [1, 2] * 6, [3] * 28 + [1, 2] * 6, [0] * 24 + [1, 2] * 8
UNSTEADY, STEADY, SPLIT = (0.6, 0.7, 0.3, 0.4), (0.9, 0.9, 0.7, 0.8), (0.5, 0.7, 0.4, 0.6)
CLEAR = 0.95, 0.95, 0.9, 0.9


@pytest.mark.parametrize(
    ("classes", "before", "after", "distance", "repairs"),
    [
        (CLEANER, UNSTEADY, STEADY, None, True),
        (CLEANER, UNSTEADY, STEADY, 0.9, True),
        (CLEANER, UNSTEADY, STEADY, 1.1, False),  # it moves away from the source
        (CLEANER, UNSTEADY, (0.9, 0.9, 0.31, 0.8), 0.9, False),  # only the warps speak for it
        (RENAMED, UNSTEADY, STEADY, None, False),
        (RENAMED, UNSTEADY, STEADY, 0.9, False),
        (RENAMED, UNSTEADY, CLEAR, 1.1, True),  # its classes are very clear
        (RENAMED, UNSTEADY, SPLIT, 0.5, True),  # the base had collapsed
        (RENAMED, (0.85, 0.85, 0.3, 0.4), SPLIT, 0.5, False),  # the base may be right about one class
    ],
)
def test_a_pretrained_networks_common_class_is_overturned_only_near_the_source(
    monkeypatch, classes, before, after, distance, repairs
):
    assert is_repair(monkeypatch, answering(classes), before, after, distance) == repairs


@pytest.mark.parametrize(
    ("step", "classes", "after", "repairs"),
    [
        (Step.TENT, CLEANER, CLEAR, True),
        (Step.TENT, [0] * 28 + [1] * 12, CLEAR, False),
        (Step.INFOMAX, [0] * 28 + [1] * 11 + [2], CLEAR, False),
        (Step.INFOMAX, [0] * 26 + [1, 2] * 7, CLEAR, True),
        (Step.INFOMAX, CLEANER, CLEAR, False),  # it splits the majority class
        (Step.FIRST_LAYER, [0] * 28 + [1] * 12, CLEAR, True),  # no training has made its classes clear
        (Step.FIRST_LAYER, [0] * 28 + [1] * 9 + [2] * 3, STEADY, False),
    ],
)
def test_merging_or_splitting_classes_is_no_repair(monkeypatch, step, classes, after, repairs):
    assert is_repair(monkeypatch, answering(classes, step=step), UNSTEADY, after, None) == repairs


@pytest.mark.parametrize(
    ("step", "late_shift", "before", "repairs"),
    [
        (Step.EARLY_LAYERS, 0.3, UNSTEADY, True),
        (Step.EARLY_LAYERS, 0.5, UNSTEADY, False),
        (Step.ALL_LAYERS, 0.1, UNSTEADY, False),  # it has moved the late layers itself
        (Step.EARLY_LAYERS, 0.3, (0.85, 0.85, 0.3, 0.4), False),  # the base may be right about one class
        (Step.EARLY_LAYERS, 0.3, (0.6, 0.7, 0.37, 0.4), False),  # kappa hardly rises
    ],
)
def test_without_a_profile_the_late_layers_show_a_repair(monkeypatch, step, late_shift, before, repairs):
    assert is_repair(monkeypatch, answering(RENAMED, None, step, late_shift), before, SPLIT, None) == repairs


def is_repair(monkeypatch, challenger, before, after, distance):
    base = answering(MOSTLY_ONE, late_shift=1.0)
    monkeypatch.setattr(evidence, "consistency", lambda _, own: evidence.Consistency(*before if own is base else after))
    profile = SimpleNamespace(distance=lambda features: 1 if features is base.seen.outputs.features else distance)
    search = SimpleNamespace(base=base, profile=distance and profile)
    return evidence._repairs_pretrained(search, challenger, base)


@pytest.mark.parametrize(
    ("classes", "errors", "after", "proven"),
    [
        (RENAMED, 0.2, SPLIT, True),
        (RENAMED, 0.4, SPLIT, False),
        (RENAMED, 0.4, STEADY, True),
        (RENAMED, 0.58, STEADY, False),  # the camera costs the base next to nothing
        ([3] * 40, 0.0, STEADY, False),  # it has collapsed
    ],
)
def test_labels_on_the_simulated_source_can_prove_a_rehearsal(monkeypatch, classes, errors, after, proven):
    base = answering(MOSTLY_ONE, step=Step.UNCHANGED)
    rehearsal = replace(answering(classes, step=Step.REHEARSAL), simulated="images")
    scores = {base: UNSTEADY, rehearsal: after}
    monkeypatch.setattr(evidence, "consistency", lambda _, own: evidence.Consistency(*scores[own]))
    search = SimpleNamespace(base=base, candidates=[base, rehearsal], classifies=True, lost_classes=lambda _: [])
    search.error_rate = lambda own, _: 0.6 if own is base else errors
    assert (evidence.proven_rehearsal(search) is rehearsal) == proven


def test_clear_clusters_of_the_base_may_be_renamed_but_not_cut():
    classes = [0] * 20 + [1] * 20
    features = torch.eye(4)[classes] + 0.01 * torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    halved = answering([0, 2] * 10 + [1] * 20)
    assert evidence._cuts_clusters(answering(classes, features), halved)
    assert not evidence._cuts_clusters(answering(classes, features), answering([2] * 20 + [1] * 20))
    assert not evidence._cuts_clusters(answering(classes), halved)


def test_clarity_by_hand():
    groups = torch.arange(12) // 6
    decisions = Decisions(40 * torch.eye(2)[groups], 10 * torch.eye(2)[groups], 1)
    assert evidence.clarity(decisions) == pytest.approx(12 / 14 - 0 + 0.3, abs=1e-4)


def test_the_imbalance_by_hand():
    logits = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).log()
    wanted = 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)
    assert imbalance(logits, torch.tensor([0.8, 0.2])).item() == pytest.approx(wanted)


def test_rebalancing_by_hand():
    """The classes' means are 0.7 and 0.3, so the odds 9 and 1 become 27/7 and 3/7."""
    found = pseudo_labels.rebalanced(torch.tensor([[0.9, 0.1], [0.5, 0.5]]), torch.tensor([0.5, 0.5]))
    assert found[:, 0].tolist() == pytest.approx([27 / 34, 0.3])


def test_the_estimated_mix_by_hand():
    """The one labelled image was given the second class, so half of that class goes to the first. The third stays."""
    found = pseudo_labels.estimated_mix(torch.eye(3)[[1, 1, 0, 2]], torch.tensor([0]), torch.tensor([0]))
    assert found.tolist() == [0.5, 0.25, 0.25]


def test_the_correction_by_hand():
    """The kernel is 1.3 within a side and −0.7 across, so the one label's error of 0.5 spreads by 1.3 / 1.6."""
    features = torch.tensor([[1.0], [1], [-1], [-1]])
    found = pseudo_labels.corrected(torch.full((4, 2), 0.5), features, torch.tensor([0]), torch.tensor([0]))
    assert found[:, 0].tolist() == pytest.approx([0.5, 0.5 + 0.65 / 1.6, *[0.5 - 0.35 / 1.6] * 2])


def test_a_labelled_image_is_corrected_without_its_own_label():
    probabilities, features, labels = torch.randn(30, 3).softmax(1), torch.randn(30, 5), torch.arange(10) % 3
    rows = torch.arange(10)
    with_it, without = (pseudo_labels.corrected(probabilities, features, rows[cut:], labels[cut:]) for cut in (0, 1))
    torch.testing.assert_close(with_it[0], without[0], atol=1e-4, rtol=0)


def test_each_class_keeps_its_most_confident_pseudo_labels():
    first = torch.tensor([0.99, 0.9, 0.95, 0.8, 0.4, 0.45])
    kept = pseudo_labels.most_confident(torch.stack([first, 1 - first], 1), 0.5)
    assert kept.tolist() == [True, False, True, False, True, False]


def test_the_temperature_by_hand():
    logits = torch.tensor([[math.log(81), 0]])
    assert temperature_for(Classification(), logits, 0.9) == pytest.approx(2, abs=0.01)
    assert temperature_for(Classification(), logits, 0.999) == 1


def test_a_new_head_learns_its_labels_and_leaves_other_classes_alone():
    groups = torch.arange(60) % 3
    features = 4 * torch.eye(3)[groups] + 0.1 * torch.randn(60, 3)
    old = Head(torch.eye(3)[[1, 0, 2]], torch.zeros(3))  # it swaps the first two
    known = torch.tensor([0, 1, 2, 3, 4, 5])
    assert refitted(old, Classification().loss, features[known], groups[known])(features).argmax(1).equal(groups)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + 0.2 * self.linear(self.norm(x))


def blocks(classes=4):
    return nn.Sequential(Block(), Block(), Block(), nn.LayerNorm(16), nn.Linear(16, classes))


@pytest.fixture
def drawings(monkeypatch):
    """A network that keeps each class together at a site where an offset makes its head merge two of them."""
    monkeypatch.setattr(Adaptable, "pretrained", True)
    labels = torch.arange(400) % 4
    x = 3 * torch.eye(16)[labels] + 0.5 * torch.randn(400, 16)
    model = acclimate.train((x[:200], labels[:200]), Adaptable(blocks(), example=x), head_only=True, precision="fp32")
    return model, x[200:] + 2.7 * torch.eye(16)[0], labels[200:]


def test_quick_repairs_a_head_in_three_passes(drawings, tmp_path):
    model, x, y = drawings
    seen = []
    model.net[0].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    result = acclimate.adapt(model, x, effort="quick", mix="source", precision="fp32")
    assert sum(seen) <= 3 * len(x)
    assert score(model, x, y) > score(model, x, y, "source") + 0.1
    assert (result.verdict, result.expected_gain) == ("unsure", None)
    model.save_adapter("target", tmp_path / "again")
    model.load_adapter(tmp_path / "again")
    torch.testing.assert_close(model.predict(x[:2], ["again", "source"])[0], model.fold("target")(x[:1]).softmax(1)[0])


def test_norms_repair_it_where_the_head_is_not_the_adapters(drawings):
    model, x, y = drawings
    acclimate.adapt(model, x, kind=Norm(statistics=False), precision="fp32")
    assert "4.weight" not in model.domain("target").tensors()
    assert score(model, x, y) > score(model, x, y, "source") + 0.1
    assert confidence(model, x) < confidence(model, x, "source") + 0.01


def test_an_adapter_may_own_the_bias_alone(drawings, tmp_path):
    model, _, _ = drawings
    model.add("bias", Norm(head="bias"))
    model.save_adapter("bias", tmp_path / "again")
    model.load_adapter(tmp_path / "again")
    assert [name for name in model.domain("again").tensors() if name.startswith("4.")] == ["4.bias"]


def test_a_frozen_layers_statistics_are_never_taken_for_the_sources(pen):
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


def test_an_unknown_mix_is_refused(pen):
    with pytest.raises(InputError, match="Unknown mix 'even'"):
        acclimate.adapt(pen[0], pen[1], mix="even")


def test_a_site_of_one_class_is_not_split(pen):
    model, x, y = pen
    x, y = 0.8 * x[y == 4] + 0.05, y[y == 4]
    result = acclimate.adapt(model, x, steps=30)
    assert len(result.candidates) > 3
    assert score(model, x, y) > score(model, x, y, "source") - 0.05


def test_a_collapsed_network_is_repaired_without_a_profile(pen):
    model, x, y = pen
    model, site = model.bare(), 0.15 * x[:300] + 0.7
    result = acclimate.adapt(model, site, steps=20)
    assert result.before.commonest > 0.9
    assert score(model, site, y[:300]) > 0.85


def test_a_candidate_that_collapses_is_never_chosen(drawings):
    model, x, y = drawings
    result = acclimate.adapt(model, x, mix="source", adapter_rate=3.0, steps=30, precision="fp32")
    assert result.candidates["TENT"] == "hurt"
    assert "TENT" not in result.chosen
    assert score(model, x, y) >= score(model, x, y, "source")


def test_without_labels_confidence_does_not_rise_and_a_plain_network_agrees(pen, tmp_path):
    model, x, y = pen
    site = hazy(x[:200])
    result = acclimate.adapt(model, site, steps=20)
    assert score(model, site, y[:200]) > score(model, site, y[:200], "source") + 0.3
    assert confidence(model, site) == pytest.approx(confidence(model, site, "source"), abs=0.01)
    assert result.after.confidence == pytest.approx(confidence(model, site), abs=1e-3)
    model.save_adapter("target", tmp_path / "adapter")
    plain = model.fold("source")
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "adapter"), strict=False)
    torch.testing.assert_close(plain(site).softmax(1), model.predict(site, "target"))


@pytest.mark.parametrize("kind", [Norm(), Transfer(rank=2)])
def test_memorised_labels_do_not_make_it_confident(pen, kind):
    model, x, y = pen
    noisy = (x + 0.6 * torch.randn_like(x)).clamp(0, 1)
    result = acclimate.adapt(model, (noisy[:260], few(y[:260], 60)), kind=kind, steps=60)
    assert abs(confidence(model, noisy[260:]) - score(model, noisy[260:], y[260:])) < 0.15
    assert result.expected_gain == result.evidence.interval
    assert (result.verdict == "helped") == (result.expected_gain[0] > 0)


@pytest.mark.parametrize("kind", [Norm(), Norm(head=True), Transfer(rank=2)])
def test_a_temperature_is_saved_folded_and_mixed(kind, tmp_path):
    x = torch.rand(4, 3, 8, 8)
    model = Adaptable(small_net().eval(), example=x)
    model.add("soft", kind)
    for _ in range(2):
        model.adapter("soft").scale_temperature("9", torch.tensor(2.0))
    model.save_adapter("soft", tmp_path / "again")
    model.load_adapter(tmp_path / "again")
    plain, soft = (model.net(x).detach().div(temperature).softmax(1) for temperature in (1, 4))
    torch.testing.assert_close(model.predict(x, "again"), soft)
    torch.testing.assert_close(model.fold("again")(x).softmax(1), soft)
    torch.testing.assert_close(model.predict(x, ["again"] * 2 + ["source"] * 2), torch.cat([soft[:2], plain[2:]]))


def test_format_4_keeps_its_temperature():
    model = acclimate.load(FIXTURES / "v4" / "model.safetensors", small_net())
    model.load_adapter(FIXTURES / "v4" / "soft.safetensors")
    images = torch.linspace(0, 40, 2 * 3 * 8 * 8).sin().abs().view(2, 3, 8, 8)
    assert acclimate.inspect(FIXTURES / "v4" / "soft.safetensors")["version"] == 4
    torch.testing.assert_close(model.predict(images, "soft"), model.net.eval()(images).div(2.5).softmax(1))


def test_no_fold_trains_on_the_images_that_score_it(pen, monkeypatch):
    model, x, y = pen
    taught, tune = [], tuning.tune

    def recording(plan, *others):
        taught.append(plan.images)
        return tune(plan, *others)

    monkeypatch.setattr(tuning, "tune", recording)
    acclimate.adapt(model, (hazy(x[:100]), few(y[:100], 20)), steps=4)
    first, second = ({row for row in images.rows.tolist() if row < 20} for images in taught[:2])
    assert (first | second, first & second) == (set(range(20)), set())
    for images in taught:
        labelled = images.rows < 20
        assert images.labels[labelled].equal(y[images.rows[labelled]])
        assert 0.4 < labelled.float().mean() < 0.7


def test_a_pretrained_network_first_learns_the_labels_alone(pen, monkeypatch):
    monkeypatch.setattr(Adaptable, "pretrained", True)
    model, x, y = pen
    runs, fit = [], Search.fit

    def recording(search, start, objective, settings, images, *others):
        runs.append((len(images), settings["statistics"]))
        return fit(search, start, objective, settings, images, *others)

    monkeypatch.setattr(Search, "fit", recording)
    acclimate.adapt(model, (hazy(x[:150]), few(y[:150], 20)), steps=20)
    assert runs[-2] == (20, "batch")
    assert runs[-1][0] > 100
    assert runs[-1][1] == "stored"
    assert score(model, hazy(x[150:]), y[150:]) > 0.85


def test_a_heads_weights_have_their_own_learning_rate(pen):
    """Adam's first step is its learning rate."""
    model, x, y = pen
    settings = {"steps": 1, "schedule": "constant", "adapter_rate": 0.1, "factor_rate": 0.001}
    acclimate.adapt(model, (hazy(x[:64]), y[:64]), method="supervised", kind=Norm(head=True), **settings)
    base = model.net.state_dict()
    moved = {name: (own - base[name]).abs().max().item() for name, own in model.domain("target").tensors().items()}
    assert moved[f"{model.backbone.head}.weight"] == pytest.approx(0.001, rel=0.01)
    assert moved[f"{model.backbone.head}.bias"] == pytest.approx(0.1, rel=0.01)


def test_tuning_is_dropped_where_cross_validation_objects(pen):
    model, x, y = pen
    result = acclimate.adapt(model, (hazy(x[:150]), y[:150]), steps=8, adapter_rate=30.0)
    assert "tuning" not in result.chosen
    assert score(model, hazy(x), y) > 0.85


@pytest.mark.parametrize("count", [5, 199, 200])
def test_any_number_of_labels_takes_one_path(pen, count):
    model, x, y = pen
    result = acclimate.adapt(model, (hazy(x[:200]), few(y[:200], count)), steps=12)
    assert (result.method, result.cross_validated, result.evidence.labels) == ("auto", True, count)
    assert score(model, hazy(x[200:]), y[200:]) > 0.85
    assert result.verdict == "helped" or count == 5


def test_when_nothing_changes_the_next_commands_run_and_the_report_shows_the_class(cli, pen, tmp_path):
    model, x, y = pen
    model.save("base")
    np.savez("my site.npz", images=0.8 * x[y == 4] + 0.05)
    line = "adapt base --net helpers.digits:ten_outputs --effort quick --limit 60 --out a --report a.html"
    *_, heading, label, adapt = cli(line, "my site.npz").out.splitlines()
    assert heading == "To adapt with a few labels:"
    assert "Same-class images" in (tmp_path / "a.html").read_text(encoding="utf-8")
    cli("", *shlex.split(label.replace("label.html", "labels.csv"))[1:])
    head, *rows = (tmp_path / "labels.csv").read_text(encoding="utf-8").splitlines()
    (tmp_path / "labels.csv").write_text("\n".join([head, *(row.replace(",,", ",4,", 1) for row in rows)]))
    assert (
        "on 40 labelled images that were not trained on" in cli("", *shlex.split(adapt)[1:], "--steps", "4", code=3).out
    )


def test_a_few_labels_do_not_spoil_the_head_of_a_small_network(model, handwriting):
    x, y = handwriting.test
    before = score(model, x, y, "source")
    for seed in range(3):
        few = np.where(np.random.default_rng(seed).permutation(len(y)) < 5, y, -1)
        acclimate.adapt(model, (x, few), effort="quick", replace=True)
        assert score(model, x, y) > before - 0.05
