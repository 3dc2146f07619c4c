"""What is known of a user's network is given, declared or proven, and is kept in the model's file."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import PRINTED, as_served, identical, small_net, state, toy_data, write_images
from safetensors import safe_open
from torch import nn

import acclimate
from acclimate import Adaptable, InputError, Preprocessing
from acclimate.backbones import hubs
from acclimate.engine.inference import infer_mixed
from acclimate.engine.runtime import Runtime

X, Y = toy_data()


class Net(nn.Module):
    def __init__(self, forward, outputs=3, others=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.pixels = nn.Conv2d(4, outputs, 1)
        self.head = nn.Linear(64, outputs)
        self.other = nn.Linear(64, others)
        self.register_buffer("prompts", torch.randn(64, outputs))
        self.run = forward
        self.eval()

    def forward(self, x):
        return self.run(self, self.body(x))


def two_heads(others=3):
    return Net(lambda net, z: (net.other(z.flatten(1)), net.head(z.flatten(1))), others=others)


def reading(model, name):
    return model.readings[name].value, model.readings[name].origin


def enlarged(maps, mode="bilinear"):
    return F.interpolate(maps, scale_factor=2, mode=mode)


@pytest.mark.parametrize(
    ("forward", "outputs", "activation"),
    [
        (lambda net, z: enlarged(net.pixels(z)).sigmoid(), 1, "sigmoid"),
        (lambda net, z: enlarged(net.pixels(z).sigmoid_(), "bicubic"), 1, "sigmoid"),
        (lambda net, z: 1 / (1 + (-enlarged(net.pixels(z))).exp()), 1, "sigmoid"),
        (lambda net, z: enlarged(net.pixels(z)).log_softmax(1).exp(), 3, "softmax"),
        (lambda net, z: 0.5 + 0.02 * enlarged(net.pixels(z)), 1, "logits"),
        (lambda net, z: 1 / 3 + 1e-3 * enlarged(net.pixels(z)).abs(), 3, "logits"),
    ],
)
def test_a_segmenters_ending_is_proven(forward, outputs, activation):
    net = Net(forward, outputs)
    model = Adaptable(net, example=X, task="segmentation")
    assert reading(model, "activation") == (None if activation == "logits" else activation, "proven")
    if activation != "logits":
        torch.testing.assert_close(model.predict(X)[:, -outputs:], net(X))


def test_sigmoids_without_a_head_and_their_logarithms():
    net = Net(lambda net, z: (F.normalize(z.flatten(1)) @ net.prompts).sigmoid())
    torch.testing.assert_close(Adaptable(net, example=X, task="multi-label").predict(X), net(X))
    with pytest.raises(InputError, match=r"multi-label, or classification.*--task"):
        Adaptable(net, example=X)
    net = Net(lambda net, z: F.logsigmoid(net.head(z.flatten(1))))
    torch.testing.assert_close(Adaptable(net, example=X, task="multi-label").predict(X), net(X).exp())


@pytest.mark.parametrize(
    ("forward", "key"),
    [
        (lambda net, z: (F.normalize(z.flatten(1)), net.head(z.flatten(1).detach())), 1),
        (lambda net, z: ((y := net.head(z.flatten(1))).softmax(1), y), 1),
        (lambda net, z: (net.pixels(z), [z, net.head(z.flatten(1))]), "1.1"),
    ],
)
def test_the_only_possible_output_is_proven(forward, key):
    assert reading(Adaptable(Net(forward), example=X), "output") == (key, "proven")


def test_an_inner_layer_of_the_answers_width_is_not_the_head():
    net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Conv2d(1, 4, 1), nn.Conv2d(4, 1, 1), nn.Sigmoid())
    net[0].bias.data.fill_(9)
    net[2].bias.data.fill_(-50)
    assert reading(Adaptable(net, example=X, task="segmentation"), "head") == (["2"], "proven")


def test_two_heads_are_asked_about_once(tmp_path):
    net = two_heads()
    with pytest.raises(InputError, match=r"output 0.*output 1.*--output"):
        Adaptable(net, example=X)
    with pytest.raises(InputError, match="no output 'main'"):
        Adaptable(net, example=X, output="main")
    model = Adaptable(net, example=X, output="1")
    model.save(tmp_path / "model")
    reopened = acclimate.load(tmp_path / "model", two_heads())
    assert reopened.readings == model.readings
    torch.testing.assert_close(reopened.predict(X), net(X)[1].softmax(1))
    torch.testing.assert_close(acclimate.load(tmp_path / "model", net, output=0).predict(X), net(X)[0].softmax(1))

    with safe_open(tmp_path / "model", "pt") as file:
        header = json.loads(file.metadata()["acclimate"]) | {"version": 2}
    del header["readings"]
    safetensors.torch.save_file(state(net), tmp_path / "old", {"acclimate": json.dumps(header)})
    old = acclimate.load(tmp_path / "old", two_heads())
    assert (reading(old, "output"), reading(old, "task")) == ((0, "declared"), ("classification", "declared"))


def test_classes_or_labels_tell_heads_of_two_widths_apart():
    assert Adaptable(two_heads(2), example=X, classes="abc").backbone.output == 1
    model = Adaptable(two_heads(2), example=X)
    with pytest.raises(InputError, match="--output"):
        model.predict(X)
    assert reading(acclimate.train((X[:12], Y[:12]), model, steps=1), "output") == (1, "proven")


def test_a_head_that_only_trains_is_not_taken_for_the_answer():
    def forward(net, z):
        y = net.head(z.flatten(1))
        return (net.other(z.flatten(1)), y) if net.training else y

    net = Net(forward)
    net.body[1].momentum = 1.0
    net.train()(X)
    trained = acclimate.train((X[:12], Y[:12]), Adaptable(net, example=X), steps=2).net
    assert not torch.equal(trained.head.weight, net.head.weight)
    assert torch.equal(trained.other.weight, net.other.weight)


@pytest.mark.parametrize(("step", "message"), [(7, "--task regression"), (0.25, "Is it regression")])
def test_labels_that_are_not_binary_name_regression(step, message):
    with pytest.raises(InputError, match=message):
        acclimate.evaluate(Adaptable(small_net(1), example=X), (X, step * Y))


@pytest.mark.parametrize("nested", [True, False])
def test_copies_of_the_weights(tmp_path, nested):
    def opened(first, second, **options):
        saved = {"student": first.state_dict(), "teacher": second.state_dict()}
        flat = {f"{copy}.{name}": tensor for copy in saved for name, tensor in saved[copy].items()}
        torch.save(saved if nested else {"state_dict": flat}, tmp_path / "last.pt")
        return acclimate.load("helpers:small_net", weights=tmp_path / "last.pt", size=8, **options)

    plain, averaged = small_net(), small_net()
    with pytest.raises(InputError, match=r"student.*teacher.*--weights-key"):
        opened(plain, averaged)
    assert identical(state(opened(plain, averaged, weights_key="teacher").net), state(averaged))
    assert opened(plain, plain).readings["weights"].origin == "proven"


def test_a_bare_module_gets_images_from_0_to_1_only_if_it_was_trained_on_them(cli, tmp_path):
    write_images(tmp_path, ["small/a.png"])
    write_images(tmp_path, ["large/a.png"], size=(230, 8))
    for name, images in (("unit", X), ("normalised", (X - X.mean()) / X.std())):
        net = small_net()
        net[1].momentum = 1.0
        net(images)
        torch.save(net.state_dict(), name)
    line = "predict helpers:small_net {} --weights {} --out p.csv"
    cli(line.format("small", "unit"))
    assert "--preprocessing" in cli(line.format("small", "normalised"), code=2).err
    assert "--size" in cli(line.format("large", "unit"), code=2).err
    cli(line.format("large", "unit --size 8"))


def test_given_fields_lie_over_a_hubs(tmp_path):
    library = pytest.importorskip("transformers")
    config = library.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], problem_type="regression")
    library.ResNetForImageClassification(config).save_pretrained(tmp_path)
    library.ConvNextImageProcessor(size={"shortest_edge": 96}, image_mean=[0.4, 0.5, 0.6]).save_pretrained(tmp_path)
    name = f"hf:{tmp_path}"
    model = acclimate.load(name, preprocessing=Preprocessing(size=16))
    assert (model.preprocessing.mean, model.preprocessing.size) == ((0.4, 0.5, 0.6), (16, 16))
    assert (reading(model, "task"), model.inputs.kind) == (("regression", "declared"), "photos")
    assert [model.readings[own].origin for own in ("input size", "normalisation")] == ["given", "declared"]
    images = torch.rand(2, 3, 16, 16)
    assert model.preprocessing.crop < 1
    assert torch.equal(model.batch(images), images)

    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    stem = "resnet.embedder.embedder.convolution.weight"
    del tensors[stem]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"lacks the weights {stem}"):
        acclimate.load(name)


def test_a_grey_stem_needs_its_own_normalisation(tmp_path):
    net = pytest.importorskip("timm").create_model("resnet10t", in_chans=1, num_classes=2)
    torch.save(net.state_dict(), tmp_path / "last.pt")
    with pytest.raises(InputError, match=r"average.*--preprocessing"):
        acclimate.load("timm:resnet10t", weights=tmp_path / "last.pt")
    own = Preprocessing(size=32, mean=(0.3,), std=(0.2,))
    assert reading(acclimate.load("timm:resnet10t", weights=tmp_path / "last.pt", preprocessing=own), "channels") == (
        1,
        "proven",
    )


@pytest.mark.parametrize("name", ["googlenet", "GoogLeNet"])
def test_googlenets_input_transform_is_asked_for(name):
    pytest.importorskip("torchvision")
    with pytest.raises(InputError, match=r"transform_input=true or .*transform_input=false"):
        acclimate.load(f"torchvision:{name}", weights="last.pt")


def test_a_torchvision_segmenter_is_known_in_capitals_too():
    pytest.importorskip("torchvision")
    assert hubs.declared_task("torchvision:DeepLabV3_ResNet50") == "segmentation"


def test_a_whole_image_may_keep_its_proportions():
    net = Net(lambda net, z: enlarged(net.pixels(z)))
    wanted = Preprocessing(size=8, tile=False, keep_aspect=True)
    model = Adaptable(net, preprocessing=wanted, task="segmentation")
    images = torch.rand(2, 3, 8, 20)
    torch.testing.assert_close(model.predict(images), net(images).softmax(1))


def test_size_changes_nothing_else():
    saved = acclimate.load(PRINTED)
    resized = acclimate.load(PRINTED, size=40)
    assert resized.preprocessing == saved.preprocessing.model_copy(update={"size": (40, 40)})
    assert (reading(resized, "input size"), saved.readings["input size"].origin) == (([40, 40], "given"), "declared")
    trained = acclimate.train((X[:6], Y[:6]), "digit-2", size=96, steps=1, batch_size=2)
    assert trained.inputs == acclimate.tasks.Inputs("glyphs", (3, 96, 96))


def test_an_onnx_file_is_named(cli):
    Path("model.onnx").write_bytes(b"\x08\x09")
    assert "is an ONNX graph" in cli("eval model.onnx data", code=2).err


def test_images_that_are_normalised_already_are_refused_and_noise_is_not():
    model = Adaptable(small_net(), preprocessing=Preprocessing(size=8, mean=(0.5,), std=(0.25,)))
    twice = (X - 0.5) / 0.25
    for call in (model.predict, lambda x: acclimate.evaluate(model, (x, Y))):
        with pytest.raises(InputError, match=r"normalised already.*another scale"):
            call(twice.numpy())
    with pytest.raises(InputError, match="floats from 0 to 1"):
        as_served(model, twice.numpy())
    assert len(model.predict(X.round() + 0.5 * torch.randn_like(X))) == len(X)


def test_the_examples_range_is_remembered(tmp_path):
    net, centred = small_net().eval(), 255 * X - 110
    Adaptable(net, example=centred).save(tmp_path / "model")
    model = acclimate.load(tmp_path / "model", small_net())
    assert reading(model, "input range") == ([centred.min(), centred.max()], "given")
    torch.testing.assert_close(model.predict(centred), net(centred).softmax(1))
    with pytest.raises(InputError, match="holds bytes"):
        model.predict((255 * X).byte())
    with pytest.raises(InputError, match="values up to"):
        Adaptable(net, example=X).predict(255 * X)
    with pytest.raises(InputError, match="Give uint8"):
        acclimate.evaluate(Adaptable(net, example=X), (255 * X, Y))
    with pytest.raises(InputError, match="values up to"):
        acclimate.train((255 * X, Y), "digit-2", steps=1)
    assert "input range" not in Adaptable(net, example=0 * X).readings


@pytest.mark.parametrize("headless", [False, True])
def test_bf16_keeps_the_outputs_digits(headless):
    net = Net(lambda net, z: z.flatten(1) @ net.prompts + 1985 if headless else net.head(z.flatten(1)), 1)
    net.head.bias.data += 1985
    model, wanted = Adaptable(net, example=X, task="regression"), net(X).detach()
    assert acclimate.evaluate(model, (X, wanted), precision="bf16").metrics["mae"] < 0.01
    model.add("site")
    for names in (["site"] * 48, ["site", "source"] * 24):
        assert (infer_mixed(model, names, X, Runtime.choose("cpu", "bf16")) - wanted).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_adapt_as_float32_does(dtype):
    net = small_net().to(dtype).eval()
    plain = small_net()
    plain.load_state_dict(net.state_dict())
    images = X.to(dtype)
    models = [Adaptable(net, example=images), Adaptable(plain, example=images.float())]
    for model in models:
        acclimate.adapt(model, (images, Y), steps=3, method="tent")
    assert torch.equal(*(model.predict(images, "target") for model in models))
    assert net[0].weight.dtype == models[0].fold("target")(images).dtype == dtype
    torch.testing.assert_close(models[0]["target"](images).softmax(1), models[0].predict(images, "target"))


@pytest.mark.parametrize(("unit", "offset"), [(5000, 0), (10, 2000), (1e-4, 0)])
def test_regression_learns_in_any_units(unit, offset):
    labels = offset + unit * X.mean((1, 2, 3))
    untrained = Adaptable(Net(lambda net, z: net.head(z.flatten(1)), 1), example=X, task="regression")
    dim = (0.5 * X, labels)
    model = acclimate.train((X, labels), untrained, targets={"dim": dim}, steps=60, backbone_rate=1e-2)
    guess = (labels - labels.median()).abs().mean()
    assert (model.predict(X)[:, 0] - labels).abs().mean() < guess / 3
    assert (model.predict(0.5 * X, "dim")[:, 0] - labels).abs().mean() < guess / 3
    acclimate.adapt(model, dim, "later", steps=20)
    assert (model.predict(0.5 * X, "later")[:, 0] - labels).abs().mean() < guess / 3
