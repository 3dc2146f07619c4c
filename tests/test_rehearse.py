"""The model of a camera, its fit, and training through it."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import identical, small_model, small_net, state, toy_data
from torch import nn

import acclimate
from acclimate import Adaptable, InputError
from acclimate.adapters import Norm
from acclimate.data.images import Images
from acclimate.engine.inputs import load_inputs
from acclimate.engine.rebasing import rebased
from acclimate.engine.runtime import Runtime
from acclimate.model import Domain
from acclimate.shift import camera_fit
from acclimate.shift.camera import Camera
from acclimate.shift.camera_fit import fit_camera
from acclimate.shift.camera_scale import estimate_zoom, zoomed
from acclimate.shift.camera_words import differences
from acclimate.shift.enrichment import enriched
from acclimate.tasks.segmentation.task import Segmentation


@pytest.fixture
def short_fit(monkeypatch):
    monkeypatch.setattr(camera_fit, "ROUNDS", 1)
    monkeypatch.setattr(camera_fit, "STEPS", 3)
    monkeypatch.setattr(camera_fit, "POOL", 2)


def shorten(monkeypatch, steps):
    monkeypatch.setattr(camera_fit, "ROUNDS", 3)
    monkeypatch.setattr(camera_fit, "STEPS", steps)
    monkeypatch.setattr(camera_fit, "POOL", 4)


def images_of(pixels, labels=None):
    labels = torch.full((len(pixels),), -1) if labels is None else labels
    return Images("made", pixels, torch.arange(len(pixels)), [""] * len(pixels), labels, ())


def discs(count, side, radius, each):
    """Bright discs at random places."""
    grid = torch.stack(torch.meshgrid(*2 * [torch.arange(side)], indexing="ij"), dim=-1)
    distances = (grid - side * torch.rand(count, each, 1, 1, 2)).norm(dim=-1)
    return 0.2 + 0.6 * (4 - 4 * distances / radius).sigmoid().amax(1, keepdim=True)


def noiseless(channels):
    camera = Camera(channels).requires_grad_(False).eval()
    camera.noise.zero_()
    return camera


@pytest.mark.parametrize("shape", [(3, 9, 14), (1, 4, 4)])
def test_a_new_camera_changes_nothing(shape):
    images = torch.rand(5, *shape)
    assert torch.allclose(noiseless(shape[0])(images), images, atol=1e-4)


def test_blur_spreads_a_point_by_its_variance_along_its_step():
    camera = noiseless(1)
    camera.blur[0] = math.log(3)  # a variance of (3 − 1) / 2, across
    point = torch.zeros(1, 1, 17, 17)
    point[0, 0, 8, 8] = 1
    spread = camera.lens(point)[0, 0]
    assert spread[8, 8] == pytest.approx(0.4658, abs=1e-4)  # e⁻¹·I₀(1), of the discrete Gaussian
    assert spread[8].sum() == pytest.approx(1, abs=1e-4)
    assert spread[8] @ (torch.arange(17.0) - 8).square() == pytest.approx(1, abs=1e-3)


def test_the_response_by_hand():
    camera = noiseless(1)
    camera.bends[0, 0] = 1.0
    camera.gain[0] = math.log(0.5) / 0.7
    camera.offset[0] = 1.0
    assert camera.response(torch.full((1, 1, 1, 1), 0.5)).item() == pytest.approx((0.5 + 0.25) * 0.5 + 0.3)


def test_the_fit_finds_a_dark_and_blurred_camera_and_says_so(monkeypatch):
    shorten(monkeypatch, 16)
    source, scenes = discs(600, 16, 3, 3).chunk(2)
    site = 0.5 * F.avg_pool2d(F.pad(scenes, 4 * [2], mode="reflect"), 5, 1)
    fit = fit_camera(images_of(source), images_of(site), 0)
    assert (fit.camera(scenes) - site).abs().mean() < 0.15 * (scenes - site).abs().mean()
    assert fit.after < 0.2 * fit.before
    words = differences(fit)
    assert {"darker", "blurred"} <= set(words)
    assert not {"noisier", "speckled", "banded"} & set(words)


def test_a_missing_class_is_not_taken_for_a_change_of_colour(monkeypatch):
    monkeypatch.setattr(camera_fit, "STEPS", 6)
    labels = torch.arange(600) % 2
    colours = torch.tensor([[0.9, 0.3, 0.3], [0.3, 0.3, 0.9]])[labels][..., None, None]
    cells = discs(600, 12, 3, 2) * colours + 0.02 * torch.randn(600, 3, 12, 12)
    source, site = cells[:300], images_of(cells[301::2])

    def change(labels):
        fit = fit_camera(images_of(source, labels), site, 0)
        return (fit.camera(source) - source).mean((0, 2, 3)).abs().max(), fit.mix

    knowing, mix = change(labels[:300])
    assert knowing < 0.02 < change(None)[0]
    assert mix[1] > 0.9


@pytest.mark.parametrize(("radius", "each", "zoom"), [(8, 5, 2), (2, 80, 0.5), (4, 8, 1)])
def test_a_change_of_scale_is_told_from_one_of_contrast_and_noise(radius, each, zoom):
    site = 0.5 * discs(32, 96, radius, each) + 0.01 * torch.randn(32, 1, 96, 96)
    assert estimate_zoom(images_of(discs(32, 96, 4, 20)), images_of(site), 0) == pytest.approx(zoom, rel=0.15)


@pytest.mark.parametrize(
    ("proposed", "after", "may_zoom", "zoom", "enlargement"),
    [(2, 0.5, True, 2, 2), (2, 0.9, True, 1, 1), (2, 0.5, False, 2, 1), (0.5, 0.5, True, 0.5, 1)],
)
def test_a_zoom_must_improve_the_fit_and_only_ever_enlarges(monkeypatch, proposed, after, may_zoom, zoom, enlargement):
    def fit(source, site, tried, seed):
        return camera_fit.CameraFit(None, 3.0, 1.0 if tried == 1 else after, None, None, tried, tried)

    monkeypatch.setattr(camera_fit, "_fit", fit)
    kept = fit_camera(None, None, 0, proposed, may_zoom)
    assert (kept.zoom, kept.enlargement) == (zoom, enlargement)


def test_masks_move_with_the_zoom():
    images = discs(4, 64, 8, 4)
    enlarged, masks = Segmentation().annotations.warped(
        lambda batch: zoomed(batch, 2.0), images, (images[:, 0] > 0.5).long()
    )
    assert ((enlarged[:, 0] > 0.5) == masks).float().mean() > 0.97 > ((images[:, 0] > 0.5) == masks).float().mean()


def test_rebasing_stores_the_true_statistics_and_keeps_the_outputs():
    model, x = small_model(), toy_data()[0]
    adapter = rebased(model, Norm(), images_of(x), Runtime.choose("cpu", "fp32"), 0)
    model.put("same", Domain(adapter))
    assert torch.allclose(adapter.tensors()["1.running_mean"], model.net[0](x).mean((0, 2, 3)), atol=1e-5)
    assert torch.allclose(model["same"](x), model["source"](x), atol=1e-5)


@pytest.mark.parametrize(("last", "mean", "variance"), [(7, 7 / 21, 69 / 21 - 1 / 9), (1000, 0, 1)])
def test_rebasing_leaves_out_an_image_only_if_its_activations_explode(last, mean, variance):
    model = Adaptable(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2)).eval(), example=torch.zeros(2, 1))
    x = torch.tensor([-1.0, 1.0] * 10 + [last])[:, None]
    adapter = rebased(model, Norm(), images_of(x), Runtime.choose("cpu", "fp32"), 0)
    assert adapter.tensors()["0.running_mean"].item() == pytest.approx(mean, abs=1e-5)
    assert adapter.tensors()["0.running_var"].item() == pytest.approx(variance, abs=1e-5)
    model.put("same", Domain(adapter))
    assert torch.allclose(model["same"](x), model["source"](x), atol=1e-3)


def test_rehearsal_helps_on_dim_and_noisy_handwriting(model, handwriting, monkeypatch, tmp_path):
    shorten(monkeypatch, 10)
    x, y = handwriting.train
    site, test = (
        acclimate.Data((0.5 * x, y), noise="gaussian:0.15") for x, y in ((x[600:], y[600:]), handwriting.test)
    )
    acclimate.adapt(model, site, "adabn", method="adabn")
    source = x[:600], y[:600]
    result = acclimate.adapt(model, site, "dim", method="rehearse", source=source, steps=40, report=tmp_path / "r.html")
    base, adabn, rehearsed = (acclimate.evaluate(model, test, name).accuracy for name in ("source", "adabn", "dim"))
    assert rehearsed > max(base, adabn) + 0.05
    assert {"darker", "noisier"} <= set(result.rehearsal.differences)
    page = (tmp_path / "r.html").read_text()
    assert "darker" in page
    assert page.count('alt="Simulated image') == page.count('alt="Site image') == 6
    json.dumps(dataclasses.asdict(result))  # it holds no image


def test_the_labels_of_the_site_and_the_shared_weights_play_no_part(short_fit):
    def run(site):
        model = small_model()
        acclimate.adapt(model, site, method="rehearse", source=toy_data(), steps=3, precision="bf16")
        assert identical(state(model.net), state(small_model().net))
        return model.domain("target")

    x, y = toy_data(13, seed=1)
    plain, mislabelled = run(0.5 * x), run((0.5 * x, y + 7))
    assert identical(plain.tensors(), mislabelled.tensors())
    assert plain.training["images"] == 13
    assert plain.signature.mean[0] == pytest.approx(0.5 * x.mean().item(), abs=0.01)


@pytest.mark.parametrize("task", ["regression", "multi-label", "segmentation"])
def test_it_trains_every_task_without_batch_norm(short_fit, task):
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 2, 1)]
    ending = [] if task == "segmentation" else [nn.Flatten(), nn.Linear(128, 2)]
    model = Adaptable(nn.Sequential(*layers, *ending), example=torch.zeros(1, 3, 8, 8), task=task)
    x = toy_data(16)[0]
    labels = (x[:, 0] > 0.5).long() if task == "segmentation" else (x[:, :2, 0, 0] > 0.5).float()
    acclimate.adapt(model, 0.5 * x, method="rehearse", source=(x, labels), steps=3)
    assert not torch.equal(model["target"][1].weight, model.net[1].weight)


def test_it_runs_on_a_gpu(short_fit, gpu):
    model = small_model()
    acclimate.adapt(model, 0.5 * toy_data()[0], method="rehearse", source=toy_data(), steps=2)
    assert not torch.equal(model["target"][1].weight, model.net[1].weight)


def test_the_summary_says_what_differs(cli, model, handwriting, short_fit, monkeypatch):
    monkeypatch.setattr(camera_fit, "STEPS", 8)
    model.save("base")
    x, y = (part[:48] for part in handwriting.train)
    for name, images in (("source", x), ("site", 0.3 * x)):
        np.savez(name, images=images, labels=y)
    assert "images are darker" in cli("adapt base site.npz --source source.npz --method rehearse --steps 2 --out a").out


def test_inputs_that_are_no_images_are_refused():
    model = Adaptable(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3)), example=torch.zeros(1, 4))
    data = toy_data(shape=(4,))
    with pytest.raises(InputError, match="takes images"):
        acclimate.adapt(model, data, method="rehearse", source=data)


def test_enriching_changes_three_quarters_of_a_batch_and_repeats_under_a_seed():
    images = 5 * torch.rand(16, 3, 8, 8) - 1
    rich = enriched(load_inputs(Adaptable(small_net(), example=images), images, labelled=False, seed=0))
    first, second = (rich.noise(images, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(first, second)
    assert (first != images).flatten(1).any(1).tolist() == 4 * [False] + 12 * [True]
    assert first[4:].min() < 0 < 1 < first[4:].max() <= images.max() + 1e-5  # the data's own range, and not 0 to 1


def test_an_enriched_network_withstands_noise_and_remembers_its_true_source(cli, handwriting):
    np.savez("pen.npz", images=handwriting.train[0], labels=handwriting.train[1])
    models = []
    for flag in ("", "--enrich"):
        cli(f"train pen.npz --net digit-8 --size 16 --steps 120 --precision fp32 --out base{flag} {flag}")
        models.append(acclimate.load(f"base{flag}"))
    noisy = acclimate.Data(handwriting.test, noise="salt-pepper:0.1")
    plain, rich = (acclimate.evaluate(model, noisy).accuracy for model in models)
    assert rich > plain + 0.1
    assert models[0].domain("source").signature == models[1].domain("source").signature
