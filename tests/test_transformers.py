"""Pretrained transformers, each against its publisher's own code, on tiny random networks."""

import json

import pytest
import torch
from helpers import toy_data
from safetensors.torch import save_file

import acclimate

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
IMAGES = {"image_size": 16, "patch_size": 4}
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}


def lively(net):
    """Fresh weights are so small that positions and tokens would hardly matter."""
    for parameter in net.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return net.eval()


def publish(folder, net):
    lively(net).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=0, image_std=1).save_pretrained(folder)
    return f"hf:{folder}"


def publish_timm(folder, monkeypatch, architecture, classes):
    net = lively(timm.create_model(architecture, num_classes=classes, **TIMM))
    save_file(net.state_dict(), folder / "model.safetensors")
    data = {"input_size": [3, 16, 16], "fixed_input_size": True, "mean": [0] * 3, "std": [1] * 3, "crop_pct": 1}
    config = {"architecture": architecture, "num_classes": classes, "model_args": TIMM, "pretrained_cfg": data}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(folder / filename))
    return "timm:me/tiny"


def same(found, wanted):
    torch.testing.assert_close(found, wanted.detach(), atol=1e-4, rtol=1e-4)


def reopened(model, folder, **options):
    model.save(folder / "saved.safetensors")
    return acclimate.load(folder / "saved.safetensors", **options)


def logits(model, images):
    return model.outputs(images, ["source"] * len(images))


@pytest.mark.parametrize("registers", [0, 3])
def test_dinov2_gets_a_head_on_its_class_token_and_the_mean_of_its_patches(tmp_path, registers):
    family = "Dinov2WithRegisters" if registers else "Dinov2"
    config = getattr(transformers, f"{family}Config")(**TINY, **IMAGES, num_register_tokens=registers)
    theirs = getattr(transformers, f"{family}Model")(config)
    x, y = toy_data(shape=(3, 24, 24))
    model = acclimate.train((x, y), publish(tmp_path, theirs), size=24, head_only=True, steps=20)
    tokens = theirs(x).last_hidden_state
    wanted = torch.cat([tokens[:, 0], tokens[:, 1 + registers :].mean(1)], 1)
    same(logits(reopened(model, tmp_path), x), model.net.classifier(wanted))
    assert (model.predict(x).argmax(1) == y).float().mean() > 0.9


def test_timms_dinov2_gets_a_head_on_its_class_token_at_another_size(tmp_path, monkeypatch):
    name = publish_timm(tmp_path, monkeypatch, "vit_small_patch14_reg4_dinov2", 0)
    x, y = toy_data(shape=(3, 24, 24))
    model = acclimate.train((x, y), name, size=24, head_only=True, steps=20)
    theirs = timm.create_model("hf-hub:me/tiny", pretrained=True, img_size=24).eval()
    same(logits(reopened(model, tmp_path), x), model.net.head(theirs.forward_features(x)[:, 0]))


def test_a_timm_transformer_takes_any_size_with_weights_from_either(tmp_path, monkeypatch):
    name = publish_timm(tmp_path, monkeypatch, "deit_tiny_distilled_patch16_224", 3)
    theirs = timm.create_model("hf-hub:me/tiny", pretrained=True, img_size=(8, 24)).eval()
    save_file(theirs.state_dict(), tmp_path / "resized.safetensors")
    x = torch.rand(2, 3, 8, 24)
    for weights in (tmp_path / "model.safetensors", tmp_path / "resized.safetensors"):
        same(logits(acclimate.load(name, weights=weights, size=(8, 24)), x), theirs(x))
    resized = reopened(acclimate.load(name), tmp_path, size=(8, 24))
    same(logits(reopened(resized, tmp_path), x), theirs(x))


@pytest.mark.parametrize("family", ["ViT", "DeiT"])
def test_a_hugging_face_transformer_takes_any_size(tmp_path, family):
    config = getattr(transformers, f"{family}Config")(**TINY, **IMAGES, num_labels=3)
    theirs = getattr(transformers, f"{family}ForImageClassification")(config)
    model = acclimate.load(publish(tmp_path, theirs), size=24)
    x = torch.rand(2, 3, 24, 24)
    wide = torch.rand(2, 3, 8, 32)
    for own, images in ((model, x), (reopened(model, tmp_path), x), (reopened(model, tmp_path, size=(8, 32)), wide)):
        same(logits(own, images), theirs(images, interpolate_pos_encoding=True).logits)
