"""Each family gives its publisher's boxes through its publisher's resizing, and trains on its publisher's loss."""

import os

import pytest
import torch
import torchvision.models.detection as tv
import transformers
from helpers.detection import scenes
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.backbones.detectors import building
from acclimate.backbones.layers import is_frozen
from acclimate.engine.inputs import load_inputs


def photo(height, width):
    picture = Image.fromarray(load_sample_image("china.jpg")).resize((width, height))
    return torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(height, width, 3).permute(2, 0, 1)


def assert_same_boxes(ours, theirs, within=0.01):
    """In any order, as scores may tie."""
    assert len(ours["boxes"]) == len(theirs["boxes"]) > 0
    rows = [torch.cat([s["boxes"], 100 * s["scores"][:, None], s["labels"][:, None]], 1) for s in (ours, theirs)]
    assert (rows[0][:, None] - rows[1]).abs().amax(2).amin(1).max() < within


def assert_adapts(model, first_label=0):
    """Its own loss moves every scale that comes before it, and the base stays as it was."""
    images, targets = scenes(3, 48, 64)
    targets = [target | {"labels": target["labels"] + first_label} for target in targets]
    targets[2] = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    before = model.predict(images[:1])[0]
    model.add("site")
    start = {name: tensor.clone() for name, tensor in model.adapter("site").tensors().items()}
    objective = acclimate.objectives.Supervised("site")
    acclimate.fit(model, {"site": (images, targets)}, [objective], steps=1, batch_size=3, calibration=0)
    first = next(name for name in start if "embeddings" not in name and name.endswith("weight"))
    assert not torch.equal(start[first], model.adapter("site").tensors()[first])
    assert_same_boxes(model.predict(images[:1])[0], before, 1e-5)


def small_backbone(norm=nn.BatchNorm2d):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), norm(8), nn.ReLU(), nn.Conv2d(8, 32, 3, 2, 1), norm(32))
    backbone.out_channels = 32
    return backbone


def torchvision_detector(kind, norm=nn.BatchNorm2d):
    anchors = tv.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"min_size": 60, "max_size": 90}
    if kind == "ssd":
        backbone = small_backbone()
        backbone.out_channels = [32]
        return tv.ssd.SSD(backbone, tv.anchor_utils.DefaultBoxGenerator([[2]]), (64, 48), 3)
    if kind == "fcos":
        return tv.FCOS(small_backbone(norm), 3, anchor_generator=anchors, score_thresh=0.01, **sizes)
    if kind == "retinanet":
        return tv.RetinaNet(small_backbone(), 3, anchor_generator=anchors, score_thresh=0.001, **sizes)
    return tv.MaskRCNN(small_backbone(FrozenBatchNorm2d), 3, rpn_anchor_generator=anchors, **sizes)


@pytest.mark.parametrize("kind", ["rcnn", "retinanet", "fcos", "ssd"])
def test_torchvision(kind):
    net = torchvision_detector(kind).eval()
    model = Adaptable(net, example=torch.rand(1, 3, 32, 32), classes=["red", "green"])
    assert model.classes == ("__background__", "red", "green")
    images = [photo(50, 70), photo(133, 61)]
    with torch.no_grad():
        for image, ours in zip(images, model.predict(images), strict=True):
            assert_same_boxes(ours, net([image / 255])[0])
    assert_adapts(model, first_label=1)
    assert "resize" not in vars(net.transform)


def test_torchvisions_frozen_norms_and_classes_come_back_from_weights_and_files(tmp_path):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    net = building.build(name, 3, frozen_eps=1e-5).eval()
    torch.save(net.state_dict(), tmp_path / "weights.pt")
    model = acclimate.load(f"torchvision:{name}", weights=tmp_path / "weights.pt", classes=["a", "b"], size=64)
    assert (model.task.name, model.preprocessing.size, model.preprocessing.longest) == ("detection", (64, 64), 2)
    model.save(tmp_path / "model.safetensors")
    again = acclimate.load(tmp_path / "model.safetensors")
    assert sum(map(is_frozen, again.net.modules())) == sum(map(is_frozen, net.modules())) > 0
    assert_same_boxes(again.predict([photo(50, 70)])[0], model.predict([photo(50, 70)])[0])


def test_a_torchvision_detector_is_built_for_its_weights_and_not_for_the_loss_beside_them(tmp_path):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.save({"loss": torch.tensor(0.3), "model": building.build(name, 3).state_dict()}, tmp_path / "last.pt")
    model = acclimate.load(f"torchvision:{name}", weights=tmp_path / "last.pt", size=64)
    assert model.backbone.width == 3
    assert not any(map(is_frozen, model.net.modules()))


def test_no_method_takes_a_sites_statistics_for_a_frozen_layers():
    """That takes DETR from an mAP50 of 46 to 3."""
    net = torchvision_detector("fcos", FrozenBatchNorm2d).eval()
    model = Adaptable(net)
    site = Data(scenes(8)[0], check=False)
    with pytest.raises(InputError, match="frozen"):
        acclimate.adapt(model, site, method="adabn")
    model.add("site")
    acclimate.fit(model, {"site": site}, [], steps=0)  # as `infer` ends
    assert torch.equal(model.adapter("site").tensors()["backbone.1.running_var"], net.backbone[1].running_var)


def test_an_export_takes_photos_of_any_size(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = Adaptable(torchvision_detector("retinanet"))
    acclimate.adapt(model, Data(scenes(8)[0], check=False), "site", method="adabn")
    acclimate.export(model, tmp_path / "site.onnx")
    image = 0.99 * photo(120, 150)[None] / 255
    (rows,) = runtime.InferenceSession(tmp_path / "site.onnx").run(["boxes"], {"image": image.numpy()})
    assert_same_boxes(model.task.inference.returned(torch.from_numpy(rows))[0], model.predict(image, "site")[0], 0.05)


def hugging_face(kind):
    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    small = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 10}
    small |= {"d_model": 32, "backbone_config": resnet, "id2label": {0: "red", 1: "green"}}
    size = {"shortest_edge": 70, "longest_edge": 110}
    if kind == "detr":
        return transformers.DetrConfig(**small), transformers.DetrImageProcessor(size=size)
    if kind == "rt-detr":
        widths = {"encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
        processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})
        return transformers.RTDetrConfig(**small, **widths), processor
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(
        **layers, image_size=[64, 96], num_detection_tokens=10, id2label=small["id2label"]
    )
    return config, transformers.YolosImageProcessor(size=size)


def publishers_boxes(net, processor, image):
    with torch.no_grad():
        outputs = net(**processor(Image.fromarray(image.permute(1, 2, 0).numpy()), return_tensors="pt"))
    return processor.post_process_object_detection(outputs, threshold=0, target_sizes=[image.shape[1:]])[0]


@pytest.mark.parametrize("kind", ["detr", "rt-detr", "yolos"])
def test_hugging_face(kind, tmp_path):
    config, processor = hugging_face(kind)
    net = transformers.AutoModelForObjectDetection.from_config(config).eval()
    for parameter in net.parameters():  # or the boxes would hardly depend on the photo
        parameter.data += 0.1 * torch.randn_like(parameter)
    net.save_pretrained(tmp_path / "repository")
    processor.save_pretrained(tmp_path / "repository")
    acclimate.load(f"hf:{tmp_path / 'repository'}").save(tmp_path / "model.safetensors")
    model = acclimate.load(tmp_path / "model.safetensors")
    assert (model.task.name, model.classes) == ("detection", ("red", "green"))
    for image in (photo(150, 170), photo(333, 161)):
        assert_same_boxes(model.predict(image[None])[0], publishers_boxes(net, processor, image))
    assert_adapts(model)
    if kind != "yolos":
        frozen = [path for path, layer in model.net.named_modules() if is_frozen(layer)]
        assert frozen
        assert {f"{path}.running_var" for path in frozen} <= model.adapter("site").tensors().keys()


def test_detr_with_its_published_weights():
    name = "facebook/detr-resnet-50"
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, size={"shortest_edge": 192, "longest_edge": 320}
        )
        model = acclimate.load(f"hf:{name}", size=192)
    except (OSError, InputError) as error:
        pytest.skip(f"cannot download {name}: {error}")
    assert (model.classes[1], model.preprocessing.longest) == ("person", 1333 / 800)
    assert_same_boxes(
        model.predict([photo(300, 400)])[0], publishers_boxes(model.net, processor, photo(300, 400)), 0.05
    )


class Head(nn.Module):
    """Shaped as ultralytics' is. It answers with boxes around whatever is brightest."""

    nc, reg_max, stride = 2, 16, torch.tensor([8.0, 32.0])

    def forward(self, images):
        at = (images[0, 0] == images[0, 0].max()).nonzero().flip(1).float()
        start, end = at.amin(0), at.amax(0) + 1
        box = torch.cat([(start + end) / 2, end - start])
        scores = torch.tensor([[0.9, 0.1], [0.8, 0.1], [0.1, 0.3], [0.0005, 0.0]])
        anchors = torch.cat([box.expand(4, 4), scores], dim=1)
        return anchors.T.expand(len(images), -1, -1), {"shape": images.shape}


class LikeYolo(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.BatchNorm2d(3), Head())
        self.names = {0: "red", 1: "green"}
        self.args = {"imgsz": 64}

    def forward(self, images):
        return self.model(images)

    def init_criterion(self):
        raise NotImplementedError


def test_yolo_is_known_by_its_shape_and_its_border_never_counts():
    model = Adaptable(LikeYolo())
    assert (model.task.name, model.classes, model.preprocessing.size) == ("detection", ("red", "green"), (64, 64))
    image = torch.zeros(1, 3, 80, 128, dtype=torch.uint8)
    image[..., 20:40, 30:70] = 255
    (found,) = model.predict(image)  # at 40×64, between two borders of 12
    assert found["boxes"].round().tolist() == [[30, 20, 70, 40]] * 2
    assert (found["labels"].tolist(), found["scores"].tolist()) == ([0, 1], pytest.approx([0.9, 0.3]))

    plain = [torch.full((3, *size), 200, dtype=torch.uint8) for size in [(80, 128), (128, 70), (30, 128)] * 3]
    assert load_inputs(model, (plain, None), labelled=False, seed=0).stored(slice(None)).unique().tolist() == [200]
    acclimate.adapt(model, Data((plain, None), check=False), "site", method="adabn", prior=0)
    statistics = model.adapter("site").tensors()
    assert statistics["model.0.running_mean"].tolist() == pytest.approx([200 / 255] * 3)
    assert statistics["model.0.running_var"].max() < 1e-10


@pytest.mark.parametrize("name", ["yolo11n.yaml", "yolo26n.yaml"])
def test_ultralytics_itself(name, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {**os.environ, "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"})
    os.environ["YOLO_CONFIG_DIR"] = str(tmp_path)
    ultralytics = pytest.importorskip("ultralytics", reason="ultralytics is AGPL, and is never installed for the tests")
    yolo = ultralytics.YOLO(name)
    yolo.model.args["imgsz"] = 96
    for layer in yolo.model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    yolo.model.train()(torch.stack([photo(96, 96), photo(192, 192)[:, :96, :96]]) / 255)
    yolo.model.eval()
    model = Adaptable(yolo)
    image = photo(116, 192)  # halved, where OpenCV's rounding is the same as PyTorch's but for ties
    image = image[:, ::2, ::2].repeat_interleave(2, 1).repeat_interleave(2, 2)
    ours = model.predict([image])[0]
    assert_adapts(model)
    boxes = yolo.predict(Image.fromarray(image.permute(1, 2, 0).numpy()), imgsz=96, conf=0.001, verbose=False)[0].boxes
    assert_same_boxes(ours, {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls}, 0.1)


def test_what_is_no_known_detector_is_told_how_to_be_one():
    with pytest.raises(InputError, match=r"Detection\(decode=decode\)"):
        Adaptable(nn.Conv2d(3, 5, 1), example=torch.rand(1, 3, 8, 8), task="detection")
    with pytest.raises(InputError, match="is a detector, so its task is detection"):
        Adaptable(LikeYolo(), task="classification")
    task = acclimate.Detection(decode=lambda outputs: outputs)
    with pytest.raises(InputError, match="decode must return a dictionary for each image"):
        Adaptable(nn.Conv2d(3, 5, 1), example=torch.rand(1, 3, 8, 8), classes=["a"], task=task)
