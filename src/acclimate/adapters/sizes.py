"""The size of an adapter's file, and when in a run it falls."""

from collections.abc import Mapping

HEADER = 3200  # more than the metadata takes, with its settings and signature
ENTRY = 80  # more than a tensor's line in the safetensors index takes, without its name
STAGES = 10
ROUNDS = 20
# The shares of a run between which the penalty acts. Before, nothing has been learnt; after, the rest recovers.
FIRST, LAST = 0.1, 0.8


def file_bytes(counts: Mapping[str, int]) -> int:
    """An upper bound for a file of float32 tensors with these names and numbers of values."""
    return HEADER + sum(ENTRY + len(name) + 4 * count for name, count in counts.items())


def proximal_steps(steps: int, every: int | None) -> range:
    """The steps after which the penalty acts."""
    first, last = int(FIRST * steps), int(LAST * steps)
    every = every or max(1, (last - first) // ROUNDS)
    return range(first + every - 1, last, every)


def scheduled(step: int, steps: int) -> float | None:
    """The share of its excess that an adapter may keep after this step, or None between stages.

    The excess goes early in the first half of the run, so that what is left has time to make up for it.
    """
    before, now = (min(STAGES, 2 * STAGES * done // steps) for done in (step, step + 1))
    return (1 - now / STAGES) ** 2 if now > before else None
