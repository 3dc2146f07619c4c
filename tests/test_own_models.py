"""Networks from hubs and factories, with the user's weights."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import identical, small_net, state, toy_data, write_images
from helpers.networks import pretrained
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.data.preprocessing import Preprocessing, conform

OFFICE = ("back_pack", "bike", "mug")


@pytest.fixture
def office(real_data, tmp_path):
    if not (real_data / "office31").is_dir():
        pytest.skip("ACCLIMATE_DATA has no office31")
    for site in ("amazon", "webcam"):
        for name in OFFICE:
            (tmp_path / site / name).mkdir(parents=True)
            for file in sorted((real_data / "office31" / site / name).iterdir())[:4]:
                (tmp_path / site / name / file.name).symlink_to(file)
    return tmp_path


def test_from_a_hub_to_onnx_without_code(cli, office):
    pretrained("timm:resnet18.a1_in1k")
    trained = cli("train amazon --net timm:resnet18.a1_in1k --head-only --steps 100 --out base.safetensors --json")
    assert trained.json["classes"] == list(OFFICE)
    assert cli("eval base.safetensors webcam --json").json["accuracy"] > 0.6
    cli("adapt base.safetensors webcam --steps 2 --batch-size 4 --out webcam.safetensors")
    assert cli("export base.safetensors --adapter webcam.safetensors --out webcam.onnx --json").json["bytes"] > 4e7


def test_a_head_on_photos_carries_over_to_another_site(real_data, office, monkeypatch):
    hub = pretrained("timm:resnet18.a1_in1k")
    small = Adaptable(hub.net, preprocessing=hub.preprocessing.model_copy(update={"size": (96, 96)}))

    def accuracy():
        model = acclimate.train(Data(real_data / "office31" / "amazon", limit=800), small, head_only=True)
        return acclimate.evaluate(model, real_data / "office31" / "dslr").accuracy

    with_decay = accuracy()
    monkeypatch.setattr("acclimate.api.training.PRETRAINED_HEAD_DECAY", 0.0)
    assert with_decay > accuracy() + 0.05


@pytest.mark.usefixtures("office")
def test_auto_learns_the_clusters_of_photos(real_data):
    hub = pretrained("timm:resnet18.a1_in1k")
    small = Adaptable(hub.net, preprocessing=hub.preprocessing.model_copy(update={"size": (96, 96)}))
    source, site = Data(real_data / "office31" / "amazon", limit=600), real_data / "office31" / "dslr"
    model = acclimate.train(source, small, head_only=True, steps=300)
    result = acclimate.adapt(model, site, unlabelled=True, steps=60)
    assert result.chosen.endswith("a new head")
    before, after = (acclimate.evaluate(model, site, domain).accuracy for domain in model.domains)
    assert after > before + 0.03


@pytest.mark.parametrize("name", ["hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"])
def test_hugging_face_classifiers(office, name):
    model, bikes = pretrained(name), office / "amazon" / "bike"
    assert any("bicycle" in label or "bike" in label for label in acclimate.predict(model, bikes).labels)
    x = torch.rand(2, 3, 224, 224)
    model.add("site")
    base = model.predict(x)
    acclimate.fit(model, {"site": x}, [acclimate.objectives.Entropy("site")], steps=1, batch_size=2, calibration=0)
    model.save(office / "model")
    model.save_adapter("site", office / "site")
    reopened = acclimate.load(office / "model")
    assert not torch.equal(reopened.predict(x, reopened.load_adapter(office / "site")), base)
    torch.testing.assert_close(reopened.predict(x), base)


def test_fine_tuned_hugging_face_weights(tmp_path):
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    for folder, labels in (("hub", 5), ("mine", 3)):
        net = library.ViTForImageClassification(library.ViTConfig(**sizes, image_size=32, num_labels=labels)).eval()
        net.save_pretrained(tmp_path / folder)
    library.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "hub")
    model = acclimate.load(f"hf:{tmp_path / 'hub'}", weights=tmp_path / "mine" / "model.safetensors", classes="abc")
    x = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(model.predict(x), net(2 * x - 1).logits.softmax(1))


def test_fine_tuned_torchvision_weights(tmp_path):
    models = pytest.importorskip("torchvision.models")
    net = models.shufflenet_v2_x0_5(num_classes=3).eval()
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in net.state_dict().items()}}, tmp_path / "w.pth")
    model = acclimate.load("torchvision:shufflenet_v2_x0_5", weights=tmp_path / "w.pth")
    assert (model.classes, model.preprocessing.crop) == (("0", "1", "2"), 0.875)
    model.save(tmp_path / "model")
    assert identical(state(acclimate.load(tmp_path / "model").net), state(net))


@pytest.mark.parametrize("norm", ["timm.layers:BatchNormAct2d", "torchvision.ops:FrozenBatchNorm2d"])
def test_the_libraries_own_norms(norm):
    module, name = norm.split(":")
    net, (x, y) = small_net(), toy_data()
    net[1], net[2] = getattr(pytest.importorskip(module), name)(4), torch.nn.Identity()
    model = Adaptable(net, example=x)
    model.add("new")
    assert torch.equal(model.predict(x, "new"), model.predict(x))
    result = acclimate.adapt(model, (x, y), "site", steps=30)
    assert result.after.accuracy > result.before.accuracy
    torch.testing.assert_close(model.predict(x, ["site", "new"] * 24)[::2], model.predict(x[::2], "site"))


def test_a_factory_with_weights_from_training_to_export(cli, tmp_path):
    Path("my_plain_net.py").write_text("from helpers import small_net\ndef make(): return small_net()")
    safetensors.torch.save_file(small_net(2).state_dict(), "w.safetensors")
    write_images(tmp_path, [f"pets/{name}/{n}.png" for name in ("cat", "dog", "emu") for n in range(3)])
    trained = cli("train pets --net my_plain_net:make --weights w.safetensors --head-only --steps 5 --out m --json")
    assert trained.json["classes"] == ["cat", "dog", "emu"]
    readings = {reading["name"]: reading for reading in acclimate.inspect("m")["readings"]}
    assert (readings["input size"]["value"], readings["normalisation"]["origin"]) == ([8, 8], "proven")
    del sys.modules["my_plain_net"]
    assert "--net my_plain_net:make" in cli("eval m pets", code=2).err
    assert "my_plain_net" not in sys.modules
    cli("adapt m pets --net my_plain_net:make --steps 2 --out a")
    cli("export m --net my_plain_net:make --adapter a --out a.safetensors")

    Path("names.txt").write_text("no\nyes\n")
    Path("input.toml").write_text("size = 12\nmean = [0.5]")
    cli("predict my_plain_net:make pets --weights w.safetensors --classes names.txt --preprocessing input.toml --out p")
    assert {line.split(",")[2] for line in Path("p").read_text().splitlines()[1:]} <= {"no", "yes"}


def test_weights_that_cannot_be_used(tmp_path):
    torch.save(small_net(), tmp_path / "whole.pt")
    torch.save(small_net().state_dict(), tmp_path / "other.pt")
    for file, message in (("whole.pt", "not a plain state dict"), ("other.pt", "does not fit"), ("gone", "not exist")):
        with pytest.raises(InputError, match=message):
            acclimate.load("digit-4", weights=tmp_path / file)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install '\.\[timm\]'"):
        acclimate.load("timm:resnet18")


def test_cropping_takes_the_centre():
    image = torch.arange(32.0).view(1, 1, 4, 8)
    assert conform(image, Preprocessing(size=2, channels=1, crop=0.5)).flatten().tolist() == [11, 12, 19, 20]


def test_head_only_keeps_a_head_that_knows_the_classes(model, handwriting):
    x, y = handwriting.test
    assert acclimate.train(Data((x[y < 3], y[y < 3])), model, head_only=True, steps=2).classes == model.classes
    assert acclimate.train((x, np.where(y < 5, "low", "high")), model, head_only=True, steps=2).classes == (
        "high",
        "low",
    )


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.body = nn.Conv1d(2, 4, 3)
        self.neck = nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.neck(self.body(x).mean(2)))


def convolutional_head():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Conv1d(4, 2, 1), nn.Flatten())


@pytest.fixture
def factory(monkeypatch):
    """Gives a function a name under which it can be imported."""

    def named(function):
        monkeypatch.setitem(sys.modules, "my_factories", SimpleNamespace(make=function))
        return "my_factories:make"

    return named


@pytest.mark.parametrize("build", [HeadFirst, convolutional_head])
def test_a_new_head_comes_back_wherever_the_factory_defines_it(build, factory, tmp_path):
    x = torch.rand(30, 2, 16)
    name = factory(lambda: Adaptable(build(), example=x, classes=["no", "yes"]))
    model = acclimate.train((x, ["cat", "dog", "emu"] * 10), name, head_only=True, steps=2)
    model.save(tmp_path / "model")
    assert torch.equal(acclimate.load(tmp_path / "model", name).predict(x), model.predict(x))


@pytest.mark.parametrize("options", [{}, {"inputs": "photos"}])
def test_a_factory_does_not_hide_an_untrained_head(options, factory, tmp_path):
    from helpers.hub import IMAGES, TINY, publish, transformers

    features_only = publish(tmp_path, transformers.ViTModel(transformers.ViTConfig(**TINY, **IMAGES)))
    model = acclimate.load(factory(lambda: acclimate.load(features_only)), **options)
    x = torch.rand(30, 3, 16, 16)
    with pytest.raises(InputError, match="no trained head"):
        model.predict(x)
    assert acclimate.train((x, ["cat", "dog", "emu"] * 10), model, head_only=True, steps=2).predict(x).shape == (30, 3)


def test_a_factorys_half_precision_survives_other_options(factory):
    name = factory(lambda: Adaptable(small_net().half(), example=toy_data()[0]))
    folded = acclimate.load(name, inputs="photos").fold("source")
    assert {parameter.dtype for parameter in folded.parameters()} == {torch.float16}


def test_a_factorys_half_precision_survives_saving(factory, tmp_path):
    name = factory(lambda: Adaptable(small_net().half(), example=toy_data()[0]))
    acclimate.load(name).save(tmp_path / "model")
    folded = acclimate.load(tmp_path / "model", name).fold("source")
    assert {parameter.dtype for parameter in folded.parameters()} == {torch.float16}
