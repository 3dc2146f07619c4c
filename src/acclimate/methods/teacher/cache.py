"""A disk cache of a teacher's outputs, keyed by image digest, so that later runs do not compute them again."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress

import safetensors.torch
from torch import Tensor

from acclimate.backbones.layers import digest
from acclimate.support.cache import make_room
from acclimate.support.errors import InputError
from acclimate.support.files import cache_folder

Answer = dict[str, Tensor]
Compute = Callable[[Tensor], Iterable[Answer]]  # from a batch, an answer for each image
WAIT_SECONDS = 600  # for another process that is writing


def cached(key: str, batches: Iterable[Tensor], compute: Compute) -> Iterator[Answer]:
    """An answer for each image. `compute` gets only the images that are new under this `key`."""
    path = cache_folder() / "teachers" / f"{key}.sqlite"
    make_room(0)
    with suppress(OSError):  # sqlite then reports the file
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=WAIT_SECONDS)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (image TEXT PRIMARY KEY, answer BLOB)")
            for batch in batches:
                yield from _answers(database, batch, compute)
    except sqlite3.Error as error:
        remedy = "Delete that file, or set ACCLIMATE_CACHE to another folder."
        raise InputError(f"Cannot keep the teacher's answers in {path}: {error}. {remedy}") from error


def _answers(database: sqlite3.Connection, batch: Tensor, compute: Compute) -> list[Answer]:
    names = [digest({"image": image}) for image in batch]
    query = f"SELECT image, answer FROM answers WHERE image IN ({', '.join('?' * len(names))})"
    stored = dict(database.execute(query, names))
    new = {name: row for row, name in enumerate(names) if name not in stored}
    if new:
        answers = dict(zip(new, map(_serialised, compute(batch[list(new.values())])), strict=True))
        with database:
            database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", answers.items())
        stored |= answers
    return [safetensors.torch.load(stored[name]) for name in names]


def _serialised(answer: Answer) -> bytes:
    return safetensors.torch.save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in answer.items()})
