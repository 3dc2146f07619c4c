"""One model that is served, edited and scored at once."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import PRINTED, identical, small_model, state, toy_data

import acclimate
from acclimate import Data, InputError, Norm, Transfer
from acclimate.engine import checkpoint, loop
from acclimate.tasks import Inputs

NAMES = ["a", "source", "b"] * 16


def one_by_one(model, x, names):
    return torch.cat([model.predict(image[None], name) for image, name in zip(x, names, strict=True)])


def test_threads_that_are_all_inside_the_network_keep_their_own_domains(two_sites):
    model, x = two_sites
    orders = [NAMES[shift:] + NAMES[:shift] for shift in range(3)]
    expected = [one_by_one(model, x, names) for names in orders]
    assert not torch.allclose(expected[0], expected[1])
    barrier = threading.Barrier(3, timeout=30)

    def meet(*_):
        barrier.wait()

    model.mixed(model.domains).view[0].register_forward_hook(meet)
    with ThreadPoolExecutor(3) as pool:
        for found, wanted in zip(pool.map(lambda names: model.predict(x, names), orders), expected, strict=True):
            torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("domain", [NAMES, "auto"])
def test_adapters_come_and_go_while_others_predict(two_sites, tmp_path, domain):
    model, x = two_sites
    acclimate.adapt(model, (x * 0.01, toy_data()[1]), "dark", steps=2)
    model.save_adapter("dark", tmp_path / "dark")
    expected, done = model.predict(x, domain), threading.Event()

    def churn():
        while not done.is_set():
            model.remove("dark")
            model.load_adapter(tmp_path / "dark")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        changing = pool.submit(churn)
        try:
            for found in pool.map(lambda _: model.predict(x, domain), range(60)):
                torch.testing.assert_close(found, expected)
        finally:
            done.set()
            sys.setswitchinterval(interval)
        changing.result()


def test_a_mixed_batch_follows_an_edited_adapter(two_sites):
    model, x = two_sites
    before = model.predict(x, NAMES)
    model["a"][1].weight.data.mul_(3)
    model["b"][5].running_mean.add_(1)
    assert not torch.allclose(model.predict(x, NAMES), before)
    torch.testing.assert_close(model.predict(x, NAMES), one_by_one(model, x, NAMES))


def test_inference_mode_works_and_spoils_nothing(two_sites, tmp_path):
    model, x = two_sites
    model.save_adapter("a", tmp_path / "c")
    with torch.inference_mode():
        model.load_adapter(tmp_path / "c")
        mixed, view = model.predict(x, NAMES), model["c"]
        acclimate.adapt(model, toy_data(), "d", steps=2)
        acclimate.Online(model)(torch.cat([x, x]))
    torch.testing.assert_close(mixed, one_by_one(model, x, NAMES))
    view(x).sum().backward()
    assert view[1].weight.grad.any()


def test_a_view_in_training_mode_reaches_neither_the_base_nor_predict(two_sites):
    model, x = two_sites
    model.add("affine", Norm(statistics=False))
    before, expected = state(model.net), model.predict(x)
    for name in ("source", "affine"):
        model[name].train()(x)
        assert torch.equal(model.predict(x, name), expected)
    assert identical(state(model.net), before)


def test_scoring_never_touches_the_global_generator(two_sites, monkeypatch):
    model, data = two_sites[0], Data(toy_data(), noise="gaussian:0.1")
    before = torch.get_rng_state()
    monkeypatch.setattr(torch, "set_rng_state", lambda _: pytest.fail("another thread's draws would be undone"))
    assert acclimate.evaluate(model, data, "a") == acclimate.evaluate(model, data, "a")
    acclimate.predict(model, data, NAMES)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_failure_after_training_restores_the_backbone(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    model = small_model()
    before = state(model.net)
    monkeypatch.setattr("acclimate.api.adapting.conclude", interrupted)
    with pytest.raises(KeyboardInterrupt):
        acclimate.adapt(model, toy_data(), method="coral", source=toy_data(), backbone="joint", steps=3)
    assert identical(state(model.net), before)
    assert (model.domains, model.domain("source").training) == (("source",), {})


def test_an_unwritable_report_keeps_the_adapter(tmp_path):
    def block(step):
        (tmp_path / "page.html").mkdir(exist_ok=True)
        return {"accuracy": acclimate.evaluate(model, toy_data(), "a").accuracy}

    model = small_model()
    options = {"method": "supervised", "steps": 10, "report": tmp_path / "page.html", "monitor": block}
    result = acclimate.adapt(model, toy_data(), "a", **options)
    assert "a" in model
    assert "The report was not written" in result.warnings[-1]
    assert "accuracy" in result.history[0]


@pytest.mark.parametrize("other", [Transfer(rank=2, penalty=0.5), Transfer(rank=2, activation="relu")])
def test_a_resume_with_other_adapter_options_is_refused(tmp_path, monkeypatch, other):
    run = {"steps": 10, "checkpoint": tmp_path / "run"}
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(loop, "discard", lambda _: None)
    acclimate.adapt(small_model(), toy_data(), kind=Transfer(rank=2), **run)
    with pytest.raises(InputError, match=r"differ in .*adapter options"):
        acclimate.adapt(small_model(), toy_data(), kind=other, **run)


def test_warps_keep_the_range_of_normalised_inputs():
    photos = Inputs.of((3, 96, 96))
    assert photos.perturb(torch.full((8, 3, 96, 96), -2.0)).max() < -1.39
    assert photos.perturb(torch.ones(8, 3, 96, 96)).max() == 1
    black_and_white = torch.tensor([-1.0, 3.0]).view(2, 1, 1, 1).repeat(16, 1, 8, 8)
    changed = Inputs.of((1, 8, 8)).augment(black_and_white).mean((1, 2, 3)).round(decimals=3)
    assert changed[::2].unique().tolist() == changed[1::2].unique().tolist() == [-1, 3]


def test_loading_and_predicting_import_little():
    code = (
        f"import sys, torch, acclimate; model = acclimate.load({str(PRINTED)!r})\n"
        "model.predict(torch.rand(1, 3, 32, 32)); print(*sys.modules)"
    )
    modules = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "acclimate.model" in modules
    assert not modules & {"pyarrow", "pillow_heif", "PIL", "scipy", "sklearn", "matplotlib", "h5py", "jinja2"}


def test_errors_in_the_users_code_keep_their_cause(cli, tmp_path):
    (tmp_path / "broken_factory.py").write_text("def make():\n    return {}['width']\n")
    message = cli("export broken_factory:make --out a.pt2", code=2).err
    assert all(part in message for part in ("KeyError: 'width'", "broken_factory.py, line 2"))
    assert "Traceback" not in message
    assert "return {}['width']" in cli("export broken_factory:make --out a.pt2 --traceback", code=2).err
