import copy
import csv
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import FIXTURES, PRINTED, small_model, small_net, toy_data, write_images
from helpers.detection import own_detector, save_photos, scenes
from PIL import Image

import acclimate
from acclimate import Adaptable, InputError, Preprocessing
from acclimate.datasets.rendered import render
from acclimate.shift.drift import Sample, upside_down
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.content import Content
from acclimate.summaries.traits import TRIANGLE
from acclimate.support.files import write_text


def save(folder, images):
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray((255 * image).astype(np.uint8)).save(folder / f"{number}.png")


@pytest.fixture
def unscored(monkeypatch):
    """For a test that reads no summary. Its figures would take two more runs for each adapter."""
    monkeypatch.setattr("acclimate.methods.supervised.cross_validated", lambda images, folds, run: None)


def test_the_distance_by_hand():
    """Two classes lie 4 apart along one trait, with a deviation of 1 in each trait."""
    means = torch.zeros(2, 16)
    means[1, 0] = 4
    appearance = Appearance._packed([0, 1], [10**9] * 2, means, torch.eye(16)[TRIANGLE])

    def distance(first, second):
        return appearance.distance(torch.tensor([first, second, *[0.0] * 14]).double().expand(16, 16))

    assert distance(1, 0) == distance(4, 0) == 0  # some mix has that mean
    assert distance(1, 3) == pytest.approx((9 - 1) ** 0.5, abs=1e-3)  # 16 images explain 1
    assert distance(7, 4) == pytest.approx((25 - 1) ** 0.5, abs=1e-3)


def test_the_variety_by_hand():
    """The domain's traits have a deviation of 2. These lie 1 from their median, as a Gaussian's of 1.4826 do."""
    appearance = Appearance._packed([0], [100], torch.zeros(1, 16), 2 * torch.eye(16)[TRIANGLE])
    values = torch.tensor([-1.0, -1, 0, 1, 1]).double()[:, None].expand(5, 16)
    assert appearance.variety(values) == pytest.approx(1.4826 / 2, abs=1e-3)
    assert appearance.variety(torch.cat([values, torch.zeros(6, 16)])) == 0


def test_the_content_by_hand():
    """Each of two groups has 32 axes with a deviation of 1, and a ridge of 0.05."""
    axes = 32**0.5 * torch.cat([torch.eye(32), -torch.eye(32)]).double().repeat(50, 1)
    content = Content.of(torch.cat([axes, axes + 10]), torch.arange(2).repeat_interleave(len(axes)), None)

    def distance(first, second):
        """Of 30 equal images in the first group, and 10 in the second, which are moved along one axis."""
        sketches = torch.tensor([0.0] * 30 + [10.0] * 10).double()[:, None].repeat(1, 32)
        sketches[:, 0] += torch.tensor([first] * 30 + [second] * 10)
        return content.distance(sketches, torch.tensor([0] * 30 + [1] * 10), (len(axes),) * 2)

    assert distance(0, 0) == pytest.approx(0, abs=0.02)
    assert distance(2, 5) == pytest.approx(((0.9 * 4 + 0.1 * 25) / 1.05) ** 0.5, rel=0.01)


def test_a_turn_is_seen_where_sampling_hides_it_among_all_axes():
    """Turning moves an image by half a deviation, as it does in a network for photos."""
    groups = torch.zeros(200, dtype=torch.long)
    values = torch.randn(200, 16).double()
    appearance = Appearance.of(values, groups).with_content(torch.randn(200, 32).double(), groups, None)
    upright = Sample(values, groups, torch.randn(200, 32).double())
    turned = Sample(values, groups, upright.sketches + 0.5 / 32**0.5 + 0.3 * torch.randn(200, 32))
    assert appearance.content.distance(turned.sketches, groups, appearance.counts) < 0.5
    assert upside_down(appearance, upright, turned) < 1 < upside_down(appearance, turned, upright)
    assert upside_down(appearance, upright, upright) == 0
    elsewhere = [sample._replace(sketches=sample.sketches + 1) for sample in (turned, upright)]
    assert upside_down(appearance, *elsewhere) == 0  # they fit neither way up


@pytest.mark.usefixtures("unscored")
def test_drift_tells_its_causes_apart(model, handwriting, cli, tmp_path):
    x, y = (np.concatenate(parts) for parts in zip(handwriting.train, handwriting.test, strict=True))
    order = np.random.default_rng(0).permutation(len(y))
    old, new = np.split(x[order], [400])
    labels, truth = np.split(y[order], [400])
    acclimate.adapt(model, (old, labels), "pen", method="supervised", steps=60, batch_size=16, calibration=64)
    assert acclimate.drift(model, new[:150]).cause is None
    assert acclimate.drift(model, new[truth < 2][:150]).cause == "class-mix"
    darker = acclimate.drift(model, 0.8 * new[:100])
    assert (darker.drifted, darker.cause, "--start" in darker.advice) == (True, "appearance", True)
    turned = acclimate.drift(model, new[:100, ::-1, ::-1].copy())
    assert (turned.cause, "upside down" in turned.advice) == ("content", True)
    mirrored = acclimate.drift(model, new[:100, :, ::-1].copy())
    assert (mirrored.cause, "other things" in mirrored.advice) == ("content", True)
    for frame in new[:3]:
        grain = np.random.default_rng(0).normal(0, 0.002, (30, 8, 8)).astype(np.float32)
        assert acclimate.drift(model, np.concatenate([new[:6], (frame + grain).clip(0, 1)])).cause == "frozen"

    acclimate.adapt(model, 0.8 * old[:100], "dim", method="adabn")
    save(tmp_path / "today", 0.8 * new[:60])
    for name in ("pen", "dim"):
        model.save_adapter(name, f"{name}.safetensors")
    line = f"drift {PRINTED} today --adapter pen.safetensors"
    assert "Gate (--require no-drift): not passed" in cli(f"{line} --require no-drift", code=3).out
    result = cli(f"{line} dim.safetensors --domain pen --json").json
    assert (result["cause"], result["nearest"]) == ("appearance", "dim")


@pytest.mark.parametrize("version", [2, 3])
def test_stored_adapters_give_the_drift_scores_of_their_version(version):
    model = acclimate.load(FIXTURES / "v2" / "drift.safetensors", small_net())
    model.load_adapter(path := FIXTURES / f"v{version}" / "dim.safetensors")
    assert acclimate.inspect(path)["version"] == version
    images = toy_data(48, seed=1, shape=(3, 12, 12))[0] / 2
    scores = acclimate.drift(model, images, precision="fp32").scores
    assert ("content" in scores, "appearance" in scores) == (version == 3, True)
    assert acclimate.drift(model, images[[0] * 16]).cause == "frozen"
    if version == 3:
        assert scores["content"] < 1
        assert acclimate.drift(model, 2 * images, precision="fp32").scores["content"] == pytest.approx(6.17, 0.01)


def test_drift_needs_something_to_compare_with():
    model, (x, y) = small_model(), toy_data(90)
    with pytest.raises(InputError, match="Run `profile`"):
        acclimate.drift(model, x)
    acclimate.profile(model, (x, y))
    assert not acclimate.drift(model, toy_data(90, seed=1)[0]).drifted
    model.update("source", appearance=None)  # as in a file of version 1
    assert [acclimate.drift(model, images).cause for images in (toy_data(90, seed=1)[0], x / 2)] == [None, "appearance"]


def test_an_adapter_refuses_a_twin_of_its_base(tmp_path):
    def twin(classes="abc", mean=0.5):
        return Adaptable(net, classes=list(classes), preprocessing=Preprocessing(size=8, mean=(mean,)))

    net, (x, y) = small_net(), toy_data()
    acclimate.adapt(model := twin(), (x, y), "site", steps=2)
    model.save_adapter("site", tmp_path / "site")
    for other, cause in ((twin("bac"), "classes in another order"), (twin(mean=0.1), "another normalisation")):
        with pytest.raises(InputError, match=cause):
            other.load_adapter(tmp_path / "site")
    assert twin("xyz").load_adapter(tmp_path / "site") == "site"

    own_loader = Adaptable(net, example=x)
    acclimate.adapt(own_loader, ((x - 0.5) / 0.2, y), "site", steps=2)
    own_loader.save_adapter("site", tmp_path / "site")
    assert twin().load_adapter(tmp_path / "site") == "site"


def test_new_weights_in_place_do_not_restamp_adapters(two_sites, tmp_path):
    model, x = two_sites
    old, before = copy.deepcopy(model.net.state_dict()), model.predict(x, "a")
    model.net.load_state_dict(small_net().state_dict())
    for use in (
        lambda: model.save_adapter("a", tmp_path / "a"),
        lambda: model.predict(x, "a"),
        lambda: acclimate.predict(model, x, "auto"),
        lambda: acclimate.export(model, tmp_path / "a.pt2", "a"),
    ):
        with pytest.raises(InputError, match="weights have changed"):
            use()
    assert not [*tmp_path.iterdir()]
    model.net.load_state_dict(old)
    assert torch.equal(model.predict(x, "a"), before)


def mirrored(model):
    """The same function with each layer's channels reversed, so that no adapter of `model` means anything to it."""
    net = copy.deepcopy(model.net)
    for name, tensor in net.state_dict().items():
        outer = {"conv1": 1, "classifier": 0}.get(name.partition(".")[0])  # colours and classes keep their order
        tensor.copy_(tensor.flip([axis for axis in range(min(2, tensor.ndim)) if axis != outer]))
    return Adaptable(net, preprocessing=model.preprocessing, classes=model.classes)


@pytest.mark.usefixtures("unscored")
def test_an_earlier_adapter_saves_steps_or_is_passed_over(model, handwriting, tmp_path):
    def accuracy(model, name):
        return acclimate.evaluate(model, tuple(part[:200] for part in handwriting.test), name).accuracy

    pen = tuple(part[:160] for part in handwriting.train)
    brief = {"method": "supervised", "batch_size": 16, "calibration": 64}
    acclimate.adapt(model, pen, "old", steps=60, **brief)
    model.save_adapter("old", tmp_path / "old")
    tuned = acclimate.train(render(160, "tests"), model, steps=10, backbone_rate=2e-4, batch_size=16, calibration=64)
    with pytest.raises(InputError, match="--start"):
        tuned.load_adapter(tmp_path / "old")
    for name, start in {"cold": None, "warm": tmp_path / "old"}.items():
        acclimate.adapt(tuned, pen, name, start=start, steps=4, **brief)
    assert accuracy(tuned, "warm") > accuracy(tuned, "cold") + 0.05
    result = acclimate.adapt(tuned, pen[0][:64], "unlabelled", start=tmp_path / "old", effort="quick")
    assert result.chosen.split(", then ")[0] == "the earlier adapter"

    unrelated = mirrored(model)
    pen = tuple(part[:48] for part in pen)
    acclimate.adapt(unrelated, pen, "cold", steps=4, **brief)
    result = acclimate.adapt(unrelated, pen, "warm", start=tmp_path / "old", steps=4, **brief)
    assert "started from the base" in result.warnings[-1]
    assert unrelated.digest("warm") == unrelated.digest("cold")
    with pytest.raises(InputError, match="do not fit the network"):
        acclimate.adapt(small_model(), toy_data(), start=tmp_path / "old")


def test_many_sites_in_one_command(cli, handwriting, tmp_path):
    x = handwriting.train[0][:20]
    for name, images in {"=a": x, "b": x[:2], "c.2": 1 - x}.items():
        save(tmp_path / "sites" / name, images)
    line = f"adapt {PRINTED} sites --sites --out adapters --method adabn"

    def statuses():
        return [row["status"] for row in csv.DictReader((tmp_path / "adapters/verdicts.csv").open())]

    assert "'b' failed: sites/b has 2 images" in cli(line, code=1).out
    assert statuses() == ["adapted", "failed", "adapted"]
    assert "'=a" in (tmp_path / "adapters/verdicts.csv").read_text()
    shutil.rmtree(tmp_path / "sites/b")
    save(tmp_path / "sites/b", x)
    assert [site["verdict"] is not None for site in cli(f"{line} --json").json["sites"]] == [True] * 3
    assert statuses() == ["kept", "adapted", "kept"]
    assert acclimate.load(PRINTED).load_adapter(tmp_path / "adapters/c.2.safetensors") == "c.2"

    (tmp_path / "adapters/b.safetensors").write_text("somebody's file")
    cli(line, code=1)
    assert (tmp_path / "adapters/b.safetensors").read_text() == "somebody's file"


@pytest.fixture
def build(tmp_path):
    """Adapts to the sites a and b, and returns their statuses."""
    for name in "ab":
        write_images(tmp_path / "sites" / name, [f"{number}.png" for number in range(8)])
    base = small_model()

    def run(model=base, **options):
        options = {"method": "tent", "steps": 1, "batch_size": 4} | options
        return [row["status"] for row in acclimate.adapt_sites(model, tmp_path / "sites", tmp_path / "out", **options)]

    return run


def test_a_site_is_kept_only_while_its_files_and_the_options_stay_the_same(build, tmp_path):
    photo = tmp_path / "sites/a/0.png"
    assert build() == ["adapted"] * 2
    photo.write_bytes(photo.read_bytes())
    assert build(seed=0, device="cpu", kind=None) == ["kept"] * 2
    times = photo.stat()
    shutil.copy(tmp_path / "sites/a/1.png", photo)
    os.utime(photo, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert build() == ["adapted", "kept"]
    (tmp_path / "sites/b/labels.csv").write_text("0.png,1")
    assert build() == ["kept", "adapted"]
    assert build(method="infomax") == build(method="infomax", steps=2) == build() == ["adapted"] * 2

    assert build(start=tmp_path / "out") == ["adapted"] * 2
    assert build(start=tmp_path / "out") == ["kept"] * 2
    photo.write_text("damaged")
    before = (tmp_path / "out/a.safetensors").read_bytes()
    assert build(start=tmp_path / "out") == build(start=tmp_path / "out") == ["failed", "kept"]
    assert (tmp_path / "out/a.safetensors").read_bytes() == before


def test_only_its_own_adapters_are_replaced_unasked(build, tmp_path):
    model = small_model()
    model.add("by hand")
    for name in "ab":
        model.save_adapter("by hand", tmp_path / f"out/{name}.safetensors")
    released = '{"site": "a", "status": "adapted", "seconds": 1.5, "at": 0}'
    write_text(tmp_path / "out/.sites/a.json", released)
    before = (tmp_path / "out/b.safetensors").read_bytes()
    assert build() == ["adapted", "failed"]
    assert (tmp_path / "out/b.safetensors").read_bytes() == before
    assert build(start=tmp_path / "out") == ["adapted"] * 2


def test_a_folder_never_gets_adapters_of_two_bases(build, tmp_path):
    def second_run(step):
        with pytest.raises(InputError, match="Another run is writing"):
            build(other)
        raise KeyboardInterrupt

    other = Adaptable(small_net(), example=torch.zeros(1, 3, 8, 8))
    with pytest.raises(KeyboardInterrupt):
        build(monitor=second_run)
    build()
    (tmp_path / "out/b.safetensors").unlink()
    with pytest.raises(InputError, match="adapters of another base model, such as a"):
        build(other)
    assert not (tmp_path / "out/b.safetensors").exists()


@pytest.mark.parametrize("new_photo", [False, True])
def test_a_killed_run_goes_on_or_starts_afresh(build, tmp_path, monkeypatch, new_photo):
    def kill(path):
        raise KeyboardInterrupt

    build()
    monkeypatch.setattr("acclimate.engine.checkpoint.INTERVAL", 0)
    with monkeypatch.context() as patch:
        patch.setattr("acclimate.api.sites.atomic", kill)  # after the record is written, and before the adapter is
        with pytest.raises(KeyboardInterrupt):
            build(steps=10)
    assert [*tmp_path.rglob("checkpoint")]
    if new_photo:
        write_images(tmp_path / "sites/a", ["new.png"])
    reached = []
    assert build(steps=10, monitor=lambda step: reached.append(step) or {}) == ["adapted"] * 2
    assert len(reached) == 1 + new_photo
    assert not [*tmp_path.rglob("checkpoint")]


def test_the_cache_keeps_to_its_limit_and_can_be_cleared(cli, tmp_path, monkeypatch):
    cache, model = tmp_path / "cache", small_model()
    monkeypatch.setenv("ACCLIMATE_CACHE", str(cache))
    monkeypatch.setenv("ACCLIMATE_CACHE_LIMIT", "4.5KB")  # two sets of ten images

    def use(name):
        for path in cache.glob("decoded/*.uint8"):
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        acclimate.predict(model, tmp_path / name)
        return max(cache.glob("decoded/*.uint8"), key=lambda path: path.stat().st_mtime)

    for name in "abc":
        write_images(tmp_path / name, [f"{number}.png" for number in range(10)])
    first, second = use("a"), use("b")
    stale, growing, own = (cache / name for name in ("decoded/.x.1.partial", "decoded/.y.2.partial", "notes.txt"))
    for path in (stale, growing, own):
        path.write_text("x")
    os.utime(stale, (0, 0))
    use("a")
    third = use("c")
    assert [path.exists() for path in (first, second, third, stale, growing)] == [True, False, True, False, True]
    notes = first.with_suffix(".json").stat().st_size
    assert cli("cache --json").json["parts"]["decoded"] == 2 * (1920 + notes) + 1
    assert "Freed 3.9 KiB" in cli("cache --clear").out
    assert {path for path in cache.rglob("*") if path.is_file()} == {growing, own}


def test_a_site_is_adapted_again_when_a_class_table_above_it_changes(tmp_path):
    site = save_photos(tmp_path / "sites" / "a", scenes(8)[0])
    for photo in list(site.iterdir()):
        photo.with_suffix(".txt").write_text("0 0.25 0.5 0.3 0.3")
    statuses = []
    for names in ("red\ngreen", "red\ngreen", "green\nred"):
        (tmp_path / "classes.txt").write_text(names)
        (row,) = acclimate.adapt_sites(own_detector(), site.parent, tmp_path / "out", method="supervised", steps=1)
        statuses.append(row["status"])
    assert statuses == ["adapted", "kept", "adapted"]
