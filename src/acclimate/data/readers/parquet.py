"""Parquet as Hugging Face writes it: a column of encoded images and a column of labels."""

import io
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from acclimate.data.labels import Cell, distinct, numerals, with_names
from acclimate.data.raw import Deep, Raw, Unreadable, file_version
from acclimate.data.readers.arrays import CHUNK_VALUES, LABEL_KEYS, from_array, label_array, pick, reading, unique_key
from acclimate.data.readers.decode import stored
from acclimate.data.readers.tables import MIN_PIXELS, split_columns
from acclimate.data.store import spool
from acclimate.support.errors import InputError, listing

PATH_KEYS = ("image", "img", "image_path", "path", "file", "file_name", "filename", "filepath")


def read_parquet(path: Path) -> Raw:
    with reading(path, pa.ArrowException), pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        encoded = [field.name for field in schema if _holds_images(field.type)]
        column = encoded[0] if len(encoded) == 1 else unique_key(encoded, ("image", "img"), "image", path)
        numeric = [
            field.name for field in schema if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        ]
        if column is None and len(numeric) >= MIN_PIXELS:
            return _read_pixels(file, numeric, path)
        column = column or unique_key([f.name for f in schema if _is_text(f.type)], PATH_KEYS, "image", path)
        if column is None:
            raise InputError(
                f"{path} needs a column of images or paths, or one column per pixel. It has {listing(schema.names)}."
            )
        items = list(numerals(file.metadata.num_rows))
        kind = schema.field(column).type
        if _is_text(kind) or (pa.types.is_struct(kind) and kind.get_field_index("path") >= 0):
            names = file.read([column if _is_text(kind) else f"{column}.path"]).flatten().column(0).to_pylist()
            items = [name or row for name, row in zip(names, items, strict=True)]

    def labels() -> list[Cell]:
        with reading(path, pa.ArrowException), pq.ParquetFile(path) as file:
            features = (
                json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
            )
            name = unique_key(schema.names, (*LABEL_KEYS, "fine_label"), "label", path)
            if name is None:
                others = [key for key in schema.names if "label" in key.casefold() or "names" in features.get(key, {})]
                if len(others) > 1:
                    raise InputError(f"{path} has labels in {listing(others)}. Name the right one 'label'.")
                if not others:
                    return [None] * len(items)
                name = others[0]
            values = file.read([name]).column(0).to_pylist()
        feature = features.get(name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # of a list of classes
        declared = feature.get("names")
        return with_names(values, distinct(declared), str(path)) if declared else values

    def read(rows: np.ndarray) -> Iterator[Tensor | Deep | Unreadable]:
        start = 0
        with reading(path, pa.ArrowException), pq.ParquetFile(path) as file:
            for batch in file.iter_batches(256, columns=[column]):
                first, last = np.searchsorted(rows, [start, start + len(batch)])
                for row in rows[first:last]:
                    cell = batch.column(0)[int(row - start)].as_py()
                    blob = cell.get("bytes") if isinstance(cell, dict) else cell
                    if isinstance(blob, bytes):
                        yield from stored(io.BytesIO(blob), f"{path}, row {row}")
                    else:
                        yield from stored(path.parent / items[row], f"{path}, row {row} ({items[row]})")
                start += len(batch)

    outside = items and os.path.isfile(path.parent / items[0])  # noqa: PTH113 (it never raises)
    beside = [file_version(path.parent / item) for item in items if outside]
    return Raw(items, labels, read, [file_version(path), *beside])


def _read_pixels(file: pq.ParquetFile, names: list[str], path: Path) -> Raw:
    """Read a table with one column for each pixel. Rows go through a temporary file, so it may exceed memory."""

    def rows() -> Iterator[np.ndarray]:
        for batch in file.iter_batches(max(1, CHUNK_VALUES // len(names)), columns=names):
            yield np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], axis=1, dtype="f4")

    pixels, label = split_columns(next(rows(), np.zeros((1, len(names)))), names, path)
    in_text = label is None and pick(file.schema_arrow.names, LABEL_KEYS)
    texts = file.read([in_text]).column(0).to_pylist() if in_text else None
    labels: list[np.ndarray] = []

    def images() -> Iterator[Tensor]:
        for values in rows():
            labels.append(np.full(len(values), -1) if label is None else values[:, label].copy())
            yield torch.from_numpy(values[:, pixels])

    array = spool(images()).numpy()
    return from_array(array, path, lambda: texts or label_array(np.concatenate(labels), len(array), path))


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
