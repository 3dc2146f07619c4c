"""Real processes: several in one run, and ones that are stopped, killed or out of disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIXTURES, identical, write_images

import acclimate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals and limits")

AUTO = "adapt base.safetensors pen.npz --device cpu --precision fp32 --batch-size 8 --steps 100 --out"
ADAPT = AUTO.replace("--out", "--method supervised --out")
TWO_PROCESSES = """
import os, sys, torch, acclimate
from helpers import small_model, toy_data
from acclimate.methods import METHODS
from acclimate.support import parallel

for free in range(2):  # while one process stays on its first job, the other takes all the rest
    jobs = parallel.share("abcde")
    assert next(jobs) in "ab"
    parallel.wait()
    if parallel.rank() == free:
        assert [next(jobs) for _ in range(3)] == ["c", "d", "e"]
    parallel.wait()
    assert not list(jobs)

results = {}
kinds = acclimate.Transfer(rank=4, every=2, budget=6000), acclimate.Residual(form="series")
runs = [(method, "filter" if method == "denoise" else "norm") for method in METHODS if method != "infer"]
runs += [(method, kind) for method in ("supervised", "auto", "dann", "dirt-t") for kind in kinds]
for method, kind in runs:
    model = small_model()
    options = {"source": toy_data(), "backbone": "joint", "calibration": 0}
    options = options if METHODS[method].source == "required" else {}
    options = {"source": toy_data()} if method in ("match", "rehearse") else options
    options |= {"steps": 4, "batch_size": 8, "device": "cpu"}
    acclimate.adapt(model, toy_data(64, 1), method=method, kind=kind, **options)
    results |= {f"{len(results)} {name}": t for name, t in model.fold("target").state_dict().items()}

# As in a user's own NCCL group, nothing here takes tensors on the CPU.
torch.distributed.destroy_process_group()
store = torch.distributed.FileStore("store", 2)
torch.distributed.init_process_group("cuda:gloo", store=store, rank=parallel.rank(), world_size=2)
model = small_model()
acclimate.adapt(model, toy_data(), method="tent", steps=2, batch_size=8, device="cpu")
results |= model.fold("target").state_dict()
rows = acclimate.adapt_sites(model, "sites", "adapters", method="adabn", device="cpu")
assert [row["status"] for row in rows] == ["adapted"] * 3
torch.save(results, f"rank{os.environ['RANK']}.pt")
"""


@pytest.fixture
def files(cli, model, handwriting):
    model.save("base.safetensors")
    np.savez("pen.npz", images=handwriting.train[0][:400], labels=handwriting.train[1][:400])


def start(line, before=""):
    """The command in a process of its own, checkpointing as often as it can."""
    code = "from acclimate.engine import checkpoint as c; c.INTERVAL, c.MAX_COST = 0, 1; from acclimate.cli import main"
    command = [sys.executable, "-c", f"{code}\n{before}\nmain()", *line.split()]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.usefixtures("files")
def test_stopped_killed_and_crowded_runs_end_bit_identical(cli):
    cli(ADAPT, "whole")
    checkpoint, seen = Path("cut.checkpoint"), None
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with start(f"{ADAPT} cut --resume", "import signal; signal.signal(2, signal.default_int_handler)") as child:
            while not checkpoint.exists() or checkpoint.stat().st_mtime_ns == seen:
                assert child.poll() is None
                time.sleep(0.01)
            child.send_signal(signal.SIGSTOP)
            assert "Another run is writing cut" in cli(ADAPT, "cut", "--resume", code=2).err
            child.send_signal(stop)
            child.send_signal(signal.SIGCONT)
            assert child.stderr.read() == ("" if stop == signal.SIGKILL else "Stopped. Add --resume to continue.\n")
        seen = checkpoint.stat().st_mtime_ns
    assert "differ in seed" in cli(ADAPT, "cut", "--resume", "--seed", 1, code=2).err
    cli(ADAPT, "cut", "--resume")
    assert Path("cut").read_bytes() == Path("whole").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["base.safetensors", "cut", "pen.npz", "whole"]


@pytest.mark.usefixtures("files")
def test_a_full_disk_and_a_truncated_checkpoint_damage_nothing(cli):
    shutil.copy(FIXTURES / "v1" / "adapter.safetensors", "keep")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    with start(ADAPT.replace("pen.npz", "pen.npz --limit 20") + " keep", limit) as child:
        assert child.stderr.read().startswith("Error: Cannot write")
    assert child.returncode == 2
    Path("keep.checkpoint").write_bytes(Path("base.safetensors").read_bytes()[:-9])
    assert "keep.checkpoint is damaged" in cli(ADAPT, "keep", "--resume", code=2).err
    assert Path("keep").read_bytes() == (FIXTURES / "v1" / "adapter.safetensors").read_bytes()


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("flags", "checkpoints"), [("--method supervised", 1), ("--kind residual", 1), ("--unlabelled --limit 100", 1)]
)
def test_checkpoints_outlive_a_failure_to_save_the_result(cli, monkeypatch, flags, checkpoints):
    def no_room(*_):
        raise acclimate.InputError("No space left on device.")

    line = f"{AUTO.replace('100', '12')} out {flags}"
    cli(line)
    whole = Path("out").read_bytes()
    Path("out").unlink()
    monkeypatch.setattr("acclimate.engine.checkpoint.INTERVAL", 0)
    with monkeypatch.context() as patch:
        patch.setattr(acclimate.Adaptable, "save_adapter", no_room)
        cli(line, code=2)
    assert len(list(Path().glob("*.checkpoint"))) == checkpoints
    cli(line, "--resume")
    assert Path("out").read_bytes() == whole
    assert not list(Path().glob("*.checkpoint"))


def test_two_processes_share_jobs_out_and_end_with_the_same_weights(tmp_path):
    (tmp_path / "run.py").write_text(TWO_PROCESSES)
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    write_images(tmp_path / "sites", [f"{site}/{number}.png" for site in "abc" for number in range(8)])
    paths = os.pathsep.join(str(Path(file).parent) for file in (__file__, acclimate.__path__[0]))
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", "run.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=600)
    assert identical(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)))


@pytest.mark.usefixtures("files")
def test_two_devices_learn_as_one_does(cli):
    line = ADAPT.replace("8", "32").replace("100", "80")
    command = [sys.executable, "-m", "acclimate", *line.split(), "two", "--json", "--devices", "2"]
    assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["adapter"] == "two"
    cli(line, "one")
    one, two = (cli("eval base.safetensors pen.npz --json --adapter", name).json["accuracy"] for name in ("one", "two"))
    assert two == pytest.approx(one, abs=0.01)
    failed = subprocess.run([*command, "--method", "magic"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr.count("Unknown method")) == (2, 1)
