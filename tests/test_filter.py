"""The kind `filter`: its equation, its contract, and the methods that fit it."""

import numpy as np
import pytest
import torch
from helpers import identical, segmentation, small_model, small_net, state, toy_data
from helpers.detection import own_detector, scenes
from torch import nn

import acclimate
from acclimate import Adaptable, Filter, InputError, Preprocessing
from acclimate.adapters.filter import GAIN, InputFilter
from acclimate.data.noise import salt_pepper
from acclimate.data.preprocessing import normalise
from acclimate.methods.auto.denoising import GRAINY, graininess
from acclimate.objectives.restoration import HIDDEN, blind_spots

RUN = {"steps": 20, "batch_size": 8, "device": "cpu", "precision": "fp32"}


@pytest.mark.parametrize(("black", "white"), [(0.0, 1.0), (-100.0, 155.0)])
@torch.no_grad()
def test_an_uncertain_pixel_becomes_the_mean_of_its_certain_neighbours(black, white):
    """The certainty is 0 for white and 1 below 0.9 of it, and the eight neighbours average 0.45."""
    front = InputFilter(
        1, 1, Preprocessing(size=3, channels=1, mean=(-black / (white - black),), std=(1 / (white - black),))
    )
    first, _, second = front.certainty
    first.weight[0, 0, 1, 1], first.bias[0] = 1.0, -1.6
    second.weight[0, 0], second.bias[0] = -100.0, 20.0
    front.strength.fill_(1 / GAIN)
    image = torch.tensor([[0.1, 0.2, 0.3], [0.4, 1.0, 0.5], [0.6, 0.7, 0.8]])
    filtered = (front(black + (white - black) * image[None, None])[0, 0] - black) / (white - black)
    torch.testing.assert_close(front.on_pixels(image[None, None])[0, 0], filtered)
    image[1, 1] = 0.45
    torch.testing.assert_close(filtered, image, atol=2e-3, rtol=0)


def test_a_blind_spot_loss_weighs_only_pixels_whose_own_value_is_hidden():
    images = torch.rand(16, 3, 32, 32)
    corrupted, weights = blind_spots(images)
    assert torch.equal(corrupted != images, (weights > 0).expand_as(images))
    assert weights.mean() == pytest.approx(1, abs=0.05)
    assert weights.max() == pytest.approx(1 / HIDDEN)


def test_graininess_tells_noise_from_edges_and_shading():
    ramp = torch.linspace(0, 1, 64).expand(1, 1, 64, 64)
    assert graininess(ramp) == pytest.approx(0.25)
    assert graininess(ramp.round()) == pytest.approx((1 / 63) / (2 / 62))
    assert graininess(torch.rand(4, 3, 64, 64)) == pytest.approx(1, abs=0.02)
    assert graininess(torch.zeros(1, 1, 8, 8)) == 0


@pytest.fixture
def filtered():
    """A network with normalised inputs in blue-green-red order, and a filter that has been trained."""
    wanted = Preprocessing(size=8, mean=(0.2, 0.4, 0.6), std=(0.1, 0.2, 0.3), bgr=True)
    model, (x, y) = Adaptable(small_net(), preprocessing=wanted), toy_data()
    before = state(model.net)
    acclimate.adapt(model, (x, y), "site", method="supervised", kind=Filter(affine=False), statistics="stored", **RUN)
    assert identical(state(model.net), before)
    assert not torch.allclose(model.predict(x, "site"), model.predict(x), atol=1e-3)
    return model, x


def test_a_filter_starts_as_the_identity_and_is_saved_whole(filtered, tmp_path):
    model, x = filtered
    model.add("new", Filter())
    assert torch.equal(model.predict(x, "new"), model.predict(x))
    model.save_adapter("site", tmp_path / "again")
    assert torch.equal(model.predict(x, model.load_adapter(tmp_path / "again")), model.predict(x, "site"))
    mixed = model.predict(x[:3], ["site", "source", "site"])
    torch.testing.assert_close(mixed[::2], model.predict(x[:3:2], "site"))
    torch.testing.assert_close(mixed[1], model.predict(x)[1])


def test_folding_keeps_the_filter_or_fails(filtered, tmp_path):
    model, x = filtered
    folded = model.fold("site")
    torch.testing.assert_close(folded(x), model["site"](x))
    assert not torch.allclose(folded(x), folded.net(x), atol=1e-3)
    for module in (folded, model["site"]):
        with pytest.raises(RuntimeError, match="Unexpected key"):
            small_net().load_state_dict(module.state_dict())
    with pytest.raises(InputError, match=r"Export to \.onnx or \.pt2"):
        acclimate.export(model, tmp_path / "site.safetensors", "site")
    assert not (tmp_path / "site.safetensors").exists()


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_holds_the_filter(filtered, tmp_path, suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    assert acclimate.export(filtered[0], tmp_path / f"site{suffix}", "site")["difference"] < 1e-4


def test_a_segmenter_with_a_filter_exports_for_any_size(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    model = acclimate.train(segmentation.scenes(4), "unet", steps=1)
    acclimate.adapt(model, segmentation.scenes(4), method="supervised", kind="filter", steps=3, calibration=4)
    assert acclimate.export(model, tmp_path / "site.onnx")["difference"] < 1e-4
    assert "takes images of" not in capsys.readouterr().err


def test_a_view_filters_a_keyword_and_a_list(filtered):
    model, x = filtered
    torch.testing.assert_close(model["site"](input=x), model["site"](x))
    front = model.fold("site").filter
    wanted = model.preprocessing
    torch.testing.assert_close(normalise(front.on_pixels(x), wanted), front(normalise(x, wanted)))
    torch.testing.assert_close(torch.stack(front(list(x))), front(x))


def test_what_cannot_have_a_filter_says_why():
    with pytest.raises(InputError, match="takes images"):
        Adaptable(nn.Linear(3, 2), example=torch.zeros(1, 3)).add("a", Filter())
    with pytest.raises(InputError, match="--kind filter"):
        acclimate.adapt(small_model(), toy_data()[0], method="denoise")


@pytest.mark.parametrize("method", ["denoise", "rehearse", "auto"])
def test_a_filter_undoes_stuck_pixels_without_labels(model, printed, method):
    images, labels = (torch.as_tensor(np.asarray(part)) for part in printed)
    clean = model.batch(images[:900]) / 255
    site, test = salt_pepper(clean[300:], 0.2).chunk(2)
    source = (clean[:300], labels[:300]) if method == "rehearse" else None
    acclimate.adapt(model, site, "site", method=method, kind="filter", source=source, steps=100)
    before, after = (acclimate.evaluate(model, (test, labels[600:900]), name).accuracy for name in ("source", "site"))
    assert after > before + 0.2


def test_auto_tunes_behind_the_filter_and_measures_against_the_plain_base(model, printed, tmp_path):
    images, labels = (torch.as_tensor(np.asarray(part[:200])) for part in printed)
    noisy = salt_pepper(model.batch(images) / 255, 0.2)
    result = acclimate.adapt(model, (noisy, labels), "site", steps=60)
    assert result.chosen.startswith("denoising")
    assert any("--kind norm" in warning for warning in result.warnings)
    assert result.before.accuracy == pytest.approx(acclimate.evaluate(model, (noisy, labels)).accuracy)
    model.save_adapter("site", tmp_path / "again")
    assert acclimate.evaluate(model, (noisy, labels), model.load_adapter(tmp_path / "again")).accuracy > 0.7


@pytest.mark.parametrize("options", [{"kind": "norm"}, {"effort": "quick"}])
def test_auto_adds_no_filter_to_a_named_kind_or_a_quick_run(model, printed, options):
    noisy = salt_pepper(model.batch(torch.as_tensor(np.asarray(printed[0][:32]))) / 255, 0.2)
    acclimate.adapt(model, noisy, "site", steps=60, **options)
    assert model.adapter("site").kind == "norm"


def test_auto_adds_no_filter_where_a_site_may_have_one_class(model, printed):
    one_image = model.batch(torch.as_tensor(np.asarray(printed[0][:1]))).expand(32, -1, -1, -1) / 255
    noisy = salt_pepper(one_image[:1], 0.2) + 0.01 * torch.rand_like(one_image)
    assert "denoising" not in acclimate.adapt(model, noisy.clamp(0, 1), "unknown", steps=60).chosen
    assert "denoising" in acclimate.adapt(model, noisy.clamp(0, 1), "vouched", steps=60, mix="source").chosen


def test_auto_denoises_stuck_pixels_that_resizing_has_enlarged(model, printed):
    clean = model.batch(torch.as_tensor(np.asarray(printed[0][:200]))) / 255
    smaller = salt_pepper(nn.functional.interpolate(clean, scale_factor=0.75, mode="area"), 0.15)
    noisy = nn.functional.interpolate(smaller, clean.shape[2:], mode="bilinear")
    assert graininess(noisy) < GRAINY
    assert "denoising" in acclimate.adapt(model, noisy, kind="filter", effort="quick", steps=150).chosen


def test_auto_leaves_clean_images_unfiltered(model, printed):
    assert "denoising" not in acclimate.adapt(model, printed[0][:64], kind="filter", effort="quick").chosen


def test_a_filter_repairs_a_detector():
    model, (images, boxes) = own_detector(), scenes(24)
    noisy = salt_pepper(torch.as_tensor(images) / 255, 0.05)
    acclimate.adapt(model, noisy, "site", method="denoise", kind="filter", steps=150)
    before, after = (acclimate.evaluate(model, (noisy, boxes), name).metrics["map_50"] for name in ("source", "site"))
    assert after > before + 0.3
