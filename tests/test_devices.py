"""Steps on a device other than the CPU. The meta device holds no values, so any attempt to read one fails."""

import contextlib

import pytest
import torch
from helpers import small_net, toy_data
from torch.utils._python_dispatch import TorchDispatchMode

import acclimate
from acclimate import Adaptable, Data, Preprocessing, Transfer
from acclimate.adapters import make_adapter
from acclimate.api.methods import METHODS
from acclimate.engine.loop import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.step import Step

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


@pytest.mark.parametrize("kind", ["norm", "residual", "transfer"])
@pytest.mark.parametrize("method", [name for name, recipe in METHODS.items() if recipe.objectives("a")])
def test_a_step_never_waits_for_the_device(method, kind, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(Transfer, "start", lambda self, *_: setattr(self, "_stream", 1.0))
    model, recipe = Adaptable(small_net(), preprocessing=Preprocessing(size=8, mean=(0.5,))), METHODS[method]
    model.add("a", make_adapter(kind, {}))
    images = load_inputs(model, Data(toy_data(), noise="salt-pepper:0.1"), labelled=True, seed=0)
    settings = Settings.parse({**recipe.settings, "steps": 2, "batch_size": 8}, "Settings")
    data = {"source": images, "a": images}
    step = Step(model.to(META), data, recipe.objectives("a"), "joint", settings, Runtime(META, False))
    with NoWaiting():
        for number in range(2):
            sum(step(number).values()).backward()
            step.after_update(number)
    assert any(parameter.grad is not None for parameter in step.adapters.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_adapts_and_hands_the_model_back(model, handwriting):
    result = acclimate.adapt(model, Data(handwriting.train, noise="gaussian:0.05"), "a", steps=100, device="cuda")
    assert result.after.accuracy > result.before.accuracy
    assert model.device.type == "cpu"
    on_cpu, on_gpu = (acclimate.evaluate(model, handwriting.test, "a", device=d).accuracy for d in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.02)
