"""Finding each photo's label files. `coverage` decides which photos count as labelled."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from acclimate.data.raw import Raw
from acclimate.data.walking import JUNK, label_files
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous, settle
from acclimate.tasks.detection.coverage import labelled_photos
from acclimate.tasks.detection.finding import EXPORTS, SPLIT, YAML, PhotoFinder, files_in
from acclimate.tasks.detection.formats import ClassNames, LabelSet, read_export, read_names, read_voc, read_yolo
from acclimate.tasks.detection.writing import holds_predictions

PHOTO_FOLDERS = ("images", "jpegimages")
LABEL_FOLDERS = ("labels", "Labels", "Annotations", "annotations")
NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
LEVELS = 3  # of folders above a label file, in which its classes may be named
KINDS = {".txt": "YOLO", ".xml": "Pascal VOC"}


def find_labels(raw: Raw, root: Path, given: str | None, named: Path | None, empty: str | None) -> list[LabelSet]:
    """Return the label sources. `given` is --labels, `empty` is --empty, `named` is DATA if it is a label file."""
    config = named if named and named.suffix.lower() in YAML else None
    if given is not None and Path(given).suffix.lower() in YAML:
        config = Path(given)
        given = None
    if given is not None:
        sources = _given(given, raw, config)
    elif named and not config:
        sources = _given(str(named), raw, None)
    else:
        sources = [*_exports_near(raw, root), *_beside(raw, config)]
    sources = [source for source in sources if source.photos]
    for number, source in enumerate(sources):
        for other in sources[:number]:
            if shared := source.photos.keys() & other.photos.keys():
                remedy = "Say which with --labels: a file, a folder or a quoted glob."
                raise ambiguous(f"The labels of {raw.items[min(shared)]}", other.where, source.where, remedy)
    if sources:
        basis = "--labels" if given else listing((source.where for source in sources), 3)
        settle("label format", listing({source.kind for source in sources}), "given" if given else "declared", basis)
    return labelled_photos(sources, len(raw.items), empty, declared=config is not None)


def _given(spec: str, raw: Raw, config: Path | None) -> list[LabelSet]:
    path = Path(spec).expanduser()
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(
            f"{path} is a table, and boxes come as COCO, YOLO or Pascal VOC files. Answers about disputed boxes say "
            "only which side is better, so only `compare` reads them."
        )
    if path.suffix.lower() == ".zip":
        raise InputError(f"{path} is an archive. Unpack it, and give its folder.")
    files = label_files(spec, skip=False, wanted=lambda file: not file.name.startswith(JUNK)).files
    if not files:
        raise InputError(f"--labels {spec} does not exist, or holds no files.")
    find_photo = PhotoFinder(raw.items)
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    own: dict[str, dict[int, Path]] = {suffix: {} for suffix in KINDS}
    sources = []
    for file in files:
        suffix = file.suffix.lower()
        name = file.absolute().relative_to(root).with_suffix("").as_posix()
        if suffix in KINDS and (rows := find_photo(name)):
            _claim(own[suffix], rows, file, raw)
        elif suffix in EXPORTS and (export := read_export(file)):
            sources.append(_of_export(export, raw, find_photo))
    sources += [_of_files(paths, config) for paths in own.values() if paths]
    if not any(source.photos for source in sources):
        raise InputError(f"{spec} has no COCO, YOLO or Pascal VOC labels for photos such as {listing(raw.items, 2)}.")
    return sources


def _claim(claimed: dict, rows: list[int], label: object, raw: Raw) -> None:
    if len(rows) > 1:
        raise InputError(f"'{label}' could be of {listing((raw.items[row] for row in rows), 3)}. Rename them.")
    if claimed.setdefault(rows[0], label) != label:
        raise InputError(f"{raw.items[rows[0]]} is labelled twice, by '{claimed[rows[0]]}' and by '{label}'.")


def _of_export(export: LabelSet, raw: Raw, find_photo: PhotoFinder, home: Path | None = None) -> LabelSet:
    """Match an export's entries to the photos. With a `home`, only photos under that folder are matched."""
    path = Path(export.where)
    if export.mark.get("to label") and not any(photo.boxes for photo in export.photos.values()):
        raise InputError(f"{path} is still as `label` wrote it, without a box. Give your labelling tool's export.")
    names: dict[int, str] = {}
    for name in export.photos:
        # A longer path that ends alike is another folder's photo, if this one is listed under its own name too.
        rows = [row for row in find_photo(name) if raw.items[row] == name or raw.items[row] not in export.photos]
        rows = [row for row in rows if home is None or raw.files[row].absolute().is_relative_to(home)]
        rows = [row for row in rows if _is_for(path, {raw.files[row].parent.name})] or rows
        if rows:
            _claim(names, rows, name, raw)
    if names and (absent := [name for name in export.photos.keys() - set(names.values()) if export.photos[name].boxes]):
        progress.note(f"Note: {path.name} also has boxes for {listing(sorted(absent), 2)}, which the data lacks.")
    return export._replace(photos={row: export.photos[name] for row, name in names.items()})


def _exports_near(raw: Raw, root: Path) -> Iterator[LabelSet]:
    """Yield the COCO and CVAT exports that lie near the photos, skipping those that `predict` wrote."""
    find_photo = PhotoFinder(raw.items)
    folders = {file.absolute().parent for file in raw.files}
    homes = {*folders, root.absolute(), *filter(None, map(_home_of, folders))}
    files = {file for home in homes for own in (home, home / "annotations") for file in files_in(own, EXPORTS)}
    splits = {part for folder in folders for part in folder.parts[-2:] if SPLIT.fullmatch(part)}
    files |= {file for file in files_in(root.absolute().parent / "annotations", EXPORTS) if _is_for(file, splits)}
    photos = {file.stem for file in raw.files}
    files = {file for file in files if file.stem not in photos and not file.name.startswith(("captions", "person_key"))}
    for file in sorted({file for file in files if _is_for(file, splits)} or files):
        other_split = splits and not _is_for(file, splits) and any(map(SPLIT.fullmatch, file.stem.split("_")))
        if not other_split and (export := read_export(file)) and "threshold" not in export.mark:
            home = file.parent.parent if file.parent.name == "annotations" else file.parent
            yield _of_export(export, raw, find_photo, home)


def _is_for(file: Path, splits: set[str]) -> bool:
    return not splits.isdisjoint(file.stem.split("_"))


def _home_of(folder: Path) -> Path | None:
    """Return the data set's root: the parent of the `images` folder that is `folder` or its parent, or None."""
    return next((own.parent for own in (folder, *folder.parents[:1]) if own.name.lower() in PHOTO_FOLDERS), None)


def _beside(raw: Raw, config: Path | None) -> Iterator[LabelSet]:
    """Yield the per-photo YOLO and VOC labels: beside each photo, or under `labels` as it is under `images`."""

    @cache
    def files_of(folder: Path) -> dict[tuple[str, str], list[Path]]:
        places = [folder]
        if depths := [depth for depth, part in enumerate(folder.parts) if part.lower() in PHOTO_FOLDERS]:
            above, below = folder.parts[: depths[-1]], folder.parts[depths[-1] + 1 :]
            places += [Path(*above, name, *below) for name in LABEL_FOLDERS]
        files: dict[tuple[str, str], list[Path]] = {}
        for place in {place.stat().st_ino: place for place in places if place.is_dir()}.values():
            for file in files_in(place, list(KINDS)):
                files.setdefault((file.stem, file.suffix.lower()), []).append(file)
        return files

    for suffix in KINDS:
        paths: dict[int, Path] = {}
        for row, photo in enumerate(raw.files):
            is_whole_file = raw.items[row].rpartition("/")[2] == photo.name
            for file in files_of(photo.absolute().parent).get((photo.stem, suffix), ()) if is_whole_file else ():
                _claim(paths, [row], file, raw)
        if twice := [file for file, count in Counter(paths.values()).items() if count > 1]:
            raise InputError(
                f"{twice[0]} could be of several photos, whose names differ only in their ending. Rename them."
            )
        if paths:
            yield _of_files(paths, config)


def _of_files(paths: dict[int, Path], config: Path | None) -> LabelSet:
    first = next(iter(paths.values()))
    where = str(first.parent / f"*{first.suffix}")
    if first.suffix.lower() == ".xml":
        return LabelSet(where, KINDS[".xml"], {row: read_voc(path) for row, path in paths.items()}, (), finished=True)
    names_for: Callable[[Path], ClassNames | None] = cache(lambda folder: _names_near(folder, config))
    photos = {row: read_yolo(path, names_for(path.parent)) for row, path in paths.items()}
    if any(photo.predicted for photo in photos.values()):  # an empty file cannot hold the checksum
        photos = {row: photo if photo.boxes else replace(photo, predicted=True) for row, photo in photos.items()}
    names = names_for(first.parent)
    if names is None:
        return LabelSet(where, KINDS[".txt"], photos, (), finished=True)
    classes = settle("class names", list(names.by_number.values()), "declared", str(names.path))
    from_cvat = names.path.name == "obj.names"
    return LabelSet(where, KINDS[".txt"], photos, tuple(classes), finished=not from_cvat)


def _names_near(folder: Path, config: Path | None) -> ClassNames | None:
    """Find the class names for YOLO labels. A data.yaml wins over a name list, since training read the former."""
    folder = folder.absolute()
    homes = [folder, *folder.parents[:LEVELS]]
    listed = _first([home / name for home in homes for name in NAME_LISTS if (home / name).is_file()])
    declared = _first([config] if config else [file for home in homes for file in files_in(home, YAML)])
    if declared and listed and not config:
        if len(listed.path.parts) > len(declared.path.parts) and holds_predictions(listed.path.parent):
            return listed
        shared = set(declared.by_number.values()) & set(listed.by_number.values())
        if any(name in shared and listed.by_number.get(number) != name for number, name in declared.by_number.items()):
            what = f"The order of the classes in {folder}"
            raise ambiguous(what, str(declared.path), str(listed.path), "Remove one.")
    return declared or listed


def _first(files: Sequence[Path]) -> ClassNames | None:
    return next(filter(None, map(read_names, files)), None)
