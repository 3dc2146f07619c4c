"""Saved files: binding, damage, and the fixtures of every format version."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from helpers import FIXTURES, small_model, small_net, toy_data

import acclimate
from acclimate import InputError
from acclimate.model import formats
from acclimate.summaries.profile import Profile
from acclimate.support import files


@pytest.fixture
def saved(tmp_path):
    model = small_model()
    acclimate.adapt(model, toy_data(), "fog", steps=2)
    model.save_adapter("fog", tmp_path / "fog.safetensors")
    return tmp_path / "fog.safetensors"


def test_an_adapter_of_another_base_is_refused_naming_both(saved, tmp_path):
    other = small_model()
    with torch.no_grad():
        other.net[0].weight[0, 0, 0, 0] += 1e-6
    other.save(tmp_path / "other")
    both = acclimate.inspect(saved)["base"][:12], acclimate.inspect(tmp_path / "other")["digest"][:12]
    with pytest.raises(InputError, match="another base model.*{}.*{}".format(*both)):
        other.load_adapter(saved)
    assert other.domains == ("source",)


@pytest.mark.parametrize("damage", [lambda b: b[:-5], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b""])
def test_damage_is_noticed(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        small_model().load_adapter(saved)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "did not write it"), ({"acclimate": json.dumps({"format": "adapter", "version": 99})}, "Upgrade")],
)
def test_foreign_and_newer_files(tmp_path, metadata, message):
    safetensors.torch.save_file({"a": torch.zeros(1)}, tmp_path / "a", metadata)
    with pytest.raises(InputError, match=message):
        acclimate.inspect(tmp_path / "a")


def test_a_custom_module_must_be_supplied_and_must_fit(tmp_path):
    small_model().save(tmp_path / "model")
    with pytest.raises(InputError, match="custom module"):
        acclimate.load(tmp_path / "model")
    with pytest.raises(InputError, match=r"differ in 9\.bias"):
        acclimate.load(tmp_path / "model", small_net(classes=4))


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before, model = saved.read_bytes(), small_model()
    model.add("fog")
    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        model.save_adapter("fog", saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("recorded", ["outputs.json", "kinds.json"])
def test_format_1_model_and_adapters_give_their_recorded_outputs(recorded):
    model = acclimate.load(FIXTURES / "v1" / "model.safetensors")
    assert model.classes == ("dark", "grey", "light")
    images = torch.linspace(0, 40, 2 * 3 * 32 * 32).sin().abs().view(2, 3, 32, 32)
    for domain, expected in json.loads((FIXTURES / "v1" / recorded).read_text()).items():
        if domain != "source":
            model.load_adapter(FIXTURES / "v1" / f"{domain}.safetensors")
        torch.testing.assert_close(model.predict(images, domain), torch.tensor(expected), atol=1e-4, rtol=0)


def test_a_format_1_checkpoint_resumes(tmp_path):
    path = shutil.copy(FIXTURES / "v1" / "adapter.checkpoint", tmp_path)
    model = acclimate.load(FIXTURES / "v1" / "model.safetensors")
    data = (torch.arange(6 * 3 * 32 * 32) % 251).byte().view(6, 3, 32, 32), torch.arange(6) % 3
    model.add("a")
    objectives = [acclimate.objectives.Supervised("a")]
    history = acclimate.fit(model, {"a": data}, objectives, steps=20, batch_size=4, checkpoint=path)
    saved = formats.read_any(FIXTURES / "v1" / "adapter.checkpoint")[0]
    assert [entry["step"] for entry in history] == [10, 20]
    assert history[:1] == saved.history


def test_a_format_1_model_gets_the_default_task_and_keeps_its_version():
    path = FIXTURES / "v1" / "model.safetensors"
    model = acclimate.load(path)
    assert (model.task.name, model.inputs.kind, acclimate.inspect(path)["version"]) == ("classification", "glyphs", 1)


def test_a_format_2_model_keeps_its_task_profile_and_outputs():
    model = acclimate.load(FIXTURES / "v2" / "model.safetensors", small_net(1))
    assert (model.task.name, model.inputs.kind, model.backbone.feature_layer) == ("binary", "photos", "6")
    assert Profile.restored(model.domain("source").profile).shares.tolist() == pytest.approx([2 / 3, 1 / 3])
    model.load_adapter(FIXTURES / "v2" / "head.safetensors")
    images = torch.linspace(0, 40, 2 * 3 * 12 * 12).sin().abs().view(2, 3, 12, 12)
    for domain, expected in json.loads((FIXTURES / "v2" / "outputs.json").read_text()).items():
        torch.testing.assert_close(model.predict(images, domain), torch.tensor(expected), atol=1e-4, rtol=0)


def test_format_2_files_keep_their_appearance_and_meaning():
    model = acclimate.load(FIXTURES / "v2" / "drift.safetensors", small_net())
    model.load_adapter(path := FIXTURES / "v2" / "dim.safetensors")
    assert acclimate.inspect(path)["version"] == 2
    images = torch.linspace(0, 40, 2 * 3 * 12 * 12).sin().abs().view(2, 3, 12, 12)
    assert model.predict(images, "dim")[0].tolist() == pytest.approx([0.2703, 0.2743, 0.4553], abs=1e-4)
    distances = acclimate.drift(model, images.repeat(8, 1, 1, 1)).distances
    assert distances == pytest.approx({"source": 56.886, "dim": 60.075}, abs=0.01)
    with pytest.raises(InputError, match="classes in another order"):
        acclimate.Adaptable(model.net, example=images, classes=["1", "0", "2"]).load_adapter(path)


def test_a_format_3_model_keeps_its_readings():
    model = acclimate.load(FIXTURES / "v3" / "model.safetensors", small_net())
    images = torch.linspace(0, 40, 2 * 3 * 8 * 8).sin().abs().view(2, 3, 8, 8)
    assert model.predict(images)[0].tolist() == pytest.approx([0.2996, 0.3577, 0.3426], abs=1e-4)
    deep = (4000 * images).numpy().astype("uint16")  # refused, unless the model knows their range
    assert acclimate.predict(model, deep).confidences[0] == pytest.approx(0.3577, abs=1e-4)


def test_the_benchmarks_records_give_a_report(tmp_path):
    folder = shutil.copytree(FIXTURES / "v2" / "sites", tmp_path / "sites")
    assert acclimate.study("label-free", folder, config=folder / "own.toml")["records"] == 7
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<td>adabn</td><td>1</td><td>+10.0</td>" in page
    assert page.count("<td>report: plain from mnist to usps, even, 400</td>") == 7
    with pytest.raises(acclimate.InputError, match="runs no new cells"):
        acclimate.study("label-free", tmp_path / "new")
