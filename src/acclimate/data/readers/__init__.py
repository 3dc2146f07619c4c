"""Decoding: a reader for each format, which gives a `Raw`."""

from pathlib import Path

from acclimate.data.raw import Found, Raw, concatenate
from acclimate.data.readers import arrays, binary, folders, rendered, tables
from acclimate.support.errors import require

HDF5 = (".h5", ".hdf5")
READERS = {".npz": arrays.read_npz, ".npy": arrays.read_npy, ".mat": arrays.read_mat}
ARRAY_SUFFIXES = (*READERS, ".parquet", *HDF5)


def holds_arrays(path: Path) -> bool:
    idx = binary.IDX.search(path.name)
    return idx[1] != "1" if idx else path.suffix.lower() in ARRAY_SUFFIXES


def read(found: Found, usual_split: str) -> Raw:
    """`usual_split` is taken from a file that holds several."""
    if found.rendered is not None:
        return rendered.read_split(found.rendered)
    if found.images:
        return folders.read_images(found.images, found.root, found.class_depth, found.listed)
    parts = {str(path.relative_to(found.root)): _read_table(path, found.group, usual_split) for path in found.tables}
    return concatenate(parts)


def _read_table(path: Path, group: str | None, usual_split: str) -> Raw:
    suffix = path.suffix.lower()
    if suffix in READERS:
        return READERS[suffix](path)
    if suffix in HDF5:
        return binary.read_hdf5(path, group, usual_split)
    if suffix == ".parquet":
        require("pyarrow", "parquet", path)
        from acclimate.data.readers.parquet import read_parquet

        return read_parquet(path)
    return binary.read_idx(path) if binary.IDX.search(path.name) else tables.read_pixels(path)
