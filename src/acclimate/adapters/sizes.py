"""The size of an adapter's file, and the schedule on which training prunes it."""

from collections.abc import Mapping

HEADER = 3200  # more than the metadata takes, with its settings and signature
ENTRY = 80  # more than a tensor's line in the safetensors index takes, without its name
STAGES = 10
ROUNDS = 20
# The part of a run in which the sparsity penalty acts. Before it nothing is learnt yet; after it the adapter recovers.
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
    """Return the share of its bytes over budget that an adapter may keep after this step, or None between stages.

    The share reaches zero half-way through the run, so that the remaining factors have time to recover.
    """
    before, now = (min(STAGES, 2 * STAGES * done // steps) for done in (step, step + 1))
    return (1 - now / STAGES) ** 2 if now > before else None
