"""Finding the files that a DATA argument means, and the reader for them."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from acclimate.data import downloads, rendered
from acclimate.data.labels import Label
from acclimate.data.raw import Raw, concatenate
from acclimate.data.readers import arrays, binary, folders, lists, parquet, tables
from acclimate.errors import InputError, listing

READERS: dict[str, Callable[[Path], Raw]] = {
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".mat": arrays.read_mat,
    ".parquet": parquet.read_parquet,
}
HDF5 = (".h5", ".hdf5")
TEXT = (".csv", ".tsv", ".txt", ".gz", ".bz2")
NAMED = re.compile(r"([\w.-]{2,}):([\w.-]+)")
WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Reader:
    usual_split: str = "train"  # of a file that holds several
    skip_missing: bool = False  # pass over listed images that do not exist

    def read(self, text: str) -> Raw:
        """A file, a folder, a glob, FILE.h5:GROUP or NAME:SPLIT."""
        path = Path(text).expanduser()
        if text and os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it never raises)
            return self._folder(path) if path.is_dir() else self._paths([path], path.parent)
        file, _, group = str(path).rpartition(":")
        if file.lower().endswith(HDF5):
            return binary.read_hdf5(Path(file), group, self.usual_split)
        if named := NAMED.fullmatch(text):
            return self._named(*named.groups())
        if not WILDCARD.search(text):
            raise InputError(f"'{text}' does not exist. Give a file, a folder, a quoted glob or NAME:SPLIT.")
        matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"No file matches '{text}'.")
        return self._paths(matches, next(p for p in path.parents if not WILDCARD.search(str(p))))

    def with_list(self, raw: Raw, path: Path) -> Raw:
        """`raw` with the labels of a list in place of its own."""
        count = len(raw.items)

        def labels() -> list[Label]:
            if path.suffix.lower() == ".npy":
                with arrays.reading(path):
                    return arrays.label_array(np.load(path, allow_pickle=False), count, str(path))
            if binary.IDX.search(path.name):
                return arrays.label_array(binary.idx_array(path), count, str(path))
            if raw.items[0].rpartition(":")[2] == "0":
                return lists.read_column(path, count)
            listed = lists.read_list(path, raw.items, self.skip_missing)
            return [listed.get(row) for row in range(count)]

        return replace(raw, labels=labels)

    def _named(self, name: str, split: str) -> Raw:
        if name == "rendered":
            return rendered.read_split(split)
        root = os.environ.get("ACCLIMATE_DATA")
        folder = Path(root or "$ACCLIMATE_DATA").expanduser() / name
        if (folder / split).is_dir():
            return self._folder(folder / split)
        matches = sorted(folder.glob(f"{split}*"))
        if name == "synth":
            # The official archive prefixes its files, and holds "_small" subsets that would repeat images.
            matches += folder.glob(f"synth_{split}_32x32.mat")
        if len(matches) == 1:
            return self.read(str(matches[0]))
        if matches:
            return self._paths(matches, folder)
        if name in downloads.SETS:
            return self.read(str(downloads.fetch(name, split)))
        remedy = "" if root else " Set ACCLIMATE_DATA."
        raise InputError(f"{name}:{split} not found: nothing matches {folder / split}*.{remedy}")

    def _folder(self, folder: Path) -> Raw:
        """A flat folder X takes its labels from X_labels.txt beside it, as in MNIST-M."""
        raw = self._paths([folder], folder)
        inner = {item.partition("/")[0] for item in raw.items}
        for images in [folder.resolve(), *(folder / name for name in inner if len(inner) == 1)]:
            if (beside := images.parent / f"{images.name}_labels.txt").is_file():
                return self.with_list(raw, beside)
        return raw

    def _paths(self, paths: list[Path], root: Path) -> Raw:
        files = [path for path in paths if path.is_file()]
        found = [path for path in files if _holds_arrays(path)]
        images = [] if found else folders.find_images(paths)
        if images:
            return folders.read_images(images, root)
        if chosen := found or files:
            return concatenate({str(path.relative_to(root)): self._file(path) for path in chosen})
        inside = sorted(p.name for p in paths[0].glob("*") if _holds_arrays(p) or p.suffix.lower() in TEXT)
        hint = f" It holds {listing(inside, most=4)}: name one of them, or several with a glob." if inside else ""
        raise InputError(f"{paths[0]} holds no image files.{hint}")

    def _file(self, path: Path) -> Raw:
        suffix = path.suffix.lower()
        if suffix in READERS:
            return READERS[suffix](path)
        if suffix in HDF5:
            return binary.read_hdf5(path, None, self.usual_split)
        if binary.IDX.search(path.name):
            return binary.read_idx(path)
        if raw := tables.read_text(path):
            return raw
        near = folders.find_images([path.parent]) if suffix in TEXT else []
        if not near:
            kinds = listing([*READERS, *HDF5, "IDX", "rows of pixels", "a list of images that lie beside it"])
            raise InputError(f"{path} is not an image or one of these: {kinds}.")
        listed = lists.read_list(path, [file.relative_to(path.parent).as_posix() for file in near], self.skip_missing)
        return replace(
            folders.read_images([near[row] for row in listed], path.parent), labels=lambda: [*listed.values()]
        )


def _holds_arrays(path: Path) -> bool:
    idx = binary.IDX.search(path.name)
    return idx[1] != "1" if idx else path.suffix.lower() in (*READERS, *HDF5)
