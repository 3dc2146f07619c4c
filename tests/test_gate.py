"""The gate under the ways in which people really label, its floors, and its report."""

import csv
import io
import math
import shutil
from collections import Counter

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
from acclimate.evaluation.gain import Trial, measure_gain
from acclimate.evaluation.intervals import EFFECT_PRECISION, share_sequence, t_sequence
from acclimate.evaluation.sampling import draw
from acclimate.evaluation.units import Order, run_length, units_of
from acclimate.summaries.memory import Memory, digests, memories_in, recognise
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


def on_sheet(model, images, labels, path, pick, **options):
    """Compares on the true labels of the positions that `pick` takes from the draw."""
    chosen, sample, _ = draw(model, ["site"], loaded(model, images), 100, Runtime.choose(), 0)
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
    assert "gaps in the random order" in result.adapters[0].warnings[0]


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


def test_frames_of_a_scene_count_once():
    images, labels = site(3, 0, 2)
    frames = (images.repeat(30, 1, 1, 1) + 0.01 * torch.randn(150, 1, 8, 8)).clamp(0, 1)
    result = acclimate.compare(shifted(), (frames, labels.repeat(30)))
    assert (result.units, result.adapters[0].fixed, result.meets("helped")) == (5, 3, False)


def test_scenes_are_found_among_many_images():
    images = torch.rand(2200, 1, 8, 8)
    units = units_of(loaded(shifted(), torch.cat([images, images[:100]])), None, True)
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
    chosen = draw(model, ["site"], loaded(model, images), 100, Runtime.choose(), 0).images
    assert sorted(map(int, chosen.items)) == list(range(20, 80))
    assert acclimate.inspect(tmp_path / "old")["training"]["memory"] == [{"images": 10}] * 2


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
    drawn = list(map(int, draw(model, ["site"], loaded(model, images), 40, Runtime.choose(), 0).images.items))

    def compared(positions, **options):
        masks = torch.full_like(truth, 255).index_copy_(0, torch.tensor(positions), truth[positions])
        return acclimate.compare(model, (images, masks), **options)

    assert compared(drawn[:12], minimum={"mean_iou": 0.8}, max_class_loss=0.05).meets("helped")
    assert not compared(drawn[:12], minimum={"mean_iou": 0.99}).meets("helped")
    assert not compared(drawn[-12:]).meets("helped")


def test_floors_and_a_fallen_class(tmp_path):
    model, data = shifted(), site(120, 30, 300)  # 93.3 % right; the first class falls from 100 to 83.3
    result = acclimate.compare(model, data)
    assert result.meets("helped")
    assert f"'{CLASSES[0]}' clearly got worse, from 100.0 % to 83.3 %" in result.recommendation
    for floors, met in [
        ({"minimum": {"accuracy": 0.85, "balanced_accuracy": 0.8}, "max_class_loss": 0.35}, True),
        ({"minimum": {"accuracy": 0.93}}, False),
        ({"max_class_loss": 0.17}, False),
    ]:
        result = acclimate.compare(model, data, **floors)
        assert result.meets("helped") == result.meets(None) == result.recommendation.startswith("Ship") == met
    result = on_sheet(model, *data, tmp_path / "sheet.csv", list, minimum={"accuracy": 0.5})
    assert "random sample of all images" in result.recommendation
    for wrong in ({"acuracy": 0.9}, {"accuracy": 90}):
        with pytest.raises(InputError, match="uracy"):
            acclimate.compare(model, data, minimum=wrong)


def test_the_recommendation_says_how_far_the_site_is_behind():
    model = shifted()
    model.update("source", training={"held_out": {"metrics": {"accuracy": 0.99}}})
    assert "is 90.0 %, against 99.0 % at the source" in acclimate.compare(model, site(80, 20)).recommendation


def test_a_floor_alone_is_a_gate(cli, model, handwriting):
    model.add("idle")
    model.save("base")
    model.save_adapter("idle", "idle")
    np.savez("all.npz", images=handwriting.test[0][:200], labels=handwriting.test[1][:200])
    line = "compare base all.npz --adapter idle --min"
    assert "Required floors: shown" in cli(line, "accuracy=0.2").out
    assert "at least 99.0 % is not shown" in cli(line, "accuracy=0.99", code=3).out
    assert "such as accuracy=0.9" in cli(line, "accuracy", code=2).err


def test_the_report_fits_a_phone(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    acclimate.compare(shifted(), site(120, 30), report=tmp_path / "page.html")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 640})
        page.goto((tmp_path / "page.html").as_uri())
        edges = "[...document.querySelectorAll('body *')].map(element => element.getBoundingClientRect().right)"
        assert max(page.evaluate(edges)) <= 360
        assert page.get_attribute(".verdict", "class") == "verdict unsure"  # a class fell
        assert all(f"{title} images" in page.inner_text("body") for title in ("Typical", "Worst", "Broken", "Fixed"))
