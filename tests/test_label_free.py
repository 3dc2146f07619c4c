"""auto, the verdict, infer and adapting online."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import identical, state
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError, Online
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evidence.verdict import paired_gain
from acclimate.methods.auto.clusters import regroup
from acclimate.methods.auto.neighbours import nearest, propagate, relabel
from acclimate.methods.infer import convex_weights
from acclimate.objectives.filtered import blur, median
from acclimate.objectives.shot import cluster


def test_the_interval_of_a_gain_by_hand():
    before, after = torch.arange(18) < 10, torch.arange(18) >= 2  # 8 won, 2 lost
    width = 1.96 * math.sqrt(11 - 36 / 20) / 20
    assert paired_gain(before, after) == (pytest.approx(1 / 3), pytest.approx((0.3 - width, 0.3 + width)))


def test_shots_clusters_correct_a_stray_prediction():
    features = torch.tensor([[9.0, 0], [9, 1], [8, 0], [0, 9], [1, 9]])
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.1, 0.9], [0.1, 0.9]])
    assert cluster(features, probabilities).tolist() == [0, 0, 0, 1, 1]


def test_filters_by_hand():
    spike = torch.zeros(1, 1, 5, 5)
    spike[0, 0, 2, 2] = 16
    assert blur(spike)[0, 0, 1:4, 1:4].tolist() == [[1, 2, 1], [2, 4, 2], [1, 2, 1]]
    assert not median(spike).any()
    images = torch.rand(2, 3, 6, 7)
    windows = images.unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)
    assert torch.equal(median(images)[..., 1:-1, 1:-1], windows.median(-1).values)


def test_labels_spread_to_neighbours_by_hand():
    near = nearest(torch.tensor([[9.0, 0], [9, 1], [9, 2], [0, 9], [1, 9], [2, 9]]), 2)
    assert near.sort().values.tolist() == [[1, 2], [0, 2], [0, 1], [4, 5], [3, 5], [3, 4]]
    first = torch.tensor([0.25, 0.9, 0.9, 0.1, 0.1, 0.1])
    probabilities = torch.stack([first, 1 - first], dim=1)
    assert propagate(probabilities, near, rounds=1)[0, 0] == pytest.approx((0.95 * 0.9 + 0.05 * 0.25) * 0.25**0.25)
    assert propagate(probabilities, near).argmax(1).tolist() == [0, 0, 0, 1, 1, 1]


def test_a_group_overrules_its_strays_under_an_uneven_mix():
    groups = torch.tensor([0] * 30 + [1] * 8)
    features = 5 * torch.eye(16)[groups] + 0.3 * torch.randn(38, 16)
    predicted = groups.clone()
    predicted[[0, 1, 2, 3, 30]] = torch.tensor([2, 2, 1, 1, 0])  # class 2 is absent
    assert regroup(features, (2 * torch.eye(3)[predicted]).softmax(1)).tolist() == groups.tolist()


def test_auto_learns_from_a_filter_on_a_noisy_site_with_two_classes(model, printed):
    site = Data(tuple(part[(printed[1] == 3) | (printed[1] == 7)] for part in printed), noise="salt-pepper:0.2")
    result = acclimate.adapt(model, site, unlabelled=True, steps=80)
    assert result.candidates["median filter"] == result.verdict == "helped"
    before, after = (acclimate.evaluate(model, site, domain).accuracy for domain in model.domains)
    assert after > before + 0.1


def test_neighbours_improve_labels_unless_they_disagree_with_the_network(model, handwriting):
    images = load_inputs(model, handwriting.train, labelled=True, seed=0)
    arguments = images.without_labels(), "norm5", Runtime.choose()
    assert relabel(model, "source", *arguments) is None
    acclimate.adapt(model, images, "pen", steps=100)
    labels = relabel(model, "pen", *arguments).labels
    assert (labels == images.labels).float().mean() > acclimate.evaluate(model, images, "pen").accuracy


def test_auto_helps_says_so_and_shows_why(cli, model, handwriting):
    model.classes = ("<b>0</b>", *model.classes[1:])
    model.save("base.safetensors")
    np.savez("pen.npz", images=handwriting.train[0])
    result = cli("adapt base.safetensors pen.npz --out pen.safetensors --steps 120 --report pen.html --json").json
    assert (result["method"], result["verdict"], result["held_out"]) == ("auto", "helped", True)
    model.load_adapter("pen.safetensors")
    before, after = (acclimate.evaluate(model, handwriting.test, domain).accuracy for domain in model.domains)
    assert after > before + 0.05
    page = Path("pen.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Verdict: helped", "norm1", "&lt;b&gt;0", "data:image/png"))
    assert "<b>0" not in page


def test_auto_does_no_harm_where_infomax_does(model, printed):
    x, y = (part[(printed[1] == 3) | (printed[1] == 7)] for part in printed)
    results = {m: acclimate.adapt(model, x, f"by {m}", method=m, steps=40) for m in ("auto", "infomax")}
    base, careful, careless = (acclimate.evaluate(model, (x, y), domain).accuracy for domain in model.domains)
    assert careless < base - 0.1 < base - 0.01 < careful
    assert results["infomax"].verdict != "helped"


def test_too_few_images_give_an_adapter_that_changes_nothing(model, handwriting):
    result = acclimate.adapt(model, handwriting.train[0][:40], "few")
    assert (result.chosen, result.verdict) == ("unchanged", "no-change")
    assert "too few images" in result.warnings[0]
    assert identical(state(model.fold("few")), state(model.net))


def test_a_few_labels_give_an_interval_unless_they_are_ruled_out(model, handwriting):
    x, y = (part[:400] for part in handwriting.train)
    few = np.where(np.arange(400) < 120, y, -1)
    result = acclimate.adapt(model, (x, few), "some", steps=30)
    assert (result.method, result.evidence.labels) == ("auto", 60)
    assert result.evidence.interval[0] <= result.evidence.gain <= result.evidence.interval[1]
    assert any(name.endswith("then labels") for name in result.candidates)
    for name, data in (("a", (x, few)), ("b", x)):
        assert acclimate.adapt(model, data, name, unlabelled=True, steps=3).evidence.labels == 0
    assert identical(model.domain("a").tensors(), model.domain("b").tensors())


def test_auto_without_batch_norm():
    net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    result = acclimate.adapt(Adaptable(net, example=torch.zeros(1, 4)), torch.randn(200, 4), steps=3)
    assert list(result.candidates)[:2] == ["unchanged", "early layers"]


def test_convex_weights_by_hand():
    assert convex_weights(np.array([[0.0], [4.0]]), np.array([1.0])) == pytest.approx([0.75, 0.25], abs=0.01)
    assert convex_weights(np.array([[0.0], [4.0]]), np.array([9.0])) == pytest.approx([0, 1])


def test_infer_mixes_the_neighbouring_noise_levels(cli, model, printed):
    model.save("base.safetensors")
    for level in (0.1, 0.3):
        acclimate.adapt(model, Data(printed, noise=f"gaussian:{level}"), str(level), steps=60, batch_size=32)
        model.save_adapter(str(level), f"{level}.safetensors")
    np.savez("new.npz", images=printed[0][:64])
    line = "adapt base.safetensors new.npz --noise gaussian:0.2 --method infer --out new.safetensors --json"
    assert "--from" in cli(line, code=2).err
    weights = cli(line, "--from", "0.1.safetensors", "--from", "0.3.safetensors").json["weights"]
    assert min(weights["0.1"], weights["0.3"]) > 0.2
    model.load_adapter("new.safetensors")
    test = Data(printed, noise="gaussian:0.2", limit=1000)
    assert acclimate.evaluate(model, test, "new").accuracy > acclimate.evaluate(model, test).accuracy + 0.05


def accuracy(predictions, labels):
    return np.mean(np.array(predictions.labels, dtype=int) == np.asarray(labels))


@pytest.mark.parametrize("method", ["tent", "eata", "sar"])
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
