"""Tensors, arrays, (images, labels) pairs, Datasets and DataLoaders."""

import bisect
import copy
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from acclimate.data.batches import WHERE, as_array, as_inputs
from acclimate.data.labels import Cell, are_numbers, numerals, with_names
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.raw import Raw
from acclimate.data.readers.arrays import IMAGE_KEYS, LABEL_KEYS, chunks, label_array, pick
from acclimate.data.readers.decode import from_pil
from acclimate.data.store import spool
from acclimate.support.errors import InputError


def read_object(source: Any, wanted: Preprocessing | None, classes: Sequence[str] | None) -> Raw:
    """Read in-memory data without rescaling floats. With `wanted` None, inputs are not images and keep their shape."""
    if isinstance(source, Tensor | np.ndarray):
        source = (source, None)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], Tensor | np.ndarray):
        array = as_array(source[0])
        values = source[1]
        items = numerals(len(array))

        def labels() -> list[Cell]:
            if isinstance(values, list) and len(values) == len(array):  # of any lengths, and perhaps with gaps
                return [as_array(value).tolist() for value in values]
            return [None] * len(array) if values is None else label_array(as_array(values), len(array), WHERE)

    else:
        source, own_rows = _in_row_order(source)
        array, seen = _read_all(source, wanted)
        items = _item_names(own_rows, len(array))
        wanted = None  # they are conformed now, and must not be cropped twice

        def labels() -> list[Cell]:
            return _named_labels(seen, source, own_rows, classes)

    def read(rows: np.ndarray) -> Iterator[Tensor]:
        return (as_inputs(as_array(chunk), wanted) for chunk in chunks(array, rows))

    return Raw(items, labels, read)


def _in_row_order(source: Any) -> tuple[Any, list[int] | None]:
    """Return a copy of a DataLoader that yields each row once, in order, and those rows. Other sources pass as is."""
    if not isinstance(source, DataLoader):
        return source, None
    loader = copy.copy(source)  # a subclass may do more than load, so no plain DataLoader can stand in for it
    vars(loader).update(drop_last=False, persistent_workers=False, _iterator=None)
    rows = None if isinstance(source.dataset, IterableDataset) else _sampled_rows(source)
    if rows is not None:
        # A batch sampler of the user's own may keep apart images that cannot be stacked.
        batches = None if source.batch_sampler is None else BatchSampler(rows, source.batch_size or 1, drop_last=False)
        vars(loader).update(sampler=rows, batch_sampler=batches)
    return loader, rows


def _item_names(rows: Sequence[int] | None, count: int) -> tuple[str, ...]:
    """Names for the `count` images that came from these rows."""
    if rows is None:
        return numerals(count)
    if len(rows) != count:  # the loader's own collation drops or adds some, so no image's row is known
        return tuple(f"sample {number}" for number in range(count))
    return tuple(map(str, rows))


def _sampled_rows(loader: DataLoader) -> list[int] | None:
    """Return all indices that the loader's sampler can draw, sorted, or None if its keys are not integers."""
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else batches
    if type(batches) is BatchSampler:
        sampler = batches.sampler
    if isinstance(sampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    keys: Iterable[Any] = (key for batch in sampler for key in batch) if sampler is batches else sampler
    try:
        return sorted(set(map(operator.index, keys)))
    except TypeError:
        return None


def samples_of(source: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each sample's image and label, and whether those are batches. A loader gives them in row order."""
    source, _ = _in_row_order(source)
    batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    if isinstance(source, DataLoader | IterableDataset | Iterator):
        samples = iter(source)
    elif hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, Mapping):
        samples = (source[row] for row in range(len(source)))
    else:
        raise InputError(
            f"Cannot read images from a {type(source).__name__}. Give a path, NAME:SPLIT, a tensor or array, "
            "an (images, labels) pair, a Dataset or a DataLoader."
        )
    return ((*_unpack(sample), batched) for sample in samples)


def _read_all(source: Any, wanted: Preprocessing | None) -> tuple[np.ndarray, list[Any]]:
    """Go through a Dataset or DataLoader once, so a random transform in it is drawn once an image."""
    labels: list[Any] = []

    def batches() -> Iterator[Tensor]:
        for x, y, batched in samples_of(source):
            # An image that was never converted has not been cropped either.
            if isinstance(x, Image.Image):
                x = from_pil(x) if wanted is None else conform(from_pil(x), wanted)
            else:
                x = as_inputs(as_array(x) if batched else as_array(x)[None], wanted)
            values = None if y is None else as_array(y).tolist()
            labels.extend(values if batched and values is not None else [values] * len(x))
            yield x

    return spool(batches()).numpy(), labels


def _unpack(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        image = pick(sample, (*IMAGE_KEYS, "pixel_values"))
        label = pick(sample, (*LABEL_KEYS, "mask", "annotation"))
        if image is None:
            raise InputError(f"{WHERE} needs an 'image' in each sample; it has {', '.join(sample)}.")
        return sample[image], sample.get(label)
    if isinstance(sample, tuple | list):
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def _named_labels(labels: list[Cell], source: Any, rows: list[int] | None, classes: Sequence[str] | None) -> list[Cell]:
    """Convert label indices to names with each Dataset's `classes`, so that a missing class folder shifts no label."""
    tables = {id(part): _class_names(part) for part in _datasets_in(source)}
    if len(set(tables.values())) == 1:
        return _apply_names(labels, next(iter(tables.values())), classes)
    if isinstance(source, DataLoader):
        if rows is None or len(rows) != len(labels):
            raise InputError(f"{WHERE} joins Datasets that number their classes differently. Give it without a loader.")
        source = source.dataset
    by_part: dict[int, list[int]] = {}
    for position, row in enumerate(rows or range(len(labels))):
        by_part.setdefault(id(_dataset_of_row(source, row)), []).append(position)
    named: dict[int, Cell] = {}
    for part, own in by_part.items():
        named.update(zip(own, _apply_names([labels[i] for i in own], tables[part], classes), strict=True))
    return [named[position] for position in range(len(labels))]


def _apply_names(labels: list[Cell], names: tuple[str, ...], classes: Sequence[str] | None) -> list[Cell]:
    """Replace indices by `names`. Vector and float labels stay in output order if the outputs have no names."""
    nameless = classes is not None and tuple(classes) == numerals(len(classes))
    are_values = any(isinstance(label, list | float) for label in labels)
    if not names or (nameless and are_values and not are_numbers(names)):
        return labels
    return with_names(labels, names, WHERE)


def _datasets_in(source: Any) -> list[Any]:
    """The Datasets inside loaders, subsets and concatenations."""
    if hasattr(source, "classes") or not (hasattr(source, "datasets") or hasattr(source, "dataset")):
        return [source]
    return [part for inner in getattr(source, "datasets", None) or [source.dataset] for part in _datasets_in(inner)]


def _dataset_of_row(source: Any, row: int) -> Any:
    if isinstance(source, Subset):
        return _dataset_of_row(source.dataset, int(source.indices[row]))
    if isinstance(source, ConcatDataset):
        number = bisect.bisect_right(source.cumulative_sizes, row)
        return _dataset_of_row(source.datasets[number], row - [0, *source.cumulative_sizes][number])
    if len(parts := _datasets_in(source)) > 1:
        raise InputError(f"{WHERE} wraps Datasets that number their classes differently. Join them with ConcatDataset.")
    return parts[0]


def _class_names(dataset: Any) -> tuple[str, ...]:
    """Return a Dataset's class names in index order. torchvision's digit names, such as "0 - zero", become "0"."""
    names = tuple(map(str, [] if getattr(dataset, "classes", None) is None else dataset.classes))
    numbers = getattr(dataset, "class_to_idx", None) or {}
    if sorted(numbers.values()) == list(range(len(names))) and names:
        names = tuple(map(str, sorted(numbers, key=numbers.__getitem__)))
    if getattr(dataset, "target_transform", None) is not None:
        return ()  # its labels are no longer positions in `classes`
    return numerals(len(names)) if all(name.startswith(f"{n} - ") for n, name in enumerate(names)) else names
