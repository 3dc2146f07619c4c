"""Studies from end to end, and their analysis against values worked out by hand."""

import json
import math
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import FIXTURES

import acclimate
from acclimate.api.inspecting import angles_between
from acclimate.studies import claims, digits, noise, transfer, unsupervised
from acclimate.studies.analysis import ABOVE, BELOW, Results, paired_lead
from acclimate.studies.config import Config, resolve
from acclimate.studies.jobs import _wall_time
from acclimate.studies.records import Grid, Manifest, Record

ODD = "<b>$pen$/..</b>"
OWN = f"""
net = "digit-4"
[domains."{ODD}"]
train = "pen.npz"
[domains.source]
train = "pen.npz"
noise = "gaussian:0.2"
[train]
steps = 3
batch_size = 8
[adapt]
steps = 2
batch_size = 8
calibration = 16
"""
# Every cell of a profile, each barely trained.
BRIEF = """
net = "digit-4"
train_images = 60
test_images = 10
train = {steps = 3, batch_size = 8, calibration = 16}
adapt = {steps = 2, batch_size = 8, calibration = 16}
"""


def records(folder):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


@pytest.fixture
def unsaved_figures(monkeypatch):
    """Each figure is built from the records, but not laid out and written, which takes far longer."""
    monkeypatch.setattr("acclimate.studies.report._save", lambda picture, folder: picture.draw() and "")


@pytest.fixture
def own(cli, handwriting):
    np.savez("pen.npz", images=handwriting.train[0][:60], labels=handwriting.train[1][:60])
    Path("own.toml").write_text(OWN)
    return "study digits --profile quick --config own.toml --device cpu --out"


def test_angles_by_hand():
    def adapter(scale, offset):
        return {
            "a.weight": torch.tensor(scale[:1]),
            "b.weight": torch.tensor(scale[1:]),
            "a.bias": torch.tensor(offset),
        }

    found = angles_between([adapter([1.0, 0.0], [1.0]), adapter([1.0, 1.0], [-1.0]), adapter([0.0, 2.0], [0.0])])
    assert list(found) == ["scale", "offset", "whole"]
    assert found["scale"][0] == pytest.approx([0, 45, 90])
    assert found["offset"][0] == [0, pytest.approx(180), None]
    assert found["whole"][1] == pytest.approx([90, 0, math.degrees(math.acos(3**-0.5))])


def results(accuracies, angles, name="g"):
    grid = Grid(name=name, source="0", domains=("0", "1", "2"))
    fixed = {"grid": name, "source": "0", "method": "supervised", "statistics": "stored", "images": 1, "parameters": 1}
    cells = [
        Record(**fixed, seed=0, adapted=str(i), tested=str(j), accuracy=a, angles={"scale": angles[i][j]})
        for (i, j), a in np.ndenumerate(accuracies)
    ]
    return Results(grid, cells)


def test_correlations_and_verdicts_by_hand():
    angles = [[0, 1, 2], [1, 0, 3], [2, 3, 0]]
    good = results([[1, 0.9, 0.8], [0.1, 1, 0.1], [0.3, 0.2, 1]], angles, "good")
    above, below = good.correlation("scale", ABOVE), good.correlation("scale", BELOW)
    # Above: angles (1, 2, 3) against (90, 80, 10). Below: against (10, 30, 20).
    assert (above.pearson, above.spearman) == pytest.approx((-80 / math.sqrt(2 * 3800), -1))
    assert (below.pearson, below.spearman) == pytest.approx((0.5, 0.5))

    bad = results([[0.5, 0.1, 0.2], [0.1, 0.5, 0.3], [0.3, 0.2, 0.5]], angles, "bad")
    # Less each tested domain's own accuracy, the cells (80, 20, 10) become (-10, -20, -30).
    uneven = results([[1, 0.8, 0.2], [0.1, 0.9, 0.1], [0.3, 0.2, 0.4]], angles).correlation(
        "scale", ABOVE, relative=True
    )
    assert (*uneven.accuracies, uneven.pearson) == pytest.approx((-10, -20, -30, -1))
    verdicts = [claims.predictive(grids, ABOVE).verdict for grids in ([good], [good, bad], [bad], [])]
    assert verdicts == ["supported", "partly supported", "not supported", "not tested"]
    assert [claims.richer([pair]).verdict for pair in ((good, bad), (bad, good))] == ["supported", "not supported"]
    assert claims.harder({"noise": 97.5}, {"mnist": 98.0}).verdict == "not supported"


def test_your_own_domains(cli, own, request):
    first = cli(f"{own} out --json")
    assert first.err.startswith("Estimated time")
    assert first.json["records"] == len(records("out")) == 2 * (4 + 2)
    assert {claim["verdict"] for claim in first.json["claims"]} == {"inconclusive"}
    page = Path("out/report.html").read_text()
    assert ODD not in page
    assert "&lt;b&gt;$pen$" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert Path("out/figures/transfer-matrix.pdf").read_bytes().startswith(b"%PDF")

    request.getfixturevalue("no_figures")
    old = records("out")
    assert "12 cells are already finished" in cli(f"{own} out --seeds 2").err
    assert records("out")[:12] == old
    assert "±" in Path("out/report.html").read_text()

    Path("own.toml").write_text(OWN.replace("steps = 3", "steps = 4"))
    assert "other settings" in cli(f"{own} out", code=2).err
    with FileLock("out/.lock"):
        assert "Another study is running" in cli(f"{own} out", code=2).err


@pytest.mark.usefixtures("no_figures")
def test_chosen_cells_train_only_what_they_need_and_later_runs_add_the_rest(cli, own):
    Path("own.toml").write_text(OWN + "[domains.third]\ntrain = 'pen.npz'\nnoise = 'gaussian:0.1'")
    first = cli(f"{own} part --json", "--cells", "from source/third/third", "--cells", "from source/source/t*").json
    assert [(r["adapted"], r["tested"]) for r in records("part")] == [("source", "third"), ("third", "third")]
    assert (first["records"], first["claims"]) == (2, [])
    assert len(list(Path("part/runs/seed-0").glob("*.safetensors"))) == 2  # one backbone, one adapter
    page = Path("part/report.html").read_text(encoding="utf-8")
    assert f"<td>from source/third/third</td><td>{100 * records('part')[1]['accuracy']:.1f}</td>" in page
    assert "Cells left: 37." in page
    error = cli(f"{own} part", "--cells", "from source/third/thrid", code=2).err
    assert "nearest are: from source/third/third" in error

    for folder in ("part", "whole"):
        cli(f"{own} {folder}", "--cells", "from source/*")
    assert sorted(map(json.dumps, records("part"))) == sorted(map(json.dumps, records("whole")))
    assert cli(f"{own} part --json").json["claims"]


@pytest.mark.usefixtures("no_figures")
def test_chosen_trials_are_judged_once_their_task_is_whole(cli, own):
    Path("own.toml").write_text("methods = ['coral']" + OWN + "[domains.third]\ntrain = 'pen.npz'")
    line = own.replace("digits", "unsupervised") + " out --json"
    assert cli(line, "--cells", "*third/coral/joint/norm", "--cells", "*third/source-only").json["claims"] == []
    assert [(r["method"], r["backbone"]) for r in records("out")] == [("source-only", "frozen"), ("coral", "joint")]

    assert cli(line, "--cells", "* to source/*").json["claims"]
    judged, rest = Path("out/report.html").read_text(encoding="utf-8").split("Cells left: 1.")
    assert "<td>coral</td>" in judged
    assert "to third" not in judged
    assert "to third/coral/joint/norm" in rest
    assert "to source/" not in rest


def test_a_study_is_shared_between_processes(own):
    subprocess.run([sys.executable, "-m", "acclimate", *own.split(), "out", "--devices", "2"], check=True)
    found = records("out")
    assert len({(r["source"], r["adapted"], r["tested"], r["method"]) for r in found}) == len(found) == 12
    assert Path("out/report.html").exists()


@pytest.mark.usefixtures("no_figures")
def test_a_killed_study_ends_with_the_same_records(cli, own):
    with subprocess.Popen([sys.executable, "-m", "acclimate", *own.split(), "cut"], stderr=subprocess.DEVNULL) as child:
        while not Path("cut/results.jsonl").exists():
            assert child.poll() is None
            time.sleep(0.01)
        child.kill()
    assert len(records("cut")) < 12
    backbone = next(Path("cut/runs/seed-0").glob("*.safetensors"))
    written = backbone.stat().st_mtime_ns
    cli(own, "cut")
    cli(own, "whole")
    assert records("cut") == records("whole")
    assert backbone.stat().st_mtime_ns == written


@pytest.mark.usefixtures("no_figures")
def test_your_own_network_in_a_study_and_on_the_command_line(cli, own):
    Path("my_network.py").write_text(
        "import acclimate, torch.nn as nn\n"
        "def make():\n"
        "    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.LayerNorm(9), nn.Linear(9, 10))\n"
        "    return acclimate.Adaptable(net, preprocessing=acclimate.Preprocessing(size=8, channels=1))\n"
    )
    Path("own.toml").write_text("sources = ['source']" + OWN.replace("digit-4", "my_network:make"))
    cli(own, "out")
    assert list(records("out")[0]["angles"]) == ["scale", "offset", "whole"]
    cli("adapt my_network:make pen.npz --out a.safetensors --steps 2")
    assert cli("eval my_network:make pen.npz --adapter a.safetensors --json").json["images"] == 60
    assert "Cannot import" in cli("eval my_network:gone pen.npz", code=2).err


@pytest.mark.usefixtures("no_figures")
def test_the_paper_profile_trains_jointly(cli, own):
    Path("own.toml").write_text(f"compare = false\nsources = ['source']\n{OWN}")
    cli(own.replace("quick", "paper"), "out")
    assert len(records("out")) == 4
    for file in Path("out/runs/seed-0").glob("*.safetensors"):
        training = acclimate.inspect(file)["training"]
        assert (training["backbone"], training["settings"]["amsgrad"]) == ("source", True)


def test_all_missing_data_is_named_before_training(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCLIMATE_DATA", str(tmp_path))
    error = cli("study digits --out out", code=2).err
    assert all(f"{name}:{split}" in error for name in ("mnist", "usps", "svhn") for split in ("train", "test"))
    assert not Path("out/runs").exists()


def test_synth_replaces_rendered_when_present(monkeypatch, tmp_path):
    from scipy.io import savemat

    monkeypatch.setenv("ACCLIMATE_DATA", str(tmp_path))
    assert digits.layout(Config())[1][2].source == "rendered"
    (tmp_path / "synth").mkdir()
    for split in ("train", "test"):
        savemat(tmp_path / "synth" / f"synth_{split}_32x32.mat", {"X": np.zeros((32, 32, 3, 2), "u1"), "y": [0, 1]})
    assert digits.layout(Config())[1][2].source == "synth"


@pytest.mark.parametrize("profile", ["quick", "cpu", "paper"])
def test_every_profile_has_every_cell(profile):
    for module, count in ((digits, 64 + 24), (noise, 4 * 81 * 2), (unsupervised, 4 * 16), (transfer, 2 * 4 + 2 * 8)):
        config = resolve(module.STUDY.profiles, profile, None)
        manifest = Manifest(study="any", profile=profile, config=config, grids=module.layout(config)[1][:4], machine="")
        assert len(set(module.STUDY.cells(manifest, 0))) == count


@pytest.mark.usefixtures("unsaved_figures")
@pytest.mark.parametrize(("name", "count"), [("digits", 88), ("noise", 648), ("transfer", 24)])
def test_quick_profile_on_real_data(cli, real_data, monkeypatch, name, count):
    # A random subset of all the rendered digits would draw nearly every block of them.
    monkeypatch.setattr("acclimate.data.readers.rendered.SPLITS", {"train": 500, "test": 500})
    Path("brief.toml").write_text(BRIEF)
    result = cli(f"study {name} --profile quick --config brief.toml --out out --json").json
    found = records("out")
    assert result["records"] == len(found) == count
    assert found[0].keys() >= {"source", "adapted", "tested", "method", "statistics", "seed", "accuracy"}
    assert len(result["claims"]) >= 2
    assert ("Spearman" if name != "transfer" else "84.6") in Path("out/report.html").read_text()


def test_every_solver_on_your_own_domains(cli, own):
    cli(own.replace("digits", "unsupervised"), "out")
    found = records("out")
    assert len({(r["method"], r["backbone"]) for r in found}) == len(found) == 16
    assert all(r["curve"][-1]["step"] == 2 and r["seconds"] and len(r["points"]) == 24 for r in found[2:])
    assert len(list(Path("out/runs").glob("*/digit-4-*"))) == 1
    assert ODD not in Path("out/report.html").read_text()
    Path("own.toml").write_text("methods = ['magic']" + OWN)
    assert "no 'magic'" in cli(own.replace("digits", "unsupervised"), "other", code=2).err


@pytest.mark.usefixtures("no_figures")
def test_further_seeds_repeat_your_own_domains_under_the_default_profile(own):
    acclimate.study("unsupervised", "out", config="own.toml", seeds=2, cells=["*/adabn/*"])
    assert [record["seed"] for record in records("out")] == [0, 1]


@pytest.mark.parametrize(("name", "folder", "count"), [("digits", "study", 6), ("unsupervised", "trials", 2)])
def test_a_format_1_study_gives_its_report_without_data_or_models(cli, name, folder, count):
    shutil.copytree(FIXTURES / "v1" / folder, "out")
    assert cli(f"study {name} --profile quick --config out/own.toml --out out --json").json["records"] == count
    assert f"{100 * records('out')[-1]['accuracy']:.1f}" in Path("out/report.html").read_text()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("name", "cells", "sizes"),
    [
        ("digits", ["from source/<*/<*"], [64, 64, 64, 64]),
        ("unsupervised", ["*/adabn/*", "*/dann/frozen/*", "*/associative/joint/*"], [64, 64, 32, 100]),
    ],
)
def test_a_built_in_net_is_told_its_batch_size_but_the_manifest_is_not(own, monkeypatch, name, cells, sizes):
    Path("own.toml").write_text(OWN.replace("batch_size = 8", ""))
    given = []

    def spy(function):
        def call(*arguments, **settings):
            given.append(settings.get("batch_size"))
            return function(*arguments, **settings)

        return call

    for place in ("workspace.train", "matrix.train", "matrix.adapt", "trials.adapt"):
        monkeypatch.setattr(f"acclimate.studies.{place}", spy(getattr(acclimate, place.partition(".")[2])))
    acclimate.study(name, "out", config="own.toml", cells=cells)
    assert given == sizes
    assert "batch_size" not in Path("out/study.json").read_text()


def test_the_benchmarks_halves_share_no_image(real_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks.small import sites

    parts = [sites.part("usps", half, role)[0] for half in sites.HALVES for role in ("source", "site")]
    assert len({image.numpy().tobytes() for part in parts for image in part}) == sum(map(len, parts)) == 7291
    assert all(len({plan.name for plan in sites.plans(half)}) > 100 for half in sites.HALVES)


@pytest.mark.parametrize(("processes", "seconds"), [(1, 20), (2, 11), (3, 9), (8, 9)])
def test_the_estimate_gives_each_job_to_the_first_free_process(processes, seconds):
    assert _wall_time([9, 4, 4, 3], processes) == seconds


def test_a_transfer_study_without_its_nets_says_why_its_claims_are_not_tested():
    config = Config(tasks=("sizes on mnist",))
    manifest = Manifest(study="transfer", profile="cpu", config=config, grids=transfer.layout(config)[1], machine="")
    judged = transfer.STUDY.describe(manifest, []).claims
    assert [claim[1:] for claim in judged] == [("not tested", "This needs the task svhnet or lenet.")] * 2


def test_a_lead_is_paired_by_seed():
    """The gaps are 1, 2 and 3, and t is 4.30 at two degrees of freedom: 2 ± 4.30 / √3."""
    assert paired_lead([11, 52, 93], [10, 50, 90]) == "+2.0 (-0.5 to +4.5)"
    assert (paired_lead([11], [10]), paired_lead([], [])) == ("+1.0", "–")
