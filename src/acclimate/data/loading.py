"""From a DATA argument to decoded images with a model's size and classes: find, decode, label."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate.data import readers, store
from acclimate.data.batches import check_finite
from acclimate.data.finding import find
from acclimate.data.images import Images
from acclimate.data.labels import UNLABELLED, Coding, OneClass
from acclimate.data.lists import labels_from
from acclimate.data.noise import Noise
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.raw import Raw, Unreadable, pass_over
from acclimate.data.readers.memory import read_object
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike


@dataclass(frozen=True)
class Data:
    """Images with options. Wherever data is asked for, a bare `source` will do as well.

    `source` is a file, a folder, a glob, "NAME:SPLIT", a tensor or array, an (images, labels) pair, a Dataset
    or a DataLoader. `noise` is "gaussian:SIGMA" or "salt-pepper:FRACTION". `limit` keeps a random subset,
    chosen by the run's seed, in its original order. `labels` is a label list's file. For segmentation, it is a table of
    classes or their colours, and `masks` is the masks' folder. `skip_unreadable` goes on without images that
    cannot be read, and names them on standard error.
    """

    source: Any
    _: KW_ONLY
    noise: str | None = None
    limit: int | None = None
    labels: PathLike | None = None
    skip_unreadable: bool = False
    masks: PathLike | None = None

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
    coding: Coding | None = None,
) -> Images:
    """With `labelled`, keep only the images that have a label; with False, never read one; with None, keep all.

    `classes` None takes them from the data. `wanted` None means inputs that are not images. `coding` is the
    task's, and by default reads one class an image.
    """
    if isinstance(data, Images):
        images = data.without_labels() if labelled is False else data
    else:
        data = data if isinstance(data, Data) else Data(data)
        if data.masks:
            raise InputError("Masks go with the task 'segmentation', and the model has another.")
        images = _load(data, wanted, classes, coding or OneClass(), labelled, seed, usual_split)
    return images.labelled() if labelled else images


def first_shape(data: Data) -> tuple[int, int]:
    """The height and width of the first readable image in files."""
    raw = readers.read(find(os.fspath(data.source), data.skip_unreadable), "train")
    for batch in raw.read(np.arange(len(raw.items))):
        if isinstance(batch, Tensor):
            return batch.shape[2], batch.shape[3]
    raise InputError(f"{data.source} holds no readable images.")


def _load(
    data: Data,
    wanted: Preprocessing | None,
    classes: Sequence[str] | None,
    coding: Coding,
    labelled: bool | None,
    seed: int,
    split: str,
) -> Images:
    from_files = isinstance(data.source, str | os.PathLike)
    name = os.fspath(data.source) if from_files else "The data"
    if from_files and wanted is None:
        raise InputError(f"Cannot feed {name} to a model that does not take images; pass tensors.")
    found = find(name, data.skip_unreadable) if from_files else None
    raw = readers.read(found, split) if found else read_object(data.source, wanted, classes)
    count = len(raw.items)
    if not count:
        raise InputError(f"{name} holds no images.")

    # Labels come before pixels, so that only the images that are wanted get decoded.
    images = Images(name, torch.empty(0), torch.arange(count), raw.items, torch.full((count,), UNLABELLED), ())
    if labelled is not False:
        label_list = Path(data.labels) if data.labels else found.label_list if found else None
        unread = label_list if data.labels or not (found and found.listed is not None) else None
        cells = labels_from(unread, raw.items, data.skip_unreadable) if unread else raw.labels()
        where = str(data.labels or name)
        classes = coding.classes_in(cells, where) if classes is None else classes
        images = replace(images, labels=coding.encode(cells, classes, where), blank=coding.blank, label_file=label_list)
    if labelled and not len(images := images.labelled()):
        remedy = "Put the images in a folder for each class, or give --labels FILE."
        raise InputError(f"{name} has no labels. {f'Those in {data.labels} are empty.' if data.labels else remedy}")
    if data.limit is not None and data.limit < len(images):
        chosen = np.random.default_rng(seed).choice(len(images), data.limit, replace=False)
        images = images[torch.from_numpy(np.sort(chosen))]

    names, skip = images.items, data.skip_unreadable
    pixels, unreadable = _decode(raw, images.rows.numpy(), wanted if from_files else None, name, names, skip)
    noise = Noise.parse(data.noise) if data.noise else None
    rows = torch.arange(len(images))
    images = replace(images, pixels=pixels, rows=rows, names=names, classes=tuple(classes or ()), noise=noise)
    for problem in unreadable.values():
        pass_over(problem, skip)
    if len(unreadable) == len(images):
        raise InputError(f"{name} holds no readable images.")
    return images[~torch.isin(images.rows, torch.tensor(list(unreadable)))] if unreadable else images


def _decode(
    raw: Raw, rows: np.ndarray, wanted: Preprocessing | None, name: str, items: list[str], skip: bool
) -> tuple[Tensor, dict[int, str]]:
    def batches(skip: bool = skip) -> Iterator[Any]:
        done = 0
        with progress.bar("Reading images", len(rows)) as advance:
            for batch in raw.read(rows):
                count = 1 if isinstance(batch, Unreadable) else len(batch)
                if isinstance(batch, Unreadable):
                    if not skip:
                        pass_over(batch, skip)
                    yield batch
                else:
                    check_finite(batch, name, items[done : done + count])
                    yield batch if wanted is None else conform(batch, wanted)
                done += count
                advance(count)

    if raw.version is None or wanted is None:
        return store.spool(batches(skip=False)), {}
    key = (raw.version, rows.tobytes(), wanted.crop, wanted.order, wanted.interpolation)
    return store.cached(key, (len(rows), wanted.channels, *wanted.size), batches)
