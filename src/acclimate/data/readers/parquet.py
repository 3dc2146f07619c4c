"""Parquet as Hugging Face writes it: a column of encoded images and a column of labels."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from acclimate.data.labels import Cell, with_names
from acclimate.data.raw import Raw, Unreadable, file_version, row_numbers
from acclimate.data.readers.arrays import LABEL_KEYS, check_size, pick
from acclimate.data.readers.decode import decode
from acclimate.data.readers.tables import MIN_PIXELS, from_columns
from acclimate.support.errors import InputError, brief, listing


def read_parquet(path: Path) -> Raw:
    with _opened(path) as file:
        schema = file.schema_arrow
        encoded = [field.name for field in schema if _holds_images(field.type)]
        column = encoded[0] if len(encoded) == 1 else pick(encoded, ("image", "img"))
        numeric = [
            field.name for field in schema if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        ]
        if column is None and len(numeric) >= MIN_PIXELS:
            check_size(path, 4 * len(numeric) * file.metadata.num_rows)
            values = np.stack([np.asarray(values, np.float32) for values in file.read(numeric).columns], axis=1)
            return from_columns(values, numeric, path)
        if column is None:
            raise InputError(
                f"{path} needs one column of encoded images, or a column a pixel. It has {listing(schema.names)}."
            )
        items = row_numbers(file.metadata.num_rows)
        kind = schema.field(column).type
        if pa.types.is_struct(kind) and kind.get_field_index("path") >= 0:
            names = file.read([f"{column}.path"]).flatten().column(0).to_pylist()
            items = [name or row for name, row in zip(names, items, strict=True)]

    def labels() -> list[Cell]:
        name = pick(schema.names, LABEL_KEYS)
        if name is None:
            return [None] * len(items)
        with _opened(path) as file:
            values = file.read([name]).column(0).to_pylist()
            about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        feature = about.get("info", {}).get("features", {}).get(name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # of a list of classes
        declared = feature.get("names")
        return with_names(values, declared, str(path)) if declared else values

    def read(rows: np.ndarray) -> Iterator[Tensor | Unreadable]:
        start = 0
        with _opened(path) as file:
            for batch in file.iter_batches(256, columns=[column]):
                first, last = np.searchsorted(rows, [start, start + len(batch)])
                for row in rows[first:last]:
                    cell = batch.column(0)[int(row - start)].as_py()
                    blob = cell["bytes"] if isinstance(cell, dict) else cell
                    yield decode(io.BytesIO(blob or b""), f"{path}, row {row}")
                start += len(batch)

    return Raw(items, labels, read, file_version(path))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read {path} as parquet: {brief(error)}") from error


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
