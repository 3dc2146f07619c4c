"""What is kept does not grow with the classes, and large images are read in strips to the same pixels."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import acclimate
from acclimate.data.readers import decode
from acclimate.tasks.classification import Classification


def test_scoring_keeps_a_few_numbers_an_image():
    logits = torch.full((2, 10_000), -torch.inf)
    logits[:, :2] = torch.tensor([[3.0, 1.0], [1.0, 4.0]]).log()
    stats = Classification().scoring.stats(logits, torch.tensor([0, 0]))
    assert {rows.shape for rows in stats.values()} == {(2,)}
    assert stats["confidences"].tolist() == pytest.approx([0.75, 0.8])
    assert stats["margins"].exp().tolist() == pytest.approx([3, 4])
    assert Classification().scoring.score(stats)["accuracy"] == 0.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_make_up_the_upright_image(orientation, monkeypatch):
    monkeypatch.setattr(decode, "STRIP_PIXELS", 10)
    exif = Image.Exif()
    exif[274] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (7, 5, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png", exif=exif)
    found = decode.decode(file, "It")[0].permute(1, 2, 0)
    assert np.array_equal(found, ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize(
    ("side", "statistics", "largest"),
    [(32, "stored", 64), (224, "stored", 20), (400, "stored", 16), (224, "batch", 64)],
)
def test_large_images_pass_a_cpu_in_smaller_batches_unless_their_statistics_count(side, statistics, largest):
    sizes = []
    net = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(3, 2)
    )
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    images = torch.randint(256, (70, 3, side, side), dtype=torch.uint8)
    model = acclimate.Adaptable(net, example=images[:2] / 255)
    data = acclimate.Data((images, torch.arange(70) % 2), check=False)
    acclimate.evaluate(model, data, statistics=statistics, device="cpu")
    assert max(sizes) == largest
