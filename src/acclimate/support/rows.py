"""Per-image values: a tensor with a row for each image, or a list where the entries are ragged."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

Rows = Tensor | list[Any]
Stats = dict[str, Any]  # `Rows` by name, all of one length


def take(rows: Rows, which: Tensor) -> Any:
    """The entries at the positions `which`."""
    if isinstance(rows, Tensor):
        return rows[which]
    return [rows[position] for position in which.tolist()]


def select(stats: Stats, which: Tensor) -> Stats:
    return {name: take(rows, which) for name, rows in stats.items()}


def count_of(stats: Stats) -> int:
    return len(next(iter(stats.values()), ()))


class Joined:
    """Gathers batches of named `Rows` into `count` entries each, on the CPU.

    Nothing of a batch is kept. A small result may be a slice of a large tensor, as a ViT's features are, and small
    tensors left between large temporaries fragment the heap. Either costs gigabytes over a long data set.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._done = 0
        self._wholes: Stats = {}

    def add(self, batch: Stats) -> None:
        for name, part in batch.items():
            if name not in self._wholes:
                self._wholes[name] = self._room_for(part)
            self._wholes[name][self._done : self._done + len(part)] = part
        self._done += count_of(batch)

    def result(self) -> Stats:
        return {name: whole.cpu() if isinstance(whole, Tensor) else whole for name, whole in self._wholes.items()}

    def _room_for(self, part: Rows) -> Rows:
        if isinstance(part, Tensor):
            return part.new_empty(self._count, *part.shape[1:])
        return [None] * self._count


def join(batches: Iterable[Stats], count: int) -> Stats:
    joined = Joined(count)
    for batch in batches:
        joined.add(batch)
    return joined.result()


def collect(batches: Iterable[Sequence[Tensor]], count: int) -> list[Tensor]:
    """`join` for parts without names."""
    named = ({str(number): part for number, part in enumerate(parts)} for parts in batches)
    return list(join(named, count).values())
