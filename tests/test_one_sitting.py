"""One sheet that both trains an adapter and measures it, and gains over what is live."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PRINTED
from helpers.detection import own_detector, save_coco, save_photos, scenes

import acclimate
from acclimate import Data, InputError
from acclimate.evaluation.gain import LOW_ALPHA
from acclimate.evaluation.intervals import ALPHA
from acclimate.evaluation.tries import alpha_of_try

QUICK = "--effort quick"


@pytest.fixture
def truth(cli, model, handwriting, tmp_path, monkeypatch):
    """The labels of site.npz, whose hazy digits the base mostly gets wrong."""
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    model.save("base")
    np.savez("site.npz", images=0.3 * handwriting.test[0] + 0.5)
    return handwriting.test[1]


def rows_in(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def fill(path, label_of, most=None, into=None):
    rows = rows_in(path)
    for row in rows[:most]:
        row["label"] = row["label"] or label_of(row)
    with Path(into or path).open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    return rows


def suggested(said):
    return [shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  acclimate ")]


def right(truth):
    return lambda row: truth[int(row["item"])]


def test_sixty_labels_train_and_measure(cli, truth):
    drawn = cli("label base site.npz --count 60 --out labels.csv --json").json
    rows = fill("labels.csv", right(truth))
    assert (drawn["chosen"], drawn["measuring"]) == (60, 40)
    assert [row["sample"].split()[0] for row in rows] == ["train", "measure", "measure"] * 20
    line = f"adapt base site.npz --labels labels.csv {QUICK} --require helped --out site"
    result = cli(f"{line} --report page.html --json").json
    assert (result["met"], result["verdict"], result["images"]) == (True, "helped", len(truth) - 40)
    again = cli("compare base site.npz --adapter site --labels labels.csv --require helped --json").json
    assert again["adapters"] == result["comparison"]["adapters"]
    assert (again["labelled"], again["adapters"][0]["warnings"]) == (40, [])
    assert all(text in Path("page.html").read_text() for text in ("Should &#39;site&#39; ship?", "Candidates"))
    assert acclimate.inspect("site")["training"]["verdict"] == "helped"

    Path("site").unlink()
    shut = cli(f"{line} --min accuracy=0.99", code=3)
    assert "Gate (--require helped and the floors): not passed" in shut.out
    assert Path("site").exists()


def test_the_measuring_part_never_shapes_the_adapter(cli, truth):
    cli("label base site.npz --count 30 --out blank.csv")
    fill("blank.csv", right(truth), into="right.csv")
    fill("blank.csv", lambda row: 0 if "measure" in row["sample"] else right(truth)(row), into="wrong.csv")
    for name in ("right", "wrong"):
        cli(f"adapt base site.npz --labels {name}.csv --steps 5 --out {name}")
    assert acclimate.inspect("right")["digest"] == acclimate.inspect("wrong")["digest"]


def test_an_open_case_prints_the_commands_that_settle_it(cli, truth, monkeypatch):
    cli("label base site.npz --count 60 --out first.csv")
    fill("first.csv", right(truth), most=12)
    first = fill("first.csv", lambda row: right(truth)(row) if "train" in row["sample"] else "")
    result = cli(f"adapt base site.npz --labels first.csv {QUICK} --require helped --out site", code=3).out
    ask, measure = suggested(result)
    assert "Verdict: unsure" in result
    assert ask[-2:] == ["--out", "label.html"]
    cli(*ask[:-1], "labels.csv")
    asked = {row["item"] for row in rows_in("labels.csv") if not row["label"]}
    assert asked
    assert not asked & {row["item"] for row in first if row["label"] != ""}
    fill("labels.csv", right(truth))
    assert "Gate (--require helped): passed" in cli(*measure).out


def test_a_floor_asks_for_a_random_sample(cli, truth):
    cli("label base site.npz --count 45 --out first.csv")
    fill("first.csv", right(truth))
    line = f"adapt base site.npz --labels first.csv {QUICK} --min accuracy=0.45 --out site"
    ask, measure = suggested(cli(line, code=3).out)
    cli(*ask[:-1], "labels.csv")
    fill("labels.csv", right(truth))
    assert "--random" in ask
    assert "Gate (the floors): passed" in cli(*measure).out


def test_each_further_adapter_on_one_measuring_part_gets_a_wider_interval(cli, truth):
    assert sum(LOW_ALPHA * alpha_of_try(number) for number in range(1, 10**4)) == pytest.approx(ALPHA, rel=1e-3)
    cli("label base site.npz --count 60 --out labels.csv")
    fill("labels.csv", right(truth))
    notes = []
    for name, options in (("a", QUICK), ("b", "--method adabn"), ("c", QUICK)):
        result = cli(f"adapt base site.npz --labels labels.csv {options} --out {name} --json").json
        notes.append(" ".join(result["comparison"]["adapters"][0]["warnings"]))
    assert ["adapter number 2" in note for note in notes] == [False, True, False]


def test_a_gate_needs_labels_that_can_measure(cli, truth, handwriting):
    Path("own.csv").write_text("item,label\n" + "".join(f"{item},{truth[item]}\n" for item in range(40)))
    line = f"adapt base site.npz {QUICK} --require helped --out site"
    assert "Run `label`" in cli(f"{line} --labels own.csv", code=2).err
    assert not Path("site").exists()
    np.savez("site.npz", images=0.3 * handwriting.test[0] + 0.5, labels=truth)
    assert cli(f"{line} --json").json["comparison"]["labelled"] == (len(truth) + 1) // 2


def test_boxes_come_back_without_the_sheet_and_keep_their_parts(tmp_path):
    images, targets = scenes(150)
    model, photos = own_detector(), save_photos(tmp_path / "site", images // 2)
    acclimate.label(model, photos, tmp_path / "list.csv", count=30)
    rows = [int(row["item"][:3]) for row in rows_in(tmp_path / "list.csv")]
    names = [f"{row:03}.png" for row in rows]
    export = save_coco(tmp_path / "export.json", images[rows], [targets[row] for row in rows], names)
    result = acclimate.adapt(model, Data(photos, labels=export), "site", steps=30)
    assert (result.comparison.labelled, result.verdict, result.images) == (20, "helped", 130)
    again = acclimate.compare(model, Data(photos, labels=export)).best
    assert (again.interval, again.warnings) == (result.expected_gain, [])


def test_each_site_has_its_sheet(cli, model, handwriting):
    model.save("base")
    images, truth = (part[:200] for part in handwriting.test)
    for name, pixels in (("hazy", 0.3 * images + 0.5), ("plain", images), ("new", images)):
        save_photos(Path("sites", name), (255 * torch.as_tensor(pixels)).byte()[:, None].expand(-1, 3, -1, -1))
    for name, count in (("hazy", 90), ("plain", 9)):
        cli(f"label base sites/{name} --count {count} --out sheets/{name}.csv")
        fill(f"sheets/{name}.csv", lambda row: truth[int(row["item"][:3])])
    line = f"adapt base sites --sites --labels sheets {QUICK} --require helped --out out --json"
    rows = json.loads(cli(line, code=1).out)["sites"]
    assert [(row["status"], row["met"]) for row in rows] == [("adapted", True), ("failed", None), ("adapted", False)]
    Path("sheets/plain.csv").write_text(Path("sheets/plain.csv").read_text() + "\n")
    assert [row["status"] for row in json.loads(cli(line, code=1).out)["sites"]] == ["kept", "failed", "adapted"]


def test_the_gain_over_what_is_live(cli, handwriting):
    model = acclimate.load(PRINTED)
    images, labels = 0.3 * handwriting.test[0] + 0.5, handwriting.test[1]
    acclimate.adapt(model, images, "live", method="adabn")
    acclimate.adapt(model, (0.3 * handwriting.train[0][:300] + 0.5, handwriting.train[1][:300]), "new", steps=40)
    model.save("base")
    for name in ("live", "new"):
        model.save_adapter(name, name)
    folded = acclimate.load(PRINTED)
    folded.net.load_state_dict(model.fold("live").state_dict())
    folded.save("tuned")
    darker = acclimate.Adaptable(folded.net, preprocessing=model.preprocessing.model_copy(update={"mean": (0.05,)}))
    np.savez("all.npz", images=images, labels=labels)

    live, new = (acclimate.evaluate(model, (images, labels), name).accuracy for name in ("live", "new"))
    assert acclimate.compare(model, (images, labels), against="live").best.gain == pytest.approx(new - live, abs=0.005)
    other = acclimate.evaluate(darker, (images, labels)).accuracy
    result = acclimate.compare(model, (images, labels), "new", against=darker, report="page.html")
    assert result.best.gain == pytest.approx(new - other, abs=0.005)
    for file in ("live", "tuned"):
        result = cli(f"compare base all.npz --adapter new --against {file} --json").json
        assert result["adapters"][0]["gain"] == pytest.approx(new - live, abs=0.005)
        assert f"against '{file}'" in result["recommendation"]
    said = cli("label base all.npz --adapter live --against tuned --out none.csv").out
    assert "no file was written" in said
    assert not Path("none.csv").exists()
    letters = acclimate.Adaptable(folded.net, example=torch.zeros(1, *model.inputs.shape), classes=list("abcdefghij"))
    with pytest.raises(InputError, match="same order"):
        acclimate.compare(model, (images, labels), against=letters)
