"""Pretrained transformers, each against its publisher's own code, on tiny random networks."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import toy_data
from helpers.hub import IMAGES, TINY, lively, publish, publish_towers, transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import acclimate
from acclimate import Adaptable, InputError
from acclimate.adapters import Norm

timm = pytest.importorskip("timm")

TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}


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


NAMES = ["cat", "hot_dog", "a very small bird"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    torch.manual_seed(0)
    return publish_towers(tmp_path_factory.mktemp("clip"), "CLIP")


@pytest.mark.parametrize(("family", "task"), [("CLIP", None), ("Siglip", "multi-label")])
def test_zero_shot_answers_as_the_publishers_pipeline_also_from_its_file(tmp_path, monkeypatch, family, task):
    monkeypatch.setattr("acclimate.backbones.zero_shot.PROMPTS_AT_ONCE", 2)
    name = publish_towers(tmp_path / "hub", family)
    model = acclimate.load(name, classes=NAMES, prompt="one {} drawn", task=task)
    pixels = torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8).numpy()
    pipeline = transformers.pipeline("zero-shot-image-classification", str(tmp_path / "hub"), device="cpu")
    labels = [name.replace("_", " ") for name in NAMES]
    answers = pipeline(list(map(Image.fromarray, pixels)), candidate_labels=labels, hypothesis_template="one {} drawn")
    scores = [{answer["label"]: answer["score"] for answer in row} for row in answers]
    wanted = torch.tensor([[row[label] for label in labels] for row in scores])
    assert wanted.std(1).min() > 1e-3
    assert type(model.net.get_submodule(model.backbone.head)) is torch.nn.Linear
    same(model.predict(pixels), wanted)

    wide = torch.rand(2, 3, 8, 32)  # as many patches as it was made for
    theirs = pipeline.model.get_image_features(wide, interpolate_pos_encoding=True).pooler_output
    shutil.rmtree(tmp_path / "hub")
    same(reopened(model, tmp_path).predict(pixels), wanted)
    same(
        logits(reopened(model, tmp_path, size=(8, 32)), wide), model.net.classifier(F.rms_norm(theirs, theirs[0].shape))
    )


def test_zero_shot_on_the_command_line(cli, clip):
    Path("classes.txt").write_text("\n".join(NAMES))
    cli("export", clip, "--classes", "classes.txt", "--prompt", "one {} drawn", "--out", "base.safetensors")
    x = torch.rand(2, 3, 16, 16)
    saved = acclimate.load("base.safetensors")
    same(saved.predict(x), acclimate.load(clip, classes=NAMES, prompt="one {} drawn").predict(x))
    assert saved.readings["prompt"].value == "one {} drawn"


def test_a_network_without_a_head_needs_one_also_after_saving(clip, tmp_path):
    x, y = toy_data(shape=(3, 16, 16))
    headless = reopened(acclimate.load(clip), tmp_path)
    with pytest.raises(InputError, match=r"no trained head.*--classes"):
        headless.predict(x)
    trained = reopened(acclimate.train((x, y), headless, head_only=True, steps=150), tmp_path)
    assert (trained.predict(x).argmax(1) == y).float().mean() > 0.8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"classes": NAMES, "prompt": "a photo"}, "has no {}"),
        ({"prompt": "a {}"}, "goes with --classes"),
        ({"classes": ["cat"]}, "at least two"),
        ({"classes": ["cat", "Cat"]}, "'cat', 'Cat' as the same words"),
        ({"classes": ["cat", "x" * 80]}, "tokens, and the network reads 77"),
        ({"classes": NAMES, "task": "multi-label"}, "use SigLIP"),
        ({"classes": NAMES, "task": "regression"}, "train one"),
    ],
)
def test_names_that_give_no_head_are_refused(clip, given, message):
    with pytest.raises(InputError, match=message):
        acclimate.load(clip, **given)


class Tokens(nn.Module):
    """A convolution, then `norm` on its maps as `arrange` lays them out."""

    def __init__(self, norm, arrange=lambda maps: maps, restore=lambda maps: maps, head=nn.Linear):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 3, stride=2)
        self.norm = norm
        self.head = head(6 * 9, 3)
        self.arrange = arrange
        self.restore = restore

    def forward(self, x):
        return self.head(self.restore(self.norm(self.arrange(self.conv(x)))).reshape(x.shape[0], -1))


class OnePlus(nn.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, 1 + self.weight)


class Cosine(nn.Linear):
    def forward(self, x):
        return F.linear(F.normalize(x), F.normalize(self.weight))


def tokens(maps):
    return maps.flatten(2).transpose(1, 2)


def swin():
    config = transformers.SwinConfig(image_size=8, patch_size=2, embed_dim=4, depths=[2], num_heads=[2], window_size=2)
    return transformers.SwinForImageClassification(config)


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**TINY, image_size=8, patch_size=4))


def with_sites(net):
    """One domain owns the head and the norms, and one the norms alone."""
    model = Adaptable(lively(net), example=torch.zeros(1, 3, 8, 8))
    for name, head in (("a", True), ("b", False)):
        model.add(name, Norm(head=head))
        lively(model.adapter(name))
    return model


def apart(model, images, names):
    return torch.cat([model.outputs(image[None], [name]) for image, name in zip(images, names, strict=True)])


SITES = ["a", "b", "source", "b", "a"]
SHARING = {
    "vit": vit,
    "swin": swin,
    "channels first": lambda: Tokens(timm.layers.LayerNorm2d(6)),
    "with an activation": lambda: Tokens(timm.layers.GroupNormAct(6, 2)),
    "without an offset": lambda: Tokens(nn.RMSNorm(6), tokens, head=partial(nn.Linear, bias=False)),
    "tokens first": lambda: Tokens(nn.LayerNorm(6), lambda m: tokens(m).transpose(0, 1), lambda t: t.transpose(0, 1)),
    "a row a token": lambda: Tokens(nn.LayerNorm(6), lambda maps: tokens(maps).flatten(0, 1)),
}
NOT_SHARING = {
    "another formula": lambda: Tokens(OnePlus(6), tokens),
    "another head": lambda: Tokens(nn.GroupNorm(2, 6), head=Cosine),
    "rows of images in turn": lambda: Tokens(
        nn.LayerNorm(6), lambda m: tokens(m).transpose(0, 1).flatten(0, 1), lambda t: t.view(9, -1, 6).transpose(0, 1)
    ),
}


@pytest.mark.parametrize("family", [*SHARING, *NOT_SHARING])
def test_norms_and_heads_share_one_pass_where_that_is_right(family):
    model = with_sites((SHARING | NOT_SHARING)[family]())
    x = torch.rand(len(SITES), 3, 8, 8)
    same(model.outputs(x, SITES), apart(model, x, SITES))
    assert (model.mixed(model.domains) is not None) == (family in SHARING)


def test_a_domain_may_own_any_part_of_the_head_and_no_weight_is_copied():
    model = with_sites(SHARING["channels first"]())
    head = model.net.head
    domains = [{"head.bias": head.bias + 1}, {}, {"head.weight": 2 * head.weight}]
    mixed = model.mixed(["a"])
    tables = mixed.tables(domains)
    x = torch.rand(1, 3, 8, 8)
    base = logits(model, x)
    wanted = torch.cat([base + 1, base, 2 * base - head.bias])
    same(mixed(x.expand(3, -1, -1, -1), torch.arange(3), tables), wanted)
    assert [t.data_ptr() for t in tables["head"].values() if t.shape == head.weight.shape] == [
        domains[2]["head.weight"].data_ptr()
    ]


def test_one_graph_serves_norms_and_heads_and_never_answers_for_a_bad_domain(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Gather(OpRun):
        """As on CUDA, where an index out of range gives zeros."""

        def _run(self, data, indices, axis=0):
            padded = np.concatenate([data, np.zeros_like(data.take([0], axis))], axis)
            return (padded.take(np.where(indices < 0, indices - 1, indices), axis, mode="wrap"),)

    model = with_sites(SHARING["a row a token"]())
    domains = acclimate.export(model, tmp_path / "all.onnx")["domains"]
    x = torch.rand(len(SITES), 3, 8, 8)
    inputs = {"image": x.numpy(), "domain": np.array([domains.index(name) for name in SITES])}
    wanted = apart(model, x, SITES)
    same(torch.tensor(runtime.InferenceSession(tmp_path / "all.onnx").run(None, inputs)[0]), wanted)

    inputs["domain"][:2] = 3, -1
    [found] = ReferenceEvaluator(str(tmp_path / "all.onnx"), new_ops=[Gather]).run(None, inputs)
    assert np.isnan(found[:2]).all()
    same(torch.tensor(found[2:]), wanted[2:])


def tied_to_the_cpu():
    offsets = torch.arange(6.0).view(6, 1, 1)  # no buffer, so the program holds it as a constant

    def arrange(maps):
        made = torch.ones(maps.shape, device=maps.device) + torch.zeros_like(maps, device=maps.device)
        return (maps + made + offsets.to(maps.device)).to(maps.device, torch.float32)

    return Tokens(nn.GroupNorm(2, 6), arrange)


@pytest.mark.parametrize("make", [vit, swin, tied_to_the_cpu])
def test_a_program_moves_to_another_device(tmp_path, make):
    model = with_sites(make())
    acclimate.export(model, tmp_path / "a.pt2", "a")
    module = torch.export.load(tmp_path / "a.pt2").module()
    x = torch.rand(2, 3, 8, 8)
    same(module(x), model.outputs(x, ["a", "a"]))
    assert module.to("meta")(x.to("meta")).is_meta


def test_mask2former_gives_the_publishers_classes_and_takes_an_adapter(tmp_path):
    stages = [f"stage{number}" for number in range(1, 5)]
    swin = transformers.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_features=stages)
    widths = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "dim_feedforward": 16}
    counts = {"encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2, "num_queries": 5, "num_labels": 3}
    config = transformers.Mask2FormerConfig(backbone_config=swin, encoder_feedforward_dim=16, **widths, **counts)
    net = transformers.Mask2FormerForUniversalSegmentation(config).eval()
    for layer in net.modules():  # so that the queries differ
        if isinstance(layer, torch.nn.Embedding):
            torch.nn.init.normal_(layer.weight)
    net.save_pretrained(tmp_path)
    with pytest.raises(acclimate.InputError, match="has no preprocessor_config"):
        acclimate.load(f"hf:{tmp_path}")
    processor = transformers.Mask2FormerImageProcessor(size={"height": 64, "width": 64})
    processor.save_pretrained(tmp_path)
    images = torch.nn.functional.interpolate(torch.randint(256, (4, 3, 4, 4), dtype=torch.uint8), 64)
    outputs = net(processor(list(images), return_tensors="pt")["pixel_values"])
    wanted = torch.stack(processor.post_process_semantic_segmentation(outputs, [(64, 64)] * 4))
    acclimate.load(f"hf:{tmp_path}").save(tmp_path / "base")
    model = acclimate.load(tmp_path / "base")
    assert (model.predict(images).argmax(1) == wanted).float().mean() > 0.9
    acclimate.adapt(model, acclimate.Data((images, wanted), check=False), method="supervised", steps=2, batch_size=2)
    assert not torch.equal(model.predict(images, "target"), model.predict(images))
