import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import PRINTED, small_model, toy_data
from helpers.digits import pen_model
from hypothesis import settings
from pretend_gpu import pretending
from sklearn.datasets import load_digits

import acclimate
from acclimate.cli import _keep_freed_memory, main
from acclimate.datasets.rendered import render
from acclimate.engine import runtime

DEVICE = runtime._device

# Two workers share the cores, and a run repeats bit for bit only with the same number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
_keep_freed_memory()  # as the first test of a command would

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests go first, or one worker would still be on them when the other has run out."""
    items.sort(key=lambda item: "quick_profile" not in item.name)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCLIMATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ACCLIMATE_OFFLINE", "1")
        if root := os.environ.get("ACCLIMATE_DATA"):
            patch.setenv("ACCLIMATE_DATA", str(Path(root).resolve()))  # some tests change directory
        yield


@pytest.fixture(scope="session", autouse=True)
def _on_the_cpu():
    """Most tests compare bit for bit, so a GPU is left to those that ask for the `gpu` fixture."""
    if torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.device_count()  # which PyTorch now remembers, before the devices are hidden from child processes
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(runtime, "_device", lambda name: DEVICE("cpu" if name == "auto" else name))
        yield


@pytest.fixture(params=[pytest.param(device, marks=pytest.mark.gpu) for device in ("pretend", "cuda")])
def gpu(request, monkeypatch):
    """A second device, which "auto" then means."""
    if request.param == "pretend":
        with pretending() as device:
            yield device
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(runtime, "_device", DEVICE)
    yield torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data(_private_cache):
    root = Path(os.environ.get("ACCLIMATE_DATA", "-"))
    if not all((root / name).is_dir() for name in ("svhn", "mnist", "usps")):
        pytest.skip("ACCLIMATE_DATA does not name a folder with svhn, mnist and usps")
    return root


@pytest.fixture(scope="session")
def printed():
    return render(4000, "tests")


@pytest.fixture(scope="session")
def handwriting():
    """Real handwriting that ships with scikit-learn."""
    digits = load_digits()
    x, y = (digits.images / 16).astype(np.float32), digits.target
    return SimpleNamespace(train=(x[:1200], y[:1200]), test=(x[1200:], y[1200:]))


@pytest.fixture
def model(monkeypatch):
    """A stored network for printed digits, in float32, so that a test's margin does not depend on the processor."""
    monkeypatch.setattr("acclimate.engine.runtime._native_bf16", lambda device: False)
    return acclimate.load(PRINTED)


@pytest.fixture
def pen(monkeypatch):
    """A plain network with its profile, and real handwriting that it has not seen."""
    monkeypatch.setattr("acclimate.engine.runtime._native_bf16", lambda device: False)
    with torch.random.fork_rng(devices=[]):  # or the first test to train it would draw other numbers
        model, x, y = pen_model()
    return model.on(model.device), x, y


@pytest.fixture
def serve(monkeypatch):
    from helpers.server import serving

    yield from serving(monkeypatch)


@pytest.fixture
def no_figures(monkeypatch):
    """For a test of a study's records. Drawing them would take most of its time."""
    monkeypatch.setattr("acclimate.studies.report._save", lambda picture, folder: "")


@pytest.fixture
def two_sites():
    model, (x, y) = small_model(), toy_data()
    acclimate.adapt(model, (x, y), "a", method="supervised", steps=5)
    acclimate.adapt(model, (1 - x, y), "b", method="supervised", steps=5)
    return model, x


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, code=0):
        monkeypatch.setattr(sys, "argv", ["acclimate", *line.split(), *map(str, more)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == code, out + err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in line and not code else None)

    return run
