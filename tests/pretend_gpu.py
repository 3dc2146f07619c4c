"""A second device for machines that have none. Its tensors lie on the CPU, but keep CUDA's rules about mixing."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("xpu", 0)  # a type that acclimate has no special code for
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "is_set_to"}


def on_gpu(tensor):
    """The mark is on the memory, so views and parameters share it."""
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def placed(result, gpu):
    for tensor in tensors_in(result) if gpu else ():
        if tensor.layout == torch.strided:
            tensor.untyped_storage().on_gpu = True
    return result


def is_gpu(place):
    return on_gpu(place) if isinstance(place, Tensor) else torch.device(place).type == GPU.type


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = is_gpu(device)


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "type_as"):
            return self._move(function, name, args, kwargs)
        if name == "__deepcopy__":  # its other argument holds all that was copied so far
            return placed(function(*args, **kwargs), on_gpu(args[0]))
        if name in MAY_MIX or name == "_parse_to":
            return function(*args, **kwargs)
        given = tensors_in(args, kwargs)
        gpu = any(map(on_gpu, given))
        if name in ("numpy", "__array__") and gpu and not kwargs.get("force"):
            raise TypeError("NumPy cannot read a tensor on the GPU")
        if name in ("__getitem__", "__setitem__"):
            gpu, indices = on_gpu(args[0]), [index for index in tensors_in(args[1]) if index.ndim]
            if not gpu and any(map(on_gpu, indices)):
                raise RuntimeError("An index on the GPU cannot read a tensor on the CPU")
            given = tensors_in(args[0], args[2:]) if indices else []  # assigning to a slice copies
        if kwargs.get("device") is not None:
            gpu, given = is_gpu(kwargs["device"]), []
            kwargs["device"] = "cpu" if gpu else kwargs["device"]
        joined = name in ("stack", "cat", "_foreach_copy_")  # elsewhere a single number may lie on the CPU
        if any(map(on_gpu, given)) and any(not on_gpu(t) and (t.ndim or joined) for t in given):
            raise RuntimeError(f"{name} got tensors on two devices")
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "on_gpu", False) != gpu:
            raise RuntimeError(f"{name} got a generator of another device")
        return placed(function(*args, **kwargs), gpu)

    def _attribute(self, getter, tensor):
        own = {"device": GPU, "is_cpu": False} if on_gpu(tensor) else {}
        name = getattr(getter.__self__, "__name__", "")
        return own[name] if name in own else placed(getter(tensor), on_gpu(tensor))

    def _move(self, function, name, args, kwargs):
        tensor, *rest = args
        named = bool(rest) and isinstance(rest[0], str | torch.device)
        place = (
            "cpu" if name == "cpu" else rest[0] if named else kwargs.get("device") or [tensor, *tensors_in(rest)][-1]
        )
        if gpu := is_gpu(place):
            rest = ["cpu", *rest[1:]] if named else rest
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        result = function(tensor, *rest, **kwargs)
        return placed(result.clone() if result is tensor and gpu != on_gpu(tensor) else result, gpu)


@contextlib.contextmanager
def pretending():
    """Inside, the device "auto" is the pretend one."""
    autocast = torch.autocast
    with pytest.MonkeyPatch.context() as patch, Rules():
        patch.setattr("acclimate.engine.runtime._device", lambda name: GPU if name == "auto" else torch.device(name))
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch, "autocast", lambda _, *args, **options: autocast("cpu", *args, **options))
        yield GPU
