"""The task `detection`, from its equations to its commands."""

import csv
import json
import math
import re
import zipfile

import numpy as np
import pytest
import torch
from helpers.detection import CLASSES, Threshold, decode, own_detector, save_coco, save_photos, scenes, with_gain
from helpers.server import png, tensor
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import acclimate
from acclimate import Data, InputError
from acclimate.backbones.detectors import centernet, family
from acclimate.backbones.detectors.boxes import CROWD, DIFFICULT, iou
from acclimate.data import originals
from acclimate.data.preprocessing import to_unit
from acclimate.evaluation.gain import Trial, measure_gain
from acclimate.evaluation.sampling import varied
from acclimate.evaluation.units import Order
from acclimate.methods.auto.evidence import steady_boxes
from acclimate.tasks import warps
from acclimate.tasks.detection import precision
from acclimate.tasks.detection.photos import Photos
from acclimate.tasks.detection.task import Detections


def boxes(*rows):
    return torch.tensor(rows, dtype=torch.float32).view(-1, 6)


A, B, C = [0, 0, 0.2, 0.2], [0.4, 0.4, 0.6, 0.6], [0.7, 0.7, 1, 1]


def test_errors_and_average_precision_by_hand():
    task = own_detector().task
    labels = boxes([*A, 1, 0], [*B, 1, 0], [*C, -1, 0])
    # Right, a repeat, inside the crowd, and right but under the threshold.
    found = boxes([*A, 0.9, 0], [*A, 0.8, 0], [0.8, 0.8, 0.9, 0.9, 0.7, 0], [*B, 0.4, 0])
    stats = task.scoring.stats(found[None], labels[None])
    assert task.scoring.errors_in(stats).tolist() == [2]
    assert task.scoring.score(stats) == pytest.approx(dict.fromkeys(("map_50", "map"), (51 + 50 * 2 / 3) / 101))
    assert task.wrapping.with_threshold(0.3, {}).errors(found[None], labels[None]).tolist() == [1]
    assert math.isnan(task.scoring.score(task.scoring.stats(found[None], torch.zeros(1, 1, 6)))["map"])


def test_steadiness_is_agreement_with_a_mirrored_copy():
    task = own_detector().task
    plain = torch.stack([boxes([*A, 0.9, 0], [*C, 0.9, 1]), torch.zeros(2, 6)])
    of_mirror = torch.stack([boxes([0.8, 0, 1, 0.2, 0.6, 0], [0] * 6), torch.zeros(2, 6)])
    images = torch.rand(2, 3, 4, 4)
    seen = []
    assert task.label_free.steadiness(
        lambda batch: seen.append(batch) or of_mirror, None, images, plain
    ) == pytest.approx(2 / 3)
    assert torch.equal(seen[0], images.flip(3))
    assert task.label_free.steadiness(lambda _: 0 * plain, None, images, 0 * plain) == 0
    assert task.agreement(plain, plain[:, :1]).tolist() == pytest.approx([2 / 3, 1])


def test_losing_the_hard_objects_is_no_repair():
    assert steady_boxes(0.8, 5) == pytest.approx(0.4)
    assert steady_boxes(0.9, 2) < steady_boxes(0.8, 4) < steady_boxes(0.75, 6) < steady_boxes(0.9, 6)


def test_a_class_is_lost_only_where_the_labels_cannot_tell():
    lost = own_detector().task.label_free.lost_classes
    before = boxes([*A, 0.9, 0], [*B, 0.9, 1]).repeat(12, 1, 1)
    after = before.clone()
    after[5:, 1] = 0
    assert lost(before, after, before[:4]) == [1]
    assert lost(before, after, before[:5]) == []  # enough of its objects are labelled
    assert lost(before, after, before[:4, :1]) == []  # the labels show its boxes to be false
    assert lost(before[:10], after[:10], before[:4]) == []  # half remain
    assert lost(before[3:], after[3:], before[:4]) == []  # too few to count on


def test_labels_without_a_class_do_not_train_it_away(monkeypatch):
    """The base misses every red square, and the labelled photos are those without a green one."""
    images, targets = scenes(18)
    images[:, 0] //= 2
    images[:, 1] = images[:, 1].clamp(min=110, max=135)
    labelled = images, [target if len(target["labels"]) == 1 else None for target in targets]
    # New statistics would find the red ones without any training.
    monkeypatch.setattr("acclimate.methods.auto.repairs", lambda search: ())

    def adapted():
        model = own_detector()
        result = acclimate.adapt(model, Data(labelled, check=False), steps=10, adapter_rate=0.01)
        return sum(1 in found["labels"] for found in model.predict(images, result.domain)), result

    green, result = adapted()
    assert green == 12
    assert any("under half as many 'green'" in warning for warning in result.warnings)
    monkeypatch.setattr("acclimate.tasks.detection.task.BoxLabelFree.lost_classes", lambda *_: [])
    assert adapted()[0] == 0


def test_boxes_move_with_their_image():
    model = own_detector(64)
    images = torch.zeros(16, 3, 64, 64)
    images[:, 0, 20:44, 16:36] = 1
    labels = boxes([16 / 64, 20 / 64, 36 / 64, 44 / 64, 1, 0]).expand(16, 1, 6)
    changed, moved = model.task.annotations.warped(warps.photos, images, labels)
    found = torch.stack([own["boxes"][0] for own in model.predict(changed.clamp(0, 1) / changed.amax((1, 2, 3), True))])
    assert iou(found / 64, moved[:, 0]).min() > 0.85
    assert iou(found / 64, labels[:, 0]).min() < 0.5


def test_centernets_loss_by_hand():
    """One position, at p = ½, answers with a box of a quarter of the object's area."""
    maps = torch.tensor([0, *[math.log(0.25)] * 4]).view(1, 5, 1, 1)
    found = centernet._losses(maps, boxes([0, 0, 1, 1, 1, 0]))
    assert float(found) == pytest.approx(math.log(2) / 4 + centernet.BOX_WEIGHT * 0.75)


def test_photos_to_train_on_cover_a_rare_class():
    features = torch.randn(60, 4)
    objects = torch.zeros(60, 2)
    objects[:, 0] = 12
    rare = min(set(range(60)) - set(varied(features, 30, 0).tolist()))
    objects[rare, 1] = 1
    assert rare in varied(features, 2, 0, objects).tolist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detection")
    images, targets = scenes(48)
    save_coco(save_photos(folder / "source", images) / "boxes.json", images, targets)
    images, targets = scenes(32, seed=1)
    save_coco(save_photos(folder / "dim", images // 4 + 90) / "boxes.json", images, targets)
    acclimate.train(folder / "source", task="detection", size=32, inputs="photos", steps=80).save(
        folder / "m.safetensors"
    )
    return folder


@pytest.mark.parametrize("method", ["adabn", "supervised", "auto"])
def test_adapting_repairs_a_dim_camera(trained, method):
    model = acclimate.load(trained / "m.safetensors")
    settings = {"steps": 10} if method == "supervised" else {"unlabelled": True}
    report = trained / f"{method}.html"
    acclimate.adapt(model, Data(trained / "dim", limit=16), "dim", method=method, report=report, **settings)
    before, after = (acclimate.evaluate(model, trained / "dim", name).metrics["map_50"] for name in ("source", "dim"))
    assert after > max(0.8, before + 0.2)
    assert "After</figcaption>" in report.read_text()


@pytest.mark.parametrize("seed", range(6))
def test_average_precision_is_that_of_pycocotools_under_ties_crowds_and_too_many_boxes(seed):
    torch.manual_seed(seed)
    photos = []
    for count in (0, 5, 20, 350):
        starts = torch.randint(8, (12, 2))
        kinds = torch.tensor([1, 1, 1, CROWD, DIFFICULT])[torch.randint(5, (12, 1))]
        labels = torch.cat([starts, starts + torch.randint(4, 9, (12, 2)), kinds, torch.randint(3, (12, 1))], 1)
        found = labels[torch.randint(12, (count,))]
        found[:, :4] += torch.randint(-1, 2, (count, 4))
        found[:, 4] = torch.randint(1, 9, (count,)) / 8
        photos.append([side / torch.tensor([32, 32, 32, 32, 1, 1]) for side in (found, labels)])

    def in_coco(side):
        rows = [(photo, *box) for photo, sides in enumerate(photos) for box in sides[side].tolist()]
        index = COCO()
        index.dataset = {"images": [{"id": n} for n in range(4)], "categories": [{"id": n} for n in range(3)]}
        index.dataset["annotations"] = [
            {"id": row, "image_id": photo, "category_id": int(number), "bbox": [x, y, right - x, bottom - y]}
            | {"score": score, "iscrowd": score == CROWD, "area": -1 if score == DIFFICULT else 1}
            for row, (photo, x, y, right, bottom, score, number) in enumerate(rows, 1)
        ]
        index.createIndex()
        return index

    evaluator = COCOeval(in_coco(1), in_coco(0), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    ours = precision.average_precisions([precision.matches(*photo) for photo in photos])
    assert np.stack(list(ours.values())) == pytest.approx(evaluator.eval["precision"][..., 0, -1].mean(1).T)


def test_predictions_score_in_pycocotools_as_eval_does(trained, cli):
    score = cli("eval --json", trained / "m.safetensors", trained / "source").json
    cli("predict --out found.json", trained / "m.safetensors", trained / "source")
    truth = COCO(trained / "source/boxes.json")
    found = [box | {"image_id": box["image_id"] - 1} for box in COCO("found.json").dataset["annotations"]]
    evaluator = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert [score["metrics"][name] for name in ("map", "map_50")] == pytest.approx(evaluator.stats[:2], abs=2e-3)
    assert score["metrics"]["map_50"] > 0.9


@pytest.mark.parametrize("out", ["found.json", "found"])
def test_predictions_are_known_as_such_and_never_replace_labels(tmp_path, out):
    model = own_detector()
    images, targets = scenes(5, 32, 64)
    photos = save_photos(tmp_path / "site", images)
    predictions = acclimate.predict(model, photos)
    for _ in range(2):
        predictions.save(tmp_path / out)
    echo = acclimate.evaluate(model, Data(photos, labels=tmp_path / out))
    assert (echo.sample, echo.metrics["map"]) == ("predicted", pytest.approx(1))
    if out == "found":
        (tmp_path / "found/000.txt").write_text("0 0.5 0.5 0.1 0.1\n")
        assert acclimate.evaluate(model, Data(photos, labels=tmp_path / out)).images == 1
    else:
        save_coco(tmp_path / out, images, targets)
    with pytest.raises(InputError, match="Write to another"):
        predictions.save(tmp_path / out)


@pytest.fixture
def dark_site(tmp_path):
    """The base misses every green square. 'right' finds them, and 'blind' loses the red ones too."""
    images, targets = scenes(60)
    images[:, 1] //= 2
    model = with_gain(with_gain(own_detector(), "right", [1, 2]), "blind", [0.1, 1])
    return model, save_photos(tmp_path / "site", images), images, targets


def test_the_gate_counts_false_boxes_and_misses(dark_site, tmp_path):
    model, photos, images, targets = dark_site
    labels = save_coco(tmp_path / "all.json", images, targets)
    result = acclimate.compare(model, Data(photos, labels=labels), report=tmp_path / "r.html", minimum={"map_50": 0.6})
    right, blind = result.adapters
    assert (right.verdict, blind.verdict) == ("helped", "hurt")
    assert (right.gain, blind.gain) == pytest.approx((2 / 3, -1), abs=0.02)  # two photos are one scene
    assert right.per_class["green"] == pytest.approx({"before": 0, "after": 1})
    assert [adapter.floors[0].met for adapter in result.adapters] == [True, False]
    assert "True</figcaption>" in (tmp_path / "r.html").read_text()


def test_the_page_asks_about_disputed_boxes_only(dark_site, tmp_path):
    model, photos, _, _ = dark_site
    result = acclimate.label(model, photos, tmp_path / "page.html", "right", count=25)
    job = json.loads(re.search(r"const job = (.*);", (tmp_path / "page.html").read_text())[1])
    assert (result["chosen"], result["disagreements"], len(job["images"])) == (25, 40, 25)
    assert {image["thing"] for image in job["images"]} == {"green"}

    def answered(answer):
        with (tmp_path / "answers.csv").open("w", newline="") as file:
            rows = [(image["item"], answer, image["sample"]) for image in job["images"]]
            csv.writer(file).writerows([("item", "label", "sample"), *rows])
        return Data(photos, labels=tmp_path / "answers.csv")

    for answer, verdict, gain in (("no", "hurt", -2 / 3), ("Yes", "helped", 2 / 3)):
        compared = acclimate.compare(model, answered(answer), "right", minimum={"map": 0.1}, report=tmp_path / "r.html")
        (adapter,) = compared.adapters
        assert (adapter.verdict, adapter.gain, adapter.labelled) == (verdict, pytest.approx(gain, abs=0.02), 25)
        assert (adapter.scores, adapter.floors[0].met) == (None, False)  # answers give no mAP
    assert acclimate.compare(model, answered("yes"), "blind").adapters[0].labelled == 0
    more = acclimate.label(model, photos, tmp_path / "page.html", "right", count=30, labels=tmp_path / "answers.csv")
    assert (more["chosen"], more["answered"]) == (30, 25)
    with pytest.raises(InputError, match="only `compare` reads them"):
        acclimate.evaluate(model, answered("yes"))


def test_one_crowded_photo_does_not_block_a_good_adapter():
    def lowest(crowded_gain):
        gains = np.append(np.ones(99), crowded_gain)
        everything = np.arange(100)
        order = Order(everything, everything)
        trial = Trial(acclimate.Detection(), {}, {}, everything < 0, everything >= 0, abs(gains), order, gains)
        return measure_gain(trial).interval[0]

    assert lowest(49) > 0.5
    assert lowest(-49) < 0 < lowest(-9)


def test_the_pages_answers_count_for_each_class(tmp_path):
    """The adapter clears a false red box from each photo, and loses the green square of every third."""
    images, _ = scenes(90)
    images[:, 0] = torch.where(images[:, 0] > 200, 150, images[:, 0])
    images[::3, 1] //= 2
    model, photos = with_gain(own_detector(), "site", [0.7, 0.1]), save_photos(tmp_path / "site", images)
    acclimate.label(model, photos, tmp_path / "page.html", count=90)
    job = json.loads(re.search(r"const job = (.*);", (tmp_path / "page.html").read_text())[1])
    rows = [(row["item"], "yes" if row["thing"] == "green" else "no", row["sample"]) for row in job["images"]]
    with (tmp_path / "answers.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("item", "label", "sample"), *rows[1:]])
    result = acclimate.compare(model, Data(photos, labels=tmp_path / "answers.csv"), require="helped")
    assert (result.best.verdict, result.met, result.best.falls[0].of_class) == ("helped", False, "green")
    assert "fewer errors per photo" in result.recommendation


def test_boxes_that_moved_are_asked_about():
    labelling = own_detector().task.annotations.labelling
    tight, near, loose = (torch.tensor([[0.1, 0.1, right, 0.5, 0.9, 0]]) for right in (0.5, 0.55, 0.7))
    assert labelling.disputes(tight, near, CLASSES).questions == []
    assert [question.side for question in labelling.disputes(tight, loose, CLASSES).questions] == [-1, 1]


def test_predicted_boxes_are_known_wherever_they_are_copied(dark_site, tmp_path):
    model, photos, _, _ = dark_site
    acclimate.predict(model, photos, "right").save(tmp_path / "found")
    for file in (tmp_path / "found").iterdir():
        (photos / file.name).write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert acclimate.compare(model, photos, "right").labelled == 0
    boxes = torch.tensor([[0.1013, 0.2, 0.5, 0.6, 0.9, 0]])
    echoed = model.task.scoring.stats([Detections(boxes, (32, 32))] * 2, [boxes, boxes + 0.001])
    assert model.task.scoring.echoes(echoed).tolist() == [True, False]


def test_an_archive_goes_to_a_labelling_tool_and_back(dark_site, tmp_path):
    model, photos, images, targets = dark_site
    acclimate.label(model, photos, tmp_path / "photos.zip", "right", count=30)
    zipfile.ZipFile(tmp_path / "photos.zip").extractall(tmp_path / "tool")
    export = tmp_path / "tool/annotations/instances_default.json"
    content = json.loads(export.read_text())
    assert [entry["name"] for entry in content["categories"]] == list(CLASSES)
    names = [entry["file_name"] for entry in content["images"]]
    assert all((tmp_path / "tool/images/default" / name).read_bytes() == (photos / name).read_bytes() for name in names)
    with pytest.raises(InputError, match="still as `label` wrote it"):
        acclimate.evaluate(model, tmp_path / "tool")
    rows = [int(name[:3]) for name in names]
    save_coco(export, images[rows], [targets[row] for row in rows], names)
    (adapter,) = acclimate.compare(model, Data(photos, labels=tmp_path / "tool"), "right").adapters
    assert (adapter.verdict, adapter.labelled, adapter.stray, adapter.skipped) == ("helped", 30, 0, 0)
    with pytest.raises(InputError, match="may be an export with labels"):
        acclimate.label(model, photos, tmp_path / "photos.zip")


def test_your_own_detector_is_letterboxed_saved_and_opened(tmp_path):
    model = own_detector(keep_aspect=True)
    images, targets = scenes(2, 20, 32)
    for found, target in zip(model.predict(images), targets, strict=True):
        torch.testing.assert_close(found["boxes"], target["boxes"])
    model.save(tmp_path / "own.safetensors")
    strict = acclimate.load(tmp_path / "own.safetensors", Threshold(), task=acclimate.Detection(decode), threshold=0.85)
    strict.save(tmp_path / "own.safetensors")
    again = acclimate.load(tmp_path / "own.safetensors", Threshold(), task=acclimate.Detection(decode))
    assert again.classes == CLASSES
    assert acclimate.predict(again, images).labels == ["red", "red"]
    assert again.task.threshold == 0.85
    with pytest.raises(InputError, match="has no loss"):
        acclimate.adapt(again, (images, targets), method="supervised")


def test_mixed_domains_equal_separate_calls():
    model = with_gain(own_detector(), "blind", [0.1, 1])
    images, _ = scenes(2)
    assert [own["labels"].tolist() for own in model.predict(images, ["blind", "source"])] == [[1], [0, 1]]
    assert np.array_equal(acclimate.predict(model, images, ["blind", "source"]).boxes[0]["labels"], [1])


def test_the_server_and_drift_take_photos_of_any_size(trained, serve):
    images, targets = scenes(1, 32, 64)
    served = serve(own_detector())
    answer = served.ask("/predict", png(images[0].permute(1, 2, 0).numpy()))[1]
    assert [box["label"] for box in answer["boxes"]] == ["red", "green"]
    assert iou(torch.tensor([box["box"] for box in answer["boxes"]]), targets[0]["boxes"]).min() > 0.8
    photo = png(images[0].permute(1, 2, 0).numpy())
    assert served.ask("/predict?threshold=1", photo)[1]["boxes"] == []
    assert served.ask("/predict?threshold=high", photo)[0] == 400
    rows, label, _ = served.ask("/v2/models/source/infer", tensor(images, "UINT8"))[1]["outputs"]
    assert label["data"] == ["red"]
    assert (rows["name"], rows["data"][:4]) == ("boxes", pytest.approx(answer["boxes"][0]["box"], abs=0.01))
    model = acclimate.load(trained / "m.safetensors")
    same, dim = (acclimate.drift(model, trained / name).scores["appearance"] for name in ("source", "dim"))
    assert same < 1 < dim


def test_auto_repairs_a_detector_with_or_without_gradients(trained):
    model = acclimate.load(trained / "m.safetensors")
    result = acclimate.adapt(model, trained / "dim", "full", unlabelled=True)
    acclimate.adapt(model, trained / "dim", "quick", unlabelled=True, effort="quick")
    assert result.candidates.keys() >= {"statistics of the first layer", "matching"}
    assert (result.verdict, result.warnings) == ("unsure", [])
    before, *after = (acclimate.evaluate(model, trained / "dim", name).metrics["map_50"] for name in model.domains)
    assert min(after) > before + 0.3


def test_auto_says_when_the_objects_have_another_size(trained):
    model = acclimate.load(trained / "m.safetensors")
    images, targets = scenes(16)
    acclimate.profile(model, (images, targets))
    halved = [target | {"boxes": target["boxes"] / 2} for target in targets]
    small = torch.nn.functional.pad(images[:, :, ::2, ::2], (0, 16, 0, 16))
    result = acclimate.adapt(model, (small, halved), effort="quick")
    assert any("about 0.5 times as large" in warning for warning in result.warnings)


def test_resizing_in_strips_changes_no_value(monkeypatch):
    photos = torch.randint(256, (2, 3, 45, 61), dtype=torch.uint8)
    monkeypatch.setattr(family, "STRIP", 3 * 61 * 4)
    wanted = torch.nn.functional.interpolate(photos / 255, (17, 23), mode="bilinear")
    torch.testing.assert_close(family.bilinear(photos, (17, 23), to_unit), wanted)


def test_a_photo_over_the_limit_is_refused_from_its_header(tmp_path):
    Image.new("1", (10_000, 9_000)).save(tmp_path / "wide.png")
    (tmp_path / "wide.png").write_bytes((tmp_path / "wide.png").read_bytes()[:100])  # no pixels are left to decode
    with pytest.raises(InputError, match="10000×9000 is over the limit of 80,000,000 pixels"):
        acclimate.predict(own_detector(), tmp_path)


def test_scoring_decodes_each_photo_once_after_a_look_at_a_few(tmp_path, monkeypatch):
    images, targets = scenes(6)
    save_coco(save_photos(tmp_path, images) / "labels.json", images, targets)
    decoded = []
    real = originals._read
    monkeypatch.setattr(originals, "_read", lambda raw, rows, **more: decoded.append(rows) or real(raw, rows, **more))
    monkeypatch.setattr(Photos, "range_sample", 1)
    assert acclimate.evaluate(own_detector(), tmp_path).images == 6
    assert [rows for rows in decoded if rows] == [[0], [0, 1, 2, 3, 4, 5]]

    model = own_detector()
    model.add("site")
    decoded.clear()
    acclimate.compare(model, tmp_path)
    assert decoded.count([0, 1, 2, 3, 4, 5]) == 1
