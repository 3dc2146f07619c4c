import io
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers.segmentation import CLASSES, by_colour, dusk, scenes
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import acclimate
from acclimate import Adaptable, Data, InputError, Preprocessing
from acclimate.evaluation.gain import gain_at_one_look
from acclimate.summaries.profile import Profile
from acclimate.tasks import task_for, warps
from acclimate.tasks.segmentation import tiling

TASK = task_for("segmentation")
COLOURS = np.array([(200, 10, 10), (10, 200, 10), (10, 10, 200)], np.uint8)


@pytest.fixture(scope="module")
def trained():
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1))
    model = Adaptable(net, example=torch.zeros(1, 3, 24, 32), classes=CLASSES, task="segmentation", inputs="photos")
    return acclimate.train(scenes(40), model, steps=80, backbone_rate=0.02, precision="fp32")


@pytest.fixture
def segmenter(trained):
    return trained.on(trained.device)


def write(root, images, masks, make=lambda mask: Image.fromarray(mask.astype(np.uint8))):
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(root / f"images/{number}.png")
        if mask is not None:
            make(mask.numpy()).save(root / f"masks/{number}.png")
    return root


def iou(model, data, domain="source"):
    return acclimate.evaluate(model, data, domain).metrics["mean_iou"]


def test_metrics_and_loss_by_hand():
    answers, mask = torch.tensor([[[0, 0, 1], [1, 1, 2]]]), torch.tensor([[[0, 1, 1], [1, 255, 255]]])
    logits = nn.functional.one_hot(answers, 3).permute(0, 3, 1, 2) * np.log(2)
    # Class 0 has 1 of 2 pixels, class 1 has 2 of 3, and class 2 lies on void alone.
    stats = TASK.scoring.stats(TASK.predict(logits).argmax(1), mask)
    assert TASK.scoring.score(stats) == pytest.approx({"mean_iou": 7 / 12, "pixel_accuracy": 3 / 4})
    # The right class has the probability 1/2 thrice and 1/4 once. Class 1 weighs 1/√3.
    weight = 3**-0.5
    assert float(TASK.loss(logits, mask)) == pytest.approx(np.log(2) * (1 + 4 * weight) / (1 + 3 * weight))
    assert TASK.loss(logits, torch.full_like(mask, 255)) == 0


def test_a_warp_moves_the_mask_with_its_image():
    images, masks = scenes(16, (48, 64))
    warped, moved = TASK.annotations.warped(warps.photos, images / 255, masks)
    assert (moved != masks).float().mean() > 0.2
    assert (warped.argmax(1) == moved).float().mean() > 0.95
    assert set(moved.unique().tolist()) <= {0, 1, 2, 255}


def palette(mask):
    picture = Image.fromarray(mask.astype(np.uint8))
    picture.putpalette(COLOURS.tobytes())
    return picture


@pytest.mark.parametrize(
    ("make", "table"),
    [
        (palette, None),
        (lambda mask: Image.fromarray(mask.astype(np.uint16)), None),
        (lambda mask: Image.fromarray(mask.astype(np.uint8)).convert("RGB"), None),
        (lambda mask: Image.fromarray(2 - mask.astype(np.uint8)), "blue\ngreen\nred"),
        (lambda mask: Image.fromarray(COLOURS[mask]), "name,r,g,b\nblue,10,10,200\nred,200,10,10\ngreen,10,200,10"),
        (lambda mask: Image.fromarray(COLOURS[mask]), "200 10 10\tRed\n\n10 200 10 Green\n10 10 200 Blue\n0 0 0 Void"),
        (lambda mask: Image.fromarray(COLOURS[mask]), "Our key\n0;red;200;10;10\n1;green;10;200;10\n2;blue;10;10;200"),
        (
            lambda mask: Image.fromarray(COLOURS[mask]),
            "B;Note;R;G;Name\n200.0;ok;10;10;blue\n10;;200;10;red\n10;2;10;200;green",
        ),
        (lambda mask: Image.fromarray(COLOURS[mask]).quantize(3), "red #c80a0a\ngreen #0AC80A\nblue #0a0ac8"),
    ],
)
def test_every_kind_of_mask_file_means_the_same(tmp_path, make, table):
    write(tmp_path, *scenes(3), make)
    if table:
        (tmp_path / "classes.txt").write_text(table)
    assert iou(by_colour(classes=CLASSES), tmp_path) == 1


@pytest.mark.parametrize(
    "make", [lambda m: Image.fromarray(255 * m.astype(np.uint8)), lambda m: Image.fromarray(m > 0)]
)
def test_one_logit_a_pixel_and_masks_in_black_and_white(tmp_path, make):
    images, masks = scenes(3, classes=2)
    model = by_colour(outputs=1)
    assert model.predict(images).shape == (3, 2, 24, 32)
    assert iou(model, write(tmp_path, images, masks, make)) == 1


def test_data_in_memory_and_masks_elsewhere(tmp_path):
    (images, masks), model = scenes(4), by_colour()
    other = scenes(1, (50, 21))
    shutil.move(write(tmp_path / "site", images, masks) / "masks", tmp_path / "drawn")
    for data in (
        (images.permute(0, 2, 3, 1).numpy(), masks.numpy()),
        (images / 255, masks[:, None].float()),
        DataLoader(TensorDataset(images, masks), batch_size=3),
        [(images[0], masks[0]), (other[0][0], other[1][0])],
        Data(tmp_path / "site/images", masks=tmp_path / "drawn"),
    ):
        assert iou(model, data) == 1


@pytest.mark.parametrize("upright_already", [False, True])
def test_a_mask_turns_with_its_image(tmp_path, upright_already):
    images, masks = scenes(1)
    write(tmp_path, images, masks.rot90(-1, (1, 2)) if upright_already else masks)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(images[0].permute(1, 2, 0).numpy()).save(tmp_path / "images/0.png", exif=exif)
    assert iou(by_colour(), tmp_path) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: Image.new("L", (16, 12)).save(path), r"1\.png is 16×12, and its image 32×24"),
        (lambda path: Image.new("L", (32, 24), 7).save(path), r"1\.png has the unknown value 7"),
        (lambda path: Image.new("RGB", (32, 24), (1, 2, 3)).save(path), r"1\.png has colours, such as 1,2,3"),
        (lambda path: path.write_text("?"), r"Cannot read the mask .*1\.png"),
        (lambda path: path.rename(path.with_stem("1_mask")), r"1_mask\.png matches no image, while 1\.png"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, spoil, message):
    spoil(write(tmp_path, *scenes(3)) / "masks/1.png")
    with pytest.raises(InputError, match=message):
        acclimate.evaluate(by_colour(), tmp_path)
    assert len(acclimate.predict(by_colour(), tmp_path).masks) == 3


def test_a_bad_row_of_colours_is_named(tmp_path):
    (write(tmp_path, *scenes(3)) / "colors.csv").write_text("name,r,g,b\nred,n/a,10,10\ngreen,10,200,10")
    with pytest.raises(InputError, match=r"colors\.csv, line 2: a row needs"):
        acclimate.evaluate(by_colour(), tmp_path)


def test_an_image_without_a_mask_is_named_and_left_out(tmp_path, capsys):
    images, masks = scenes(3)
    assert acclimate.evaluate(by_colour(), write(tmp_path, images, [masks[0], None, masks[2]])).images == 2
    assert "no mask: 1.png" in capsys.readouterr().err


def test_tiles_give_what_one_pass_would(monkeypatch):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 3, 3, padding=1), nn.Upsample(scale_factor=2)).eval()
    model, image, sides = (
        Adaptable(net, example=torch.zeros(1, 3, 24, 32), task="segmentation"),
        torch.rand(1, 3, 150, 202),
        [],
    )
    monkeypatch.setattr(tiling, "TILE", 64)
    with nn.modules.module.register_module_forward_pre_hook(lambda _, args: sides.append(max(args[0].shape[2:]))):
        tiled = model.predict(image)
    assert max(sides) == 64
    assert torch.allclose(tiled, net(image).softmax(1), atol=1e-6)


def test_without_tiles_the_image_is_resized_and_the_mask_has_its_own_size():
    model = by_colour(preprocessing=Preprocessing(size=(24, 32), tile=False))
    images, masks = scenes(2, (96, 128))
    assert (model.predict(images).argmax(1) == masks).float().mean() > 0.98


class FixedSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.position = by_colour().net, nn.Parameter(torch.zeros(3, 24, 32))

    def forward(self, x):
        return self.inner(x + self.position)


def test_a_network_of_one_size_is_tiled_at_that():
    model = Adaptable(FixedSize(), example=torch.zeros(1, 3, 24, 32), task="segmentation")
    for size in ((70, 45), (9, 12)):
        assert iou(model, scenes(2, size)) == 1


def torchvision_net():
    models = pytest.importorskip("torchvision.models.segmentation")
    return models.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)


def hugging_face_net():
    library = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    return library.SegformerForSemanticSegmentation(library.SegformerConfig(num_labels=3, **sizes))


def smp_net():
    smp = pytest.importorskip("segmentation_models_pytorch")
    return smp.Linknet("tu-mobilenetv3_small_050", encoder_weights=None, classes=3)


@pytest.mark.parametrize("make", [torchvision_net, hugging_face_net, smp_net])
def test_each_family_of_networks(make):
    net, (images, masks) = make().eval(), scenes(8, (64, 64))
    model = Adaptable(net, example=images[:1], task="segmentation")
    raw = net(images / 255)
    raw = raw if isinstance(raw, torch.Tensor) else next(iter(raw.values()))
    wanted = nn.functional.interpolate(raw, 64, mode="bilinear").softmax(1)
    assert torch.allclose(model.predict(images), wanted, atol=1e-5)
    assert model.predict(scenes(1, (45, 70))[0]).shape == (1, 3, 45, 70)
    acclimate.profile(model, (images.repeat(2, 1, 1, 1), masks.repeat(2, 1, 1)))
    acclimate.adapt(model, (images[:3], masks[:3]), "site", steps=6, batch_size=3)
    acclimate.adapt(model, (images[:3], masks[:3]), "untrained", steps=0, batch_size=3)
    loss = {name: float(TASK.loss(model.predict(images[:3], name).log(), masks[:3])) for name in model.domains}
    assert loss["site"] < loss["untrained"]


def test_maps_need_their_task_and_the_task_needs_maps(model):
    with pytest.raises(InputError, match="Is its task segmentation"):
        Adaptable(by_colour().net, example=torch.zeros(1, 3, 8, 8))
    with pytest.raises(InputError, match="needs maps"):
        Adaptable(model.net, preprocessing=model.preprocessing, task="segmentation")


def test_the_profile_counts_classes_by_pixel():
    model, (images, masks) = by_colour(), scenes(16, (32, 32))
    acclimate.profile(model, (images[:, :, :24], masks[:, :24]))
    profile = Profile.restored(model.domain("source").profile)
    assert profile.shares.tolist() == pytest.approx(
        (masks[:, :24].flatten().bincount() / (16 * 24 * 32)).tolist(), abs=0.02
    )
    assert torch.allclose(profile.layers["0"].means, 0.35 + 0.4 * torch.eye(3), atol=0.03)


@pytest.mark.parametrize("method", ["supervised", "adabn", "tent", "auto", "consistency", "dann", "coral"])
def test_methods_regain_the_loss_at_dusk(segmenter, method):
    (images, masks), (tested, truth) = scenes(24, seed=1), scenes(8, seed=2)
    source = scenes(24) if method in ("dann", "coral") else None
    acclimate.adapt(segmenter, (dusk(images), masks), "dusk", method=method, source=source, steps=15, batch_size=8)
    assert iou(segmenter, (dusk(tested), truth)) < 0.5
    assert iou(segmenter, (dusk(tested), truth), "dusk") > 0.8


def test_auto_leaves_a_site_that_only_lacks_a_class(segmenter):
    site = scenes(24, seed=1, classes=2)
    acclimate.adapt(segmenter, site[0], "auto's")
    acclimate.adapt(segmenter, site[0], "adabn's", method="adabn")
    assert iou(segmenter, site, "auto's") > iou(segmenter, site) - 0.01 > iou(segmenter, site, "adabn's") + 0.1


def test_a_few_masks_among_other_images(segmenter):
    images, masks = scenes(16, seed=1)
    result = acclimate.adapt(
        segmenter, (dusk(images), masks.where(torch.arange(16).view(-1, 1, 1) < 5, 255)), "dusk", steps=10
    )
    assert (result.method, result.checked, result.cross_validated) == ("auto", 5, True)
    assert iou(segmenter, (dusk(images[5:]), masks[5:]), "dusk") > 0.8
    (flattered,) = acclimate.compare(segmenter, (dusk(images[:5]), masks[:5])).adapters
    assert (flattered.verdict, flattered.scores) == ("unsure", None)


@pytest.mark.parametrize("method", ["shot", "vada", "dann-logits", "self-ensembling"])
def test_methods_for_whole_images_say_why_not(segmenter, method):
    with pytest.raises(InputError, match="per image, so it makes no sense for the task 'segmentation'"):
        acclimate.adapt(segmenter, scenes()[0], method=method, source=scenes())


def test_the_interval_counts_images_and_not_pixels():
    def stats(changes, scale=1):
        """Two classes of 100 pixels an image, each with 50 right and the rest taken for the other."""
        pairs = [((0, 0), 1), ((1, 1), 1), ((0, 1), -1), ((1, 0), -1)]
        return {"confusions": [Counter({pair: scale * (50 + sign * n) for pair, sign in pairs}) for n in changes]}

    changes = [20, 20, 20, -15, -15, 10]
    gain, interval = gain_at_one_look(TASK, stats([0] * 6), stats(changes))
    assert gain == pytest.approx(340 / 860 - 1 / 3)
    assert interval[0] < 0 < interval[1]
    assert gain_at_one_look(TASK, stats([0] * 6, 1000), stats(changes, 1000))[1] == pytest.approx(interval)


def test_every_command_gives_one_score_for_the_same_masks(segmenter):
    """The images are larger than the window that training sees."""
    images, masks = scenes(5, (60, 90), seed=1)
    site = dusk(images), masks
    summary = acclimate.adapt(segmenter, site, "dusk", steps=4).before.metrics
    assert summary == acclimate.evaluate(segmenter, site).metrics == acclimate.compare(segmenter, site).base.metrics


def test_the_commands(cli, tmp_path):
    images, masks = scenes(24, seed=1)
    write(tmp_path / "day", *scenes(16))
    write(tmp_path / "dusk", dusk(images), masks)
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    assert cli("train day --task segmentation --out base --steps 40 --json").json["classes"] == CLASSES
    cli("adapt base dusk --unlabelled --out night.safetensors --effort quick --report adapt.html")
    result = cli("compare base dusk --adapter night.safetensors --require helped --report compare.html --json").json
    after = cli("eval base dusk/images --adapter night.safetensors --json").json
    assert result["adapters"][0]["gain"] == pytest.approx(
        after["metrics"]["mean_iou"] - result["base"]["metrics"]["mean_iou"]
    )
    assert list(after["per_class"]) == CLASSES
    assert all(": After" in (tmp_path / page).read_text() for page in ("adapt.html", "compare.html"))

    Image.fromarray(scenes(1, (37, 90))[0][0].permute(1, 2, 0).numpy()).save(tmp_path / "dusk/images/odd.jpg")
    for _ in range(2):
        cli("predict base dusk --adapter night.safetensors --out predicted")
    assert Image.open(tmp_path / "predicted/odd.png").size == (90, 37)
    assert cli("eval base dusk --masks predicted --adapter night.safetensors --json").json["metrics"]["mean_iou"] == 1
    for folder in ("masks", "images"):
        assert "not a predicted mask" in cli(f"predict base dusk --out dusk/{folder}", code=2).err


def test_one_onnx_graph_for_several_domains(segmenter, tmp_path):
    runtime, (images, _) = pytest.importorskip("onnxruntime"), scenes(8)
    for name, site in {"dusk": dusk(images), "negative": 255 - images}.items():
        acclimate.adapt(segmenter, site, name, method="adabn")
    acclimate.export(segmenter, tmp_path / "all.onnx")
    session = runtime.InferenceSession(tmp_path / "all.onnx")
    (logits,) = session.run(None, {"image": (images[:3] / 255).numpy(), "domain": np.array([2, 0, 1])})
    wanted = segmenter.predict(images[:3], ["negative", "source", "dusk"])
    assert torch.allclose(torch.from_numpy(logits).softmax(1), wanted, atol=1e-4)
    larger = torch.randint(256, (1, 3, 75, 101), dtype=torch.uint8)
    (logits,) = session.run(None, {"image": (larger / 255).numpy(), "domain": np.array([1])})
    assert torch.allclose(torch.from_numpy(logits).softmax(1), segmenter.predict(larger, "dusk"), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["task"]) == "segmentation"
    assert Image.open(io.BytesIO(acclimate.predict(segmenter, images[:1]).masks[0])).size == (32, 24)


def test_statistics_help_on_real_streets_at_dusk(real_data):
    if not (root := real_data / "camvid").is_dir():
        pytest.skip("ACCLIMATE_DATA has no camvid")
    model = acclimate.train(Data(root / "day/train", limit=48), "unet", steps=50, batch_size=4, calibration=16)
    acclimate.adapt(model, Data(root / "dusk/train", limit=16), "dusk", unlabelled=True, effort="quick")
    tested = Data(root / "dusk/test", limit=16)
    assert iou(model, tested, "dusk") > iou(model, tested) + 0.03
    # The road alone moves every layer, though nothing looks different.
    roads = np.stack([np.array(Image.open(file))[-60:] for file in sorted((root / "day/test/images").iterdir())[:8]])
    assert acclimate.adapt(model, roads, "roads", effort="quick").chosen == "unchanged"
