"""Depth and range, bands, pages and frames, and what the readers must know about arrays, tables and globs."""

import contextlib
import struct
import sys
import warnings
import zlib
from fractions import Fraction
from pathlib import Path

import av
import h5py
import imagecodecs
import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import pytest
import scipy.io
import tifffile
import torch
from helpers import as_served, small_model, write_images
from helpers.segmentation import by_colour
from PIL import Image, ImageOps

import acclimate
from acclimate import Data, InputError, Preprocessing
from acclimate.data.loading import load_images
from acclimate.data.readers import decode, video
from acclimate.support.readings import Reading

RAMP = np.arange(64).reshape(8, 8)
DIGITS = tuple("0123456789")


def read(source, classes=None, remembered=None, channels=1, size=8, **options):
    wanted = Preprocessing(size=size, channels=channels)
    remembered = remembered and {"range": Reading(name="range", value=remembered[:2], origin=remembered[2])}
    return load_images(Data(source, **options), wanted, classes, labelled=None, remembered=remembered)


def values(images):
    return next(images.batches(1000)).squeeze(1).numpy()


def reading(images, name="range"):
    return images.readings[name].value, images.readings[name].origin


def close(found, wanted, atol=1e-6):
    np.testing.assert_allclose(found, np.broadcast_to(wanted, found.shape), atol=atol)


def pngs(folder, *frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame.astype(np.uint16)).save(folder / f"{number}.png")
    return folder


def names(images):
    return [images.classes[label] if label >= 0 else None for label in images.labels]


# Depth and range


def test_a_narrow_band_survives_resizing_and_the_cache(tmp_path):
    pngs(tmp_path, 30_000 + RAMP.repeat(2, 0).repeat(2, 1))
    Image.new("L", (8, 8), 51).save(tmp_path / "-bytes.png")
    for _ in ("decoded", "cached"):
        images = read(tmp_path)
        close(values(images)[0], 0.2)
        close(values(images)[1, 1:-1, 1:-1] * 65535, 30_000 + RAMP[1:-1, 1:-1], 0.02)
        assert reading(images) == ([0, 65535], "proven")
    assert dict(images.photos())[1].shape == (1, 16, 16)


def test_twelve_bits_in_sixteen_are_refused_even_with_a_hot_pixel(tmp_path):
    frame = 64 * RAMP.repeat(4, 0).repeat(4, 1)
    with pytest.raises(InputError, match=r"0 to 4095.*0 to 65535.*--range"):
        read(pngs(tmp_path, frame), skip_unreadable=True)
    hot = frame.copy()
    hot[0, 0] = 60_000
    with pytest.raises(InputError, match="hot pixels"):
        read(pngs(tmp_path, frame, hot))
    for high in (4095, 8190):
        close(values(read(tmp_path, size=32, range=(0, high))), np.minimum([frame, hot], high) / high)


def test_a_dark_frame_has_its_data_sets_range_under_any_limit(tmp_path):
    pngs(tmp_path, RAMP, RAMP, RAMP, 1000 * RAMP)
    subset = read(tmp_path, limit=1)
    close(values(subset), RAMP * (1000 if subset.items == ["3.png"] else 1) / 65535)
    close(values(read(tmp_path))[0], RAMP / 65535)


def test_a_model_remembers_its_range_for_commands_and_the_server(tmp_path):
    for name, offset in (("a", 0), ("b", 2000)):
        pngs(tmp_path / "in" / name, RAMP + offset, 2 * RAMP + offset)
    acclimate.train(Data(tmp_path / "in", range=(0, 4095)), "digit-8", steps=1).save(tmp_path / "model.safetensors")
    model = acclimate.load(tmp_path / "model.safetensors")
    assert acclimate.evaluate(model, tmp_path / "in").images == 4
    flat = pngs(tmp_path / "flat", np.full((8, 8), 1001)) / "0.png"
    close(as_served(model, [flat.read_bytes()]).numpy(), 1001 / 4095)
    with pytest.raises(InputError, match="--range"):
        as_served(small_model(), [flat.read_bytes()])


def test_a_remembered_range_does_not_spoil_data_of_another_kind(tmp_path):
    twelve = (0, 4095, "given")
    with pytest.raises(InputError, match="as the model remembers"):
        read(pngs(tmp_path / "bright", 1000 * RAMP), remembered=twelve)
    np.save(tmp_path / "unit.npy", RAMP[None] / 63)
    for remembered in (twelve, (0, 255, "proven"), (-1, 1, "proven")):
        close(values(read(tmp_path / "unit.npy", remembered=remembered)), RAMP / 63)
    np.save(tmp_path / "dark.npy", RAMP[None] * 3.0)
    close(values(read(tmp_path / "dark.npy", remembered=twelve)), RAMP * 3 / 4095)
    close(values(read(tmp_path / "dark.npy")), RAMP * 3 / 255)


def with_sbit(path, frame):
    encoded = imagecodecs.png_encode(frame.astype(np.uint16))
    chunk = b"sBIT\x0c"
    path.write_bytes(encoded[:33] + struct.pack(">I", 1) + chunk + struct.pack(">I", zlib.crc32(chunk)) + encoded[33:])


TWELVE = (65 * RAMP).astype(np.uint16)
DECLARING = {
    "high.png": lambda path: with_sbit(path, np.round(TWELVE * (65535 / 4095))),
    "low.png": lambda path: with_sbit(path, TWELVE),
    "raw.pgm": lambda path: path.write_bytes(b"P5 8 8 4095\n" + TWELVE.astype(">u2").tobytes()),
    "plain.pgm": lambda path: path.write_text("P2 8 8 4095\n" + " ".join(map(str, TWELVE.flat))),
    "colour.ppm": lambda path: path.write_bytes(b"P6 8 8 4095\n" + TWELVE.repeat(3).astype(">u2").tobytes()),
    "packed.tif": lambda path: tifffile.imwrite(path, TWELVE, bitspersample=12),
    "stated.tif": lambda path: tifffile.imwrite(path, TWELVE, extratags=[(281, "H", 1, 4095)]),
    "a.jp2": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(TWELVE, bitspersample=12, reversible=True)),
    "a.avif": lambda path: path.write_bytes(imagecodecs.avif_encode(TWELVE, level=100, bitspersample=12)),
    "a.dcm": lambda path: write_dicom(path, TWELVE),
    "IM0001": lambda path: write_dicom(path, 4095 - TWELVE, "MONOCHROME1"),
}


@pytest.mark.parametrize("name", DECLARING)
def test_files_that_declare_their_depth(tmp_path, name):
    DECLARING[name](tmp_path / name)
    images = read(tmp_path, remembered=(0, 1023, "declared"))
    close(values(images), TWELVE / 4095, 1e-5)
    assert reading(images)[1] == "declared"


def test_a_deep_heic(tmp_path):
    flat = np.full((64, 64, 3), 513 << 6, np.uint16)
    pillow_heif.from_bytes("RGB;16", (64, 64), flat.tobytes()).save(tmp_path / "a.heic", quality=-1, chroma=444)
    close(values(read(tmp_path)), 513 / 1023, 5e-4)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "planar.tif"])
def test_deep_colour_and_alpha(tmp_path, name):
    colour = np.stack([30_000 + RAMP, 20_000 + RAMP, RAMP, np.where(RAMP < 8, 0, 65535)]).astype(np.uint16)
    if name == "planar.tif":
        tifffile.imwrite(tmp_path / name, colour, photometric="rgb", planarconfig="separate", compression="lzw")
    else:
        imagecodecs.imwrite(tmp_path / name, np.ascontiguousarray(colour.transpose(1, 2, 0)))
    close(values(read(tmp_path, channels=3)), np.where(RAMP < 8, 1, colour[:3] / 65535))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_turn_as_others_do(tmp_path, orientation):
    picture = Image.fromarray((1000 * RAMP).astype(np.uint16))
    picture.getexif()[274] = orientation
    picture.save(tmp_path / "a.png", exif=picture.getexif())
    tifffile.imwrite(
        tmp_path / "b.tif", 65535 - np.array(picture), photometric="miniswhite", extratags=[(274, "H", 1, orientation)]
    )
    close(values(read(tmp_path)), np.array(ImageOps.exif_transpose(picture)) / 65535)


def test_a_large_deep_image_is_shrunk_by_means(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "REDUCED_PIXELS", 64)
    close(values(read(pngs(tmp_path, 9000 + np.tile([0, 2], (16, 8))))), 9001 / 65535)


def test_counts_in_memory_take_a_range():
    close(values(read((TWELVE[None], [0]), range=(0, 4095))), TWELVE / 4095)
    with pytest.raises(InputError, match="--range"):
        read(TWELVE[None])


@pytest.mark.parametrize("options", [{"range": (5, 5)}, {"range": (0, np.nan)}, {"range": (1,)}, {"every": 0}])
def test_bad_options(options):
    with pytest.raises(InputError, match="must be"):
        Data("photos", **options)


# Bands, pages and frames


def test_a_fourth_band_is_no_alpha(tmp_path):
    bands = np.stack([RAMP, 2 * RAMP, 3 * RAMP, 0 * RAMP], -1).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unspecified"])
    close(values(read(tmp_path, channels=3)), bands.transpose(2, 0, 1)[:3] / 255)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unassalpha"])
    close(values(read(tmp_path, channels=3)), 1)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(InputError, match="4 bands"):
        read(tmp_path, channels=3, skip_unreadable=True)
    np.save(tmp_path / "a.npy", bands[None, ..., ::-1])
    with pytest.raises(InputError, match="alpha, or a band"):
        read(tmp_path / "a.npy")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pages_are_images_that_a_list_can_name(tmp_path, dtype):
    (tmp_path / "in").mkdir()
    with tifffile.TiffWriter(tmp_path / "in" / "stack.tif") as stack:
        for page in range(3):
            stack.write(np.full((8, 8), (page + 1) * np.iinfo(dtype).max // 5, dtype), metadata=None)
            stack.write(np.zeros((2, 2), dtype), subfiletype=1, metadata=None)
    (tmp_path / "list.csv").write_text("file,label\nstack.tif,cat\nstack.tif/000001,dog\n")
    images = read(tmp_path / "in", labels=tmp_path / "list.csv")
    assert images.items == ["stack.tif/000000", "stack.tif/000001", "stack.tif/000002"]
    assert names(images) == ["cat", "dog", "cat"]
    close(values(images)[:, 0, 0], [0.2, 0.4, 0.6])
    with pytest.raises(InputError, match="several pages"):
        as_served(small_model(), [(tmp_path / "in" / "stack.tif").read_bytes()])


def write_dicom(path, stored, kind="MONOCHROME2", bits=12, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(stored, kind, bits)
    file.update(tags)
    file.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("header", ["", "file,label\n"])
def test_a_list_labels_dicom_files_that_are_named_by_bare_numbers(tmp_path, header):
    (tmp_path / "scans").mkdir()
    for name in ("000001", "000002", "000003"):
        write_dicom(tmp_path / "scans" / name, TWELVE)
    (tmp_path / "labels.csv").write_text(f"{header}000003,ill\n000001,well\n000002,ill\n")
    images = read(tmp_path / "scans", labels=tmp_path / "labels.csv")
    assert (images.classes, images.labels.tolist()) == (("ill", "well"), [1, 0, 0])


def test_ct_is_read_in_its_own_units_at_every_site(tmp_path):
    units = np.stack([30 * RAMP - 1000, 20 * RAMP])
    write_dicom(tmp_path / "a.dcm", (units + 1024).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024)
    write_dicom(tmp_path / "b.dcm", units.astype(np.int16), Modality="CT")
    first = read(tmp_path / "a.dcm")
    assert (first.items, reading(first)) == (["a.dcm/000000", "a.dcm/000001"], ([-1024, 3071], "declared"))
    close(values(first), (units + 1024) / 4095)
    close(values(read(tmp_path / "b.dcm", remembered=(-1024, 3071, "declared"))), values(first))
    with pytest.raises(InputError, match="--range"):
        read(tmp_path)
    window = np.clip((units + 160) / 400, 0, 1)
    close(values(read(tmp_path, range=(-160, 240))), np.tile(window, (2, 1, 1)))
    close(values(read(tmp_path, remembered=(-160, 240, "given"))), np.tile(window, (2, 1, 1)))


def test_a_scanner_that_declares_all_sixteen_bits(tmp_path):
    for stored, high in ((TWELVE, 4095), (16 * TWELVE, 65535)):
        write_dicom(tmp_path / "a.dcm", stored, bits=16)
        close(values(read(tmp_path, remembered=(0, 4095, "declared"))), stored / high)
    close(values(read(tmp_path)), stored / 65535)
    write_dicom(tmp_path / "a.dcm", TWELVE, bits=16)
    with pytest.raises(InputError, match="12 bits"):
        read(tmp_path)


def write_video(path, codec="libx264", kind="yuv420p", step=8):
    """Three seconds, in which frame n is `step` × n."""
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 10, options={"g": "8"})
        stream.width = stream.height = 32
        stream.pix_fmt = kind
        for number in range(30):
            grey = np.full((32, 32), step * number, np.uint8 if step < 10 else np.uint16)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(grey, "gray" if step < 10 else kind)))
        file.mux(stream.encode())


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_gives_frames(tmp_path, name, monkeypatch):
    monkeypatch.setattr(video, "FAR", 5)
    write_video(tmp_path / "cat" / name)
    close(values(read(tmp_path))[:, 0, 0], 8 * np.arange(30) / 255, 0.012)
    images = read(tmp_path, every=1.1)
    assert images.items == [f"cat/{name}/{number:06}" for number in (0, 11, 22)]
    assert names(images) == ["cat"] * 3
    close(values(images)[:, 0, 0], np.array([0, 88, 176]) / 255, 0.012)
    close(dict(images.photos())[2].numpy(), np.full((3, 32, 32), 176), 3)


def test_a_thermal_video_keeps_its_depth(tmp_path):
    write_video(tmp_path / "a.mkv", "ffv1", "gray16le", 1001)
    close(values(read(tmp_path / "a.mkv", every=1))[:, 0, 0], np.array([0, 10010, 20020]) / 65535)


def test_videos_and_dicom_are_never_passed_over(tmp_path, monkeypatch):
    write_images(tmp_path, ["a.png"])
    (tmp_path / "broken.mp4").write_text("ffconcat version 1.0\nfile a.png\n")
    with pytest.raises(InputError, match="--every"):
        read(tmp_path)
    with pytest.raises(InputError, match=r"broken\.mp4.*--skip-unreadable"):
        read(tmp_path, every=1)
    assert read(tmp_path, every=1, skip_unreadable=True).items == ["a.png"]
    write_dicom(tmp_path / "1.2.840.7", TWELVE)
    for module, extra in (("av", "video"), ("pydicom", "dicom")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InputError, match=rf"\[{extra}\]"):
            read(tmp_path, every=1, skip_unreadable=True)


@pytest.mark.parametrize("fault", [MemoryError(), OSError(24, "Too many open files")])
def test_the_cache_forgets_a_passing_fault(tmp_path, monkeypatch, fault):
    write_images(tmp_path, ["a.png", "b.png"])
    real = Image.open

    def failing(file, **options):
        if file.name.endswith("b.png"):
            raise fault
        return real(file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", failing)
        assert read(tmp_path, skip_unreadable=True).items == ["a.png"]
    assert read(tmp_path).items == ["a.png", "b.png"]


# Arrays, tables and globs


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (TWELVE[None], "0 to 4095.*--range"),
        (RAMP[None] // 4, "0 to 255.*--range"),
        (np.zeros((2, 3, 8, 3), np.uint8), "N×C×H×W, or N×H×W×C"),
        (np.zeros((3, 8, 8), np.uint8), "one image, or 3"),
        (np.add.outer(np.arange(64), np.arange(64)).astype(np.uint8), "one image, or 64"),
    ],
)
def test_arrays_with_two_readings(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npy")


def test_shards_share_one_range(tmp_path):
    np.save(tmp_path / "a.npy", RAMP[None] * 4.0)
    np.save(tmp_path / "b.npy", RAMP[None] / 2)
    close(values(read(f"{tmp_path}/*.npy"))[1], RAMP / 2 / 255)
    np.save(tmp_path / "b.npy", RAMP[None] / 63)
    with pytest.raises(InputError, match=r"b\.npy.*one of its own"):
        read(f"{tmp_path}/*.npy")


def test_ten_is_zero_and_plus_one_only_for_their_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_DATA", str(tmp_path))
    for folder in ("svhn", "usps"):
        (tmp_path / folder).mkdir()
    for name in ("mine.mat", "train_32x32.mat", "svhn/test.mat"):
        scipy.io.savemat(tmp_path / name, {"X": np.zeros((8, 8, 3, 2), np.uint8), "y": [[1], [10]]})
    row = " ".join(f"{n}:0.5" for n in range(1, 257))
    for name in ("mine.txt", "usps.t", "usps/test.txt"):
        (tmp_path / name).write_text(f"1 {row}\n10 {row}\n")
    assert names(read(tmp_path / "train_32x32.mat")) == names(read("svhn:test")) == ["1", "0"]
    assert names(read(tmp_path / "usps.t")) == names(read("usps:test")) == ["0", "9"]
    for name in ("mine.mat", "mine.txt"):
        assert names(read(tmp_path / name)) == ["1", "10"]
        with pytest.raises(InputError, match=r"SVHN.*USPS"):
            read(tmp_path / name, DIGITS)


def write_rows(path, rows, header=""):
    np.savetxt(path, rows, "%d", ",", header=header, comments="")
    return path


def test_the_label_column_is_proven_or_declared(tmp_path):
    pixels = RAMP.ravel() + np.array([[40], [190], [100]])
    for labels in ([3, 1, 2], [3, 3, 3]):
        for rows in (np.c_[labels, pixels], np.c_[pixels, labels]):
            images = read(write_rows(tmp_path / "a.csv", rows), DIGITS)
            assert images.labels.tolist() == labels
            close(values(images).reshape(3, 64), pixels / 255)
    alike = np.c_[pixels, pixels[:, -1] + 1]
    with pytest.raises(InputError, match="the first column, or the last"):
        read(write_rows(tmp_path / "a.csv", alike))
    header = ",".join([*(f"p{n}" for n in range(64)), "digit"])
    assert names(read(write_rows(tmp_path / "a.csv", alike, header))) == ["104", "254", "164"]


def test_a_black_corner_is_no_label(tmp_path):
    pixels = np.zeros((4, 64), int)
    pixels[:, 1] = pixels[0, -2] = 255
    assert names(read(write_rows(tmp_path / "a.csv", np.c_[[7, 2, 1, 0], pixels]))) == ["7", "2", "1", "0"]


def test_empty_and_fractional_labels_are_no_pixels(tmp_path):
    row = ",".join(map(str, 4 * RAMP.ravel()))
    for first, second in (("", "3"), ("0.5", "1.25")):
        (tmp_path / "a.csv").write_text(f"{first},{row}\n{second},{row}\n")
        images = load_images(tmp_path / "a.csv", Preprocessing(size=8, channels=1), None, labelled=False)
        close(values(images), 4 * RAMP / 255)


def test_libsvm_with_empty_last_rows(tmp_path):
    image = np.zeros((8, 8), int)
    image[:6, 3] = 255
    (tmp_path / "a.txt").write_text("1 " + " ".join(f"{n + 1}:{v}" for n, v in enumerate(image.flat) if n < 44))
    close(values(read(tmp_path / "a.txt")), image / 255)


def test_rival_names_are_refused(tmp_path):
    images = np.zeros((2, 8, 8), np.uint8)
    np.savez(tmp_path / "a.npz", x=images, data=images)
    np.savez(tmp_path / "b.npz", x=images, y=[0, 1], target=[1, 0])
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file["train/data"] = file["site b/data"] = images
    write_images(tmp_path, ["a.png"])
    pq.write_table(pa.table({"path": ["a.png"], "class": [1], "target": [2]}), tmp_path / "d.parquet")
    for name in ("a.npz", "b.npz", "c.h5", "d.parquet"):
        with pytest.raises(InputError, match=r"could be .*, or "):
            read(tmp_path / name)


def test_image_files_beside_arrays(tmp_path):
    write_images(tmp_path, ["a.png"])
    np.save(tmp_path / "features.npy", np.zeros((1, 256)))
    pq.write_table(pa.table({"file_name": ["a.png"]}), tmp_path / "metadata.parquet")
    for source in (tmp_path, f"{tmp_path}/*"):
        assert read(source).items == ["a.png"]
    np.savez(tmp_path / "train.npz", images=np.zeros((2, 8, 8), np.uint8))
    for source in (tmp_path, f"{tmp_path}/*"):
        with pytest.raises(InputError, match=r"a\.png, or train\.npz"):
            read(source)


def test_which_folder_of_a_glob_is_the_class(tmp_path):
    write_images(tmp_path / "sites", ["x/cat/1.png", "x/dog/1.png", "y/cat/1.png"])
    write_images(tmp_path / "pets", ["cat/tom/1.png", "dog/rex/1.png", "dog/rover/1.png"])
    for pattern in ("*/*/*.png", "**/*.png"):
        assert names(read(f"{tmp_path}/sites/{pattern}")) == ["cat", "dog", "cat"]
        assert names(read(f"{tmp_path}/pets/{pattern}", ("cat", "dog"))) == ["cat", "dog", "dog"]
        with pytest.raises(InputError, match="'cat', or 'tom'"):
            read(f"{tmp_path}/pets/{pattern}")


def test_a_photo_is_read_again_at_its_own_size(tmp_path):
    Image.new("RGB", (30, 20), (9, 9, 9)).save(tmp_path / "b.png")
    write_images(tmp_path, ["a.png"])
    images = read(tmp_path)[1:]
    assert torch.equal(dict(images.photos())[0], torch.full((3, 20, 30), 9, dtype=torch.uint8))
    (tmp_path / "b.png").unlink()
    assert dict(images.photos())[0].shape == (1, 8, 8)


def test_sixteen_bits_of_dicom_are_shown_through_their_window_unless_a_range_is_known(tmp_path):
    write_dicom(tmp_path / "a.dcm", TWELVE, bits=16, Modality="MR", WindowCenter=1000, WindowWidth=2000)
    file = pydicom.dcmread(tmp_path / "a.dcm")
    close(values(read(tmp_path)), pydicom.pixels.apply_voi_lut(file.pixel_array, file) / 65535)
    close(values(read(tmp_path, remembered=(0, 65535, "declared"))), TWELVE / 65535)


def test_every_file_that_pydicom_ships_and_decodes_is_read():
    unread = []
    for path in (Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm"):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            wanted = pydicom.pixels.pixel_array(pydicom.dcmread(path), index=0)
            image = next(decode.stored(path, path.name, [0]))
            shape = None if isinstance(image, str) else (image if torch.is_tensor(image) else image.values).shape[2:]
            unread.append(None if shape == wanted.shape[:2] else path.name)
    assert set(unread) == {None}


@pytest.mark.parametrize("options", [{"axes": "TCYX"}, {"axes": "CYX"}, {"axes": "TYX", "truncate": True}])
def test_a_stack_has_the_images_that_tifffile_finds(tmp_path, options):
    stack = np.random.default_rng(0).integers(256, size=(2, 3, 8, 8)[-len(options["axes"]) :], dtype=np.uint8)
    truncate = options.get("truncate", False)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, truncate=truncate, metadata={"axes": options["axes"]})
    close(values(read(tmp_path, channels=1 if truncate else 3)), tifffile.imread(tmp_path / "a.tif") / 255)


@pytest.mark.parametrize(("degrees", "mirrored"), [(0, True), (90, False), (90, True), (180, False), (-90, False)])
def test_a_video_is_shown_as_its_display_matrix_and_its_pixels_say(tmp_path, degrees, mirrored):
    frame = np.zeros((32, 32), np.uint8)
    frame[:16, :16] = 255
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", 10)
        stream.width = stream.height = 32
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees, hflip=mirrored)
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(frame, "gray")), *stream.encode()])
    wanted = np.rot90(frame.repeat(2, 1), degrees // 90)[:, :: -1 if mirrored else 1]
    found = next(decode.stored(tmp_path / "a.mp4", "a", [0]))[0, 0].numpy()
    assert np.array_equal(found > 127, wanted > 127)


def test_photos_come_in_the_order_of_their_files_with_their_positions(tmp_path):
    for level in range(4):
        Image.new("L", (30, 20), level).save(tmp_path / f"{level}.png")
    images = read(tmp_path)[torch.tensor([3, 0, 3, 1])]
    assert [(position, int(photo.max())) for position, photo in images.photos()] == [(1, 0), (3, 1), (0, 3), (2, 3)]


def test_threads_keep_the_order_of_photos_and_name_a_broken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("acclimate.data.readers.folders.WORTH_A_THREAD", 0)
    for level in range(10):
        Image.new("L", (400 - 40 * level, 300), level).save(tmp_path / f"{level}.png")
    assert [int(image.max()) for image in read(tmp_path).stored(slice(None))] == list(range(10))
    (tmp_path / "6.png").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"6\.png is not a readable image"):
        read(tmp_path)


def test_a_segmenter_opens_a_video_a_few_times_and_not_for_each_frame(tmp_path, monkeypatch):
    write_video(tmp_path / "a.avi")
    opened = []
    real = video.frames_of
    monkeypatch.setattr(video, "frames_of", lambda *arguments: opened.append(1) or real(*arguments))
    assert len(acclimate.predict(by_colour(), tmp_path).masks) == 30
    assert len(opened) == 3  # for the sizes, the range and the pass
