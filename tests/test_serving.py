"""Routing, mixed batches and exports."""

import csv
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import small_net, toy_data
from helpers.networks import FAMILIES

import acclimate
from acclimate import Adaptable, Data, InputError, Preprocessing
from acclimate.engine.inputs import load_inputs
from acclimate.summaries.signature import Router, Signature
from acclimate.summaries.traits import TRIANGLE, traits

RUN = {"steps": 4, "device": "cpu"}


@pytest.fixture
def sites():
    model, (x, y) = Adaptable(small_net(), preprocessing=Preprocessing(size=8, mean=(0.4,), std=(0.2,))), toy_data()
    for name, images in (("a", x), ("b", 1 - x)):
        acclimate.adapt(model, (images, y), name, **RUN)
    return model, x


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_equals_separate_calls_also_after_more_training(family):
    make, shape = FAMILIES[family]
    x, y = toy_data(12, shape=shape)
    model, names = Adaptable(make(), example=x), ["a", "source", "a"] * 4
    model.add("a")
    for _ in range(2):
        acclimate.fit(model, {"a": (x, y)}, [acclimate.objectives.Supervised("a")], **RUN)
        separate = torch.cat([model.predict(image[None], name) for image, name in zip(x, names, strict=True)])
        torch.testing.assert_close(model.predict(x, names), separate)
    assert model.mixed(model.domains) is not None


def test_routing_finds_each_domain_and_falls_back(cli, model, printed, handwriting):
    model.save("base.safetensors")
    grainy = Data(printed[0][:400], noise="gaussian:0.2")
    for name, data in (("pen", handwriting.train[0][::3]), ("grain", grainy)):
        acclimate.adapt(model, data, name, method="adabn", calibration=64)
        model.save_adapter(name, f"{name}.safetensors")
    clean = printed[0][:200] / 255
    assert model.route(clean).count("source") >= 198
    assert model.route(clean + 0.2 * torch.randn(clean.shape)).count("grain") >= 198
    assert set(model.route(torch.eye(32).expand(3, 3, 32, 32))) == {"source"}

    np.savez("new.npz", images=handwriting.test[0][:100])
    cli("predict base.safetensors new.npz --adapter grain.safetensors --adapter pen.safetensors --domain auto --out a")
    assert [row["domain"] for row in csv.DictReader(Path("a").read_text().splitlines())].count("pen") >= 99
    model.add("unseen")
    with pytest.raises(InputError, match="unseen has seen none"):
        model.predict(clean, "auto")


def test_routing_by_hand():
    """The wide domain lies nearer in its own deviations, but the narrow one is likelier as far as it reaches."""
    image = torch.full((1, 3, 8, 8), 0.5)

    def signature(offset, deviation, reach):
        mean = traits(image)[0] + offset * torch.eye(16)[3]
        return Signature(mean=mean.tolist(), factor=(deviation * torch.eye(16)[TRIANGLE]).tolist(), reach=reach)

    for reaches, wanted in (((5, 5), "narrow"), ((5, 3), "wide"), ((0.2, 3), "source")):
        router = Router({"wide": signature(1, 2, reaches[0]), "narrow": signature(2, 1, reaches[1])}, "source")
        assert router.distances(traits(image)).flatten().tolist() == pytest.approx([0.25, 4])
        assert router(image) == [wanted]


def test_routing_between_real_digit_sets(model, real_data):
    for name in ("svhn", "mnist", "usps"):
        acclimate.adapt(model, Data(f"{name}:train", limit=1024), name, method="adabn", calibration=64)
    model.update("source", signature=None)  # the rendered digits imitate SVHN
    for name in ("svhn", "mnist", "usps"):
        images = load_inputs(model, Data(f"{name}:test", limit=1000), labelled=False, seed=0)
        assert model.route(torch.cat(list(images.batches(1000)))).count(name) >= 990


def test_folded_exports_run_without_acclimate(sites, tmp_path):
    model, x = sites
    acclimate.export(model, tmp_path / "b.safetensors", "b")
    plain = small_net().eval()
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "b.safetensors"))
    torch.testing.assert_close(plain((x - 0.4) / 0.2).softmax(1), model.predict(x, "b"))
    acclimate.export(model, tmp_path / "b.pt2", "b")
    torch.testing.assert_close(torch.export.load(tmp_path / "b.pt2").module()(x).softmax(1), model.predict(x, "b"))


def test_one_onnx_graph_for_all_domains(sites, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, x = sites
    assert acclimate.export(model, tmp_path / "all.onnx")["domains"] == ["source", "a", "b"]
    session, index = runtime.InferenceSession(tmp_path / "all.onnx"), np.arange(48) % 3
    [logits] = session.run(["logits"], {"image": x.numpy(), "domain": index})
    torch.testing.assert_close(torch.tensor(logits).softmax(1), model.predict(x, ["source", "a", "b"] * 16))
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(["logits"], {"image": x.numpy(), "domain": index - 1})
    assert [path.name for path in tmp_path.iterdir()] == ["all.onnx"]


def test_export_from_the_command_line(cli, model, handwriting):
    runtime = pytest.importorskip("onnxruntime")
    model.save("base.safetensors")
    few = tuple(part[:20] for part in handwriting.test)
    for name, kind in (("pen", "transfer"), ("other", "norm")):
        acclimate.adapt(model, few, name, kind=kind, batch_size=8, calibration=8, **RUN)
        model.save_adapter(name, name)
    assert "Checked" in cli("export base.safetensors --adapter pen --out pen.onnx").out
    image = torch.rand(5, 3, 32, 32)
    [logits] = runtime.InferenceSession("pen.onnx").run(["logits"], {"image": image.numpy()})
    torch.testing.assert_close(torch.tensor(logits).softmax(1), model.predict(image, "pen"), atol=1e-4, rtol=0)
    for out, message in (("a.onnx", "each adapter by itself"), ("a.pt2", "one domain"), ("a.bin", "the format")):
        assert message in cli("export base.safetensors --adapter pen --adapter other --out", out, code=2).err
