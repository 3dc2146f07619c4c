"""Label lists, tables of pixels, unreadable images and downloads."""

import bz2
import functools
import gzip
import hashlib
import shutil
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIXTURES, write_images
from helpers.files import read
from hypothesis import given
from hypothesis import strategies as st

import acclimate
from acclimate import InputError
from acclimate.datasets import downloads

NAMES = ["a 1.png", "sub/B.JPG", "007.png"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label\na 1.png,café\nsub/B.JPG,dog\n", "utf-8"),
        ("Site 4;;\r\n\r\nLabel;Note;FILE\r\nCafé;x;a 1.png\r\n;;\r\nDog;;sub\\b.jpg\r\nTotal;;2\r\n", "cp1252"),
        ("a 1.png\tcafé\nB.JPG\tdog\n007.png\t\n", "utf-16"),
        ("a 1.png café\n/mnt/old/sub/B.JPG   dog\n", "utf-8-sig"),
        (',id,class\n0,"a 1",0\n1,B,1.0\n2,7,NA\n', "utf-8"),
    ],
)
def test_label_lists_as_they_are_saved(tmp_path, text, encoding):
    write_images(tmp_path / "in", NAMES)
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    images = read(tmp_path / "in", ("café", "dog"), labels=tmp_path / "list.csv")
    assert dict(zip(images.items, images.labels.tolist(), strict=True)) == dict(zip(NAMES, [0, 1, -1], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("007.png,1\ngone.png,2", "line 2: there is no image 'gone.png'"),
        ("007.png,1\n007.png,2", "labelled both"),
        ("007.png,1,2\na 1.png,3,4", "which column"),
        ("007.png,1\nx.png,2", "could be p/x.png, q/x.png"),
        ("hello", "needs rows of a file and its label"),
    ],
)
def test_ambiguous_lists_are_refused(tmp_path, text, message):
    write_images(tmp_path / "in", [*NAMES, "p/x.png", "q/x.png"])
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "in", labels=tmp_path / "list.csv")


@given(st.binary(max_size=60) | st.text('0,;: \n".png7-', max_size=200).map(str.encode))
def test_any_bytes_are_read_or_refused(tmp_path_factory, content):
    folder = write_images(tmp_path_factory.mktemp("any"), ["7.png"])
    for suffix in (".csv", ".gz", ".bz2", ".npz", ".npy", ".mat", ".h5", ".parquet", ".jpg", "-idx3-ubyte"):
        (folder / f"x{suffix}").write_bytes(content)
        with pytest.raises(InputError):
            read(folder / f"x{suffix}", classes=("cat",))


PIXELS = np.arange(32).reshape(2, 16) * 8


@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: [",".join(map(str, [y, *x])) for y, x in rows],
        lambda rows: (
            ["Scans", "", ";".join([*(f"p{n}" for n in range(16)), "Label"])]
            + [";".join([*(f"{v / 255:.5f}".replace(".", ",") for v in x), str(y)]) for y, x in rows]
        ),
        lambda rows: (
            [",".join(map(str, ["file", "label", *range(16), "Remarks"]))]
            + [",".join(map(str, [f"scan {y}", y, *x, "checked" * (y == 3)])) for y, x in rows]
        ),
        lambda rows: [" ".join([str(y), *(f"{n + 1}:{v}" for n, v in enumerate(x) if v)]) for y, x in rows],
    ],
)
def test_rows_of_pixels(tmp_path, layout):
    pixels = PIXELS + 1
    (tmp_path / "x.gz").write_bytes(gzip.compress("\n".join(layout(list(zip([3, 5], pixels, strict=True)))).encode()))
    images = read(tmp_path / "x.gz")
    assert images.labels.tolist() == [3, 5]
    torch.testing.assert_close(next(images.batches(2)).flatten(1), torch.tensor(pixels) / 255, atol=1e-4, rtol=0)


def test_public_formats_as_they_lie(real_data, tmp_path):
    if not (formats := real_data / "formats").is_dir():
        pytest.skip("ACCLIMATE_DATA has no formats")
    for file, name, size, count in (
        ("t10k-images-idx3-ubyte.gz", "mnist", 28, 10_000),
        ("mnist_test_pixelcols.parquet", "mnist", 28, 10_000),
        ("mnist_test_10.csv", "mnist", 28, 10),
        ("usps.h5", "usps", 16, 2007),
        ("zip.test.gz", "usps", 16, 2007),
        ("usps.t", "usps", 16, 299),
        ("svhn_test200_32x32.mat", "svhn", 32, 200),
    ):
        found, known = read(formats / file, size=size), read(f"{name}:test", size=size)[:count]
        assert torch.equal(found.labels, known.labels), file
        assert (next(found.batches(10)) - next(known.batches(10))).abs().mean() < 0.12, (
            file
        )  # one copy of USPS is blurred
    assert len(read(f"{formats}/usps.h5:train")) == 7291
    folder, listed = read(formats / "mnist-pngs"), read(formats / "mnist-pngs" / "test.csv")
    assert sorted(zip(folder.items, folder.labels, strict=True)) == sorted(
        zip(listed.items, listed.labels, strict=True)
    )
    for path in ("", "mnist_m_test", "mnist_m_test_labels.txt"):
        assert read(formats / "flat-with-list" / path).labels[:3].tolist() == [7, 2, 1]


def test_unreadable_images_are_named_or_skipped(tmp_path, capsys):
    write_images(tmp_path, ["0/a.png", "1/c.png"])
    shutil.copy(FIXTURES / "red.heic", tmp_path / "1" / "d.HEIC")
    (tmp_path / "0" / "b.jpg").write_text("not an image")
    for _ in ("decoded", "cached"):
        with pytest.raises(InputError, match=r"b\.jpg.*--skip-unreadable"):
            read(tmp_path)
        images = read(tmp_path, skip_unreadable=True)
        assert (images.items, images.labels.tolist()) == (["0/a.png", "1/c.png", "1/d.HEIC"], [0, 1, 1])
        assert "b.jpg" in capsys.readouterr().err
    assert next(images.batches(3))[2].mean().item() == pytest.approx(88 / 255, abs=0.02)
    with pytest.raises(InputError, match="no readable images"):
        read(tmp_path / "0" / "b.jpg", skip_unreadable=True)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves small files under the real names, from loopback."""
    root = tmp_path / "mirror"
    write_images(tmp_path, ["mnist_m/mnist_m_test/00.png"])
    (tmp_path / "mnist_m" / "mnist_m_test_labels.txt").write_text("00.png 4\n")
    contents = {
        "t10k-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 0x803, 1, 4, 4) + bytes(16)),
        "t10k-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2IB", 0x801, 1, 4)),
        "usps.t.bz2": bz2.compress(" ".join(["5", *(f"{n}:-1" for n in range(1, 257))]).encode()),
        "mnist_m.tar.gz": Path(shutil.make_archive(tmp_path / "m", "gztar", tmp_path, "mnist_m")).read_bytes(),
    }
    for name in ("mnist", "usps", "mnist-m"):
        (root / name).mkdir(parents=True)
        for file in (sums := downloads.SETS[name][1]["test"]):
            (root / name / file).write_bytes(contents[file])
            monkeypatch.setitem(sums, file, hashlib.md5(contents[file]).hexdigest())
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("ACCLIMATE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("ACCLIMATE_DATA", raising=False)
        monkeypatch.delenv("ACCLIMATE_OFFLINE")
        yield root
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "usps", "mnist-m"])
def test_downloads_happen_once(mirror, name):
    assert read(f"{name}:test").labels.tolist() == [4]
    shutil.rmtree(mirror)
    assert read(f"{name}:test").labels.tolist() == [4]


def test_a_failed_download_says_which_file_to_put_where(mirror, tmp_path):
    (mirror / "usps" / "usps.t.bz2").write_text("damaged")
    for name, file in (("usps", "usps.t.bz2"), ("svhn", "test_32x32.mat")):
        with pytest.raises(InputError, match=f"Save http.* as .*{file}"):
            read(f"{name}:test")
        assert not (tmp_path / "cache" / "downloads" / name / file).exists()


def test_the_published_checksums_fit_the_real_files(real_data):
    for file, md5 in downloads.SETS["mnist"][1]["test"].items():
        if not (real_data / "formats" / file).exists():
            pytest.skip("ACCLIMATE_DATA has no formats")
        assert hashlib.md5((real_data / "formats" / file).read_bytes()).hexdigest() == md5


def test_spellings_of_one_class():
    images, labels = torch.rand(4, 3, 32, 32), np.array(["café", "cafe\u0301", "a", "A"])
    model = acclimate.train((images, labels), "digit-8", steps=1)
    assert model.classes == ("A", "a", "café")
    assert list(acclimate.evaluate(model, (images[:2], np.array(["CAFE\u0301", "ｃａｆé"]))).per_class) == ["café"]
