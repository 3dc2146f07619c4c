"""Steps on a device other than the CPU. The meta device holds no values, so any attempt to read one fails."""

import contextlib
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import detection, segmentation, small_net, toy_data
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import acclimate
from acclimate import Adaptable, Data, Preprocessing
from acclimate.adapters import make_adapter
from acclimate.engine.inference import predictor
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.step import Step
from acclimate.methods import METHODS
from acclimate.methods.base import Recipe
from acclimate.methods.site import Site
from acclimate.objectives import Supervised
from acclimate.support.devices import sent

META, aten = torch.device("meta"), torch.ops.aten


class NoWaiting(TorchDispatchMode):
    """On CUDA, a blocking copy from the host waits for the device, and so does an index that lies on the host."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is aten._to_copy.default and args[0].is_cpu and result.is_meta:
            assert kwargs.get("non_blocking")
        if operation is aten.index.Tensor and args[0].is_meta:
            assert all(index is None or index.is_meta for index in args[1])
        return result


class NoListsCopied(TorchFunctionMode):
    """A tensor that is made on the device from a list is such a copy, and the dispatcher does not see it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert function not in (torch.tensor, torch.Tensor.new_tensor) or not result.is_meta
        return result


def two_steps(model, images, objectives, backbone, settings, monkeypatch):
    """The step is built and started on the CPU, as real values decide its start, and then runs on the meta device."""
    model.adapter("a").start(model.net, joint=backbone == "joint")
    monkeypatch.setattr(type(model.adapter("a")), "start", lambda *_: None)
    settings = Settings.parse({**settings, "steps": 100, "batch_size": 8}, "Settings")
    step = Step(model.to(META), {"source": images, "a": images}, objectives, backbone, settings, Runtime(META, False))
    autocast = torch.autocast  # it knows no meta device
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **options: autocast("cpu", *args, **options))
    with NoWaiting(), NoListsCopied():
        for number in range(2):
            losses = step(number)
            sum(losses.values()).backward()
            step.after_update(number)
    assert all(loss.is_meta for loss in losses.values())
    assert all(parameter.grad is not None for parameter in step.adapters.parameters())
    return losses


RECIPES = [name for name, method in METHODS.items() if isinstance(method.run, Recipe)]


@pytest.mark.parametrize(("method", "kind"), [*product(RECIPES, ["norm", "residual", "transfer"]), ("tent", "filter")])
def test_a_step_never_waits_for_the_device(method, kind, monkeypatch):
    model, recipe = Adaptable(small_net(), preprocessing=Preprocessing(size=8, mean=(0.5,))), METHODS[method].run
    model.add("a", make_adapter(kind, {}))
    images = load_inputs(model, Data(toy_data(), noise="salt-pepper:0.1"), labelled=True, seed=0)
    objectives = recipe.objectives(Site(model, "a", model.adapter("a"), images, images, backbone="joint"))
    losses = two_steps(model, images, objectives, "joint", recipe.settings, monkeypatch)
    assert ("a/stream" in losses) == (kind == "transfer")


@pytest.mark.parametrize(("net", "scenes"), [("unet", segmentation.scenes), ("centernet", detection.scenes)])
def test_nor_does_the_step_of_a_segmenter_or_detector(net, scenes, monkeypatch):
    model = acclimate.train(scenes(8), net, steps=1)
    model.add("a")
    images = load_inputs(model, scenes(8), labelled=True, seed=0)
    objectives = [Supervised("a", augment=model.inputs.perturb)]
    assert len(two_steps(model, images, objectives, "frozen", {}, monkeypatch)) == 1


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x[torch.tensor([0])],
        lambda x: x + torch.ones(2).to(META),
        lambda x: x + x.new_tensor([1, 2]),
        lambda x: x + torch.tensor([1, 2], device=META),
    ],
)
def test_each_way_of_waiting_is_noticed(waits):
    with pytest.raises((AssertionError, RuntimeError)), NoWaiting(), NoListsCopied():
        waits(torch.ones(2, device=META))


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True), ("cpu", True)])
def test_only_copies_that_are_safe_go_without_waiting(device, waits):
    tensor = SimpleNamespace(to=lambda device, non_blocking: non_blocking)
    assert sent(tensor, torch.device(device)) != waits


def test_no_other_code_copies_without_waiting():
    files = Path(acclimate.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "non_blocking" in file.read_text("utf-8")] == ["devices.py"]


def test_scoring_on_another_device_leaves_the_shared_model_where_it_is(model):
    model.add("a")
    pointers = [tensor.data_ptr() for tensor in model.net.state_dict().values()]
    images = load_inputs(model, torch.rand(4, 3, 32, 32), labelled=False, seed=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
        predict = predictor(model, "a", Runtime(META, False))
        with pytest.raises(RuntimeError, match="meta"):  # it ran there, and has no values to hand back
            predict(next(images.batches(2)))
    assert [tensor.data_ptr() for tensor in model.net.state_dict().values()] == pointers
