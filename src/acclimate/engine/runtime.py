"""Where and in which precision a network runs."""

import inspect
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from acclimate.backbones.backbone import Backbone, Tap
from acclimate.backbones.outputs import Outputs
from acclimate.data.preprocessing import normalise, to_unit
from acclimate.engine import depthwise, winograd
from acclimate.model import Adaptable
from acclimate.support import parallel
from acclimate.support.errors import InputError


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    bf16: bool

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        if precision not in ("auto", "fp32", "bf16"):
            raise InputError(f"Unknown precision '{precision}'. Use auto, fp32 or bf16.")
        chosen = _device(str(device))
        if chosen.type == "cuda" and precision == "fp32":
            # PyTorch would still round convolutions to TF32, and has only this switch for the whole process.
            torch.backends.cudnn.allow_tf32 = False
        return cls(chosen, _native_bf16(chosen) if precision == "auto" else precision == "bf16")

    def autocast(self, backbone: Backbone) -> torch.autocast:
        """Return the bf16 context. It is off unless the network ends in a head, as only heads can stay in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16 and backbone.ends_in_head)

    def shared(self, step: torch.nn.Module) -> torch.nn.Module:
        """`step`, with its gradients averaged over the processes."""
        if parallel.size() == 1:
            return step
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        # An objective may apply to part of a run only. Each process keeps its own statistics until the end.
        known = inspect.signature(DistributedDataParallel).parameters
        sync = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"  # before torch 2.13
        options: dict[str, Any] = {"find_unused_parameters": True, sync: False}
        return DistributedDataParallel(step, process_group=parallel.group_for(self.device), **options)

    def describe(self) -> str:
        processor = _capabilities().get("cpu_name") or platform.machine()
        cpu = f"{processor}, threads: {torch.get_num_threads()}"
        device = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else cpu
        return f"{device}, {'bf16' if self.bf16 else 'float32'}, PyTorch {torch.__version__}"

    @contextmanager
    def holding(self, model: Adaptable) -> Iterator[None]:
        """Move the model to this device, and back afterwards. Only training does so; see `Adaptable.on`."""
        home = model.device
        try:
            model.to(self.device)
            yield
        finally:
            model.to(home)


class Network:
    """A private view on the fast path: images in bytes or from 0 to 1 go in, float32 outputs come out."""

    def __init__(self, view: torch.nn.Module, model: Adaptable, runtime: Runtime) -> None:
        winograd.accelerate(view)
        depthwise.accelerate(view)
        self._tap = Tap(view, model.backbone)
        self._model = model
        self._runtime = runtime

    def __call__(self, images: Tensor) -> Outputs:
        outputs = self.outputs(images)
        return Outputs(outputs, self._tap.features(outputs))

    def summary(self, images: Tensor) -> Outputs:
        """Return the task's compact logits and features, which are small enough to keep for many images."""
        outputs = self.outputs(images)
        return self._model.task.inference.summary(outputs, self._tap.activations(outputs))

    def outputs(self, images: Tensor) -> Tensor:
        with self._runtime.autocast(self._model.backbone):
            return self._model.task.inference.forward(self._tap, self._inputs(images))

    def own_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss that a detector computes in its own forward pass."""
        return self._tap.own_loss(self._inputs(images), labels)

    def _inputs(self, images: Tensor) -> Tensor:
        inputs = normalise(to_unit(images.to(self._runtime.device)), self._model.preprocessing)
        return self._model.backbone.prepared(inputs)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("Cannot use mps: PyTorch sees no Apple GPU. Use --device cpu.")
        return torch.device("mps", 0)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    index = index or os.environ.get("LOCAL_RANK", "")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= found:
        raise InputError(f"Cannot use cuda:{index or 0}: PyTorch sees {found} CUDA devices. Use --device cpu.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _native_bf16(device: torch.device) -> bool:
    """Return whether the device has bf16 instructions. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(_capabilities().get("avx512_bf16") or _capabilities().get("amx_bf16"))


def _capabilities() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {"avx512_bf16": getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()}  # older releases, such as 2.9
