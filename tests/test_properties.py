"""Seeded property tests: whatever is written can be read back, and a fold equals its view."""

import csv

import numpy as np
import pytest
import torch
from helpers import identical, state, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError, Norm, Preprocessing, Residual, Transfer
from acclimate.data.loading import load_images

SEEDS = st.integers(0, 2**16)
NORMS = (nn.BatchNorm2d, lambda width: nn.BatchNorm2d(width, affine=False), lambda width: nn.GroupNorm(2, width))
BLOCKS = st.fixed_dictionaries(
    {
        "width": st.sampled_from([2, 4, 6]),
        "norm": st.sampled_from(NORMS),
        "kernel_size": st.tuples(st.integers(2, 3), st.integers(1, 3)),
        "stride": st.integers(1, 2),
        "dilation": st.integers(1, 2),
        "groups": st.integers(1, 2),
        "bias": st.booleans(),
    }
)
KINDS = (
    st.builds(Norm, statistics=st.booleans())
    | st.builds(Residual, form=st.sampled_from(["parallel", "series"]))
    | st.builds(Transfer, rank=st.integers(1, 5), activation=st.sampled_from(["tanh", "relu"]))
)


def build(blocks):
    layers, inputs = [nn.Conv2d(3, 2, 1)], 2
    for block in blocks:
        options = {name: value for name, value in block.items() if name not in ("width", "norm")}
        layers += [nn.Conv2d(inputs, block["width"], padding=2, **options), block["norm"](block["width"]), nn.Tanh()]
        inputs = block["width"]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 3))


@torch.no_grad()
def random_model(blocks, kind, seed, classes=None):
    """Its domain "site" has every number drawn at random, so no part can hide behind a neutral start."""
    torch.manual_seed(seed)
    model = Adaptable(build(blocks), example=torch.zeros(1, 3, 8, 8), classes=classes)
    model.add("site", kind)
    for tensor in model.domain("site").tensors().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 0.6)
    return model


@given(st.lists(BLOCKS, min_size=1, max_size=3), KINDS, SEEDS)
def test_a_fold_equals_its_view_and_leaves_the_base(blocks, kind, seed):
    model = random_model(blocks, kind, seed)
    x, before = torch.rand(3, 3, 8, 8), state(model.net)
    plain = model.fold("site")
    torch.testing.assert_close(plain(x).softmax(1), model.predict(x, "site"), atol=1e-5, rtol=0)
    assert all(type(layer).__module__.startswith("torch.nn") for layer in plain.modules())
    assert identical(state(model.net), before)


@given(st.lists(BLOCKS, min_size=1, max_size=2), KINDS, SEEDS, st.lists(st.text(), min_size=3, max_size=3, unique=True))
def test_what_is_saved_loads_the_same(tmp_path_factory, blocks, kind, seed, classes):
    model, folder = random_model(blocks, kind, seed, classes), tmp_path_factory.mktemp("saved")
    model.save(folder / "base")
    model.save_adapter("site", folder / "site")
    reopened, x = acclimate.load(folder / "base", build(blocks)), torch.rand(3, 3, 8, 8)
    assert (reopened.load_adapter(folder / "site"), reopened.classes) == ("site", tuple(classes))
    assert identical(reopened.domain("site").tensors(), model.domain("site").tensors())
    assert torch.equal(reopened.predict(x, "site"), model.predict(x, "site"))


@given(st.lists(BLOCKS, min_size=1, max_size=1), KINDS, st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, blocks, kind, share):
    model, path = random_model(blocks, kind, 0), tmp_path_factory.mktemp("cut") / "cut"
    model.save_adapter("site", path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match="damaged"):
        model.load_adapter(path)
    assert "cut" not in model


RANGES = (
    lambda x: x,
    lambda x: x / 255,
    lambda x: (x / 127.5 - 1).astype(np.float32),
    lambda x: x.astype(np.int64),
    lambda x: x.astype(np.uint16) * 257,
)


@given(
    st.tuples(st.integers(1, 5), st.sampled_from([1, 3]), st.integers(5, 9), st.integers(5, 9)),
    st.sampled_from(RANGES),
    st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1)]),
    st.sampled_from(["x.npy", "x.npz"]),
    SEEDS,
)
def test_arrays_read_back_in_any_order_and_range(tmp_path_factory, shape, scale, order, name, seed):
    pixels, path = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8), tmp_path_factory.mktemp("a")
    np.save(path / "x.npy", scale(pixels).transpose(order))
    np.savez(path / "x.npz", images=scale(pixels).transpose(order))
    images = load_images(path / name, Preprocessing(size=shape[2:], channels=shape[1]), None, labelled=False)
    torch.testing.assert_close(next(images.batches(8)), torch.from_numpy(pixels) / 255)


@given(
    st.sampled_from(["png", "bmp", "tiff", "ppm"]),
    st.sampled_from(["RGB", "L"]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    SEEDS,
)
def test_lossless_images_read_back(tmp_path_factory, suffix, mode, size, seed):
    image = Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)).convert(mode)
    image.save((folder := tmp_path_factory.mktemp("image")) / f"x.{suffix}")
    found = load_images(folder, Preprocessing(size=size), None, labelled=False).pixels[0]
    assert np.array_equal(found.permute(1, 2, 0), np.array(image.convert("RGB")))


@given(
    st.lists(st.from_regex(r'x[a-zäé ,;"|]{0,6}x', fullmatch=True), min_size=2, max_size=4, unique=True),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_label_lists_read_back(tmp_path_factory, labels, separator, encoding, quoting):
    files = [f"photo {number}.png" for number in range(len(labels))]
    folder = write_images(tmp_path_factory.mktemp("list"), files)
    with (folder / "list.csv").open("w", encoding=encoding, newline="") as file:
        rows = [("file", "label"), *zip(files, labels, strict=True)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    images = load_images(Data(folder, labels=folder / "list.csv"), Preprocessing(size=8), None, labelled=True)
    assert [images.classes[label] for label in images.labels] == labels
