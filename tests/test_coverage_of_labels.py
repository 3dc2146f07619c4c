"""Which photos and classes a label file speaks for, and each labelling tool's own conventions."""

import contextlib
import io
import json
import zipfile

import pytest
import torch
from helpers import small_net, write_images
from helpers.detection import own_detector, save_coco, save_photos, scenes
from PIL import Image

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.backbones.detectors.boxes import CROWD, DIFFICULT
from acclimate.backbones.detectors.centernet import CenterNet
from acclimate.engine.inputs import load_inputs
from acclimate.tasks.detection import matching, precision

NOTHING = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}


def edited(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return path


def corners(data):
    """Of the first photo, in pixels."""
    images = load_inputs(own_detector(), data, labelled=True, seed=0)
    height, width = images.original(0).shape[1:]
    return (images.boxes[0][:, :4] * torch.tensor([width, height] * 2)).round().tolist()


@pytest.mark.parametrize("drawn", [5, 20])
def test_a_half_finished_export_is_asked_about(tmp_path, drawn):
    images, targets = scenes(30)
    save_coco(save_photos(tmp_path, images) / "a.json", images, targets[:drawn] + [NOTHING] * (30 - drawn))
    with pytest.raises(InputError, match=f"{30 - drawn} of 30 photos have no boxes.*--empty unlabelled"):
        acclimate.evaluate(own_detector(), tmp_path)
    scored = acclimate.evaluate(own_detector(), Data(tmp_path, empty="unlabelled"))
    assert (scored.images, scored.metrics["map_50"]) == (drawn, pytest.approx(1))
    assert acclimate.evaluate(own_detector(), Data(tmp_path, empty="none")).images == 30


def test_under_a_data_yaml_a_photo_without_a_file_is_a_background(tmp_path, capsys):
    save_photos(tmp_path / "images", scenes(4)[0])
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/000.txt").write_text("0 0.25 0.5 0.25 0.25\n" * 2)
    (tmp_path / "data.yaml").write_text("val: images\nnames: [red, green]")
    assert acclimate.evaluate(own_detector(), tmp_path / "data.yaml").images == 4
    assert acclimate.evaluate(own_detector(), tmp_path / "images").images == 1
    assert "3 of 4 images have no label" in capsys.readouterr().err
    assert corners(tmp_path / "images") == [[4, 12, 12, 20]]


def test_a_class_that_the_file_does_not_list_counts_in_no_score_and_no_loss(tmp_path, capsys):
    images, targets = scenes(6)
    reds = [{key: values[:1] for key, values in target.items()} for target in targets]
    edited(save_coco(save_photos(tmp_path, images) / "a.json", images, reds), lambda file: file["categories"].pop())
    model = own_detector()
    loaded = load_inputs(model, tmp_path, labelled=True, seed=0)
    assert "do not list 'green'" in capsys.readouterr().err
    family, view, inputs = model.task.framing.family, model["source"], images / 255
    assert model.task.errors(family.detect(view, inputs), loaded.labels).tolist() == [0] * 6
    completed = family.completed(view, inputs, loaded.labels)
    assert (completed[..., 4] > 0).sum(1).tolist() == [len(target["labels"]) for target in targets]

    built_in = Adaptable(CenterNet(2), preprocessing=acclimate.Preprocessing(size=32), task="detection")
    maps = torch.zeros(6, 6, 8, 8, requires_grad=True)
    built_in.task.framing.family.loss(lambda _: maps, inputs, loaded.labels).backward()
    assert [bool(maps.grad[:, number].any()) for number in (0, 1)] == [True, False]


@pytest.mark.parametrize(("kind", "errors", "score"), [(CROWD, 0, 1.0), (DIFFICULT, 1, 0.5)])
def test_a_difficult_object_excuses_only_its_own_box(kind, errors, score):
    labels = torch.tensor([[0, 0, 0.5, 0.5, kind, 0], [0.6, 0.6, 1, 1, 1, 0]])
    found = torch.tensor([[0, 0, 0.5, 0.5, 0.95, 0], [0.1, 0.1, 0.2, 0.2, 0.9, 0], [0.6, 0.6, 1, 1, 0.8, 0]])
    assert matching.errors(found, labels) == errors
    assert precision.average_precisions([precision.matches(found, labels)])[0][0] == pytest.approx(score)


def test_a_photo_may_hold_more_objects_than_coco_allows():
    starts = torch.cartesian_prod(*[torch.arange(15) / 15] * 2)
    boxes = torch.cat([starts, starts + 0.05, torch.ones(225, 1), torch.zeros(225, 1)], 1)
    assert precision.average_precisions([precision.matches(boxes, boxes)])[0][0] == pytest.approx(1)


def test_blanks_among_ones_are_asked_about(tmp_path):
    write_images(tmp_path, [f"{row}.png" for row in range(3)])
    (table := tmp_path / "labels.csv").write_text("file,a,b\n0.png,1,\n1.png,,1\n2.png,,\n")
    model = Adaptable(small_net(2), example=torch.zeros(1, 3, 8, 8), classes=["a", "b"], task="multi-label")
    with pytest.raises(InputError, match="'a' has ones and blanks"):
        acclimate.evaluate(model, Data(tmp_path, labels=table))
    assert load_inputs(model, Data(tmp_path, labels=table, empty="none"), labelled=True, seed=0).labels.tolist() == [
        [1, 0],
        [0, 1],
        [0, 0],
    ]
    assert len(load_inputs(model, Data(tmp_path, labels=table, empty="unlabelled"), labelled=True, seed=0)) == 2


def test_the_one_column_that_names_the_classes_is_read_even_under_a_folder_of_images(tmp_path):
    write_images(tmp_path / "site", ["images/a/0.png", "images/b/1.png", "images/b/2.png"])
    model = Adaptable(small_net(2), example=torch.zeros(1, 3, 8, 8), classes=["a", "b"])
    assert load_inputs(model, tmp_path / "site", labelled=True, seed=0).labels.tolist() == [0, 1, 1]
    (table := tmp_path / "list.csv").write_text("file,age,dx\n0.png,1,b\n1.png,0,a\n2.png,30,a\n")
    data = Data(tmp_path / "site", labels=table)
    assert load_inputs(model, data, labelled=True, seed=0).labels.tolist() == [1, 0, 0]
    table.write_text(table.read_text().replace("30,a", "30,c"))
    with pytest.raises(InputError, match=r"unknown class 'c'.*train --head-only"):
        acclimate.evaluate(model, data)


@pytest.fixture
def archive(tmp_path):
    """The COCO file in `label`'s archive, for one photo of 40×20 that is stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "site").mkdir()
    Image.new("RGB", (20, 40)).save(tmp_path / "site" / "IMG 1 (2).jpg", exif=exif)
    acclimate.label(own_detector(), tmp_path / "site", tmp_path / "a.zip", count=1)
    path = tmp_path / "export.json"
    path.write_bytes(zipfile.ZipFile(tmp_path / "a.zip").read("annotations/instances_default.json"))
    return path


def test_boxes_come_back_from_cvat(archive):
    def as_cvat(file):
        box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 8, 12, 4]}
        turned = box | {"iscrowd": 0, "attributes": {"rotation": 90.0}}
        file |= {"info": {}, "annotations": [turned, box | {"id": 2, "iscrowd": 1, "attributes": {}}]}

    data = Data(archive.parent / "site", labels=edited(archive, as_cvat))
    assert corners(data) == [[14, 4, 18, 16], [10, 8, 22, 12]]
    assert load_inputs(own_detector(), data, labelled=True, seed=0).boxes[0][:, 4].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["0a1b2c3d-IMG_1_2.png", "0a1b2c3d__IMG 1 (2).jpg"])
@pytest.mark.parametrize("size", [{}, {"width": 20, "height": 40}])
def test_boxes_come_back_from_label_studio(archive, name, size):
    def as_label_studio(file):
        file["images"][0] |= {"file_name": f"images/{name}", **size}
        box = {"id": 0, "image_id": 1, "category_id": 1, "bbox": [10, 8, 12, 4]}
        file |= {"info": {"contributor": "Label Studio"}, "annotations": [box]}

    assert corners(Data(archive.parent / "site", labels=edited(archive, as_label_studio))) == [[10, 8, 22, 12]]


def test_predictions_keep_the_ids_by_which_pycocotools_pairs_them(tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def renumbered(file):
        for entries, key in ((file["categories"], "id"), (file["annotations"], "category_id")):
            for entry in entries:
                entry[key] = 9 - entry[key]
        file["info"] = {}

    images, targets = scenes(4)
    truth = edited(save_coco(save_photos(tmp_path, images) / "truth.json", images, targets), renumbered)
    acclimate.predict(own_detector(), truth).save(tmp_path / "found.json")
    with contextlib.redirect_stdout(io.StringIO()):
        index = COCO(truth)
        scorer = COCOeval(
            index, index.loadRes(json.loads((tmp_path / "found.json").read_text())["annotations"]), "bbox"
        )
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    assert scorer.stats[1] == pytest.approx(1)
