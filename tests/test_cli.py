"""The commands, as a user runs them."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import write_images
from PIL import Image

import acclimate
from acclimate.engine import checkpoint, loop

README = Path(__file__).parents[1] / "README.md"


@pytest.fixture
def files(cli, model, handwriting):
    model.save("base.safetensors")
    for split in ("train", "test"):
        images, labels = getattr(handwriting, split)
        np.savez(f"{split}.npz", images=images, labels=labels)


def test_help_does_not_import_torch():
    code = (
        "import sys; from acclimate.cli import main; sys.argv = ['acclimate', 'adapt', '--help']\n"
        "try: main()\nfinally: assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Fit an adapter" in result.stdout


def test_every_public_name_exists():
    assert all(getattr(acclimate, name).__name__.rpartition(".")[2] == name for name in acclimate.__all__)


@pytest.mark.usefixtures("files")
def test_adapt_eval_predict_inspect(cli, handwriting):
    adapted = cli("adapt base.safetensors train.npz --out pen.safetensors --method supervised --steps 80 --json")
    assert adapted.err == ""
    assert adapted.json.keys() >= {"adapter", "method", "parameters", "seconds"}
    assert adapted.json["parameters"] == 4 * 136
    before = cli("eval base.safetensors test.npz --json").json
    after = cli("eval base.safetensors test.npz --adapter pen.safetensors --json").json
    assert after["accuracy"] > before["accuracy"] + 0.2
    assert (after["images"], list(after["per_class"])) == (597, list("0123456789"))

    cli("predict base.safetensors test.npz --adapter pen.safetensors --out out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert list(rows[0]) == ["item", "domain", "label", "confidence"]
    assert [(row["item"], row["domain"]) for row in rows] == [(str(i), "pen") for i in range(597)]
    assert np.mean([int(row["label"]) for row in rows] == handwriting.test[1]) == pytest.approx(after["accuracy"])

    summary = cli("adapt base.safetensors train.npz --out ada.safetensors --unlabelled --method adabn").out
    assert "Verdict: unsure" in summary
    assert "Accuracy" not in summary
    line = "inspect base.safetensors ada.safetensors pen.safetensors"
    assert "Angle: scale" in cli(line).out
    scale = cli(f"{line} --json").json["angles"]["scale"]
    assert scale[0][1] == pytest.approx(0, abs=1e-4)
    assert scale[0][2] > 1


@pytest.mark.usefixtures("files")
def test_train_with_a_target_and_a_config(cli):
    Path("run.toml").write_text("steps = 9\nbatch_size = 16\n")
    line = "train train.npz --net digit-4 --out a/m.safetensors --target t.safetensors=test.npz --config run.toml"
    assert "Saved t.safetensors" in cli(line, "--steps", 3).out
    settings = cli("inspect a/m.safetensors --json").json["files"][0]["training"]["settings"]
    assert (settings["steps"], settings["batch_size"]) == (3, 16)
    assert "Accuracy" in cli("eval a/m.safetensors test.npz --adapter t.safetensors --noise gaussian:0.1 --limit 9").out


@pytest.mark.usefixtures("files")
def test_resume(cli, monkeypatch):
    line = "adapt base.safetensors train.npz --method supervised --steps 15 --limit 250 --batch-size 16 --out"
    cli(line, "whole.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "INTERVAL", 0)
        patch.setattr(loop, "calibrate", lambda *args, **options: sys.exit(9))
        cli(line, "cut.safetensors", code=9)
    assert "--resume" in cli(line, "cut.safetensors", code=2).err
    cli(line, "cut.safetensors", "--resume")
    assert Path("cut.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("number", [3, 12])
def test_a_candidates_checkpoint_is_not_resumed_unasked(cli, number):
    Path(f"a.safetensors.{number}.checkpoint").touch()
    assert "--resume" in cli("adapt base.safetensors train.npz --out a.safetensors", code=2).err


@pytest.mark.usefixtures("files")
def test_a_failed_gate_leaves_no_checkpoint(cli, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    cli("label base.safetensors train.npz --count 20 --out sheet.csv")
    rows = list(csv.DictReader(Path("sheet.csv").read_text().splitlines()))
    with Path("sheet.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": 0} for row in rows)
    line = "adapt base.safetensors train.npz --labels sheet.csv --method supervised --steps 3 --require helped --out a"
    cli(line, code=3)
    assert not list(Path().glob("*.checkpoint"))


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("adapt gone.safetensors train.npz --out keep", "gone.safetensors does not exist"),
        ("adapt train.npz test.npz --out keep", "train.npz is damaged or is not a safetensors"),
        ("adapt base.safetensors empty --out keep", "empty holds no image files"),
        ("adapt base.safetensors pets --out keep", "unknown class 'cat'"),
        ("adapt base.safetensors pets --unlabelled --out keep", "needs at least 8"),
        ("adapt base.safetensors nan.npz --out keep", "nan.npz: image 0 has NaN"),
        ("adapt base.safetensors train.npz --out keep --method magic", "Unknown method 'magic'"),
        ("adapt base.safetensors train.npz --out keep --unlabelled --method supervised", "needs labels"),
        ("adapt base.safetensors train.npz --out base.safetensors", "also an input"),
        ("adapt base.safetensors train.npz --out keep/a.safetensors", "not a writable folder"),
        ("adapt base.safetensors train.npz --out new --config keep", "as TOML"),
        ("train train.npz --net resnet --out keep", "Unknown net 'resnet'"),
        ("train pets --out keep", "only the class 'cat'"),
        ("eval base.safetensors test.npz --adapter base.safetensors", "expected adapter, found model"),
        ("eval base.safetensors test.npz --noise fog", "Unknown noise"),
        ("predict base.safetensors test.npz --out keep --domain fog", "Unknown domain 'fog'"),
    ],
)
def test_bad_input_exits_with_2_and_damages_nothing(cli, line, message, tmp_path):
    earlier = acclimate.load("base.safetensors")
    earlier.add("site")
    if line.startswith("adapt"):
        earlier.save_adapter("site", "keep")
    elif line.startswith("predict"):
        Path("keep").write_text("item,domain,label,confidence")
    else:
        earlier.save("keep")
    Path("empty").mkdir()
    write_images(tmp_path, ["pets/cat/1.png"])
    np.savez("nan.npz", images=np.where(np.eye(8), np.nan, np.full((2, 8, 8), 0.5)), labels=[0, 1])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    result = cli(line, code=2)
    assert message in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.usefixtures("files")
def test_names_stay_text_in_the_csv(cli, tmp_path):
    write_images(tmp_path / "in", ["=1+1.png", 'a,"b".png'])
    cli("predict base.safetensors in --out out.csv")
    assert [row[0] for row in csv.reader(Path("out.csv").read_text().splitlines())][1:] == ["'=1+1.png", 'a,"b".png']


def test_the_demo_saves_its_adapters_and_draws(cli, monkeypatch):
    monkeypatch.delenv("ACCLIMATE_DATA", raising=False)
    monkeypatch.setattr("acclimate.studies.demo.NET", "digit-8")  # .ci/run checks the real demo's gains
    result = cli("demo --out here --steps 12 --json").json
    assert [row["domain"] for row in result["domains"]] == ["handwriting", "noise"]
    assert all(row["bytes"] == Path(f"here/{row['domain']}.safetensors").stat().st_size for row in result["domains"])
    assert Image.open("here/demo.png").width > 500


def test_the_manuals_own_objective(handwriting, printed, model):
    manual = (README.parent / "docs" / "python.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1].replace("steps=200", "steps=30")
    exec(code, {"acclimate": acclimate, "model": model, "clean": printed, "foggy": handwriting.train})
    before, after = (acclimate.evaluate(model, handwriting.test, domain).accuracy for domain in ("source", "fog"))
    assert after > before
