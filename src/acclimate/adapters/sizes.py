"""Budgets for the size of an adapter's file."""

from collections.abc import Mapping

HEADER = 3200  # more than the metadata takes, with its settings and signature
ENTRY = 80  # more than a tensor's line in the safetensors index takes, without its name
STAGES = 10


def file_bytes(counts: Mapping[str, int]) -> int:
    """An upper bound for a file of float32 tensors with these names and numbers of values."""
    return HEADER + sum(ENTRY + len(name) + 4 * count for name, count in counts.items())


def scheduled(step: int, steps: int) -> float | None:
    """The share of its excess that an adapter may keep after this step, or None between stages.

    The excess goes early in the first half of the run, so that what is left has time to make up for it.
    """
    before, now = (min(STAGES, 2 * STAGES * done // steps) for done in (step, step + 1))
    return (1 - now / STAGES) ** 2 if now > before else None
