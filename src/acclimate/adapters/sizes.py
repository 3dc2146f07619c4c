"""Budgets for the size of an adapter's file."""

import re
from collections.abc import Mapping

from acclimate.support.errors import InputError

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
HEADER = 3200  # more than the metadata takes, with its settings and signature
ENTRY = 80  # more than a tensor's line in the safetensors index takes, without its name
STAGES = 10


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kmg]i?)?)b?", text.strip().lower())
    if not match:
        raise InputError(f"Cannot read '{text}' as a size. Write bytes, or such as 200KB, 64KiB or 1.5MB.")
    return int(float(match[1]) * UNITS[match[2]])


def file_bytes(counts: Mapping[str, int]) -> int:
    """An upper bound for a file of float32 tensors with these names and numbers of values."""
    return HEADER + sum(ENTRY + len(name) + 4 * count for name, count in counts.items())


def scheduled(step: int, steps: int) -> float | None:
    """The share of its excess that an adapter may keep after this step, or None between stages.

    The excess goes early in the first half of the run, so that what is left has time to make up for it.
    """
    before, now = (min(STAGES, 2 * STAGES * done // steps) for done in (step, step + 1))
    return (1 - now / STAGES) ** 2 if now > before else None
