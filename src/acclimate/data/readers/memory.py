"""Tensors, arrays, (images, labels) pairs, Datasets and DataLoaders."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from acclimate.data.labels import Label, as_label, numerals, with_names
from acclimate.data.preprocessing import Preprocessing, conform
from acclimate.data.raw import Raw, row_numbers
from acclimate.data.readers.arrays import IMAGE_KEYS, LABEL_KEYS, channels_first, chunks, label_array, pick
from acclimate.data.readers.decode import from_pil
from acclimate.data.store import spool
from acclimate.errors import InputError

WHERE = "The data"
# Standardised images stay far below this, and images from 0 to 255 pass it.
BYTE_RANGE_HINT = 32


def read_object(source: Any, wanted: Preprocessing | None, classes: Sequence[str] | None) -> Raw:
    """Floats are taken as they are. With `wanted` None the inputs are not images and keep their shape."""
    if isinstance(source, Tensor | np.ndarray):
        source = (source, None)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], Tensor | np.ndarray):
        array, values = _numpy(source[0]), source[1]

        def labels() -> list[Label]:
            return [None] * len(array) if values is None else label_array(_numpy(values), len(array), WHERE)

    else:
        array, seen = _drain(source, wanted)

        def labels() -> list[Label]:
            return _named([as_label(value, WHERE) for value in seen], source, classes)

    def read(rows: np.ndarray) -> Iterator[Tensor]:
        return (as_inputs(chunk, wanted) for chunk in chunks(array, rows))

    return Raw(row_numbers(len(array)), labels, read)


def as_inputs(batch: Tensor | np.ndarray, wanted: Preprocessing | None) -> Tensor:
    """A batch in memory as uint8 or float32, conformed if it holds images."""
    array = _numpy(batch)
    if array.dtype.kind not in "buif":
        raise InputError(f"{WHERE} must hold numbers, not {array.dtype}.")
    if array.dtype != np.uint8:
        array = array.astype(np.float32, copy=False)
    if wanted is None:
        return torch.from_numpy(array.copy())
    if array.dtype != np.uint8 and array.size and BYTE_RANGE_HINT < array.max() < np.inf:
        raise InputError(f"{WHERE} has values up to {array.max():.0f}. Give uint8, or floats from 0 to 1.")
    images = torch.from_numpy(channels_first(array, WHERE).copy())
    # A batch of the right size has been cropped already.
    return conform(images, wanted, crop=images.shape[2:] != wanted.size)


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
            x = from_pil(x) if isinstance(x, Image.Image) else x if batched else _numpy(x)[None]
            values = None if y is None else _numpy(y).tolist()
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


def _named(labels: list[Label], source: Any, classes: Sequence[str] | None) -> list[Label]:
    """Use a Dataset's `classes`, so that a missing class folder cannot shift the later labels."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    names = [str(name) for name in getattr(source, "classes", None) or ()]
    nameless_model = classes is not None and tuple(classes) == numerals(len(classes))
    if not names or (nameless_model and not all(name.isdecimal() for name in names)):
        return labels
    return with_names(labels, names, WHERE)


def _numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)
