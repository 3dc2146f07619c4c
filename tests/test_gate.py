"""The gate under the ways in which people really label, its floors, and its report."""

import csv
import io
import math
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binom
from torch import nn

import acclimate
from acclimate import Adaptable, Data, InputError
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.evaluation.baseline import Baseline
from acclimate.evaluation.gain import Trial, _assumed_bounds, measure_gain
from acclimate.evaluation.intervals import EFFECT_PRECISION, share_sequence, t_sequence
from acclimate.evaluation.sampling import draw_to_compare, usual_bound
from acclimate.evaluation.units import Order, clusters_of, run_length
from acclimate.summaries.duplicates import digests, sketches
from acclimate.summaries.gaussian import to_base64
from acclimate.summaries.memory import Memory, memories_in, recognise
from acclimate.tasks.segmentation.task import Segmentation

CLASSES = ["Pneumothorax_with_mediastinal_shift", "no finding of any clinical relevance"]


def shifted(task=None, classes=CLASSES):
    """Each pixel of a segmenter, or a classifier's first, says class 1 if it is above 0.5; under "site", above 0.3."""
    last = nn.Conv2d(1, 2, 1, bias=False) if task else nn.Linear(64, 2, bias=False)
    last.weight.data.zero_().view(2, -1)[1, 0] = 1000
    norm = nn.BatchNorm2d(1)
    norm.running_mean += 0.5
    norm.running_var /= 12
    net = nn.Sequential(norm, last) if task else nn.Sequential(norm, nn.Flatten(), last)
    model = Adaptable(net.eval(), example=torch.rand(2, 1, 8, 8), classes=classes, task=task)
    model.add("site")
    model.adapter("site").tensors()["0.running_mean"].fill_(0.3)
    return model


def site(fixed, broken, agreed=100):
    """Images in that order. Half of those on which the two agree are of each class."""
    images = torch.rand(fixed + broken + agreed, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.cat([torch.ones(fixed), torch.zeros(broken), torch.arange(agreed) % 2]).long()
    images[:, 0, 0, 0] = 0.1 + 0.8 * labels
    images[: fixed + broken, 0, 0, 0] = 0.4
    return images, labels


def loaded(model, data):
    return load_inputs(model, data, labelled=None, seed=0)


def saved(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def draw(model, images, count):
    return draw_to_compare(Baseline(model), model, ["site"], loaded(model, images), count, Runtime.choose(), 0)


def on_sheet(model, images, labels, path, pick, **options):
    """Compares on the true labels of the positions that `pick` takes from the draw."""
    chosen, [sample, *_], _ = draw(model, images, 100)
    rows = [(item, CLASSES[labels[item]], sample) for item in pick(list(map(int, chosen.items)))]
    return acclimate.compare(model, Data(images, labels=saved(path, ["item", "label", "sample"], rows)), **options)


def test_sequences_by_hand():
    for end in share_sequence(3, 20, 0.05):
        assert 21 * binom.pmf(3, 20, end) == pytest.approx(0.05)
    assert share_sequence(0, 30, 0.05) == pytest.approx((0, 1 - (0.05 / 31) ** (1 / 30)))
    draws = np.array([-1.0, 1, -1, 1, -1, 1, -1, 1])
    draws += t_sequence(8) * draws.std(ddof=1)
    total = 8 + EFFECT_PRECISION
    squares = total * (draws**2).sum()
    assert math.sqrt(EFFECT_PRECISION / total) * (squares / (squares - draws.sum() ** 2)) ** 4 == pytest.approx(20)
    assert [run_length(np.array(flags, bool)) for flags in ([1, 0, 1, 1, 0, 0, 1], [0, 0, 1], [])] == [4, 0, 0]


@pytest.mark.parametrize(
    "pick",
    [
        lambda sheet: sorted(sheet)[:25],
        lambda sheet: [item for item in sheet if item < 60],
        lambda sheet: list({*sheet[:10], *range(60)}),
    ],
    ids=["sorted by name", "skips the losses", "old complaints"],
)
def test_no_choice_of_rows_passes_a_harmful_adapter(pick, tmp_path):
    result = on_sheet(shifted(), *site(60, 90), tmp_path / "sheet.csv", pick)
    assert result.adapters[0].interval[0] < -30 / 250
    assert "skip some images of the random sample" in result.adapters[0].warnings[0]


def test_a_few_skips_cost_little_and_the_rows_may_be_sorted(tmp_path):
    result = on_sheet(shifted(), *site(130, 20), tmp_path / "a.csv", lambda sheet: sorted(sheet[1:9] + sheet[10:40]))
    [adapter] = result.adapters
    assert (adapter.verdict, adapter.labelled, adapter.skipped, adapter.warnings) == ("helped", 38, 2, [])


def test_labels_without_a_sheet_are_random_only_if_the_user_says_so():
    images, labels = site(60, 90)
    labels[60:] = -1
    result = acclimate.compare(shifted(), (images, labels))
    assert (result.meets("no-harm"), result.sample) == (False, "chosen")
    assert "--random" in result.adapters[0].warnings[0]
    assert acclimate.compare(shifted(), (images, labels), random=True).meets("helped")


def test_the_share_of_disagreements_is_uncertain():
    result = acclimate.compare(shifted(), site(0, 0, 30))
    assert result.adapters[0].interval[0] == pytest.approx((0.005 / 31) ** (1 / 30) - 1)
    assert not result.meets("no-harm", margin=0.01)
    with pytest.raises(InputError, match="Unknown requirement"):
        result.meets("Helped")


def test_frames_of_a_scene_are_no_independent_evidence():
    images, labels = site(3, 0, 2)
    frames = (images.repeat(30, 1, 1, 1) + 0.01 * torch.randn(150, 1, 8, 8)).clamp(0, 1)
    result = acclimate.compare(shifted(), (frames, labels.repeat(30)))
    assert (result.units, result.adapters[0].fixed, result.meets("helped")) == (5, 90, False)
    assert "--group '.+'" in result.adapters[0].warnings[0]


def fixed_camera(count, first_pixel):
    """Near-identical images, but for the pixel that the network reads."""
    view = torch.rand(1, 1, 8, 8, generator=torch.Generator().manual_seed(1)).round()
    frames = (view + 0.002 * torch.randn(count, 1, 8, 8)).clamp(0, 1)
    frames[:, 0, 0, 0] = first_pixel
    return frames


@pytest.mark.parametrize(("truth", "verdict", "gain"), [(0, "hurt", -0.72), (1, "helped", 0.88)])
def test_a_scene_weighs_as_many_images_as_it_has(truth, verdict, gain):
    images, labels = site(40, 0, 60)
    data = torch.cat([images, fixed_camera(400, 0.4)]), torch.cat([labels, torch.full((400,), truth)])
    result = acclimate.compare(shifted(), Data(data, check=False))
    assert (result.units, result.best.verdict, result.best.gain) == (101, verdict, pytest.approx(gain))


def test_separate_parts_under_a_fixed_camera_each_count():
    labels = torch.arange(100) % 2
    result = acclimate.compare(shifted(), (fixed_camera(100, 0.28 + 0.04 * labels), labels))
    assert (result.units, result.best.gain, result.meets("helped")) == (100, pytest.approx(0.5), True)


def measuring(task):
    """The base gives an image's first pixel, and "site" twice that."""
    net = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), nn.Flatten(), nn.Linear(64, 1, bias=False))
    net[2].weight.data.zero_()[0, 0] = 1
    model = Adaptable(net.eval(), example=torch.rand(2, 1, 8, 8), task=task)
    model.add("site")
    model.adapter("site").tensors()["0.running_var"].fill_(0.25)
    return model


def test_parts_under_a_fixed_camera_each_count_for_a_loss_without_a_bound():
    class Absolute(acclimate.Task):
        def loss(self, outputs, labels):
            return (outputs[:, 0] - labels).abs().mean()

        def metrics(self, predictions, labels):
            return {"error": self.loss(predictions, labels)}

    sizes = torch.linspace(0.02, 0.06, 100)
    result = acclimate.compare(measuring(Absolute()), Data((fixed_camera(100, sizes), 2.1 * sizes), check=False))
    assert (result.units, result.best.verdict) == (100, "helped")


def test_an_outlier_that_could_hide_the_gain_is_labelled_first(tmp_path):
    model, images = measuring("regression"), torch.rand(100, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    images[:, 0, 0, 0] = torch.linspace(0.01, 0.012, 100)
    images[57, 0, 0, 0] = 1
    acclimate.label(model, Data(images, check=False), tmp_path / "sheet.csv", count=30)
    _, *rows = csv.reader((tmp_path / "sheet.csv").read_text().splitlines())
    filled = [(item, 2.1 * float(images[int(item), 0, 0, 0]), sample) for item, _, sample in rows]
    saved(tmp_path / "sheet.csv", ["item", "label", "sample"], filled)
    assert rows[0][0] == "57"
    assert acclimate.compare(model, Data(images, labels=tmp_path / "sheet.csv", check=False)).meets("helped")


def test_an_outlier_widens_the_bound_of_no_other_image():
    assert usual_bound(np.array([2.0] * 19 + [2.5, 40])) == 2.5
    bounds, gains = np.array([4.0] * 18 + [1, 80]), np.array([1.0] * 19 + [20])
    trial = SimpleNamespace(bounds=bounds, gains=gains, trusted=np.ones(20, bool))
    # The steepest slope is 1, and the last image is as large as 20 usual ones, each of which may change by 2.
    assert _assumed_bounds(trial).tolist() == [2] * 18 + [1, 40]


def test_scenes_are_found_among_many_images():
    images = torch.rand(2200, 1, 8, 8)
    units = clusters_of(loaded(shifted(), torch.cat([images, images[:100]])), True)
    assert (len(set(units)), units[:100].tolist()) == (2200, units[2200:].tolist())


def test_a_group_is_the_unit():
    model, data = shifted(), site(40, 0, 0)
    assert acclimate.compare(model, data).meets("helped")
    result = acclimate.compare(model, data, group=r"([02468]?)$|\d$")
    assert (result.units, result.meets("helped")) == (6, False)
    for pattern in ("*.png", "patient"):
        with pytest.raises(InputError, match="regular expression"):
            acclimate.compare(model, data, group=pattern)


def test_a_units_place_does_not_depend_on_its_size():
    units = np.append(np.zeros(50, int), np.arange(1, 10))
    orders = [Order.of(list(map(str, range(59))), units, np.ones(59, bool), seed) for seed in range(200)]
    assert np.mean([units[order.images].argmin() for order in orders]) == pytest.approx(4.5, abs=0.6)


def test_only_confirmed_predictions_count(tmp_path):
    model, (images, labels) = shifted(), site(60, 20)
    acclimate.predict(model, images, "site").save(path := tmp_path / "predicted.csv")
    data = Data(images, labels=path)
    result = acclimate.compare(model, data)
    assert (result.labelled, result.meets("no-harm", 0.1)) == (0, False)
    assert "own predictions" in result.adapters[0].warnings[0]
    score = acclimate.evaluate(model, data, "site")
    assert (score.sample, score.interval) == ("predicted", None)

    header, *rows = csv.reader(path.read_text().splitlines())
    checked = [[item, name, CLASSES[labels[int(item)]], sure, "yes"] for item, name, _, sure in rows[:80]]
    saved(path, [*map(str.title, header), "Confirmed"], checked + rows[80:])
    [adapter] = acclimate.compare(model, data).adapters
    assert (adapter.verdict, adapter.fixed, adapter.broken) == ("helped", 60, 20)
    assert acclimate.evaluate(model, data, "site").accuracy == 0.75


def test_bare_predictions_are_noticed_by_their_close_calls():
    model, (images, _) = shifted(), site(60, 20)
    images[:12, 0, 0, 0] = 0.30005
    assert acclimate.compare(model, (images, model.predict(images, "site").argmax(1)), precision="fp32").labelled == 0


def as_jpeg(images):
    copies = []
    for image in (255 * images).round().byte().numpy():
        Image.fromarray(image[0]).save(buffer := io.BytesIO(), "jpeg", quality=85)
        copies.append(np.array(Image.open(buffer)))
    return torch.tensor(np.array(copies))[:, None]


def test_labels_are_remembered_however_an_adapter_is_made(tmp_path):
    model, (images, labels) = shifted(), site(60, 20)
    run = {"steps": 1, "statistics": "stored", "adapter_rate": 1e-9}
    for part in (slice(10), slice(10, 20)):
        acclimate.fit(model, {"site": (images[part], labels[part])}, [acclimate.objectives.Supervised("site")], **run)
    model.save_adapter("site", tmp_path / "old")
    acclimate.adapt(model, (images[20:30], labels[20:30]), "started", start=tmp_path / "old", **run)
    acclimate.adapt(model, images, "mixed", bank=["started"])
    result = acclimate.compare(model, (as_jpeg(images), labels))
    assert [adapter.left_out for adapter in result.adapters] == [20, 30, 30]
    assert result.adapters[0].scores.images == 160
    chosen = draw(model, images, 100).images
    assert sorted(map(int, chosen.items)) == list(range(20, 80))
    assert acclimate.inspect(tmp_path / "old")["training"]["memory"] == [{"images": 10}] * 2


def test_a_file_holds_no_sketch_of_an_image_even_if_it_was_read_with_them(tmp_path):
    model, (images, labels) = shifted(), site(60, 20)
    old = (40 * torch.nn.functional.normalize(sketches(loaded(model, images[:20]))) * 4).round()
    model.update("site", training={"memory": [{"images": 20, "sketches": to_base64(old, "i1")}]})
    model.save_adapter("site", tmp_path / "cleared")
    model.load_adapter(tmp_path / "cleared")
    [memory] = model.domain("cleared").training["memory"]
    assert set(memory) == {"images", "looks"}
    assert len(memory["looks"]) < 20 * 8  # characters of base64, so under 48 bits an image
    assert [adapter.left_out for adapter in acclimate.compare(model, (images, labels)).adapters] == [20, 20]


def test_a_large_set_takes_few_bytes_an_image():
    model, (images, _) = shifted(), site(0, 0, 4100)
    memory = Memory.of(loaded(model, images[:4000]), True)
    assert len(memory.model_dump_json()) < 4000 * 3.2
    found = memory.recognise(loaded(model, images[3970:]))
    assert (found.learnt.tolist(), found.reveals_others.any()) == ([True] * 30 + [False] * 100, False)
    assert memory.recognise(loaded(model, as_jpeg(images[:300]))).reveals_others.any()


@pytest.mark.parametrize(("count", "sampled"), [(5, False), (24, True)])
def test_the_digests_of_older_adapters_are_honoured(count, sampled):
    images = loaded(shifted(), site(0, 0, 40))
    old = {"labelled": " ".join(f"{digest:08x}" for digest in digests(images[:count]))}
    found = recognise(memories_in(old), images)
    assert (found.learnt.sum(), found.reveals_others.any()) == (count, sampled)


def test_a_pooled_gain_holds_at_every_look():
    def stats(changes):
        pairs = [((0, 0), 1), ((1, 1), 1), ((0, 1), -1), ((1, 0), -1)]
        return {"confusions": [Counter({pair: 500 + sign * n for pair, sign in pairs}) for n in changes]}

    def shown(changes, count):
        known = np.arange(12) < count
        order = Order(np.arange(12), np.arange(12))
        trial = Trial(Segmentation(), stats([0] * count), stats(changes[:count]), known, known, np.ones(12), order)
        return measure_gain(trial).verdict == "helped"

    random = np.random.default_rng(0)
    passed = [any(shown(changes, n) for n in range(4, 13)) for changes in random.integers(-50, 51, (40, 12))]
    assert sum(passed) <= 2
    assert shown(random.integers(30, 51, 12), 6)


def test_a_segmenter_is_compared_on_the_masks_that_were_drawn():
    model, images = shifted("segmentation"), torch.rand(40, 1, 8, 8)
    truth = (images[:, 0] > 0.32).long()
    drawn = list(map(int, draw(model, images, 40).images.items))

    def compared(positions, **options):
        masks = torch.full_like(truth, 255).index_copy_(0, torch.tensor(positions), truth[positions])
        return acclimate.compare(model, (images, masks), **options)

    assert compared(drawn[:12], minimum={"mean_iou": 0.8}, max_class_loss=0.05).meets("helped")
    assert not compared(drawn[:12], minimum={"mean_iou": 0.99}).meets("helped")
    assert not compared(drawn[-12:]).meets("helped")


def rare_class_lost():
    """The adapter fixes 120 images of the second class, and gives it to all 30 of the first too."""
    images, labels = site(120, 30, 300)
    kept = (labels == 1) | (torch.arange(450) < 150)
    return images[kept], labels[kept]


def test_a_class_that_clearly_fell_shuts_the_gate(tmp_path):
    model, data = shifted(), rare_class_lost()
    for result in (acclimate.compare(model, data), on_sheet(model, *data, tmp_path / "sheet.csv", list)):
        assert (result.best.verdict, result.meets("helped"), result.meets("no-harm")) == ("helped", False, False)
        assert result.recommendation.startswith("Do not ship")
    assert "%" not in result.recommendation.partition("worse")[2]  # the disagreements' scores are not the site's
    [fall] = acclimate.compare(model, data).best.falls
    assert (fall.of_class, fall.before, fall.after) == (CLASSES[0], pytest.approx(2 * 30 / (150 + 30)), 0)
    assert acclimate.compare(model, data, require="helped", accept_loss=[CLASSES[0]]).met
    with pytest.raises(InputError, match="a class or a metric"):
        acclimate.compare(model, data, accept_loss=["pneumonia"])


def test_floors(tmp_path):
    model, data = shifted(), site(120, 30, 300)  # 93.3 % right. The first class's recall falls, and its F1 rises.
    assert acclimate.compare(model, data).meets("helped")
    assert on_sheet(model, *data, tmp_path / "sheet.csv", list).meets("helped")
    for floors, met in [
        ({"minimum": {"accuracy": 0.85, "balanced_accuracy": 0.8}, "max_class_loss": 0.35}, True),
        ({"minimum": {"accuracy": 0.93}}, False),
        ({"max_class_loss": 0.17}, False),
    ]:
        result = acclimate.compare(model, data, **floors)
        assert result.meets("helped") == result.meets(None) == result.recommendation.startswith("Ship") == met
    result = on_sheet(model, *data, tmp_path / "sheet.csv", list, minimum={"accuracy": 0.5})
    assert "could not be measured" in result.recommendation
    for wrong in ({"acuracy": 0.9}, {"accuracy": 90}):
        with pytest.raises(InputError, match="uracy"):
            acclimate.compare(model, data, minimum=wrong)


def test_a_loss_over_the_batch_is_refused():
    class Recall(acclimate.Task):
        def loss(self, outputs, labels):
            return 1 - (outputs.softmax(1)[:, 1] * labels).sum() / labels.sum().clamp(min=1)

        def metrics(self, predictions, labels):
            return {"missed": self.loss(predictions, labels)}

    model = shifted()
    own = Adaptable(model.net, example=torch.rand(2, 1, 8, 8), task=Recall())
    own.add("site")
    with pytest.raises(InputError, match="no sum or mean over images"):
        acclimate.compare(own, site(60, 20))


def test_a_stray_pixel_of_an_absent_class_is_no_gain():
    before, after = ({"confusions": [Counter(pixels)]} for pixels in ({(0, 0): 99, (0, 2): 1}, {(0, 0): 99, (0, 1): 1}))
    assert [Segmentation().scoring.pooled_score(side) for side in (before, after)] == [0.99, 0.99]


def test_the_recommendation_says_how_far_the_site_is_behind():
    model = shifted()
    model.update("source", training={"held_out": {"metrics": {"accuracy": 0.99}}})
    assert "is 90.0 %, against 99.0 % at the source" in acclimate.compare(model, site(80, 20)).recommendation


@pytest.mark.parametrize("task", ["classification", "multi-label", "segmentation"])
@pytest.mark.parametrize(("count", "is_named"), [(2, False), (20, True)])
def test_a_weak_class_is_named_only_if_it_has_enough_labels_of_its_own(task, count, is_named):
    model, (images, _) = shifted(task if task == "segmentation" else None), site(0, 0, 100)
    images[:, 0, 0, 0] = torch.linspace(0.6, 0.9, 100)  # every image looks like the second class
    labels = (torch.arange(100) >= count).long()
    if task == "multi-label":
        model = Adaptable(model.net, example=images[:2], classes=CLASSES, task=task)
        model.add("site")
        labels = torch.stack([1 - labels, torch.ones(100)], 1)
    elif task == "segmentation":  # the first class is predicted in every image, and labelled in `count` of them
        labels = labels[:, None, None].expand(-1, 8, 8)
    result = acclimate.compare(model, Data((images, labels), check=False))
    assert (f"'{CLASSES[0]}' reaches only" in result.recommendation) == is_named


def test_rare_classes_do_not_hide_a_weak_class_that_has_many_labels():
    net = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 12))
    net[2].bias.data[0] = 1000
    model = Adaptable(net.eval(), example=torch.rand(2, 1, 8, 8), classes=list("abcdefghijkl"))
    model.add("site")
    labels = torch.tensor([0] * 40 + list(range(1, 11)) + [11] * 30)
    result = acclimate.compare(model, Data((site(0, 0, 80)[0], labels), check=False))
    assert result.best.concerns == ["'l' reaches only 0.0 %."]


def test_a_large_change_in_calibration_is_named(tmp_path):
    acclimate.compare(shifted(), site(80, 20), report=tmp_path / "page.html")
    assert "by +30 points, but the mean confidence by +0 points, to 100 %" in (tmp_path / "page.html").read_text()


def test_a_floor_alone_is_a_gate(cli, model, handwriting):
    model.add("idle")
    model.save("base")
    model.save_adapter("idle", "idle")
    np.savez("all.npz", images=handwriting.test[0][:200], labels=handwriting.test[1][:200])
    line = "compare base all.npz --adapter idle --min"
    assert "Gate (the floors): passed" in cli(line, "accuracy=0.2").out
    assert "at least 99.0 % is not proven" in cli(line, "accuracy=0.99", code=3).out
    assert "such as accuracy=0.9" in cli(line, "accuracy", code=2).err


def test_the_report_fits_a_phone(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    acclimate.compare(shifted(), rare_class_lost(), report=tmp_path / "page.html")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 640})
        page.goto((tmp_path / "page.html").as_uri())
        edges = "[...document.querySelectorAll('body *')].map(element => element.getBoundingClientRect().right)"
        assert max(page.evaluate(edges)) <= 360
        assert page.get_attribute(".verdict", "class") == "verdict unsure"  # a class fell
        assert all(f"{title} images" in page.inner_text("body") for title in ("Typical", "Worst", "Broken", "Fixed"))
