"""Boxes as labelling tools export them."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers.detection import own_detector, save_coco, save_photos, scenes
from PIL import Image

import acclimate
from acclimate import Data, InputError, Preprocessing
from acclimate.data.class_tables import read_classes
from acclimate.data.loading import load_images
from acclimate.engine.inputs import load_inputs


def read(data, classes=None, split="test"):
    """By photo: each box's class, and its corners in pixels."""
    lister = acclimate.Detection().annotations.list_data
    images = load_images(data, Preprocessing(size=32), classes, labelled=None, usual_split=split, lister=lister)
    found = {}
    for item, batch in zip(images.items, images.full_images(1), strict=True):
        height, width = batch.images.shape[2:]
        scale = torch.tensor([width, height] * 2)
        rows = batch.labels[0]
        boxes = None if rows is None else [(images.classes[int(r[5])], (r[:4] * scale).round().tolist()) for r in rows]
        found[Path(item).stem] = boxes and sorted(boxes)
    return found


@pytest.mark.parametrize("text", ["name\ncat\ndog", "1 dog\n0 cat", "cat,dog", "Pets;\n\nID;Name\n1;dog\n0;cat"])
def test_a_class_table_is_read_as_for_any_other_task(site, text):
    (site / "classes.txt").write_text(text)
    first = sorted((site / "images").iterdir())[0].stem
    (site / "labels" / f"{first}.txt").write_text("1 0.5 0.5 0.5 0.5")
    assert read(site / "images")[first] == [("dog", [10, 5, 30, 15])]
    assert read_classes(site / "classes.txt") == ["cat", "dog"]


def voc(boxes, width=40, height=20):
    """Its first pixel is 1, and the last one belongs to the box."""
    boxes = [(name, (left + 1, top + 1, right, bottom)) for name, (left, top, right, bottom) in boxes]
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    things = "".join(f"<object><name>{n}</name><bndbox>{corners.format(*box)}</bndbox></object>" for n, box in boxes)
    return f"<annotation><size><width>{width}</width><height>{height}</height></size>{things}</annotation>"


@pytest.fixture
def site(tmp_path):
    save_photos(tmp_path / "images", torch.zeros(3, 3, 20, 40, dtype=torch.uint8))
    (tmp_path / "labels").mkdir()
    return tmp_path


@pytest.fixture
def exports():
    folder = Path(os.environ.get("ACCLIMATE_DATA", "-"), "detection", "formats")
    if not folder.is_dir():
        pytest.skip("ACCLIMATE_DATA does not name a folder with detection/formats")
    return folder


def test_cvats_four_exports_give_the_same_boxes(exports):
    coco, *others = (read(exports / f"cvat-{kind}") for kind in ("coco", "voc", "yolo", "xml"))
    assert sum(map(len, coco.values())) == 6
    others += [read(exports / name) for name in ("cvat-coco/annotations/instances_default.json", "cvat-yolo/train.txt")]
    others += [read(exports / name) for name in ("cvat-coco/images", "cvat-voc/JPEGImages", "cvat-xml/images")]
    for other in others:
        assert other.keys() == coco.keys()
        for photo, boxes in coco.items():
            assert [name for name, _ in boxes] == [name for name, _ in other[photo]]
            torch.testing.assert_close([box for _, box in boxes], [box for _, box in other[photo]], atol=1, rtol=0)


def test_other_tools_exports(exports, capsys):
    for folder, file in (("roboflow-coco", "test/_annotations.coco.json"), ("labelstudio-coco", "result.json")):
        content = json.loads((exports / folder / file).read_text())
        names = {entry["id"]: entry["name"] for entry in content["categories"]}
        found = sorted(name for boxes in read(exports / folder).values() for name, _ in boxes)
        assert found == sorted(names[entry["category_id"]] for entry in content["annotations"])
    polygons = read(exports / "yolo-polygons")
    assert (polygons["000000000250"], polygons["000000000643"]) == ([], None)
    assert [name for name, _ in polygons["000000000472"]] == ["airplane"]
    assert len(read(exports / "yolo-labelimg" / "data.yaml", ("WBC", "RBC", "Platelets"), "train")) == 2
    assert len(read(exports / "voc-labelimg" / "ImageSets/Main/val.txt")) < len(read(exports / "voc-labelimg"))
    assert "of no size are left out: 'RBC' in JPEGImages/BloodImage_00338.jpg" in " ".join(
        capsys.readouterr().err.split()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_has_no_objects_and_a_missing_one_no_labels(site, encoding):
    (site / "data.yaml").write_text("names: [no, 007]\r\n", encoding)
    (site / "labels/000.txt").write_text("1 0,25 0,5 0,25 0,5\r\n\r\n0\t0.5 0.1 1 0.1 0.75 0.9\r\n", encoding)
    (site / "labels/001.txt").write_text("", encoding)
    wanted = {"000": [("007", [5, 5, 15, 15]), ("no", [20, 2, 40, 18])], "001": [], "002": None}
    assert read(site) == read(site / "images") == read(Data(site / "images", labels=site / "labels")) == wanted


def test_classes_go_by_name_and_an_unknown_one_is_named(site):
    (site / "images/000.xml").write_text(voc([("Green", (1, 2, 11, 12))]))
    assert read(site, ("red", "green"))["000"] == [("green", [1, 2, 11, 12])]
    with pytest.raises(InputError, match=r"000\.xml, for images/000\.png: unknown class 'Green'"):
        read(site, ("red", "blue"))


def test_faulty_boxes_are_named_and_wrong_units_refused(site):
    boxes = [("red", (1, 2, 11, 12)), ("red", (35, 0, 41, 10)), ("red", (5, 5, 5, 9)), ("green", (50, 0, 60, 9))]
    (site / "images/000.xml").write_text(voc(boxes))
    assert read(site)["000"] == [("red", [1, 2, 11, 12]), ("red", [35, 0, 40, 10])]
    assert acclimate.check(own_detector(), site).problems == [
        "Boxes of no size are left out: 'red' in images/000.png at (5, 5, 5, 9).",
        "Boxes outside their photo are left out: 'green' in images/000.png at (50, 0, 60, 9).",
    ]
    (site / "labels/000.txt").write_text("0 10 10 5 5\n0 11 10 5 5\n0 12 10 5 5")
    with pytest.raises(InputError, match=r"could be .*\*\.txt, or .*\*\.xml"):
        read(site)
    with pytest.raises(InputError, match="3 lie outside their photos"):
        read(Data(site, labels=site / "labels/*.txt"))


def test_boxes_follow_a_resized_photo_but_not_a_cropped_one(site):
    (site / "images/000.xml").write_text(voc([("red", (2, 4, 22, 24))], 80, 40))
    assert read(site)["000"] == [("red", [1, 2, 11, 12])]
    (site / "images/000.xml").write_text(voc([("red", (2, 4, 22, 24))], 80, 60))
    with pytest.raises(InputError, match="a photo of 80×60"):
        read(site)


@pytest.mark.parametrize("tag", range(2, 9))
def test_boxes_turn_with_their_photo(tmp_path, tag):
    stored = Image.new("RGB", (40, 20))
    stored.paste((255, 0, 0), (4, 2, 14, 8))
    exif = Image.Exif()
    exif[0x0112] = tag
    stored.save(tmp_path / "a.png", exif=exif)
    (tmp_path / "a.xml").write_text(voc([("red", (4, 2, 14, 8))]))
    if tag < 5:  # the stated size fits both readings
        with pytest.raises(InputError, match="--boxes upright or stored"):
            read(tmp_path)
    upright = load_inputs(own_detector(), tmp_path, labelled=False, seed=0).original(0)
    red = upright[0].nonzero()
    box = [*red.amin(0).flip(0).tolist(), *(red.amax(0).flip(0) + 1).tolist()]
    assert read(Data(tmp_path, boxes="stored" if tag < 5 else None)) == {"a": [("red", box)]}
    (tmp_path / "a.xml").write_text(voc([("red", box)], upright.shape[2], upright.shape[1]))
    assert read(Data(tmp_path, boxes="upright" if tag < 5 else None)) == {"a": [("red", box)]}


def test_label_studios_names_find_their_photos(tmp_path):
    images, targets = scenes(3)
    photos = save_photos(tmp_path / "site", images)
    export = save_coco(tmp_path / "result.json", images[:2], targets[:2], [f"images\\0a1b2c3d-00{n}.png" for n in "01"])
    found = read(Data(photos, labels=export))
    assert found["001"][1] == ("red", targets[1]["boxes"][0].tolist())
    assert found["002"] is None
    with pytest.raises(InputError, match="has no labels"):  # a file above the folder may be another site's
        acclimate.evaluate(own_detector(), photos)


def test_splits_are_never_mixed(tmp_path):
    for split, count in (("train", 3), ("valid", 2)):
        save_coco(save_photos(tmp_path / split, scenes(count)[0]) / "_annotations.coco.json", *scenes(count))
    with pytest.raises(InputError, match="holds splits: train, valid"):
        read(tmp_path)
    (tmp_path / "data.yaml").write_text("path: /home/somebody/data\ntrain: ../train\nval: ../valid\n")
    assert [len(read(tmp_path, split=split)) for split in ("train", "test")] == [3, 2]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/000.txt", "0 0.5 0.5 0.2", r"000\.txt, line 1: a row must be"),
        ("labels/000.txt", "\n0 0.5 nan 0.2 0.2", "line 2: a box has a value that is not finite"),
        ("labels/000.txt", "cat 0.5 0.5 0.2 0.2", "line 1: .*'cat'"),
        ("labels/000.xml", "<annotation><object>", r"Cannot read .*000\.xml"),
        ("boxes.json", '{"images": [{"id": 1}], "annotations": [], "categories": []}', "lacks 'file_name'"),
    ],
)
def test_a_damaged_file_is_named(site, name, text, message):
    (site / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read(site)
    assert len(acclimate.predict(own_detector(), site).boxes) == 3  # which reads no labels


def test_labels_in_memory():
    images, targets = scenes(3)
    wanted = read((images, targets), ("red", "green"))
    samples = list(zip(images, targets, strict=True))
    loader = torch.utils.data.DataLoader(
        samples, batch_size=2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
    )
    assert read(samples, ("red", "green")) == read(loader, ("red", "green")) == wanted
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    assert read((list(images), [targets[0], nothing, None]), ("red", "green")) == wanted | {"1": [], "2": None}
    with pytest.raises(InputError, match="label of image 0 must be a dictionary"):
        read((images, [0, 1, 1]))
