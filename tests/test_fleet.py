import copy
import csv
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import PRINTED, small_model, small_net, toy_data, write_images
from PIL import Image

import acclimate
from acclimate import Adaptable, InputError, Preprocessing
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.traits import TRIANGLE


def save(folder, images):
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray((255 * image).astype(np.uint8)).save(folder / f"{number}.png")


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


def test_drift_tells_appearance_from_class_mix(model, handwriting, cli, tmp_path):
    x, y = (np.concatenate(parts) for parts in zip(handwriting.train, handwriting.test, strict=True))
    order = np.random.default_rng(0).permutation(len(y))
    (old, new), (labels, truth) = np.split(x[order], [800]), np.split(y[order], [800])
    acclimate.adapt(model, (old, labels), "pen", steps=80, batch_size=32)
    assert acclimate.drift(model, new[:200]).cause is None
    assert acclimate.drift(model, new[truth < 2]).cause == "class-mix"
    darker = acclimate.drift(model, 0.8 * new[:200])
    assert (darker.drifted, darker.cause, "--start" in darker.advice) == (True, "appearance", True)

    acclimate.adapt(model, 0.8 * old, "dim", method="adabn")
    save(tmp_path / "today", 0.8 * new[:100])
    for name in ("pen", "dim"):
        model.save_adapter(name, f"{name}.safetensors")
    line = f"drift {PRINTED} today --adapter pen.safetensors"
    assert "Required no-drift: not shown" in cli(f"{line} --require no-drift", code=3).out
    result = cli(f"{line} dim.safetensors --domain pen --json").json
    assert (result["cause"], result["nearest"]) == ("appearance", "dim")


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


def test_an_earlier_adapter_saves_steps_or_is_passed_over(model, handwriting, printed, tmp_path):
    def accuracy(model, name):
        return acclimate.evaluate(model, handwriting.test, name).accuracy

    acclimate.adapt(model, handwriting.train, "old", steps=100, batch_size=32)
    model.save_adapter("old", tmp_path / "old")
    tuned = acclimate.train(printed, model, steps=20, batch_size=32, backbone_rate=2e-4)
    with pytest.raises(InputError, match="--start"):
        tuned.load_adapter(tmp_path / "old")
    for name, start in {"cold": None, "warm": tmp_path / "old"}.items():
        acclimate.adapt(tuned, handwriting.train, name, start=start, steps=10)
    assert accuracy(tuned, "warm") > accuracy(tuned, "cold") + 0.05
    result = acclimate.adapt(tuned, handwriting.train[0], "unlabelled", start=tmp_path / "old", effort="quick")
    assert result.chosen == "the earlier adapter"

    unrelated = mirrored(model)
    acclimate.adapt(unrelated, handwriting.train, "cold", steps=10)
    result = acclimate.adapt(unrelated, handwriting.train, "warm", start=tmp_path / "old", steps=10)
    assert "started afresh" in result.warnings[-1]
    assert accuracy(unrelated, "warm") == accuracy(unrelated, "cold")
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
