"""Reading data, matching labels, noise and batching."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from helpers import write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from acclimate import Data, InputError, Preprocessing
from acclimate.data.images import CPU
from acclimate.data.loading import load_images
from acclimate.data.noise import Noise
from acclimate.data.readers import arrays, decode, folders
from acclimate.data.stream import Stream
from acclimate.datasets.rendered import render

WANTED = Preprocessing(size=8)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
LABELS = np.array([0, 0, 1, 1, 2, 2])


def load(data, classes=None, labelled=True, wanted=WANTED, **options):
    return load_images(data, wanted, classes, labelled=labelled, **options)


def pixels(images):
    return torch.cat(list(images.batches(4)))


def names(images):
    return [images.classes[label] for label in images.labels]


def write_parquet(path, rows=range(6), class_names=None):
    def png(array):
        Image.fromarray(array).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    table = pa.table({"image": [{"bytes": png(PIXELS[i]), "path": f"{i}.png"} for i in rows], "label": LABELS[rows]})
    about = {"info": {"features": {"label": {"names": class_names}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), path)
    return path


def as_folder(root):
    for row, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{row}.PNG")
    for stray in ("Thumbs.db", "0/._0.png", "0/notes.txt"):
        (root / stray).write_text("not an image")
    return root


def as_npz(root, images=PIXELS, **more):
    np.savez(root / "data.npz", **({"images": images, "labels": LABELS} | more))
    return root / "data.npz"


def as_shards(root):
    write_parquet(root / "a-0.parquet", range(4))
    write_parquet(root / "a-1.parquet", range(4, 6))
    return str(root / "a-*")


def as_mat(root):
    scipy.io.savemat(
        root / "test_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    )
    return root / "test_32x32.mat"


FORMS = {
    "folder": as_folder,
    "glob": lambda root: str(as_folder(root) / "*" / "*.PNG"),
    "npz": as_npz,
    "npz channels first": lambda root: as_npz(root, PIXELS.transpose(0, 3, 1, 2)),
    "npz 0 to 1": lambda root: as_npz(root, PIXELS / 255),
    "npz -1 to 1": lambda root: as_npz(root, PIXELS / 127.5 - 1),
    "npz float 0 to 255": lambda root: as_npz(root, PIXELS.astype(float)),
    "npz 16 bits": lambda root: as_npz(root, PIXELS.astype(np.uint16) * 257),
    "npz one-hot": lambda root: as_npz(root, labels=np.eye(3)[LABELS]),
    "parquet": lambda root: write_parquet(root / "a.parquet"),
    "shards": as_shards,
    "mat": as_mat,
    "arrays": lambda _: (PIXELS, LABELS),
    "tensors": lambda _: (EXPECTED, LABELS.tolist()),
    "dataset": lambda _: TensorDataset(EXPECTED, torch.from_numpy(LABELS)),
    "loader": lambda _: DataLoader(TensorDataset(EXPECTED, torch.from_numpy(LABELS)), batch_size=4),
    "records": lambda _: [{"image": Image.fromarray(x), "label": y} for x, y in zip(PIXELS, LABELS, strict=True)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images(form, tmp_path):
    images = load(FORMS[form](tmp_path))
    torch.testing.assert_close(pixels(images), EXPECTED)
    assert names(images) == list("001122")


def test_named_splits(tmp_path, monkeypatch):
    as_folder(tmp_path / "pets" / "test")
    write_parquet(tmp_path / "pets" / "train-00000.parquet", class_names=["dog", "cat", "ant"])
    monkeypatch.setenv("ACCLIMATE_DATA", str(tmp_path))
    assert names(load("pets:train")) == ["dog", "dog", "cat", "cat", "ant", "ant"]
    assert len(load("pets:test")) == 6
    with pytest.raises(InputError, match=r"pets.val\*"):
        load("pets:val")


@pytest.mark.parametrize("shards", [[[0, 1, 0]], [[0, 1], [0]]])
def test_parquet_rows_of_one_name_are_told_apart_by_their_numbers(tmp_path, shards):
    (tmp_path / "rows").mkdir()
    for number, rows in enumerate(shards):
        write_parquet(tmp_path / "rows" / f"{number}.parquet", rows)
    (tmp_path / "labels.csv").write_text("0.png,cat\n1.png,dog\n")
    data = Data(tmp_path / "rows" / "*.parquet", labels=tmp_path / "labels.csv")
    with pytest.raises(InputError, match=r"could be 0/0.png, 2/0.png"):
        load(data)
    (tmp_path / "labels.csv").write_text("2/0.png,ant\n0/0.png,cat\n1.png,dog\n")
    assert names(load(data)) == ["cat", "dog", "ant"]


def test_an_unreadable_row_is_skipped_among_files_of_arrays(tmp_path):
    white = io.BytesIO()
    Image.new("RGB", (4, 4), "white").save(white, "PNG")
    cells = [{"bytes": b"damaged", "path": "bad.png"}, {"bytes": white.getvalue(), "path": "good.png"}]
    pq.write_table(pa.table({"image": cells}), tmp_path / "a.parquet")
    for level in (51, 102):  # the second run must not find the first one's pixels in the cache
        np.save(tmp_path / "b.npy", np.full((2, 5, 5, 3), level, np.uint8))
        images = load(Data(tmp_path / "[ab].*", skip_unreadable=True), labelled=False)
        assert pixels(images).mean((1, 2, 3)).tolist() == pytest.approx([1, level / 255, level / 255])


def test_grey_and_any_size(tmp_path):
    Image.new("L", (31, 17), 51).save(tmp_path / "a.png")
    Image.new("RGB", (4, 4), (255, 0, 0)).save(tmp_path / "b.png")
    Image.fromarray(np.full((9, 9), 13107, np.uint16)).save(tmp_path / "c.png")
    colour = pixels(load(tmp_path, labelled=False))
    assert colour.mean((2, 3)).flatten().tolist() == pytest.approx([0.2] * 3 + [1, 0, 0] + [0.2] * 3)
    grey = pixels(load(tmp_path, labelled=False, wanted=Preprocessing(size=(5, 6), channels=1)))
    assert grey.shape == (3, 1, 5, 6)
    assert grey.mean((1, 2, 3)).tolist() == pytest.approx([0.2, 0.299, 0.2], abs=0.002)


def test_classes_map_by_name(tmp_path):
    write_images(tmp_path, ["Ant/1.png", "dog/1.png", "unlabelled/1.png", "loose.png"])
    images = load(tmp_path, ["ant", "cat", "dog"])
    assert (images.items, images.labels.tolist()) == (["Ant/1.png", "dog/1.png"], [0, 2])
    assert len(load(tmp_path, labelled=False)) == 4
    with pytest.raises(InputError, match="unknown class 'dog'"):
        load(tmp_path, ["ant", "cat"])


def test_a_datasets_own_class_names_are_used():
    dataset = TensorDataset(EXPECTED[:2], torch.tensor([0, 1]))
    dataset.classes = ["ant", "dog"]
    assert load(DataLoader(dataset), ["ant", "cat", "dog"]).labels.tolist() == [0, 2]


def test_images_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    decoded = []
    monkeypatch.setattr(folders, "stored", lambda *args: decoded.append(args) or decode.stored(*args))
    as_folder(tmp_path)
    assert torch.equal(pixels(load(tmp_path)), pixels(load(tmp_path)))
    assert len(decoded) == 6
    Image.new("RGB", (8, 8)).save(tmp_path / "0" / "0.PNG")
    assert pixels(load(tmp_path))[0].max() == 0


def test_a_limit_is_a_seeded_subset_in_order(tmp_path):
    data = Data(as_shards(tmp_path), limit=3)
    subsets = [load(data, seed=seed) for seed in (0, 0, 1)]
    assert subsets[0].items == subsets[1].items == sorted(subsets[0].items) != subsets[2].items
    torch.testing.assert_close(pixels(subsets[0]), EXPECTED[[int(item[0]) for item in subsets[0].items]])


def truncated(path):
    path.write_bytes(path.read_bytes()[:-90])
    return path


def with_nan(root):
    values = PIXELS / 255
    values[4, 1, 1] = np.nan
    return as_npz(root, values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: root / "gone.npz", "gone.npz' does not exist"),
        (lambda root: root, "holds no image files"),
        (lambda root: as_npz(root).parent, "It holds data.npz"),
        (lambda root: truncated(as_npz(root)), "Cannot read .*data.npz"),
        (lambda root: truncated(as_mat(root)), "Cannot read .*32x32.mat"),
        (lambda root: truncated(write_parquet(root / "a.parquet")), "Cannot read .*a.parquet"),
        (lambda root: truncated(as_folder(root) / "1" / "2.PNG").parents[1], "2.PNG"),
        (with_nan, "image 4 has NaN"),
        (lambda root: as_npz(root, PIXELS / 20 - 4), "unstandardised"),
        (lambda root: as_npz(root, PIXELS / 160), "unstandardised"),
        (lambda root: write_images(root, ["train/cat/1.png", "val/cat/1.png"]), "splits, not classes"),
        (lambda root: as_npz(root, labels=LABELS[:5]), "6 images but 5 labels"),
        (lambda root: as_npz(root, labels=LABELS + 0.5), "neither a class name nor a whole number"),
        (lambda root: as_npz(root, np.array([{}] * 6)), "Cannot read .*allow_pickle"),
        (lambda root: as_npz(root, np.zeros((6, 7))), "not a set of images"),
        (lambda root: write_images(root, ["a.png"]), "has no labels"),
        (lambda _: 3, "Cannot read images from a int"),
    ],
)
def test_bad_data_is_named(make, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(make(tmp_path))


def test_oversized_input_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_BYTES", 100)
    monkeypatch.setattr(decode, "MAX_PIXELS", 63)
    for data in (as_npz(tmp_path), as_mat(tmp_path), as_folder(tmp_path)):
        with pytest.raises(InputError, match="over the limit"):
            load(data)


def test_gaussian_noise_is_an_unclipped_standard_deviation():
    noisy = Noise.parse("gaussian:0.3")(torch.ones(100, 3, 32, 32))
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((1, 0.3), abs=0.003)


def test_salt_and_pepper_splits_the_fraction_and_colours_its_specks():
    noisy = Noise.parse("salt-pepper:0.2")(torch.full((100, 3, 32, 32), 0.5))
    assert [(noisy == value).float().mean().item() for value in (0, 0.5, 1)] == pytest.approx(
        [0.1, 0.8, 0.1], abs=0.003
    )
    assert (noisy == 1).all(1).float().mean().item() == pytest.approx(0.1**3, abs=0.001)


@pytest.mark.parametrize("text", ["gaussian", "gaussian:-1", "gaussian:nan", "salt-pepper:15", "fog:0.1"])
def test_bad_noise(text):
    with pytest.raises(InputError, match="Unknown noise"):
        Data(PIXELS, noise=text)


@given(count=st.integers(1, 200), size=st.integers(1, 150))
def test_test_noise_does_not_depend_on_the_batch_size(count, size):
    images = load(Data(torch.zeros(count, 3, 8, 8), noise="gaussian:0.1"), labelled=False)
    batches = list(images.batches(size))
    assert torch.equal(torch.cat(batches), next(images.batches(count)))
    assert size == 1 or count == 1 or min(map(len, batches)) > 1


def test_a_stream_goes_through_whole_epochs():
    stream = Stream(load((PIXELS, np.arange(6))), 4, CPU, (0,))
    labels = torch.cat([stream.batch(step)[1] for step in range(3)]).tolist()
    assert sorted(labels[:6]) == sorted(labels[6:]) == list(range(6))
    assert stream.batch(0)[1].tolist() == labels[:4]


def test_a_balanced_stream_evens_out_the_classes():
    stream = Stream(load((PIXELS, [0, 0, 0, 0, 0, 1])), 2000, CPU, (0,), balanced=True)
    assert stream.batch(0)[1].float().mean().item() == pytest.approx(0.5, abs=0.04)


def test_rendered_digits_are_seeded():
    assert torch.equal(render(20, 1)[0], render(20, 1)[0])
    assert not torch.equal(render(20, 1)[0], render(20, 2)[0])
    subset = load(Data("rendered:test", limit=3), wanted=Preprocessing(size=32))
    block, offset = divmod(int(subset.items[0]), 500)
    images, labels = render(500, ("test", block))
    assert torch.equal(subset.pixels[0], images[offset])
    assert subset.labels[0] == labels[offset]


def test_the_official_mat_layout_equals_the_parquet(real_data):
    wanted = Preprocessing(size=32)
    official = load(real_data / "formats" / "svhn_test200_32x32.mat", wanted=wanted)
    parquet = load("svhn:test", wanted=wanted)[:200]
    assert torch.equal(pixels(official), pixels(parquet))
    assert names(official) == names(parquet)
