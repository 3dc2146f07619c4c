"""From a DATA argument to decoded images with a model's size and classes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate import progress
from acclimate.data import store
from acclimate.data.images import Images
from acclimate.data.labels import UNLABELLED, classes_of, encode
from acclimate.data.noise import Noise
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.raw import Raw, Unreadable
from acclimate.data.readers import Reader
from acclimate.data.readers.memory import read_object
from acclimate.errors import InputError
from acclimate.files import PathLike


@dataclass(frozen=True)
class Data:
    """Images with options. Wherever data is asked for, a bare `source` will do as well.

    `source` is a file, a folder, a glob, "NAME:SPLIT", a tensor or array, an (images, labels) pair, a Dataset
    or a DataLoader. `noise` is "gaussian:SIGMA" or "salt-pepper:FRACTION". `limit` keeps a random subset,
    chosen by the run's seed, in its original order. `labels` is a label list's file. `skip_unreadable` goes on
    without images that cannot be read, and names them on standard error.
    """

    source: Any
    _: KW_ONLY
    noise: str | None = None
    limit: int | None = None
    labels: PathLike | None = None
    skip_unreadable: bool = False

    def __post_init__(self) -> None:
        if self.noise is not None:
            Noise.parse(self.noise)
        if self.limit is not None and self.limit < 1:
            raise InputError(f"The limit must be at least 1, not {self.limit}.")


def load_images(
    data: Any,
    wanted: Preprocessing | None,
    classes: Sequence[str] | None,
    *,
    labelled: bool | None,
    seed: int = 0,
    usual_split: str = "train",
) -> Images:
    """With `labelled`, keep only the images that have a label; with False, never read one; with None, keep all.

    `classes` None takes them from the data. `wanted` None means inputs that are not images.
    """
    if isinstance(data, Images):
        images = data.without_labels() if labelled is False else data
    else:
        images = _load(data if isinstance(data, Data) else Data(data), wanted, classes, labelled, seed, usual_split)
    return images.labelled() if labelled else images


def first_shape(data: Data) -> tuple[int, int]:
    """The height and width of the first readable image in files."""
    raw = Reader(skip_missing=data.skip_unreadable).read(os.fspath(data.source))
    for batch in raw.read(np.arange(len(raw.items))):
        if isinstance(batch, Tensor):
            return batch.shape[2], batch.shape[3]
    raise InputError(f"{data.source} holds no readable images.")


def _load(
    data: Data,
    wanted: Preprocessing | None,
    classes: Sequence[str] | None,
    labelled: bool | None,
    seed: int,
    split: str,
) -> Images:
    reader, from_files = Reader(split, data.skip_unreadable), isinstance(data.source, str | os.PathLike)
    name = os.fspath(data.source) if from_files else "The data"
    if from_files and wanted is None:
        raise InputError(f"Cannot feed {name} to a model that does not take images; pass tensors.")
    raw = reader.read(name) if from_files else read_object(data.source, wanted, classes)
    rows = np.arange(len(raw.items))
    if not len(rows):
        raise InputError(f"{name} holds no images.")

    labels = torch.full((len(rows),), UNLABELLED)
    if labelled is not False:
        found = (raw if data.labels is None else reader.with_list(raw, Path(data.labels))).labels()
        classes = classes_of(found) if classes is None else classes
        labels = encode(found, classes, str(data.labels or name))
    if labelled:
        rows = rows[labels.numpy() != UNLABELLED]
        if not len(rows):
            remedy = "Put the images in a folder for each class, or give --labels FILE."
            raise InputError(f"{name} has no labels. {f'Those in {data.labels} are empty.' if data.labels else remedy}")
    if data.limit is not None and data.limit < len(rows):
        rows = np.sort(np.random.default_rng(seed).choice(rows, data.limit, replace=False))

    names = [raw.items[row] for row in rows.tolist()]
    pixels, unreadable = _decode(raw, rows, wanted if from_files else None, name, names, data.skip_unreadable)
    noise = Noise.parse(data.noise) if data.noise else None
    images = Images(name, pixels, torch.arange(len(rows)), names, labels[rows], tuple(classes or ()), noise)
    for problem in unreadable.values():
        _pass_over(problem, data.skip_unreadable)
        progress.console.print(f"Skipped: {problem}.")
    if len(unreadable) == len(images):
        raise InputError(f"{name} holds no readable images.")
    return images[~torch.isin(images.rows, torch.tensor(list(unreadable)))] if unreadable else images


def _pass_over(problem: str, skip: bool) -> None:
    if not skip:
        raise InputError(f"{problem}. Repair or remove it, or add --skip-unreadable.")


def _decode(
    raw: Raw, rows: np.ndarray, wanted: Preprocessing | None, name: str, items: list[str], skip: bool
) -> tuple[Tensor, dict[int, str]]:
    def batches(skip: bool = skip) -> Iterator[Any]:
        done = 0
        with progress.bar("Reading images", len(rows)) as advance:
            for batch in raw.read(rows):
                count = 1 if isinstance(batch, Unreadable) else len(batch)
                if isinstance(batch, Unreadable):
                    _pass_over(batch, skip)
                    yield batch
                else:
                    check_finite(batch, name, items[done : done + count])
                    yield batch if wanted is None else conform(batch, wanted)
                done += count
                advance(count)

    if raw.version is None or wanted is None:
        return store.spool(batches(skip=False)), {}
    key = (raw.version, rows.tobytes(), wanted.crop, wanted.interpolation)
    return store.cached(key, (len(rows), wanted.channels, *wanted.size), batches)


def check_finite(batch: Tensor, name: str, items: Sequence[object]) -> None:
    if batch.is_floating_point() and not batch.isfinite().all():
        item = items[int((~batch.isfinite()).reshape(len(batch), -1).any(1).nonzero()[0])]
        raise InputError(f"{name}: image {item} has NaN or infinite pixels. Repair or remove it.")
