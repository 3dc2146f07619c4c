"""A default install: formats whose libraries are extras, and saved hub models without the hub."""

import io
import json
import shutil
import sys
import tarfile
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from helpers import FIXTURES, write_images
from PIL import Image
from scipy.io import savemat

import acclimate
from acclimate import Data, InputError
from acclimate.datasets import downloads
from acclimate.model import formats

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
LIBRARIES = {"heic": "pillow_heif", "hdf5": "h5py", "parquet": "pyarrow"}
PIXELS = np.zeros((2, 8, 8, 3), np.uint8)


@pytest.fixture
def formats_folder(tmp_path):
    """Two images in each format."""
    for name in ("iphone/b.HEIC", "renamed/b.jpg"):
        write_images((tmp_path / name).parent, ["a.png"])
        shutil.copy(FIXTURES / "red.heic", tmp_path / name)
    pq.write_table(pa.table({"image": [(FIXTURES / "red.heic").read_bytes()] * 2}), tmp_path / "a.parquet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = PIXELS
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        file["X"] = PIXELS.transpose(0, 3, 2, 1)
    savemat(tmp_path / "old.mat", {"X": PIXELS.transpose(1, 2, 3, 0)})
    return tmp_path


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("iphone", "heic"),
        ("renamed", "heic"),
        ("a.parquet", "heic"),
        ("a.parquet", "parquet"),
        ("a.h5", "hdf5"),
        ("new.mat", "hdf5"),
    ],
)
def test_a_format_names_its_extra_and_is_read_once_that_is_there(model, formats_folder, monkeypatch, name, extra, skip):
    data = Data(formats_folder / name, skip_unreadable=skip)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, LIBRARIES[extra], None)
        with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
            acclimate.predict(model, data)
    assert len(acclimate.predict(model, data).items) == 2
    assert PROJECT["optional-dependencies"][extra][0].startswith(LIBRARIES[extra].replace("_", "-"))


def test_deep_grey_images_need_an_extra_only_for_their_compression(model, tmp_path, monkeypatch):
    grey = Image.fromarray(np.arange(0, 2**16, 64, dtype=np.uint16).reshape(32, 32))
    grey.save(tmp_path / "plain.png")
    grey.save(tmp_path / "plain.tif")
    grey.save(tmp_path / "lzw.tif", compression="tiff_lzw")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert len(acclimate.predict(model, str(tmp_path / "plain.*")).labels) == 2
    with pytest.raises(InputError, match=r"lzw\.tif needs imagecodecs.*\[codecs\]"):
        acclimate.predict(model, acclimate.Data(tmp_path / "lzw.tif", skip_unreadable=True))


def test_other_formats_need_no_extra(model, formats_folder, monkeypatch):
    for library in LIBRARIES.values():
        monkeypatch.setitem(sys.modules, library, None)
    (formats_folder / "iphone" / "b.HEIC").write_text("damaged")
    assert acclimate.predict(model, Data(formats_folder / "iphone", skip_unreadable=True)).items == ["a.png"]
    assert len(acclimate.predict(model, formats_folder / "old.mat").items) == 2


def archive_of(path, *members):
    with tarfile.open(path, "w:gz") as tar:
        for member in members:
            tar.addfile(member, io.BytesIO())
    return path


def test_an_archive_gives_plain_files_within_its_folder_only(tmp_path):
    link = tarfile.TarInfo("mnist_m/link")
    link.type = tarfile.SYMTYPE
    link.linkname = str(tmp_path)
    with pytest.raises(InputError, match="outside"):
        downloads._unpacked(archive_of(tmp_path / "bad.tar.gz", tarfile.TarInfo("../outside")))
    assert [path.name for path in tmp_path.iterdir()] == ["bad.tar.gz"]
    folder = downloads._unpacked(archive_of(tmp_path / "good.tar.gz", link, tarfile.TarInfo("mnist_m/a")))
    assert [path.name for path in folder.iterdir()] == ["a"]


@pytest.fixture
def timm_repository(tmp_path, monkeypatch):
    """Stands in for the hub, which has the repository me/tiny until its folder is removed."""
    timm = pytest.importorskip("timm")
    folder = tmp_path / "repository"
    folder.mkdir()

    def download(repo_id, filename, **options):
        if not (folder / filename).exists():
            raise OSError("offline")
        return str(folder / filename)

    def publish(architecture, size, arguments):
        net = timm.create_model(architecture, num_classes=3, **arguments)
        described = {"input_size": [3, size, size], "fixed_input_size": "vit" in architecture}
        config = {"architecture": architecture, "num_classes": 3, "model_args": arguments, "pretrained_cfg": described}
        (folder / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
        return folder

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return publish


@pytest.mark.parametrize(
    ("architecture", "arguments", "task"),
    [
        ("test_vit", {"depth": 1, "img_size": 32}, None),
        ("test_resnet", {"act_layer": "silu"}, None),
        ("test_resnet", {"act_layer": "silu"}, "segmentation"),
    ],
)
def test_a_model_from_a_timm_repository_opens_offline(timm_repository, tmp_path, architecture, arguments, task):
    repository = timm_repository(architecture, 32, arguments)
    model = acclimate.load("timm:me/tiny", task=task)
    model.save(tmp_path / "model")
    shutil.rmtree(repository)
    images = torch.rand(2, *model.inputs.shape)
    with torch.no_grad():
        assert torch.equal(acclimate.load(tmp_path / "model")["source"](images), model["source"](images))


def test_a_timm_repository_takes_own_weights_and_its_older_files_open(timm_repository, tmp_path):
    repository = timm_repository("test_resnet", 32, {})
    weights = safetensors.torch.load_file(repository / "model.safetensors")
    safetensors.torch.save_file(
        {f"module.{name}": tensor for name, tensor in weights.items()}, tmp_path / "own.safetensors"
    )
    model = acclimate.load("timm:me/tiny", weights=tmp_path / "own.safetensors")
    model.save(tmp_path / "model")
    header, tensors = formats.read(tmp_path / "model", formats.ModelHeader)
    formats.write(tmp_path / "older", header.model_copy(update={"config": None}), tensors)
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(acclimate.load(tmp_path / "older").predict(images), model.predict(images))


@pytest.mark.parametrize(
    "name", ["timm:test_resnet", "hf:timm/test_resnet.r160_in1k", "torchvision:squeezenet1_1", "hf:"]
)
def test_other_hub_models_open_offline(name, tmp_path, monkeypatch):
    def offline(*args, **options):
        raise OSError("offline")

    if name == "hf:":
        library = pytest.importorskip("transformers")
        config = library.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        net = library.ResNetForImageClassification(config)
        net.save_pretrained(tmp_path / "hub")
        name += str(tmp_path / "hub")
    elif name.startswith("torchvision"):
        net = pytest.importorskip("torchvision.models").squeezenet1_1()
    else:
        net = pytest.importorskip("timm").create_model("test_resnet")
    monkeypatch.setattr("socket.getaddrinfo", offline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    torch.save(net.state_dict(), tmp_path / "own.pth")
    model = acclimate.load(name, weights=tmp_path / "own.pth", preprocessing=acclimate.Preprocessing(size=32))
    model.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(acclimate.load(tmp_path / "model").predict(images), model.predict(images))
