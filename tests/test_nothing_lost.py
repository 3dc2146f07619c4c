"""No input is overwritten, and no image or label is dropped or misread without a word."""

import io
import json
import os
import re
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import small_model, small_net, write_images
from helpers.files import read
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import acclimate
from acclimate import InputError
from acclimate.data.readers import decode
from acclimate.support.files import cache_folder, write_text

posix = pytest.mark.skipif(os.name != "posix", reason="uses links, pipes and modes")
OWN = "helpers:small_net --weights w.pt --classes names.txt --preprocessing input.toml"


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        *((f"predict {OWN} in --out", name) for name in ("w.pt", "names.txt", "input.toml", "in/a/1.png")),
        (f"predict {OWN} in/*/*.png --out", "in/a/1.png"),
        (f"predict {OWN} data.h5:test --out", "data.h5"),
        (f"adapt {OWN} in --config run.toml --out a --report", "run.toml"),
        (f"adapt {OWN} in --labels list.csv --out", "hard-link"),
        (f"compare {OWN} in --labels list.csv --adapter a --report", "list.csv"),
        ("train in --out m --target", "data.h5=data.h5:test"),
    ],
)
def test_no_output_flag_overwrites_an_input(cli, tmp_path, line, victim):
    torch.save(small_net().state_dict(), "w.pt")
    write_images(tmp_path / "in", ["a/1.png"])
    Path("names.txt").write_text("a\nb\nc")
    Path("input.toml").write_text("size = 8")
    for name in ("run.toml", "list.csv", "data.h5"):
        Path(name).write_text("precious")
    os.link("list.csv", "hard-link")
    assert re.search("is also an input|remove it first", cli(line, victim, code=2).err)


@posix
def test_links_pipes_and_permissions_of_an_output_stay(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o600)
    os.mkfifo(pipe)
    writer = threading.Thread(target=write_text, args=(pipe, "through"))
    writer.start()
    assert pipe.read_text() == "through"
    writer.join()
    assert pipe.is_fifo()


@posix
def test_broken_and_circular_links(tmp_path, capsys):
    write_images(tmp_path, ["0/a.png", "1/b.png", "2/c.png"])
    for here in "012":
        for there in "012":
            (tmp_path / here / f"to {there}").symlink_to(tmp_path / there)
    assert read(tmp_path).items == ["0/a.png", "1/b.png", "2/c.png"]
    for name in ("3", "0/gone.png"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
        with pytest.raises(InputError, match=f"{name} is a link.*--skip-unreadable"):
            read(tmp_path)
        assert len(read(tmp_path, skip_unreadable=True)) == 3
        assert name in capsys.readouterr().err
        (tmp_path / name).unlink()


def test_an_unreadable_folder_is_named(tmp_path, monkeypatch):
    def guarded(path, scandir=os.scandir):
        if Path(path).name == "1":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    write_images(tmp_path, ["0/a.png", "1/b.png"])
    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(InputError, match=r"Cannot read the folder .*1: Permission denied"):
        read(tmp_path)


def test_splits_are_not_classes_and_a_glob_takes_the_right_folder(tmp_path):
    write_images(tmp_path, ["train/0/a.png", "test/1/b.png", "extra/2/c.png"])
    with pytest.raises(InputError, match="holds splits"):
        read(tmp_path, classes=None)
    for pattern in ("*/*/*.png", "*/*"):
        assert read(f"{tmp_path}/{pattern}").labels.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('b.png,"dog\nc.png,cat', "line 3: a quote"),
        ('"b.png,dog\nc.png,cat', "line 3: a quote"),
        ("b.pgn,dog\nc.png,cat", "line 3: there is no image 'b.pgn'"),
        ("b.png;dog\nc.png,cat", "line 3 has another separator"),
        ("dog,b.png\nc.png,cat", "line 3 has another separator or order"),
    ],
)
def test_no_row_of_a_list_is_lost(tmp_path, rows, message):
    write_images(tmp_path / "in", ["a.png", "b.png", "c.png"])
    (tmp_path / "list.csv").write_text(f"file,label\na.png,cat\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "in", ("cat", "dog"), labels=tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("EU", "NA"), "utf-8"),
        (("кошка", "собака"), "cp1251"),
        (("いぬ", "ねこ"), "shift_jis"),
        (("café", "grün"), "cp1252"),
    ],
)
def test_class_names_come_through(tmp_path, names, encoding):
    write_images(tmp_path / "in", ["a.png", "b.png"])
    (tmp_path / "list.csv").write_bytes(f"file,label\na.png,{names[0]}\nb.png,{names[1]}\n".encode(encoding))
    for classes in (None, names):
        images = read(tmp_path / "in", classes, labels=tmp_path / "list.csv")
        assert (images.classes, images.labels.tolist()) == (names, [0, 1])


def test_one_image_is_not_taken_for_its_rows():
    with pytest.raises(InputError, match=r"is one image.*image\[None\]"):
        small_model().predict(np.zeros((8, 8, 3), np.uint8))


def test_joined_datasets_keep_their_own_class_names():
    def dataset(*names):
        made = TensorDataset(torch.zeros(len(names), 1, 4, 4), torch.arange(len(names)))
        made.classes = names
        return made

    assert read(DataLoader(ConcatDataset([dataset("3", "5")] * 2))).labels.tolist() == [3, 5, 3, 5]
    assert read(Subset(ConcatDataset([dataset("3", "5"), dataset("7")]), [2, 0])).labels.tolist() == [7, 3]


def decoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return decode.decode(buffer, "image")[0, 0].flatten().tolist()


def test_a_mistyped_exif_field_does_not_stop_the_turn():
    # The orientation 6, then a resolution that is stored as text.
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert decoded(Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), "PNG", exif=exif) == [3, 1, 4, 2]


def test_a_photo_over_pillows_limit_is_read_smaller(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(decode, "REDUCED_PIXELS", 64)
    for kind in ("JPEG", "PNG"):
        assert decoded(Image.new("L", (16, 16), 128), kind) == [128] * 64
    assert Image.MAX_IMAGE_PIXELS == 10


def test_parquet_with_paths_fine_labels_and_repeated_names(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    about = {"info": {"features": {"fine_label": {"names": ["crane", "owl", "crane"]}}}}
    for images in (
        ["a.png", "b.png"],
        pa.array(
            [{"bytes": None, "path": n} for n in ("a.png", "b.png")],
            pa.struct({"bytes": pa.binary(), "path": pa.string()}),
        ),
    ):
        table = pa.table({"img": images, "fine_label": [2, 0], "coarse_label": [0, 0]})
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), tmp_path / "a.parquet")
        found = read(tmp_path / "a.parquet", classes=None)
        assert (found.classes, found.labels.tolist()) == (("crane (0)", "crane (2)"), [1, 0])
        assert torch.equal(found.pixels, read(tmp_path / "*.png").pixels)


def test_matlab_7_3(tmp_path):
    images = np.arange(32, dtype=np.uint8).reshape(4, 4, 1, 2)
    with h5py.File(tmp_path / "test_32x32.mat", "w", userblock_size=512) as file:
        file["X"], file["y"] = images.T, np.array([[10.0, 1]])
    found = read(tmp_path / "test_32x32.mat")
    assert (found.labels.tolist(), found.pixels[1, 0].tolist()) == ([0, 1], images[..., 0, 1].tolist())


def test_an_empty_cache_record_is_made_again(tmp_path):
    expected = read(write_images(tmp_path, ["0/a.png"])).pixels.clone()
    for record in (cache_folder() / "decoded").glob("*.json"):
        record.write_text("")
    assert torch.equal(read(tmp_path).pixels, expected)


def test_names_are_safe_on_any_terminal(cli, model):
    model.classes = ("猫", "\x1b[2J", *model.classes[2:])
    model.save("base")
    command = [sys.executable, "-m", "acclimate", "inspect", "base"]
    shown = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    ).stdout
    assert rb"\u732b, \x1b[2J" in shown
    assert acclimate.load("base").classes[:2] == ("猫", "\x1b[2J")


def test_an_output_replaces_only_its_own_kind(cli, model, handwriting):
    np.savez("site.npz", images=handwriting.test[0][:16])
    model.save("base")
    model.save("other.safetensors")
    lines = {
        "site": "adapt base site.npz --method adabn --out",
        "folded.safetensors": "export base --out",
        "table.csv": "predict base site.npz --out",
        "page.html": "check base site.npz --report",
    }
    for own, line in lines.items():
        cli(line, own)
        cli(line, own)
        for other in {*lines, "other.safetensors"} - {own}:
            before = Path(other).exists() and Path(other).read_bytes()
            assert not before or "remove it first" in cli(line, other, code=2).err
            assert not before or Path(other).read_bytes() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",source,", ",source,1", 1),
        lambda text: f"confirmed,{text}",
        lambda text: "x" * 2**18 + text,  # longer than a cell that the csv module reads
    ],
)
def test_corrected_predictions_are_kept(model, handwriting, tmp_path, change):
    predictions = acclimate.predict(model, handwriting.test[0][:4])
    predictions.save(path := tmp_path / "labels.csv")
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match="has been corrected"):
        predictions.save(path)
