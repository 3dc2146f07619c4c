"""Choosing images to label, comparing on those labels, and the gate."""

import csv
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PRINTED
from helpers.digits import CASES, hazy, trained

import acclimate
from acclimate import InputError
from acclimate.evaluation.intervals import STAKE_WEIGHTS, STAKES, confidence_sequence, wilson
from acclimate.evaluation.sampling import varied


@pytest.fixture(scope="module")
def good_and_bad(handwriting):
    model = acclimate.load(PRINTED)
    x, y = (part[:400] for part in handwriting.train)
    for name, labels in (("good", y), ("bad", (y + 1) % 10)):
        acclimate.adapt(
            model, acclimate.Data((x, labels), check=False), name, steps=40, calibration=128, precision="fp32"
        )
    return model


@pytest.fixture
def site(cli, model, good_and_bad, handwriting):
    """The true labels of site.npz, with a good and a bad adapter beside it."""
    model.save("base")
    for name in ("good", "bad"):
        good_and_bad.save_adapter(name, name)
        model.load_adapter(name)
    np.savez("site.npz", images=handwriting.test[0])
    np.savez("all.npz", images=handwriting.test[0], labels=handwriting.test[1])
    return handwriting.test[1]


def fill_in(path, truth, most=None, separator=","):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    for row in rows[:most]:
        row["label"] = truth[int(row["item"])]
    Path(path).write_text("\r\n".join(separator.join(map(str, row)) for row in [rows[0], *map(dict.values, rows)]))
    return rows


def test_intervals_by_hand():
    assert wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    low, high = confidence_sequence(np.ones(20), np.ones(20))
    assert high == pytest.approx(1)
    assert (STAKE_WEIGHTS * (1 - STAKES + 2 * STAKES / (1 + low)) ** 20).sum() == pytest.approx(40, rel=1e-4)
    assert confidence_sequence(np.zeros(0), np.zeros(0)) == (-1, 1)
    assert confidence_sequence(-np.ones(20), np.ones(20)) == (-1, 1)


def test_the_interval_holds_however_often_one_looks():
    generator, population = np.random.default_rng(0), np.repeat([1.0, -1, 0], [130, 136, 34])  # a slight loss
    missed = 0
    for _ in range(400):
        drawn = generator.choice(population, 200)
        low, high = confidence_sequence(drawn, drawn)  # the narrowest of all 200 looks
        missed += not low <= population.mean() <= high
    assert missed <= 0.05 * 400


def test_a_varied_set_takes_each_group_before_any_twice():
    groups = torch.tensor([0] * 80 + [1] * 15 + [2] * 5)
    assert sorted(groups[varied(torch.eye(8)[groups] + 0.01 * torch.randn(100, 8), 3, 0)].tolist()) == [0, 1, 2]


def test_label_compare_and_gate(cli, site, model, handwriting):
    chosen = cli("label base site.npz --adapter good --count 80 --out few.csv --json").json
    before, after = (model.predict(handwriting.test[0], name).argmax(1).numpy() for name in ("source", "good"))
    assert (chosen["chosen"], chosen["disagreements"]) == (80, (before != after).sum())
    rows = fill_in("few.csv", site, most=60, separator=";")
    items = np.array([int(row["item"]) for row in rows[:60]])
    assert (before != after)[items].all()

    line = "compare base site.npz --adapter good --labels few.csv"
    result = cli(f"{line} --require helped --report page.html --json").json
    [good] = result["adapters"]
    won, lost = ((side[items] == site[items]).sum() for side in (after, before))
    assert good["gain"] == pytest.approx((before != after).mean() * (won - lost) / 60)
    assert good["interval"][0] < (after == site).mean() - (before == site).mean() < good["interval"][1]
    assert (good["verdict"], good["fixed"], good["broken"], result["sample"]) == ("helped", won, lost, "disagreements")
    page = Path("page.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Ship &#39;good&#39;", good["digest"], "Fixed images", time.strftime("%Y")))
    assert "Ship 'good'" in cli(line).out

    # The labels speak neither for the whole, nor for another adapter.
    assert cli("eval base site.npz --labels few.csv --json").json["interval"] is None
    assert "may not represent the site" in cli("eval base site.npz --labels few.csv").out
    assert (
        "drawn for other adapters"
        in cli("compare base site.npz --adapter bad --labels few.csv --require no-harm", code=3).out
    )
    assert "already holds labels" in cli("label base site.npz --adapter good --out few.csv", code=2).err
    cli("label base site.npz --adapter good --count 120 --out more.csv")
    assert [row["item"] for row in fill_in("more.csv", site)[:80]] == [row["item"] for row in rows]


def test_a_fully_labelled_set_with_several_adapters(cli, site):
    result = cli("compare base all.npz --adapter good bad --json").json
    base = cli("eval base all.npz --json").json
    assert base["interval"][0] < base["accuracy"] < base["interval"][1]
    for adapter, verdict in zip(result["adapters"], ("helped", "hurt"), strict=True):
        alone = cli("eval base all.npz --json --adapter", adapter["domain"]).json
        assert (adapter["verdict"], adapter["gain"]) == (verdict, pytest.approx(alone["accuracy"] - base["accuracy"]))
        assert {name: row["after"] for name, row in adapter["per_class"].items()} == alone["per_class"]
        assert np.trace(adapter["scores"]["confusion"]) == round(alone["accuracy"] * len(site))
    cli("compare base all.npz --adapter good --adapter bad --require helped")  # the gate is about the recommended one
    cli("compare base all.npz --adapter bad --require no-harm", code=3)
    cli("compare base all.npz --adapter bad --require no-harm --margin 1")
    assert "Use compare" in cli("eval base all.npz --adapter good --adapter bad", code=2).err


def test_an_open_case_says_how_many_labels_would_settle_it(cli, site):
    cli("label base site.npz --adapter good --count 300 --out few.csv")
    fill_in("few.csv", site, most=6)
    [open_case] = cli("compare base site.npz --adapter good --labels few.csv --json").json["adapters"]
    assert open_case["verdict"] == "unsure"
    assert 0 < open_case["more_labels"] <= open_case["disagreements"] - 6
    cli("compare base site.npz --adapter good --labels few.csv --require helped", code=3)


def test_labels_that_trained_an_adapter_cannot_pass_it(cli, site):
    rows = "".join(f"{item},{site[item]},varied seed 0\n" for item in range(30))  # as the last release drew them
    Path("train.csv").write_text(f"item,label,sample\n{rows}")
    assert "cross-validated" in cli("adapt base site.npz --labels train.csv --steps 5 --out few --report few.html").out
    assert (
        "trained on these labels"
        in cli("compare base site.npz --adapter few --labels train.csv --require helped", code=3).out
    )


def test_predictions_read_back_as_they_were_written(cli, site):
    cli("predict base site.npz --adapter good --out guesses.csv")
    assert cli("eval base site.npz --adapter good --labels guesses.csv --json").json["accuracy"] == 1


@pytest.mark.parametrize("case", CASES)
def test_every_task_is_compared(case, tmp_path):
    original, x, y = trained(case)
    model = original.bare()
    model.add("same")
    acclimate.adapt(model, hazy(x[:400]), "haze", method="adabn")
    result = acclimate.compare(model, (hazy(x[400:]), y[400:]), report=tmp_path / "page.html")
    assert [adapter.verdict for adapter in result.adapters] == ["no-change", "helped"]
    assert (result.recommended, result.meets("helped")) == ("haze", True)
    same = acclimate.compare(model, (hazy(x[400:]), y[400:]), "same")
    assert (same.meets("no-harm"), same.meets("helped")) == (True, False)
    if case == "regression":
        assert result.adapters[1].gain == pytest.approx(
            result.base.metrics["mae"] - result.adapters[1].scores.metrics["mae"], rel=1e-4
        )
    low, high = acclimate.evaluate(model, (x, y)).interval
    assert low < next(iter(acclimate.evaluate(model, (x, y)).metrics.values())) < high
    with pytest.raises(InputError, match="has no labels"):
        acclimate.compare(model, hazy(x))


def test_batch_statistics_of_single_images_are_refused_for_that_reason(model, handwriting):
    with pytest.raises(InputError, match="at least 2 images in a batch"):
        acclimate.evaluate(model, handwriting.test, statistics="batch", batch_size=1)
