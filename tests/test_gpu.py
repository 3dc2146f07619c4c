"""Whole jobs on a second device: a pretend one everywhere, and CUDA where there is one."""

import pytest
import torch
from helpers import PRINTED, detection, small_model, toy_data
from helpers.digits import hazy, pen_model
from helpers.segmentation import by_colour, dusk, scenes
from pretend_gpu import pretending

import acclimate
from acclimate import Data, Transfer
from acclimate.engine import checkpoint


@pytest.fixture
def digits():
    """Unlike the `model` fixture, it runs in bf16 where the device has that."""
    return acclimate.load(PRINTED)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x[:1].mul(2).numpy(),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.nn.Linear(2, 1)(x),
        lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_pretend_device_refuses_what_cuda_does(mistake):
    with pretending() as device:
        mistake(torch.ones(2).to(device).cpu())
        with pytest.raises((RuntimeError, TypeError)):
            mistake(torch.ones(2, device=device))


@pytest.mark.parametrize("lives_there", [False, True])
def test_from_adapting_to_shipping(gpu, digits, handwriting, lives_there, tmp_path):
    home = gpu if lives_there else torch.device("cpu")
    (x, y), test = handwriting.train, tuple(part[:200] for part in handwriting.test)
    result = acclimate.adapt(digits.to(home), Data((x[:400], y[:400]), noise="gaussian:0.05"), "pen", steps=25)
    assert result.after.accuracy > result.before.accuracy
    assert {tensor.device for tensor in (*digits.net.parameters(), *digits.domain("pen").tensors().values())} == {home}

    digits.save_adapter("pen", tmp_path / "pen")
    twin = acclimate.load(PRINTED)
    twin.load_adapter(tmp_path / "pen")
    on_cpu = acclimate.evaluate(twin, test, "pen", device="cpu").accuracy
    assert acclimate.evaluate(digits, test, "pen").accuracy == pytest.approx(on_cpu, abs=0.02)
    assert acclimate.compare(digits, test).meets("helped")
    assert acclimate.drift(digits, 1 - test[0], "pen").cause == "appearance"
    mixed = digits.predict(x[:4], ["pen", "source"] * 2)
    assert torch.allclose(mixed[::2].cpu(), twin.predict(x[:4:2], "pen"), atol=0.02)


def test_without_labels_and_with_a_few(gpu, monkeypatch):
    with monkeypatch.context() as on_the_cpu:
        on_the_cpu.setattr("acclimate.engine.runtime._device", lambda name: torch.device("cpu"))
        trained, x, y = pen_model()
    model = trained.bare()
    acclimate.profile(model, (x[:200], y[:200]))
    site = hazy(x[200:360])
    acclimate.adapt(model, site, "none", steps=10)
    acclimate.adapt(model, (site, torch.where(torch.arange(160) < 40, y[200:360], -1)), "few", effort="quick")
    acclimate.adapt(model, site[:64], "mixed", bank=["none", "few"])
    base, *others = (acclimate.evaluate(model, (hazy(x[400:700]), y[400:700]), d).accuracy for d in model.domains)
    assert base + 0.5 < 0.8 < min(others)
    assert acclimate.Online(model)(x[:64]).sum(1).tolist() == pytest.approx([1] * 64, abs=1e-3)


def test_a_run_of_all_weights_continues_on_the_cpu(gpu, tmp_path, monkeypatch):
    def run(model, **options):
        how = {"method": "dann", "source": toy_data(), "backbone": "joint", "kind": Transfer(rank=2, every=5)}
        return acclimate.adapt(model, toy_data(seed=1), steps=30, checkpoint=tmp_path / "run", **how, **options)

    def stop(step):
        if step == 30:
            raise KeyboardInterrupt
        return {"first": 1}

    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    with pytest.raises(KeyboardInterrupt):
        run(model := small_model(), monitor=stop)
    assert model.device.type == "cpu"
    history = run(model, device="cpu").history
    assert ("first" in history[0], "first" in history[-1], len(history)) == (True, False, 3)


def test_a_segmenter(gpu, tmp_path):
    model, (images, masks) = by_colour(), scenes(16)
    acclimate.profile(model, (images, masks))
    acclimate.adapt(model, dusk(images), "dusk")
    before, after = (acclimate.evaluate(model, (dusk(images), masks), d).metrics["mean_iou"] for d in model.domains)
    assert after > before + 0.2
    assert len(acclimate.predict(model, dusk(images[:2]), "dusk").masks) == 2


def test_a_detector_whose_decoding_ends_on_the_cpu(gpu):
    model, (images, boxes) = detection.own_detector(), detection.scenes(32)
    acclimate.adapt(model, (images // 3, boxes), "dim")
    before, after = (acclimate.evaluate(model, (images // 3, boxes), d).metrics["map_50"] for d in model.domains)
    assert after > before + 0.5


def test_predict_moves_bytes_and_leaves_a_batch_that_is_already_there(gpu):
    model, images = small_model(), torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8)
    expected = model.predict(images)
    model.to(gpu)
    assert model.batch(images).dtype == torch.uint8
    assert model.batch(images.to(gpu)).device == gpu
    for batch in (images, images.to(gpu), images.to(gpu).permute(0, 2, 3, 1) / 255):
        torch.testing.assert_close(model.predict(batch).cpu(), expected, atol=1e-3, rtol=0)
    assert model.route(images.to(gpu)) == ["source"] * 4


def test_training_a_head_leaves_pytorchs_tf32_on(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    acclimate.train(toy_data(), small_model(), head_only=True, steps=2)
    assert torch.backends.cudnn.allow_tf32
