"""Random streams that are pure functions of their names, so that no domain can disturb another's."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from acclimate.support import parallel


def derive(*names: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=7).digest(), "big")


@contextmanager
def seeded(device: torch.device, *names: object, own: bool = False) -> Iterator[None]:
    """Seed the global generators, which dropout and initialisers draw from, and restore them afterwards.

    With `own`, each process gets another stream.
    """
    names += (parallel.rank(),) if own and parallel.rank() else ()
    cuda = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=cuda):
        torch.default_generator.manual_seed(derive(*names))
        if cuda:
            torch.cuda.default_generators[device.index or 0].manual_seed(derive(*names))
        if device.type != "mps":
            yield
            return
        with torch.random.fork_rng(devices=[0], device_type="mps"):
            torch.mps.manual_seed(derive(*names))
            yield
