"""Tensors, arrays, (images, labels) pairs, Datasets and DataLoaders."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from acclimate.data.batches import WHERE, as_array, as_inputs
from acclimate.data.labels import Cell, numerals, with_names
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.raw import Raw, row_numbers
from acclimate.data.readers.arrays import IMAGE_KEYS, LABEL_KEYS, chunks, label_array, pick
from acclimate.data.readers.decode import from_pil
from acclimate.data.store import spool
from acclimate.support.errors import InputError


def read_object(source: Any, wanted: Preprocessing | None, classes: Sequence[str] | None) -> Raw:
    """Floats are taken as they are. With `wanted` None the inputs are not images and keep their shape."""
    if isinstance(source, Tensor | np.ndarray):
        source = (source, None)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], Tensor | np.ndarray):
        array, values = as_array(source[0]), source[1]

        def labels() -> list[Cell]:
            if isinstance(values, list) and len(values) == len(array):  # of any lengths, and perhaps with gaps
                return [as_array(value).tolist() for value in values]
            return [None] * len(array) if values is None else label_array(as_array(values), len(array), WHERE)

    else:
        array, seen = _drain(source, wanted)
        wanted = None  # they are conformed now, and must not be cropped twice

        def labels() -> list[Cell]:
            return _named(seen, source, classes)

    def read(rows: np.ndarray) -> Iterator[Tensor]:
        return (as_inputs(chunk, wanted) for chunk in chunks(array, rows))

    return Raw(row_numbers(len(array)), labels, read)


def samples_of(source: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each sample's image and label, and whether those are batches."""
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


def _drain(source: Any, wanted: Preprocessing | None) -> tuple[np.ndarray, list[Any]]:
    """Go through a Dataset or DataLoader once, so a random transform in it is drawn once an image."""
    labels: list[Any] = []

    def batches() -> Iterator[Tensor]:
        for x, y, batched in samples_of(source):
            # An image that was never converted has not been cropped either.
            if isinstance(x, Image.Image):
                x = from_pil(x) if wanted is None else conform(from_pil(x), wanted)
            else:
                x = as_inputs(x if batched else as_array(x)[None], wanted)
            values = None if y is None else as_array(y).tolist()
            labels.extend(values if batched and values is not None else [values] * len(x))
            yield x

    return spool(batches()).numpy(), labels


def _unpack(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        image, label = pick(sample, (*IMAGE_KEYS, "pixel_values")), pick(sample, (*LABEL_KEYS, "mask", "annotation"))
        if image is None:
            raise InputError(f"{WHERE} needs an 'image' in each sample; it has {', '.join(sample)}.")
        return sample[image], sample.get(label)
    if isinstance(sample, tuple | list):
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def _named(labels: list[Cell], source: Any, classes: Sequence[str] | None) -> list[Cell]:
    """Use each Dataset's `classes`, so that a missing class folder cannot shift the later labels."""
    nameless_model = classes is not None and tuple(classes) == numerals(len(classes))
    tables = [_class_names(part) for part in _parts(source)]
    if len(set(tables)) > 1:
        if isinstance(source, DataLoader):
            raise InputError(f"{WHERE} joins Datasets that number their classes differently. Give it without a loader.")
        if nameless_model and not all(name.isdecimal() for names in tables for name in names):
            raise InputError(f"{WHERE} joins Datasets that number their classes differently. Name the model's classes.")
        return [_with(label, _class_names(_part_of(source, row))) for row, label in enumerate(labels)]
    if nameless_model and not all(name.isdecimal() for name in tables[0]):
        return labels
    return [_with(label, tables[0]) for label in labels]


def _with(label: Cell, names: tuple[str, ...]) -> Cell:
    return with_names([label], names, WHERE)[0] if names else label


def _parts(source: Any) -> list[Any]:
    """The Datasets inside loaders, subsets and concatenations."""
    if hasattr(source, "classes") or not (hasattr(source, "datasets") or hasattr(source, "dataset")):
        return [source]
    return [part for inner in getattr(source, "datasets", None) or [source.dataset] for part in _parts(inner)]


def _part_of(source: Any, row: int) -> Any:
    if isinstance(source, Subset):
        return _part_of(source.dataset, int(source.indices[row]))
    if isinstance(source, ConcatDataset):
        number = bisect.bisect_right(source.cumulative_sizes, row)
        return _part_of(source.datasets[number], row - [0, *source.cumulative_sizes][number])
    if len(parts := _parts(source)) > 1:
        raise InputError(f"{WHERE} wraps Datasets that number their classes differently. Join them with ConcatDataset.")
    return parts[0]


def _class_names(dataset: Any) -> tuple[str, ...]:
    """By number. torchvision's digit sets call theirs such as "0 - zero"."""
    names = tuple(map(str, [] if getattr(dataset, "classes", None) is None else dataset.classes))
    numbers = getattr(dataset, "class_to_idx", None) or {}
    if sorted(numbers.values()) == list(range(len(names))) and names:
        names = tuple(map(str, sorted(numbers, key=numbers.__getitem__)))
    if getattr(dataset, "target_transform", None) is not None:
        return ()  # its labels are no longer positions in `classes`
    return numerals(len(names)) if all(name.startswith(f"{n} - ") for n, name in enumerate(names)) else names
