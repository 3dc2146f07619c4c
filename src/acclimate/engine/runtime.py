"""Where and in which precision a network runs. This is the only module that imports Fabric."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from acclimate import parallel
from acclimate.core.outputs import Outputs, Tap
from acclimate.data.preprocessing import normalise
from acclimate.errors import InputError
from acclimate.model import Adaptable

if TYPE_CHECKING:
    from lightning_fabric import Fabric


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    bf16: bool

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        if precision not in ("auto", "fp32", "bf16"):
            raise InputError(f"Unknown precision '{precision}'. Use auto, fp32 or bf16.")
        chosen = _device(str(device))
        return cls(chosen, _native_bf16(chosen) if precision == "auto" else precision == "bf16")

    def fabric(self) -> "Fabric":
        # Imported late: it takes seconds, and inference does not need it.
        from lightning_fabric import Fabric
        from lightning_fabric.plugins.environments import LightningEnvironment

        devices = [self.device.index] if self.device.type == "cuda" else 1
        # Fabric's mixed precision would cover the losses too; `Network` casts around the network alone.
        return Fabric(
            accelerator=self.device.type,
            devices=devices,
            precision="32-true",
            plugins=[LightningEnvironment()],
        )

    def shared(self, step: torch.nn.Module) -> torch.nn.Module:
        """`step`, with its gradients averaged over the processes."""
        if parallel.size() == 1:
            return step
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        parallel.join()
        # An objective may apply to part of a run only. Each process keeps its own statistics until the end.
        return DistributedDataParallel(step, find_unused_parameters=True, forward_sync_buffers=False)

    @contextmanager
    def holding(self, model: Adaptable) -> Iterator[None]:
        """Move the model to this device, and back afterwards."""
        home = model.device
        try:
            model.to(self.device)
            yield
        finally:
            model.to(home)


class Network:
    """A private view on the fast path: images from 0 to 1 go in, float32 outputs come out."""

    def __init__(self, view: torch.nn.Module, model: Adaptable, runtime: Runtime) -> None:
        self._tap = Tap(view, model._probe.head)
        self._preprocessing, self._runtime = model.preprocessing, runtime
        self._layout = torch.channels_last if model._probe.channels_last else torch.contiguous_format

    def __call__(self, images: Tensor) -> Outputs:
        inputs = normalise(images, self._preprocessing).contiguous(memory_format=self._layout)
        with torch.autocast(self._runtime.device.type, torch.bfloat16, enabled=self._runtime.bf16):
            return self._tap(inputs)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    index = index or os.environ.get("LOCAL_RANK", "")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= found:
        raise InputError(f"Cannot use cuda:{index or 0}: PyTorch sees {found} CUDA devices. Use --device cpu.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
