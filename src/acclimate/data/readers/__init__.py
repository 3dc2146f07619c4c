"""Decoding: a reader for each format, which gives a `Raw`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from acclimate.data.raw import Found, Raw, concatenate, file_version, with_distinct_items
from acclimate.data.readers import arrays, folders, rendered, tables
from acclimate.datasets.downloads import known_set
from acclimate.support.errors import require

HDF5 = (".h5", ".hdf5")
ARRAY_SUFFIXES = (".npz", ".npy", ".mat", ".parquet", *HDF5)


def holds_arrays(path: Path) -> bool:
    idx = arrays.IDX.search(path.name)
    return idx[1] != "1" if idx else path.suffix.lower() in ARRAY_SUFFIXES


def read(found: Found, usual_split: str, every: float | None = None, classes: Sequence[str] | None = None) -> Raw:
    """Open the found files. `usual_split` picks among a file's splits; `classes` helps to find the class folders."""
    if found.rendered is not None:
        return rendered.read_split(found.rendered)
    if found.images:
        return folders.read_images(found, every, classes)
    parts = {str(path.relative_to(found.root)): _read_table(path, found, usual_split) for path in found.tables}
    if any(part.version for part in parts.values()):
        # Arrays are cached along with encoded images, since only the cache can leave out an unreadable one.
        for name, part in parts.items():
            parts[name] = replace(part, version=part.version or (file_version(found.root / name), usual_split))
    return with_distinct_items(concatenate(parts))


def _read_table(path: Path, found: Found, usual_split: str) -> Raw:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return arrays.read_npz(path)
    if suffix == ".npy":
        return arrays.read_npy(path)
    if suffix == ".mat":
        return arrays.read_mat(path, ten_is_zero=known_set(path, found.named) == "svhn")
    if suffix in HDF5:
        return arrays.read_hdf5(path, found.group, usual_split)
    if suffix == ".parquet":
        require("pyarrow", "parquet", path)
        from acclimate.data.readers.parquet import read_parquet

        return read_parquet(path)
    if arrays.IDX.search(path.name):
        return arrays.read_idx(path)
    return tables.read_pixels(path, from_one=known_set(path, found.named) == "usps")
