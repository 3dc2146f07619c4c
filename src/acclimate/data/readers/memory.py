"""Tensors, arrays, (images, labels) pairs, Datasets and DataLoaders."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from acclimate.data.batches import WHERE, as_array, as_inputs
from acclimate.data.labels import Cell, numerals, with_names
from acclimate.data.preprocessing import Preprocessing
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

        def labels() -> list[Cell]:
            return _named(seen, source, classes)

    def read(rows: np.ndarray) -> Iterator[Tensor]:
        return (as_inputs(chunk, wanted) for chunk in chunks(array, rows))

    return Raw(row_numbers(len(array)), labels, read)


def _drain(source: Any, wanted: Preprocessing | None) -> tuple[np.ndarray, list[Any]]:
    """Go through a Dataset or DataLoader once, so a random transform in it is drawn once an image."""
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
    labels: list[Any] = []

    def batches() -> Iterator[Tensor]:
        for sample in samples:
            x, y = _unpack(sample)
            x = from_pil(x) if isinstance(x, Image.Image) else x if batched else as_array(x)[None]
            values = None if y is None else as_array(y).tolist()
            labels.extend(values if batched and values is not None else [values] * len(x))
            yield as_inputs(x, wanted)

    return spool(batches()).numpy(), labels


def _unpack(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        image, label = pick(sample, (*IMAGE_KEYS, "pixel_values")), pick(sample, LABEL_KEYS)
        if image is None:
            raise InputError(f"{WHERE} needs an 'image' in each sample; it has {', '.join(sample)}.")
        return sample[image], sample.get(label)
    if isinstance(sample, tuple | list):
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None


def _named(labels: list[Cell], source: Any, classes: Sequence[str] | None) -> list[Cell]:
    """Use a Dataset's `classes`, so that a missing class folder cannot shift the later labels."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    names = [str(name) for name in getattr(source, "classes", None) or ()]
    nameless_model = classes is not None and tuple(classes) == numerals(len(classes))
    if not names or (nameless_model and not all(name.isdecimal() for name in names)):
        return labels
    return with_names(labels, names, WHERE)
