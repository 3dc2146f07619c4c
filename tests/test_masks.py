"""What the values of masks mean, and which files are masks."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError, Preprocessing
from acclimate.data.loading import load_images
from acclimate.support.readings import Reading
from acclimate.tasks import task_for
from acclimate.tasks.segmentation.writing import as_png

NAMES = ("background", "crop", "weed")
PAINT = np.array([(0, 0, 0), (90, 200, 10), (250, 50, 83)], np.uint8)
GREYS = np.array([0, 128, 255], np.uint8)
BY_GREY = "0=background,128=crop,255=weed"
# Four masks of 48×64 in blocks of 12×16. The first is mostly class 2, so palettes that are sorted by count differ.
BLOCKS = np.random.default_rng(0).integers(3, size=(4, 4, 4), dtype=np.uint8)
BLOCKS[0, :2] = 2
BLOCKS[:, 3, :3] = 0, 1, 2
TRUTH = BLOCKS.repeat(12, 1).repeat(16, 2)
TWO = (TRUTH == 1).astype(np.uint8)


def site(root, masks, photo="images/{}.png", mask="masks/{}.png", **tables):
    rng = np.random.default_rng(0)
    for number, picture in enumerate(masks):
        pixels = rng.integers(256, size=(48, 64, 3), dtype=np.uint8)
        for name, content in ((photo, pixels), (mask, picture)):
            path = root / name.format(number)
            path.parent.mkdir(parents=True, exist_ok=True)
            (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    for name, text in tables.items():
        (root / ".".join(name.rsplit("_", 1))).write_text(text)
    return root


def load(data, classes=NAMES, remembered=None, labelled=True, **options):
    lister = task_for("segmentation").annotations.list_data
    wanted = Preprocessing(size=(48, 64))
    return load_images(Data(data, **options), wanted, classes, labelled=labelled, lister=lister, remembered=remembered)


def masks_of(images):
    return np.stack([batch.labels[0].numpy() for batch in images.full_images(1)])


def read(*arguments, **options):
    return masks_of(load(*arguments, **options))


def with_palette(mask, colours):
    picture = Image.fromarray(mask)
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


def shrunk(rgb):
    """As a program that shrinks PNGs leaves it: with only the colours that it uses, the commonest first."""
    colours, indices, counts = np.unique(rgb.reshape(-1, 3), axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(-counts)
    return with_palette(np.argsort(order)[indices].reshape(rgb.shape[:2]).astype(np.uint8), colours[order])


def as_rgb(greys):
    return greys[..., None].repeat(3, -1)


def segmenter():
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1))
    return Adaptable(net, example=torch.zeros(1, 3, 48, 64), classes=NAMES, task="segmentation")


@pytest.mark.parametrize(
    ("masks", "classes", "readings"),
    [
        (GREYS[TRUTH], None, "3 classes, or indices of 129"),
        (GREYS[TRUTH], NAMES, "0=background,128=crop,255=weed, or in another order"),
        (255 * TWO, NAMES, "a class, .* or void"),
        (255 * TWO, ("crop", "background"), "a class, .* or void"),
        (TRUTH + 1, None, "3 classes, or indices of 4"),
        (TRUTH + 1, NAMES, r"counted from 1 \(0=void,1=background,2=crop,3=weed\), or from 0"),
        ([shrunk(as_rgb(255 * mask)) for mask in TWO], NAMES, "a class, .* or void"),
        ([shrunk(PAINT[mask]) for mask in TRUTH], NAMES, "an index, or a colour"),
    ],
)
def test_two_readings_are_refused(tmp_path, masks, classes, readings):
    with pytest.raises(InputError, match=f"{readings}.*--mask-values"):
        load(site(tmp_path, masks), classes)


@pytest.mark.parametrize(
    ("masks", "values"),
    [
        (GREYS[TRUTH], BY_GREY),
        (GREYS[TRUTH], {0: "background", 128: "crop", 255: "weed"}),
        (TRUTH + 1, " 0 = void, 1=background, 2=crop; 3=weed"),
        (1000 * TRUTH.astype(np.uint16), "0=background,1000=crop,2000=weed"),
        (PAINT[TRUTH], "#000000=background,90,200,10=crop,#FA3253=weed"),
        (PAINT[TRUTH], {(0, 0, 0): "background", (90, 200, 10): "crop", "#fa3253": "weed"}),
        ([shrunk(as_rgb(GREYS[mask])) for mask in TRUTH], BY_GREY),
    ],
)
@pytest.mark.parametrize("classes", [NAMES, None, ("0", "1", "2")])
def test_given_values(tmp_path, masks, values, classes):
    images = load(site(tmp_path, masks), classes, mask_values=values)
    assert (masks_of(images) == TRUTH).all()
    assert images.classes == (classes or NAMES)
    assert images.readings["mask values"].origin == "given"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("0=background,128=crop", r"0\.png has the unknown value 255.*255=void"),
        ("0=background,128=corp,255=weed", "corp"),
        ("0=background,0=crop", "0 stands for both"),
        ("background,crop", "Cannot read --mask-values"),
        ("0=background,x=crop", "Cannot read --mask-values"),
        ("0=void,128=void,255=void", "every pixel"),
    ],
)
def test_bad_values_are_named(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        load(site(tmp_path, GREYS[TRUTH]), mask_values=values)


def test_a_model_remembers_its_values(tmp_path):
    source = Data(site(tmp_path / "source", GREYS[TRUTH]), mask_values=BY_GREY)
    acclimate.train(source, task="segmentation", steps=1, calibration=4).save(tmp_path / "model.safetensors")
    model = acclimate.load(tmp_path / "model.safetensors")
    assert model.classes == NAMES
    assert (read(site(tmp_path / "some", 255 * TWO), remembered=model.readings) == 2 * TWO).all()
    assert (read(site(tmp_path / "indices", TRUTH), remembered=model.readings) == TRUTH).all()
    assert (read(tmp_path / "source", ("a", "b", "c"), model.readings) == TRUTH).all()
    with pytest.raises(InputError, match=r"255=void.*, or .*255=weed"):
        load(site(tmp_path / "void", np.where(TRUTH == 2, 255, TRUTH).astype(np.uint8)), remembered=model.readings)


def test_remembered_values_do_not_swallow_a_site_of_another_kind(tmp_path):
    two = NAMES[:2]
    indices = load(site(tmp_path / "indices", TWO), two).readings
    tones = load(site(tmp_path / "tones", 255 * TWO), two, indices)
    assert (masks_of(tones) == TWO).all()
    thin = np.zeros_like(TWO)
    thin[:, 5, :20] = 1
    assert (read(site(tmp_path / "thin", thin), two, tones.readings) == thin).all()


def test_reduced_labels(tmp_path):
    reduce = {"reduce labels": Reading(name="reduce labels", value=True, origin="declared")}
    wanted = np.array([255, 0, 1])[TRUTH]
    assert (read(site(tmp_path / "bare", TRUTH), remembered=reduce) == wanted).all()
    assert (read(site(tmp_path / "listed", TRUTH, classes_txt="\n".join(NAMES)), remembered=reduce) == wanted).all()
    retrained = reduce | dict(load(tmp_path / "listed", None, reduce).readings)
    assert (read(tmp_path / "listed", remembered=retrained) == TRUTH).all()


VOC = np.zeros((256, 3), np.uint8)
VOC[[1, 2, 7, 15, 255]] = (128, 0, 0), (0, 128, 0), (128, 128, 128), (192, 128, 128), (224, 224, 192)


@pytest.mark.parametrize("classes", [None, tuple("abcdefghijklmnopqrstu")])
@pytest.mark.parametrize("used", [(0, 15, 255), (0, 7, 7)])
def test_pascal_voc(tmp_path, classes, used):
    masks = np.array(used, np.uint8)[TRUTH]
    site(tmp_path, [with_palette(mask, VOC) for mask in masks], "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    assert (read(tmp_path, classes) == masks).all()


def layer(colour, alpha):
    return np.concatenate([np.broadcast_to(colour, (*alpha.shape, 3)), alpha[..., None]], -1).astype(np.uint8)


@pytest.mark.parametrize(
    ("masks", "truth"),
    [
        ([shrunk(as_rgb(mask)) for mask in TRUTH], TRUTH),
        ([shrunk(as_rgb(255 * mask)) for mask in 1 - TWO], 1 - TWO),
        ([with_palette(mask, as_rgb(GREYS)) for mask in TRUTH], TRUTH),
        (65535 * TWO.astype(np.uint16), TWO),
        (layer((0, 0, 0), 255 * TWO), TWO),
        (layer((255, 0, 0), 255 * TWO), TWO),
        (layer(as_rgb(255 - 255 * TWO), 255 * TWO), TWO),
        (layer(np.random.default_rng(0).integers(256, size=(48, 64, 3)), 255 * TWO), TWO),
        (layer(as_rgb(TRUTH), 255 * (TRUTH > 0)), TRUTH),
        (layer(as_rgb(TRUTH), np.full(TRUTH.shape, 255)), TRUTH),
    ],
)
def test_grey_palettes_and_alpha(tmp_path, masks, truth):
    site(tmp_path, masks)
    assert (read(tmp_path, NAMES[: truth.max() + 1]) == truth).all()
    assert (read(tmp_path, None) == truth).all()


@pytest.mark.parametrize(
    ("masks", "name", "text"),
    [
        (TRUTH, "_classes_csv", "Pixel Value, Class\n0, background\n1, crop\n2, weed"),
        (TRUTH, "class_names_txt", "_background_\ncrop\nweed"),
        (TRUTH, "labels_txt", "__ignore__\n_background_\ncrop\nweed"),
        (TRUTH, "classes_csv", "sep=;\nOur classes\n\nnote;name\nbare;background\n;crop\n;weed"),
        (TRUTH, "classes_txt", "2 weed\n0 background\n1 crop"),
        (TRUTH + 1, "classes_csv", "Our classes\n\nName;Note;ID\nweed;;3,0\nbackground;bare;1,0\ncrop;;2,0\n;;"),
        (GREYS[TRUTH], "classes_csv", "id,name\n0,background\n128,crop\n255,weed"),
        (GREYS[TRUTH], "classes_txt", "background: 0\ncrop: 128\nweed: 255"),
        (GREYS[TRUTH], "colors_txt", "background 0 0 0\ncrop 128 128 128\nweed 255 255 255"),
        (PAINT[TRUTH], "classes_csv", "id,name,color\n0,background,#000000\n2,weed,#fa3253\n1,crop,#5ac80a"),
        (
            PAINT[TRUTH],
            "labelmap_txt",
            "# label:color_rgb:parts\nbackground:0,0,0::\ncrop:90,200,10::\nweed:250,50,83::",
        ),
    ],
)
def test_class_tables(tmp_path, masks, name, text):
    site(tmp_path, masks, **{name: text})
    assert (read(tmp_path, NAMES[::-1]) == 2 - TRUTH).all()
    new = load(tmp_path, None)
    assert (masks_of(new) == TRUTH).all()
    assert tuple(name.strip("_") for name in new.classes) == NAMES
    assert new.readings["mask values"].origin == "declared"


@pytest.mark.parametrize(
    ("masks", "classes", "tables", "message"),
    [
        (TRUTH, NAMES, {"classes_txt": "weed\ncorp\nbackground"}, "corp"),
        (TRUTH, NAMES, {"classes_txt": "crop\nweed"}, r"unknown value 2.*classes\.txt"),
        (TWO, NAMES, {"classes_txt": "crop\nweed"}, "or the indices of the model's classes"),
        (TRUTH, None, {"classes_txt": "\n".join("abcdefghij")}, "the 10 in .* or the 3 in its masks"),
        (TRUTH, NAMES, {"classes_txt": "\n".join(NAMES), "labels_txt": "\n".join(NAMES[::-1])}, r"labels\.txt"),
        (TRUTH, NAMES, {"classes_csv": "id,trainId,name\n7,0,background"}, "'id', or 'trainId'"),
    ],
)
def test_a_table_nearby_is_neither_ignored_nor_followed_blindly(tmp_path, masks, classes, tables, message):
    with pytest.raises(InputError, match=message):
        load(site(tmp_path, masks, **tables), classes)


def test_a_table_nearby_does_not_overrule_what_the_user_said(tmp_path):
    site(tmp_path, TRUTH, classes_txt="\n".join(NAMES))
    said = load(tmp_path, mask_values="0=background,1=weed,2=crop").readings
    with pytest.raises(InputError, match=r"classes\.txt\), or .*the model's file"):
        load(tmp_path, remembered=said)
    (tmp_path / "classes.txt").write_text("cat\ndog\nbird")
    assert (read(tmp_path, remembered=said) == np.array([0, 2, 1])[TRUTH]).all()


def test_numbers_in_names_and_lists_of_images_are_no_values(tmp_path):
    site(tmp_path, TRUTH, classes_txt="grade 1\ngrade 2\ngrade 3", labels_csv="0.png,day\n1.png,night")
    assert load(tmp_path, None).classes == ("grade 1", "grade 2", "grade 3")


@pytest.mark.parametrize(("truth", "scale"), [(TRUTH, 1), (TWO, 255)])
def test_a_few_strays_are_void_and_many_an_error(tmp_path, truth, scale):
    masks = scale * truth
    wanted = truth.copy()
    masks[1, 0, :30] = 77
    wanted[1, 0, :30] = 255
    classes = NAMES[: truth.max() + 1]
    assert (read(site(tmp_path, masks), classes) == wanted).all()
    assert len(load(tmp_path, None).classes) == len(classes)
    masks[1, 1, :30] = 78
    with pytest.raises(InputError, match=r"1\.png has unknown values in 2\.0% of its pixels"):
        load(site(tmp_path, masks), classes)


def test_a_small_object_is_no_stray():
    masks = np.zeros((1, 200, 200), np.uint8)
    masks[0, 51:59, 51:59] = 9
    with pytest.raises(InputError, match="unknown value 9"):
        load((torch.rand(1, 3, 200, 200), masks))


def through_jpeg(mask):
    Image.fromarray(mask).save(buffer := io.BytesIO(), "jpeg")
    return np.array(Image.open(buffer))


def test_the_ringing_of_jpeg(tmp_path):
    two = np.roll(TWO, 3, (1, 2))
    three = np.roll(TRUTH, 3, (1, 2))
    assert (read(site(tmp_path / "two", 255 * two, mask="masks/{}.jpg"), None) == two).all()
    assert (read(site(tmp_path / "once", map(through_jpeg, 255 * two)), None) == two).all()
    greys = site(tmp_path / "greys", GREYS[three], mask="masks/{}.jpg")
    assert (read(greys, mask_values=BY_GREY) == three).mean() > 0.99
    with pytest.raises(InputError, match="--mask-values"):
        load(greys, None)
    colours = site(tmp_path / "colours", PAINT[three], mask="masks/{}.jpg")
    found = read(colours, mask_values=dict(zip(map(tuple, PAINT.tolist()), NAMES, strict=True)))
    assert (found == three).mean() > 0.9
    assert (found == three)[found != 255].all()
    with pytest.raises(InputError, match=r"cannot keep .* apart"):
        load(site(tmp_path / "indices", three, mask="masks/{}.jpg"))


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("field_{}.jpg", "field_{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("img{}.png", "mask{}.png"),
        ("a/{}.png", "a/gt-{}.png"),
        ("train/images/{}.png", "train/masks/{}.png"),
        ("images/{}.png", "masks/{}_L.png"),
        ("{}.png", "masks/{}.png"),
    ],
)
def test_masks_are_paired_and_never_photos(tmp_path, photo, mask):
    site(tmp_path, TRUTH, photo, mask)
    assert (read(tmp_path) == TRUTH).all()
    assert (read(tmp_path, masks=tmp_path / mask.format("*")) == TRUTH).all()
    assert len(load(tmp_path, labelled=False)) == 4


@pytest.mark.parametrize("mask", ["{}_L.png", "{}.png", "drawn/{}.png"])
def test_masks_of_other_names_are_asked_about(tmp_path, mask):
    site(tmp_path, TRUTH, "{}.jpg", mask)
    pattern = str(tmp_path / mask.format("*"))
    with pytest.raises(InputError, match=r"a photo, or the mask of 0\.jpg") as refusal:
        load(tmp_path, labelled=False)
    assert f"--masks '{pattern}'" in str(refusal.value)
    assert (read(tmp_path, masks=pattern) == TRUTH).all()
    assert len(load(tmp_path, labelled=False, masks=pattern)) == 4


def test_black_and_white_jpegs_are_asked_about(tmp_path):
    with pytest.raises(InputError, match="a photo, or the mask of"):
        load(site(tmp_path, 255 * TWO, "{}.jpg", "{}_m.jpg"), labelled=False)


def test_photos_of_masks_stay_photos(tmp_path):
    photos = np.random.default_rng(1).integers(256, size=(4, 48, 64, 3), dtype=np.uint8)
    assert len(load(site(tmp_path, photos, "face{}.png", "face{}_mask.png"), labelled=False)) == 8


def test_a_classifier_takes_no_mask_for_a_photo(tmp_path):
    site(tmp_path, 255 * TWO, "benign/scan ({}).png", "benign/scan ({})_mask.png")
    site(tmp_path, 255 * TWO[:1], "benign/scan ({}).png", "benign/scan ({})_mask_1.png")
    images = load_images(tmp_path, Preprocessing(size=8), None, labelled=True)
    assert images.items == [f"benign/scan ({number}).png" for number in range(4)]


def test_masks_that_were_predicted_into_the_data_are_no_photos(tmp_path):
    (predicted(tmp_path, TRUTH) / "masks").rename(tmp_path / "out")
    (tmp_path / "images").rename(tmp_path / "frames")
    assert len(load(tmp_path, labelled=False)) == 4


def test_two_kinds_of_masks_need_a_glob(tmp_path):
    site(tmp_path, TRUTH, "{}.jpg", "{}_mask.png")
    site(tmp_path, TWO, "{}.jpg", "{}_gt.png")
    with pytest.raises(InputError, match=r"\*_gt.*--masks GLOB"):
        load(tmp_path)
    assert (read(tmp_path, masks=tmp_path / "*_gt.png") == TWO).all()


def test_no_output_replaces_a_mask_of_a_glob(cli, tmp_path):
    site(tmp_path, TRUTH, mask="drawn/{}_mask.png")
    refusal = cli("train images --task segmentation --masks drawn/*_mask.png --out drawn/0_mask.png", code=2)
    assert "remove it first" in refusal.err


def test_the_pages_of_a_stack_are_paired(tmp_path):
    for folder, stack in (("images", 100 * TRUTH), ("masks", TRUTH)):
        (tmp_path / folder).mkdir()
        first, *others = map(Image.fromarray, stack)
        first.save(tmp_path / folder / "stack.tif", save_all=True, append_images=others)
    assert (read(tmp_path) == TRUTH).all()
    acclimate.predict(segmenter(), tmp_path).save(tmp_path / "out")
    assert len(load(tmp_path, masks=tmp_path / "out").predicted) == 4


def test_deep_images_are_read_under_one_range(tmp_path):
    counts = 1000 * TRUTH.astype(np.uint16)
    for data in (site(tmp_path, counts, "masks/{}.png", "images/{}.png"), counts[:, None]):
        images = load(data, labelled=False, range=(0, 4000))
        assert images.stored(slice(None))[:, 0].numpy() == pytest.approx(TRUTH / 4)
    Image.new("L", (64, 48), 51).save(tmp_path / "images/0.png")
    assert load(tmp_path, labelled=False, range=(0, 4000)).stored(slice(None))[0].max() == pytest.approx(0.2)


def predicted(root, masks):
    site(root, masks)
    for number, mask in enumerate(masks):
        (root / f"masks/{number}.png").write_bytes(as_png(mask))
    return root


def test_predicted_masks_read_back_under_any_reading(tmp_path):
    remembered = load(site(tmp_path / "source", GREYS[TRUTH]), mask_values=BY_GREY).readings
    reduce = {"reduce labels": Reading(name="reduce labels", value=True, origin="declared")}
    root = predicted(tmp_path / "site", TRUTH)
    assert (read(root, None) == TRUTH).all()
    (root / "classes.txt").write_text("\n".join(NAMES[::-1]))
    for readings in (None, remembered, reduce):
        assert (read(root, remembered=readings) == TRUTH).all()
    Image.fromarray(GREYS[TRUTH[0]]).save(root / "masks/0.png")
    images = load(root, remembered=remembered)
    assert (masks_of(images) == TRUTH).all()
    assert images.predicted == {"1.png", "2.png", "3.png"}


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_a_corrected_mask_is_truth_and_is_never_replaced(tmp_path, mode):
    picture = Image.open(predicted(tmp_path, TRUTH) / "masks/1.png")
    kept = PngInfo()
    for key, text in picture.text.items():
        kept.add_text(key, text)
    wanted = TRUTH.copy()
    wanted[1, 0, 0] = (TRUTH[1, 0, 0] + 1) % 3
    with_palette(wanted[1], picture.getpalette()).convert(mode).save(tmp_path / "masks/1.png", pnginfo=kept)
    images = load(tmp_path)
    assert (masks_of(images) == wanted).all()
    assert images.predicted == {"0.png", "2.png", "3.png"}
    with pytest.raises(InputError, match=r"1\.png is not .* has been corrected"):
        acclimate.predict(segmenter(), tmp_path).save(tmp_path / "masks")
