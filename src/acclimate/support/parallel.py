"""Several processes in one run, as started by `torchrun` or `--devices`. With one, everything here does nothing."""

import atexit
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

STORE = "ACCLIMATE_STORE"  # names the file through which the processes of `--devices` find each other
TIMEOUT = timedelta(days=7)  # a study's process may wait for a long job

T = TypeVar("T")
_alone = ContextVar("alone", default=False)


def size() -> int:
    return 1 if _alone.get() else int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this process trains by itself, whatever the others do."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def join() -> None:
    if size() > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        store = dist.FileStore(os.environ[STORE], size()) if STORE in os.environ else None
        with _without_stdout():  # torch 2.9's gloo prints to stdout, which would spoil --json
            dist.init_process_group(backend, store=store, rank=rank(), world_size=size(), timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)


def group_for(device: torch.device) -> dist.ProcessGroup | None:
    """Return a process group for `device`, or None for the default. The user's may be NCCL, which lacks the CPU."""
    join()
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return None if device.type in devices else _gloo_group(dist.group.WORLD)


@cache
def _gloo_group(world: dist.ProcessGroup | None) -> Any:
    with _without_stdout():
        return dist.new_group(backend="gloo", timeout=TIMEOUT)


@contextmanager
def _without_stdout() -> Iterator[None]:
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def mean(tensor: Tensor) -> Tensor:
    """Return the tensor's mean over all processes. Each blocks here until the others arrive."""
    if size() == 1:
        return tensor
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group_for(total.device))
    return total / size()


def wait() -> None:
    mean(torch.zeros(1))


def share(items: Sequence[T]) -> Iterator[T]:
    """Yield this process's items from a shared work queue. All processes must pass the same items, and end together."""
    if size() == 1:
        yield from items
        return
    join()
    assert dist.group.WORLD is not None
    store, key = dist.group.WORLD.get_group_store(), "acclimate/queue"
    if rank() == 0:
        store.set(key, "0")
    wait()
    while (taken := store.add(key, 1)) <= len(items):
        yield items[taken - 1]
    wait()


def follow_leader(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with those of process 0, so that rounding cannot set the processes apart."""
    for tensor in tensors if size() > 1 else ():
        shared = tensor.detach().contiguous()
        dist.broadcast(shared, 0, group=group_for(shared.device))
        tensor.detach().copy_(shared)
