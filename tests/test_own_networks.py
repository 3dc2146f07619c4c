"""Networks as people write them, and checkpoints as their trainers save them."""

import argparse
import copy
import os
import zipfile
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import identical, small_net, state, toy_data
from PIL import Image
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import acclimate
from acclimate import Adaptable, InputError, Preprocessing
from acclimate.backbones.transforms import infer_preprocessing
from acclimate.data.preprocessing import conform, normalise

X, Y = toy_data()


class Net(nn.Module):
    def __init__(self, forward=None, norm=None):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), norm or nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.head, self.other = nn.Linear(144, 3), nn.Linear(144, 3)
        self.run = forward or (lambda net, x: net.head(net.body(x)))

    def forward(self, x):
        return self.run(self, x)


class OwnTrain(Net):
    def train(self, mode=True):
        super().train(mode)


class CachedNorm(nn.BatchNorm2d):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = (self.weight * self.running_var.rsqrt()).detach()
        return x * self.scale.view(-1, 1, 1)


def pruned():
    net = Net()
    prune.l1_unstructured(net.body[0], "weight", 0.2)
    return net


def with_closure():
    net = Net()
    net.run = lambda _, x: net.head(net.body(x))
    return net


def without_gradients(net, x):
    with torch.no_grad():
        features = net.body(x)
    return net.head(features)


HABITS = {
    "probabilities": lambda: Net(lambda net, x: net.head(net.body(x)).softmax(1)),
    "log-probabilities": lambda: Net(lambda net, x: net.head(net.body(x)).log_softmax(1)),
    "features first": lambda: Net(lambda net, x: (z := net.body(x), net.head(z))),
    "auxiliary head last": lambda: Net(lambda net, x: {"y": net.head(z := net.body(x)), "aux": net.other(z)}),
    "own key": lambda: Net(lambda net, x: {"embedding": (z := net.body(x)), "y": net.head(z)}),
    "squeezed": lambda: Net(lambda net, x: net.head(net.body(x))[..., None].squeeze()),
    "edits its input": lambda: Net(lambda net, x: net.head(net.body(x.mul_(2) / 2))),
    "checkpointed": lambda: Net(lambda net, x: net.head(checkpoint(net.body, x, use_reentrant=True))),
    "own train": OwnTrain,
    "pruned": pruned,
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("habit", HABITS)
def test_each_habit_predicts_as_the_network_does_and_learns(habit):
    net = HABITS[habit]()
    net.eval()
    model, given = Adaptable(net, example=X), X.clone()
    torch.testing.assert_close(model.predict(given), net.head(net.body(X)).softmax(1))
    torch.testing.assert_close(model.predict(given[:1]), model.predict(given)[:1])
    assert model.backbone.head == "head"
    for method in ("supervised", "auto"):
        acclimate.adapt(model, (given, Y), f"by {method}", method=method, steps=20, statistics="stored")
        assert torch.equal(given, X)
        assert not torch.equal(model.fold(f"by {method}").body[1].weight, net.body[1].weight)
    before, after = (F.nll_loss(model.predict(X, name).log(), Y) for name in ("source", "by supervised"))
    assert after < before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_closure, "original's layer 'body.1'.*call it from `forward`"),
        (lambda: Net(norm=CachedNorm(4)), "body.1 changes nothing"),
        (lambda: Net(norm=nn.BatchNorm2d(4, track_running_stats=False)), "rest of the batch.*track running"),
        (lambda: Net(lambda net, x: net.head(F.dropout(net.body(x)))), "on chance.*training=self.training"),
        (lambda: Net(without_gradients), "No gradient reaches body.1.*--method adabn"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(make, message):
    model = Adaptable(make(), example=X)
    before = state(model.net)
    with pytest.raises(InputError, match=message):
        acclimate.adapt(model, (X, Y), method="supervised", steps=2)
    assert identical(state(model.net), before)


def test_auto_says_when_no_gradient_arrives():
    result = acclimate.adapt(Adaptable(Net(without_gradients), example=X), (X, Y))
    assert any("no_grad or detach" in warning for warning in result.warnings)


def test_statistics_are_adapted_where_nothing_can_train():
    for net, method in ((Net(norm=nn.BatchNorm2d(4, affine=False)), "supervised"), (Net(without_gradients), "adabn")):
        model = Adaptable(net, example=X)
        acclimate.adapt(model, (X, Y), method=method, prior=0)
        torch.testing.assert_close(
            model["target"].body[1].running_mean, net.body[0](X).mean((0, 2, 3)), atol=0.01, rtol=0
        )


@pytest.mark.parametrize(
    "make",
    [
        HABITS["auxiliary head last"],
        lambda: Net(lambda net, x: (net.head(z := net.body(x)) + net.other(z)) / 2),
        lambda: nn.Sequential(Net().body[:-1], nn.Conv2d(4, 3, 6), nn.Flatten()),
    ],
)
def test_a_new_head_for_twin_convolutional_and_second_heads(make):
    names = np.array(["dark", "dark", "light"])[Y]
    model = acclimate.train(
        (X, names), Adaptable(make(), example=X, classes="abc"), head_only=True, steps=100, backbone_rate=0.3
    )
    assert model.classes == ("dark", "light")
    assert acclimate.evaluate(model, (X, names)).accuracy > 0.9


def test_nan_weights_are_named(cli, model):
    model.net.classifier.bias.data[0] = torch.nan
    model.save("base")
    np.savez("a.npz", images=X, labels=Y)
    for line in ("eval base a.npz", "predict base a.npz --out a.csv", "adapt base a.npz --out a --method adabn"):
        assert "NaN" in cli(line, code=2).err


class Payload:
    def __reduce__(self):
        return open, ("was-run", "w")


def prefixed(prefix, net):
    return {prefix + name: tensor for name, tensor in net.state_dict().items()}


CHECKPOINTS = {
    "timm": lambda net: {"state_dict": net.state_dict(), "args": argparse.Namespace(lr=0.1), "metric": np.float64(7)},
    "lightning": lambda net: {
        "state_dict": prefixed("model.", net) | {"criterion.weight": torch.ones(5)},
        "loops": defaultdict(int, a=1),
    },
    "nested": lambda net: {"model": {"state_dict": prefixed("module._orig_mod.backbone.", net)}},
    "averaged": lambda net: torch.optim.swa_utils.AveragedModel(copy.deepcopy(net)).state_dict(),
    "auxiliary head": lambda net: net.state_dict() | {"AuxLogits.fc.weight": torch.ones(5, 2)},
    "code": lambda net: {"state_dict": net.state_dict(), "extra": Payload()},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_open_and_run_nothing(cli, kind):
    net = small_net(5)
    torch.save(CHECKPOINTS[kind](net), "last.pt")
    model = acclimate.load("helpers:small_net", weights="last.pt", preprocessing=Preprocessing(size=8))
    assert identical(state(model.net), state(net))
    assert os.listdir() == ["last.pt"]  # noqa: PTH208
    assert "--weights last.pt" in cli("eval last.pt data", code=2).err


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {"in_chans": 1}), ("levit_128s", {})])
def test_a_grey_stem_and_distilled_heads_survive_saving(tmp_path, name, options):
    net = pytest.importorskip("timm").create_model(name, num_classes=5, **options).eval()
    torch.save(net.state_dict(), tmp_path / "last.pt")
    acclimate.load(f"timm:{name}", weights=tmp_path / "last.pt").save(tmp_path / "model")
    model = acclimate.load(tmp_path / "model")
    assert identical(state(model.net), state(net))
    assert model.preprocessing.channels == options.get("in_chans", 3)


def test_a_new_decoder_is_the_same_in_every_run(monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))
    first, second = (acclimate.load("timm:test_resnet", task="segmentation") for _ in range(2))
    assert identical(state(first.net), state(second.net))


def photo():
    grain = torch.rand(1, 3, 40, 50, generator=torch.Generator().manual_seed(1))
    return (255 * F.interpolate(grain, (333, 500), mode="bilinear")).byte()


def as_pil(pixels):
    return Image.fromarray(pixels[0].permute(1, 2, 0).numpy())


@pytest.mark.parametrize("family", ["MobileViT", "EfficientNet", "DeiT", "Levit", "PoolFormer", "ConvNext", "Bit"])
def test_a_publishers_preprocessing_is_repeated(family):
    processor = getattr(pytest.importorskip("transformers"), f"{family}ImageProcessor")()

    def transform(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    wanted = Preprocessing(**infer_preprocessing(transform, family))
    gap = (normalise(conform(photo(), wanted) / 255, wanted)[0] - transform(as_pil(photo()))).abs().amax((1, 2))
    assert (255 * gap * torch.tensor(wanted.std)).max() < 2.1


def test_preprocessing_that_cannot_be_repeated_is_refused():
    def padded(image):
        return torch.tensor(np.array(image.resize((32, 32)).rotate(90))).permute(2, 0, 1) / 255

    with pytest.raises(InputError, match="cannot repeat"):
        infer_preprocessing(padded, "turning")


def test_a_hub_model_gives_its_publishers_logits_from_files_and_arrays(tmp_path):
    from helpers.networks import pretrained

    timm, model = pytest.importorskip("timm"), pretrained("hf:timm/resnet18.a1_in1k")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.net))
    for pixels in (photo(), photo()[..., :225, :224]):
        wanted = model["source"](transform(as_pil(pixels))[None]).softmax(1)
        torch.testing.assert_close(model.predict(pixels), wanted, atol=2e-3, rtol=0)
        as_pil(pixels).save(tmp_path / "photo.png")
        for data in (tmp_path / "photo.png", pixels, [as_pil(pixels)]):
            assert acclimate.predict(model, data, precision="fp32").confidences == pytest.approx(
                [wanted.max().item()], abs=2e-3
            )


def test_a_network_without_a_head_must_be_given_one(tmp_path):
    library = pytest.importorskip("transformers")
    config = library.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    library.Dinov2Model(config).save_pretrained(tmp_path)
    library.ViTImageProcessor(size={"height": 28, "width": 28}).save_pretrained(tmp_path)
    headless = acclimate.load(f"hf:{tmp_path}")
    with pytest.raises(InputError, match=r"no trained head.*--head-only"):
        headless.predict(X)
    assert acclimate.evaluate(acclimate.train((X, Y), headless, head_only=True, steps=200), (X, Y)).accuracy > 0.6


def test_a_program_holds_no_path_and_moves_to_another_device(tmp_path):
    model = Adaptable(small_net(), preprocessing=Preprocessing(size=8, mean=(0.4,), bgr=True))
    acclimate.export(model, tmp_path / "a.pt2")
    with zipfile.ZipFile(tmp_path / "a.pt2") as archive:
        assert not any(b".py" in archive.read(name) for name in archive.namelist() if name.endswith(".json"))
    assert torch.export.load(tmp_path / "a.pt2").module().to("meta")(X.to("meta")).shape == (48, 3)


def test_onnx_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr("acclimate.serving.exporting.ONNX_BYTES", 100)
    model = Adaptable(Net(), example=X)
    acclimate.export(model, tmp_path / "a.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "a.onnx.data"]
    [logits] = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"image": X.numpy()})
    torch.testing.assert_close(torch.tensor(logits).softmax(1), model.predict(X))
