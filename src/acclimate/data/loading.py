"""From a DATA argument to decoded images with a model's size and classes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate import progress
from acclimate.data import readers, store
from acclimate.data.images import Images
from acclimate.data.labels import UNLABELLED, classes_of, encode
from acclimate.data.noise import Noise
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.raw import Raw
from acclimate.data.readers.memory import read_object
from acclimate.errors import InputError


@dataclass(frozen=True)
class Data:
    """Images with options. Wherever data is asked for, a bare `source` will do as well.

    `source` is a file, a folder, a glob, "NAME:SPLIT", a tensor or array, an (images, labels) pair, a Dataset
    or a DataLoader. `noise` is "gaussian:SIGMA" or "salt-pepper:FRACTION". `limit` keeps a random subset,
    chosen by the run's seed, in its original order.
    """

    source: Any
    _: KW_ONLY
    noise: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.noise is not None:
            Noise.parse(self.noise)
        if self.limit is not None and self.limit < 1:
            raise InputError(f"The limit must be at least 1, not {self.limit}.")


def load_images(
    data: Any, wanted: Preprocessing | None, classes: Sequence[str] | None, *, labelled: bool, seed: int = 0
) -> Images:
    """With `labelled`, keep only the images that have a label; without, never read a label.

    `classes` None takes them from the data. `wanted` None means inputs that are not images.
    """
    if isinstance(data, Images):
        images = data if labelled else data.without_labels()
    else:
        images = _load(data if isinstance(data, Data) else Data(data), wanted, classes, labelled, seed)
    return images.labelled() if labelled else images


def _load(data: Data, wanted: Preprocessing | None, classes: Sequence[str] | None, labelled: bool, seed: int) -> Images:
    if isinstance(data.source, str | os.PathLike):
        name = os.fspath(data.source)
        if wanted is None:
            raise InputError(f"Cannot feed {name} to a model that does not take images; pass tensors.")
        raw = readers.read(name)
    else:
        name, raw = "The data", read_object(data.source, wanted, classes)
    rows = np.arange(len(raw.items))
    if not len(rows):
        raise InputError(f"{name} holds no images.")

    labels = torch.full((len(rows),), UNLABELLED)
    if labelled:
        found = raw.labels()
        classes = classes_of(found) if classes is None else classes
        labels = encode(found, classes, name)
        rows = rows[labels.numpy() != UNLABELLED]
        if not len(rows):
            raise InputError(
                f"{name} has no labels. Put the images in a folder for each class, or add a label array or "
                "column. Adapting without labels takes --unlabelled."
            )
    if data.limit is not None and data.limit < len(rows):
        rows = np.sort(np.random.default_rng(seed).choice(rows, data.limit, replace=False))

    names = [raw.items[row] for row in rows.tolist()]
    pixels = _decode(raw, rows, wanted, name, names)
    images = Images(name, pixels, torch.arange(len(rows)), names, labels[rows], tuple(classes or ()))
    return replace(images, noise=Noise.parse(data.noise)) if data.noise else images


def _decode(raw: Raw, rows: np.ndarray, wanted: Preprocessing | None, name: str, items: list[str]) -> Tensor:
    def batches() -> Iterator[Tensor]:
        done = 0
        with progress.bar(f"Reading {name}", len(rows)) as advance:
            for batch in raw.read(rows):
                check_finite(batch, name, items[done : done + len(batch)])
                yield batch if wanted is None else conform(batch, wanted)
                done += len(batch)
                advance(len(batch))

    if raw.version is None or wanted is None:
        return store.spool(batches())
    return store.cached((raw.version, rows.tobytes()), (len(rows), wanted.channels, *wanted.size), batches)


def check_finite(batch: Tensor, name: str, items: Sequence[object]) -> None:
    if batch.is_floating_point() and not batch.isfinite().all():
        item = items[int((~batch.isfinite()).reshape(len(batch), -1).any(1).nonzero()[0])]
        raise InputError(f"{name}: image {item} has NaN or infinite pixels. Repair or remove it.")
