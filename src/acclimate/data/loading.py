"""From a DATA argument to decoded images with a model's size and classes: find, decode, label."""

import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from acclimate.data import readers, store
from acclimate.data.batches import WHERE, as_array, check_finite
from acclimate.data.finding import find
from acclimate.data.images import Images
from acclimate.data.labels import UNLABELLED, Codec, UnknownClassError
from acclimate.data.lists import labels_from
from acclimate.data.masks import without_masks
from acclimate.data.noise import Noise
from acclimate.data.one_class import OneClass
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.ranges import scaled
from acclimate.data.raw import Deep, Found, Raw, Unreadable, skip_or_raise
from acclimate.data.readers.arrays import from_array
from acclimate.data.readers.memory import read_object
from acclimate.data.sheets import apply_sheet, read_sheet
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.support.readings import Reading, recording

ONE_CLASS = OneClass()
COUNTED_FROM_ONE = (
    "SVHN writes the digit 0 as 10, and USPS writes each digit + 1. That is corrected only in files with the official "
    "names, such as test_32x32.mat or usps.t. Restore that name, or give --labels FILE."
)


@dataclass(frozen=True)
class Data:
    """Images with options. Wherever data is asked for, a bare `source` will do as well.

    `source` is a file, a folder, a glob, "NAME:SPLIT", a tensor or array, an (images, labels) pair, a Dataset
    or a DataLoader. `noise` is "gaussian:SIGMA" or "salt-pepper:FRACTION". `limit` keeps a random subset,
    chosen by the run's seed, in its original order. `labels` is a label list's file. For segmentation, it is a table of
    classes or their colours, and `masks` is the masks' folder. `skip_unreadable` goes on without images that
    cannot be read, and names them on standard error. `range` is the two stored values that stand for 0 and 1,
    `mask_values` what each value of a mask means, and `every` the seconds between the frames of a video. Without
    `check`, a run goes on although the data looks misread. For detection, `labels` is an export's file, folder or glob,
    and `boxes` says whether they were drawn on the "upright" or the "stored" photo, where an EXIF tag turns it.
    `empty` says what a photo without boxes or a blank cell among flags means: "none", or "unlabelled".
    """

    source: Any
    _: KW_ONLY
    noise: str | None = None
    limit: int | None = None
    labels: PathLike | None = None
    skip_unreadable: bool = False
    masks: PathLike | None = None
    range: tuple[float, float] | None = None
    mask_values: str | Mapping[Any, str | None] | None = None
    every: float | None = None
    check: bool = True
    boxes: str | None = None
    empty: str | None = None

    def __post_init__(self) -> None:
        if self.noise is not None:
            Noise.parse(self.noise)
        if self.limit is not None and self.limit < 1:
            raise InputError(f"The limit must be at least 1, not {self.limit}.")
        if self.range is not None and not (len(self.range) == 2 and 0 < self.range[1] - self.range[0] < math.inf):
            raise InputError(f"The range must be two numbers, the lower first, not {self.range}.")
        if self.boxes not in (None, "upright", "stored"):
            raise InputError(f"Boxes are drawn on the photo as it is upright or stored, not '{self.boxes}'.")
        if self.empty not in (None, "none", "unlabelled"):
            raise InputError(f"An empty label means none or unlabelled, not '{self.empty}'.")
        if self.every is not None and not 0 < self.every < math.inf:
            raise InputError(f"The seconds between frames must be above 0, not {self.every}.")

    @property
    def in_files(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    @property
    def name(self) -> str:
        return os.fspath(self.source) if self.in_files else WHERE


class Request(NamedTuple):
    """What a run needs from its data: the preprocessing, classes, labels and split."""

    wanted: Preprocessing | None  # None for inputs that are not images
    classes: Sequence[str] | None  # None takes them from the data
    reads_labels: bool
    split: str  # to take from a file that holds several
    remembered: Mapping[str, Reading]  # the readings saved with the model, so that the user is not asked again


class Listing(NamedTuple):
    """Data whose names and labels are known. Its pixels come later, so that only those that are wanted get decoded."""

    known: Tensor  # whether each image has a label
    decode: Callable[[Tensor], Images]  # ascending rows
    no_labels: str  # the error message if a run needs labels and there are none


def read_files(found: Found, data: Data, request: Request) -> Raw:
    """The images in files, at their own sizes: uint8, or float32 from 0 to 1 under the data set's range."""
    return scaled(readers.read(found, request.split, data.every, request.classes), data.range, request.remembered)


def scaled_array(data: Data, request: Request) -> Raw | None:
    """Scale an in-memory array as files are, if it is uint16 or has a given range. Return None for all other data."""
    array = data.source[0] if isinstance(data.source, tuple) else data.source
    is_image_array = isinstance(array, Tensor | np.ndarray) and request.wanted is not None
    if is_image_array and (data.range or array.dtype in (np.uint16, torch.uint16)):
        return scaled(from_array(as_array(array), WHERE), data.range, request.remembered)
    if data.range:
        raise InputError("A range goes with images in files or in one array. Scale others from 0 to 1 yourself.")
    return None


def _read_memory(data: Data, request: Request) -> Raw:
    """Read in-memory data, at the model's input size."""
    wanted = request.wanted
    raw = read_object(data.source, wanted, request.classes)
    if (array := scaled_array(data, request)) is None or wanted is None:
        return raw
    return replace(raw, read=lambda rows: (conform(cast(Tensor, batch), wanted) for batch in array.read(rows)))


def list_images(data: Data, request: Request, codec: Codec = ONE_CLASS) -> Listing:
    """List a data set whose images are all resized to one size, with one label for each image."""
    if data.masks or data.mask_values:
        raise InputError("Masks need the task 'segmentation', and the model has another task.")
    found = without_masks(find(data.name, data.skip_unreadable)) if data.in_files else None
    raw = read_files(found, data, request) if found else _read_memory(data, request)
    count = len(raw.items)
    if not count:
        raise InputError(f"{data.name} holds no images.")
    classes = tuple(request.classes or ())
    listed = Images(
        data.name, torch.empty(0), torch.arange(count), raw.items, torch.full((count,), UNLABELLED), classes
    )
    sheet = None
    if request.reads_labels:
        label_file = Path(data.labels) if data.labels else found.label_list if found else None
        sheet = read_sheet(label_file)
        if label_file is None or (found and found.listed is not None and not data.labels):
            cells = raw.labels()  # a list that named the images has been read
        else:
            # A sheet keeps the answers for photos that have left the folder.
            drawn = any(row.sample for row in sheet or ())
            cells = labels_from(label_file, raw, data.skip_unreadable or drawn)
        where = str(data.labels or data.name)
        cells = list(codec.with_blanks(cells, data.empty, where))
        if request.classes is None:
            classes = codec.classes_in(cells, where)
        try:
            labels = codec.encode(cells, classes, where, None if request.classes is None else request.remembered)
        except UnknownClassError as error:
            if found and found.tables and error.names == ("10",):
                error.args = (f"{error} {COUNTED_FROM_ONE}",)
            raise
        listed = replace(listed, labels=labels, classes=classes, blank=codec.blank, label_file=label_file)

    def decode(rows: Tensor) -> Images:
        images = listed[rows]
        wanted = request.wanted if found else None  # a reader of memory conforms its images itself
        pixels, unreadable = _decode(raw, rows.numpy(), wanted, data.name, images.items, data.skip_unreadable)
        images = replace(images, pixels=pixels, rows=torch.arange(len(images)), names=images.items)
        if raw.version is not None:
            images = replace(images, reread=partial(_reread, raw, rows))
        for problem in unreadable.values():
            skip_or_raise(problem, data.skip_unreadable)
        if unreadable:
            images = images[~torch.isin(images.rows, torch.tensor(list(unreadable)))]
        return apply_sheet(images, sheet) if sheet else images

    remedy = "Put the images in a folder for each class, or give --labels FILE."
    if data.labels:
        remedy = f"Those in {data.labels} are empty."
    return Listing(listed.known, decode, f"{data.name} has no labels. {remedy}")


def _reread(raw: Raw, chosen: Tensor, rows: Sequence[int]) -> Iterator[Tensor | None]:
    done = 0
    with suppress(InputError):
        for batch in raw.read(chosen[list(rows)].numpy()):
            for image in batch if isinstance(batch, Tensor) else [None]:
                yield image
                done += 1
    yield from [None] * (len(rows) - done)


def load_images(
    data: Any,
    wanted: Preprocessing | None,
    classes: Sequence[str] | None,
    *,
    labelled: bool | None,
    seed: int = 0,
    usual_split: str = "train",
    lister: Callable[[Data, Request], Listing] = list_images,
    remembered: Mapping[str, Reading] | None = None,
) -> Images:
    """Load a data set. `labelled` True keeps only labelled images, False reads no labels, and None keeps all.

    `lister` comes from the task. The default reads one class for each image.
    """
    if isinstance(data, Images):
        if labelled is None:
            return data
        return data.labelled() if labelled else data.without_labels()
    data = data if isinstance(data, Data) else Data(data)
    if data.in_files and wanted is None:
        raise InputError(f"Cannot feed {data.name} to a model that does not take images; pass tensors.")
    request = Request(wanted, classes, labelled is not False, usual_split, remembered or {})
    with recording() as readings:
        listed = lister(data, request)
        images = listed.decode(_chosen(listed, bool(labelled), data.limit, seed))
    if labelled and (left := int((~listed.known).sum())):
        progress.note(f"Note: {left:,} of {len(listed.known):,} images have no label, and are left out.")
    images = images.labelled() if labelled else images  # a photo may have changed since it was labelled
    if not len(images):
        raise InputError(f"{data.name} holds no readable images.")
    if data.range and "range" not in readings:
        progress.note(f"Note: {data.name} has 8 bits, so its range stays 0 to 255.")
    return replace(images, noise=Noise.parse(data.noise) if data.noise else None, readings=readings, checked=data.check)


def _chosen(listed: Listing, labelled: bool, limit: int | None, seed: int) -> Tensor:
    rows = torch.arange(len(listed.known))
    if labelled:
        rows = rows[listed.known]
        if not len(rows):
            raise InputError(listed.no_labels)
    if limit is not None and limit < len(rows):
        rows = rows[np.sort(np.random.default_rng(seed).choice(len(rows), limit, replace=False))]
    return rows


def first_shape(data: Data) -> tuple[int, int]:
    """The height and width of the first readable image in files."""
    raw = readers.read(find(data.name, data.skip_unreadable), "train", data.every)
    for batch in raw.read(np.arange(len(raw.items))):
        if not isinstance(batch, Unreadable):
            shape = batch.values.shape if isinstance(batch, Deep) else batch.shape
            return shape[2], shape[3]
    raise InputError(f"{data.source} holds no readable images.")


def _decode(
    raw: Raw, rows: np.ndarray, wanted: Preprocessing | None, name: str, items: list[str], skip: bool
) -> tuple[Tensor, dict[int, str]]:
    def batches(skip: bool = skip) -> Generator[Any, None, None]:
        done = 0
        with progress.bar("Reading images", len(rows)) as advance:
            for batch in raw.read(rows):
                assert not isinstance(batch, Deep)
                count = 1 if isinstance(batch, Unreadable) else len(batch)
                if isinstance(batch, Unreadable):
                    if not skip:
                        skip_or_raise(batch, skip)
                    yield batch
                else:
                    check_finite(batch, name, items[done : done + count])
                    yield batch if wanted is None else conform(batch, wanted)
                done += count
                advance(count)

    def still_unreadable(positions: list[int]) -> bool:
        return all(isinstance(batch, Unreadable) for batch in raw.read(rows[positions]))

    if raw.version is None or wanted is None:
        return store.spool(batches(skip=False)), {}
    key = (raw.version, rows.tobytes(), wanted.crop, wanted.order, wanted.interpolation)
    return store.cached(key, (len(rows), wanted.channels, *wanted.size), batches, still_unreadable)
