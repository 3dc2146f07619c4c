"""Sheets to label, going on from saved answers, and the page in Chromium and Firefox, opened as a file."""

import csv
import io
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small_model, write_images
from helpers.detection import own_detector, save_photos, scenes, with_gain
from PIL import Image
from torch import nn

import acclimate
from acclimate import Data, InputError
from acclimate.engine.inputs import load_inputs

webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys
PETS = ["cat", "dog", "bird"]
BROWSERS = {
    "chromium": (("chromium", "google-chrome"), "chromedriver"),
    "firefox": (("firefox-esr", "firefox"), "geckodriver"),
}


def model_of(classes, task="classification"):
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, len(classes)))
    return acclimate.Adaptable(net, example=torch.zeros(1, 3, 8, 8), classes=classes, task=task)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """Six photos that no other test has, so that a shared browser knows no answers for them."""
    monkeypatch.chdir(tmp_path)
    add_photos(*"abcdef")


def add_photos(*stems, folder="site", size=(12, 12)):
    Path(folder).mkdir(exist_ok=True)
    for stem in stems:
        path = Path(folder, f"{stem}.png").resolve()
        pixels = random.Random(f"{path} {path.exists()}").randbytes(3 * size[0] * size[1])
        Image.frombytes("RGB", size, pixels).save(path)


def rows_in(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text("utf-8-sig"))))


def answers_in(path):
    return {row["item"]: row["label"] for row in rows_in(path) if row["label"] and row["item"]}


def write_rows(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def filled(model, path="old.csv", **dialect):
    """With each photo's digest, as the page saves it."""
    acclimate.label(model, "site", "blank.csv")
    assert list(rows_in("blank.csv")[0]) == ["item", "label", "sample"]
    write_rows("blank.csv", [row | {"label": PETS[n % 3]} for n, row in enumerate(rows_in("blank.csv"))])
    acclimate.label(model, "site", path, labels="blank.csv")
    Path("blank.csv").unlink()
    write_rows(path, rows_in(path), **dialect)


def read_back(model, path):
    images = load_inputs(model, Data("site", labels=path), labelled=True, seed=0)
    return dict(zip(images.items, images.labels.tolist(), strict=True))


def test_going_on_keeps_every_answer_also_outside_the_draw():
    model = model_of(PETS)
    filled(model)
    add_photos(*"ghi")
    result = acclimate.label(model, "site", "new.csv", count=4, labels="old.csv")
    rows = rows_in("new.csv")
    assert answers_in("new.csv") == answers_in("old.csv")
    assert read_back(model, "new.csv") == read_back(model, "old.csv")
    assert [row["sample"].split()[0] for row in rows[:4]] == ["train", "measure", "measure", "train"]
    assert all(row["sample"] for row in rows[4:])  # an answer stays in its part
    assert result["answered"] == sum(bool(row["label"]) for row in rows[:4])
    with pytest.raises(InputError, match="already holds labels"):
        acclimate.label(model, "site", "new.csv", labels="old.csv")


def test_a_sheet_of_the_last_release_from_a_spreadsheet():
    lines = ["My labels;;", "", "Item;Label;Sample", "B.PNG;Dog;varied seed 0", "a.png;;varied seed 0", "gone.png;2;"]
    Path("old.csv").write_text("\r\n".join(lines), "utf-16")
    acclimate.label(model_of(PETS), "site", "new.csv", labels="old.csv")
    assert answers_in("new.csv") == {"b.png": "dog", "gone.png": "bird"}


def test_an_answer_follows_its_photo_and_not_its_name():
    model = model_of(PETS)
    filled(model)
    before = answers_in("old.csv")
    shutil.copy("site/a.png", "a.png")
    add_photos("a")
    Path("site/b.png").rename("site/z.png")
    acclimate.label(model, "site", "new.csv", labels="old.csv")
    assert answers_in("new.csv") == {f"{stem}.png": before[f"{stem}.png"] for stem in "cdef"} | {
        "z.png": before["b.png"]
    }
    assert "a.png" not in read_back(model, "new.csv")

    shutil.copy("a.png", "site/back.png")
    acclimate.label(model, "site", "newer.csv", labels="new.csv")
    assert answers_in("newer.csv")["back.png"] == before["a.png"]


def test_what_is_not_an_answer_for_these_images_is_refused():
    model = model_of(PETS)
    filled(model)
    add_photos(*"abcdef", folder="other")
    acclimate.predict(model, "site").save("predicted.csv")
    Path("wolf.csv").write_text("item,label\na.png,wolf\n")
    Path("twice.csv").write_text("item,label\na.png,cat\na.png,dog\n")
    for data, sheet, cause in [
        ("other", "old.csv", "another site"),
        ("site", "predicted.csv", "predictions"),
        ("site", "wolf.csv", "wolf"),
        ("site", "twice.csv", "labelled both"),
    ]:
        with pytest.raises(InputError, match=cause):
            acclimate.label(model, data, "new.csv", labels=sheet)
    assert not Path("new.csv").exists()


@pytest.mark.parametrize("typed", [True, False])
def test_every_command_checks_a_sheets_digests(typed, capsys):
    model = model_of(PETS)
    add_photos(" padded")
    filled(model)
    if typed:
        acclimate.label(model, "site", "blank.csv")
        write_rows("old.csv", [row | {"label": "cat"} for row in rows_in("blank.csv")])
    add_photos(*"abcdef", " padded", folder="other")
    with pytest.raises(InputError, match="other photos with the same names"):
        acclimate.evaluate(model, Data("other", labels="old.csv"))
    add_photos("a")
    Path("site/b.png").unlink()
    assert set(read_back(model, "old.csv")) == {f"{stem}.png" for stem in (*"cdef", " padded")}
    assert "have changed since: a.png" in capsys.readouterr().err


def test_the_gate_takes_a_sheet_that_went_on_as_one_sample(cli, model, handwriting):
    images, truth = handwriting.test
    np.savez("site.npz", images=images)
    acclimate.adapt(model, tuple(part[:400] for part in handwriting.train), "good", steps=40, calibration=128)
    model.save("base")
    model.save_adapter("good", "good")

    def fill(path):
        write_rows(path, [row | {"label": row["label"] or truth[int(row["item"])]} for row in rows_in(path)])

    cli("label base site.npz --adapter good --count 30 --out first.csv")
    fill("first.csv")
    result = cli("label base site.npz --adapter good --count 70 --labels first.csv --out more.csv --json").json
    assert (result["answered"], result["chosen"]) == (30, 70)
    fill("more.csv")
    [good] = cli("compare base site.npz --adapter good --labels more.csv --json").json["adapters"]
    assert (good["verdict"], good["labelled"], good["skipped"]) == ("helped", 70, 0)


def test_a_segmenter_gets_a_list_of_images_to_mask():
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
    model = acclimate.Adaptable(net, example=torch.zeros(1, 3, 12, 12), task="segmentation")
    for _ in range(2):
        assert not acclimate.label(model, "site", "list.csv", count=4)["typed"]
    assert len({row["item"] for row in rows_in("list.csv")} & {path.name for path in Path("site").iterdir()}) == 4
    add_photos("g", "h")
    acclimate.adapt(model, "site", "here", method="adabn")
    result = acclimate.label(model, "site", "list.csv", count=3)
    assert (result["sample"], len(rows_in("list.csv"))) == ("disagreements", 3)
    with pytest.raises(InputError, match="labelling tool"):
        acclimate.label(model, "site", "page.html")


def test_a_page_stays_within_its_size(monkeypatch, capsys):
    monkeypatch.setattr("acclimate.reports.labelling.page.MAX_PICTURE_BYTES", 300_000)
    write_images(Path("large"), ["a.jpg", "b.jpg", "c.jpg"], size=(600, 800))
    acclimate.label(small_model(), "large", "page.html")
    assert 150_000 < Path("page.html").stat().st_size < 350_000
    assert "3 photos were reduced" in capsys.readouterr().err


class Browser:
    """What a user does with the page."""

    def __init__(self, driver, downloads):
        self.driver = driver
        self.downloads = downloads

    def open(self, path="page.html"):
        self.driver.get(Path(path).resolve().as_uri())
        self.wait_for_photos()

    def reload(self):
        self.driver.refresh()
        self.wait_for_photos()

    def wait_for_photos(self):
        self.wait(lambda: "Loading" not in self.text("#count"))

    def make(self, model, path="page.html", data="site", **options):
        acclimate.label(model, data, path, **options)
        self.open(path)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def click(self, selector):
        self.find(selector).click()

    def wait(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, 30, 0.02).until(lambda _: condition())

    def load(self, path):
        self.find("#file").send_keys(str(Path(path).resolve()))
        self.wait(lambda: Path(path).name in self.text("#message") and not self.find("#file").get_property("value"))
        return self.text("#message")

    def save(self, path="labels.csv"):
        """The saved labels, in the sheet's order."""
        self.click("#save")
        saved = self.downloads / "labels.csv"
        self.wait(lambda: list(self.downloads.iterdir()) == [saved] and saved.stat().st_size)
        shutil.move(saved, path)
        return [row["label"] for row in rows_in(path)]


def launch(name, downloads):
    programs, driver_name = BROWSERS[name]
    program = next(filter(None, map(shutil.which, programs)), None)
    driver_path = shutil.which(driver_name)
    if not program or not driver_path:
        pytest.skip(f"{programs[0]} and {driver_name} are not both on the PATH")
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = program
        options.add_argument("-headless")
        options.set_preference("browser.download.folderList", 2)
        options.set_preference("browser.download.dir", str(downloads))
        options.set_preference("browser.download.alwaysOpenPanel", False)
        return webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(argument)
    downloading = {"profile.default_content_setting_values.automatic_downloads": 1}
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads), **downloading})
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, tmp_path_factory):
    downloads = tmp_path_factory.mktemp("downloads")
    with launch(request.param, downloads) as driver:
        driver.set_window_size(1100, 800)
        yield Browser(driver, downloads)


def test_labelling_skipping_and_reviewing(browser):
    browser.make(model_of([str(number) for number in range(10)]), count=4)
    browser.press("7", "3", Keys.LEFT, Keys.RIGHT, "0")
    browser.reload()
    assert browser.text("#count") == "2 of 4 labelled"
    assert browser.text("#recent").split() == ["0", "Skipped", "7"]
    browser.press("5")
    assert browser.text("#grid").split() == ["7", "Skipped", "0", "5"]
    assert browser.save() == ["7", "", "0", "5"]
    browser.click("#retry")
    browser.press("2")
    browser.click("#grid button")
    assert browser.text("#answer") == "Recorded: 7"
    browser.press("1")
    assert browser.save() == ["1", "2", "0", "5"]


def test_the_page_leaves_the_storage_alone_until_the_browser_has_replied(browser):
    acclimate.label(model_of(PETS), "site", "page.html")
    spy = """<script>
        var touched = false;
        Storage.prototype.getItem = Storage.prototype.setItem = () => ((touched = true), null);
        var {promise, resolve: reply} = Promise.withResolvers();
        IDBFactory.prototype.databases = () => promise;
    </script>"""
    Path("spied.html").write_text(Path("page.html").read_text("utf-8").replace("<body>", f"<body>{spy}"), "utf-8")
    browser.driver.get(Path("spied.html").resolve().as_uri())
    assert not browser.driver.execute_script("return touched || Boolean(window.onstorage)")
    browser.driver.execute_script("reply()")
    browser.wait_for_photos()
    assert browser.driver.execute_script("return touched")


def test_answers_stay_with_their_photos_when_the_page_is_made_again(browser):
    model = model_of(PETS)
    browser.make(model)
    browser.press(*"123312")
    browser.save("first.csv")
    add_photos(*"aghij")
    browser.make(model)
    browser.save()
    expected = answers_in("first.csv")
    del expected["a.png"]
    assert answers_in("labels.csv") == expected
    browser.load("first.csv")
    browser.save()
    assert set(read_back(model, "labels.csv")) == set(expected)

    add_photos(*"abcdef", folder="other")
    browser.make(model, data="other")
    assert "Nothing was taken" in browser.load("first.csv")
    assert browser.text("#count") == "0 of 6 labelled"


def test_a_stale_tab_changes_nothing_newer(browser):
    browser.make(model_of(PETS))
    browser.press("1")
    stale = browser.driver.current_window_handle
    browser.driver.switch_to.new_window("tab")
    browser.open()
    browser.press("2", "2", "2")
    browser.click("#recent button:last-child")
    browser.press("2")
    browser.driver.close()
    browser.driver.switch_to.window(stale)
    browser.wait(lambda: browser.text("#recent").split() == ["dog"] * 4)
    browser.press("3")
    assert "another tab" in browser.text("#message")
    browser.press(Keys.LEFT)
    assert browser.save() == ["dog"] * 4 + ["", ""]


def test_the_later_of_a_sheet_and_the_browser_stands(browser):
    model = model_of(PETS)
    browser.make(model)
    browser.press(*"111", Keys.RIGHT)
    browser.save("old.csv")
    browser.press(Keys.LEFT, Keys.LEFT, Keys.LEFT, "2")
    browser.load("old.csv")
    assert browser.save() == ["cat", "dog", "", "", "", ""]

    rows = rows_in("old.csv")
    rows[0]["label"] = "Bird"
    rows[3]["label"] = "dog"
    write_rows("corrected.csv", rows, delimiter=";")
    browser.load("corrected.csv")
    browser.load("old.csv")
    browser.make(model, labels="old.csv")
    assert browser.save() == ["bird", "dog", "", "dog", "", ""]


def test_an_answer_that_was_taken_back_stays_away(browser):
    model = model_of(PETS)
    browser.make(model)
    browser.press(*"111")
    browser.save("old.csv")
    browser.make(model, labels="old.csv")
    browser.click("#recent button")
    browser.press("2", Keys.LEFT, "3")
    browser.click("#recent button")
    browser.click("#clear")
    browser.reload()
    assert browser.save() == ["cat", "cat", "", "", "", ""]
    rows = rows_in("labels.csv")
    rows[0]["label"] = ""
    write_rows("emptied.csv", rows)
    browser.make(model, labels="emptied.csv")
    assert browser.save() == ["", "cat", "", "", "", ""]
    browser.click("#review")
    browser.click("#afresh")
    browser.driver.switch_to.alert.accept()
    browser.wait(lambda: browser.text("#count") == "0 of 6 labelled")


def test_another_model_with_the_same_outputs_gets_no_answers(browser):
    browser.make(model_of(["0"], "regression"))
    browser.press("12", Keys.ENTER)
    browser.make(model_of(["0"], "regression"))
    assert browser.text("#count") == "0 of 6 labelled"


def test_a_detectors_page_goes_photo_by_photo(browser):
    images, _ = scenes(12, seed=random.Random(str(Path.cwd())).randrange(10**6))
    model = with_gain(own_detector(), "site", [2, 2])
    browser.make(model, data=save_photos(Path("photos"), images // 2), count=2)
    assert browser.text("#place") == "Photo 1 of 2"
    assert browser.wait(lambda: browser.find("#close-up").get_property("naturalWidth"))
    boxes = len(browser.text("#boxes").split())
    assert browser.text("#question") == f"Box 1 of {boxes}: does the yellow box mark one 'red'?"
    browser.press("y" * boxes)
    assert (browser.text("#message"), browser.text("#place")) == ("Photo 1 is done.", "Photo 2 of 2")
    browser.press("n")
    assert browser.save()[: boxes + 1] == ["yes"] * boxes + ["no"]
    adapter = acclimate.compare(model, Data("photos", labels="labels.csv")).best
    assert (adapter.labelled, adapter.fixed, adapter.broken) == (2, 1, 1)


@pytest.mark.parametrize("by", ["page", "command"])
def test_a_new_page_goes_on_from_a_sheet_of_the_last_release(browser, by):
    model = model_of(PETS)
    acclimate.label(model, "site", "all.csv")
    rows = [{"item": row["item"], "label": "dog", "sample": row["sample"]} for row in rows_in("all.csv")]
    rows[1]["label"] = ""
    write_rows("old.csv", rows, quoting=csv.QUOTE_ALL)
    browser.make(model, count=3, labels="old.csv" if by == "command" else None)
    if by == "page":
        browser.load("old.csv")
    browser.reload()
    browser.press("1")
    browser.save()
    assert answers_in("labels.csv") == answers_in("old.csv") | {rows[1]["item"]: "cat"}


def test_the_search_saves_the_class_that_was_meant(browser):
    names = ["tiger shark, Galeocerdo", "tiger, Panthera tigris", "lesser panda", "the giant panda", "</script><b>"]
    browser.make(model_of([*names, *(f"class {number}" for number in range(20))]))
    browser.press("tiger", Keys.ENTER, "panda", Keys.TAB, Keys.TAB, Keys.ENTER, "panda", Keys.DOWN, Keys.ENTER)
    browser.press("script", Keys.ENTER, Keys.ENTER, "class 1", Keys.ENTER, "wolf", Keys.ENTER)
    assert browser.save() == [names[1], names[3], names[3], names[4], "class 1", ""]


def test_numerals_are_typed_as_they_read_and_a_double_click_counts_once(browser):
    browser.make(model_of([str(number) for number in range(11)]))
    browser.press("7", "10", "1", Keys.ENTER)
    browser.actions().double_click(browser.find("#choices button")).perform()
    assert "too soon" in browser.text("#message")
    time.sleep(0.3)
    browser.click("#choices button")
    assert browser.save() == ["7", "10", "1", "0", "0", ""]


def test_enter_on_a_button_does_what_the_button_says(browser):
    browser.make(model_of(PETS, "multi-label"))
    browser.click("#choices button")
    browser.press("3", Keys.ENTER, "2", Keys.ENTER)
    browser.find("#undo").send_keys(Keys.ENTER)
    browser.find("#skip").send_keys(Keys.ENTER)
    browser.press("2", Keys.ENTER, Keys.ENTER)
    assert "too soon" in browser.text("#message")
    time.sleep(0.7)
    browser.press(Keys.ENTER)
    assert browser.save() == ["cat;bird", "", "dog", "none", "", ""]


def test_a_number_with_two_readings_is_asked_again(browser):
    browser.make(model_of(["weight"], "regression"))
    browser.press("1,200", Keys.ENTER)
    assert "1200 or 1.2" in browser.text("#message")
    for typed in ("1200", "-1,5", "1,200.5", "1.200,5", "0x10", "1e99"):
        browser.press(Keys.ESCAPE, typed, Keys.ENTER)
    assert browser.save() == ["1200", "-1.5", "1200.5", "1200.5", "", ""]


AWKWARD = [
    *("a, b", "a;b", "a|b", '"quoted"', "it's", "'", "=SUM(1,2)", "-1", "+x", "@home", "[x]", "1,200", "1.0", "007"),
    *("0", "1", "2", "none", "None", "label", "item", "NA", "true", "two  spaces", "ünï 猫", "x.png", "a", "A", "b"),
]
NUMBERS = [0, 1, -1, 2, 1200, 1.2, 1.234, -0.001, 1e-7, 1e21, 123456.5]


def cases(rng):
    for task in ("classification", "multi-label"):
        for classes in (["0", "1"], ["2", "0", "1"], ["none", "label"], ["b", "0", "1"], PETS):
            yield task, classes
        for _ in range(3):
            yield task, rng.sample(AWKWARD, rng.choice([2, 3, 6, 14]))
    yield "multi-label", ["1"]
    for count in (1, 2, 3):
        yield "regression", rng.sample(AWKWARD, count)


@pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")
def test_whatever_the_page_writes_reads_back_as_the_same_labels(browser):
    rng = random.Random(0)
    for task, classes in cases(rng):
        model = model_of(classes, task)
        positions = range(len(classes))
        if task == "classification":
            expected = [rng.choice(positions) for _ in range(6)]
            values = [[position] for position in expected]
        elif task == "multi-label":
            expected = [
                [0] * len(classes),
                [1] * len(classes),
                *([rng.randrange(2) for _ in classes] for _ in range(4)),
            ]
            values = [np.flatnonzero(flags).tolist() for flags in expected]
        else:
            values = [rng.choices(NUMBERS, k=len(classes)) for _ in range(6)]
            expected = torch.tensor(values, dtype=torch.float32).tolist()
        browser.make(model)
        text = browser.driver.execute_script("arguments[0].forEach(record); return sheetText()", values)
        reopen = "return answersIn(arguments[0]).map(answer => valuesOf(answer.label))"
        reopened = browser.driver.execute_script(reopen, text.removeprefix("\ufeff"))
        Path("labels.csv").write_text(text, "utf-8", newline="")
        assert reopened == values, (task, classes)
        Path("again.csv").unlink(missing_ok=True)
        acclimate.label(model, "site", "again.csv", labels="labels.csv")
        for sheet in ("labels.csv", "again.csv"):
            labels = read_back(model, sheet)
            assert [labels.get(row["item"]) for row in rows_in(sheet)] == expected, (task, classes)


def test_a_phone_shows_the_whole_photo_and_every_control(browser):
    add_photos("a", folder="large", size=(900, 700))
    acclimate.label(model_of([f"class {number} with a long name" for number in range(1000)]), "large", "page.html")
    # No desktop browser makes a window this narrow.
    Path("phone.html").write_text('<iframe src="page.html" width="360" height="600"></iframe>')
    browser.driver.get(Path("phone.html").resolve().as_uri())
    browser.driver.switch_to.frame(0)
    assert browser.wait(lambda: browser.find("#photo").get_property("naturalWidth")) == 900
    for name in ("photo", "search", "skip", "undo", "save", "recent"):
        box = browser.wait(lambda name=name: browser.find(f"#{name}").rect)
        assert 0 <= box["x"] < box["x"] + box["width"] <= 360, name
        assert 0 <= box["y"] < box["y"] + box["height"] <= 600, name
    browser.click("#stage")
    assert browser.find("#photo").rect["width"] == pytest.approx(900, abs=1)
