"""Finding a data set's mask files, and pairing each with its image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from acclimate.data.masks import FOLDERS, TOKEN, WORDS, masks_among
from acclimate.data.raw import skip_or_raise
from acclimate.data.walking import Files, is_image, label_files
from acclimate.support import progress
from acclimate.support.errors import InputError, listing
from acclimate.support.readings import ambiguous

IMAGES = ("images", "imgs", "jpegimages")
PHOTO_WORDS = {*IMAGES, "image", "img", "photo", "photos", "rgb", "sat", "input", "raw", "leftimg8bit"}


def split_files(found: Files, spec: str | os.PathLike[str] | None, labelled: bool, skip: bool) -> tuple[Files, Files]:
    """Split DATA's files into photos and masks. Masks never count as photos, even when no labels are read."""
    root = next(iter(_children(found.root, IMAGES)), found.root)
    files = [file for file in found.files if file.is_relative_to(root)]
    masks = label_files(spec, skip, is_image) if spec else None
    if masks is not None:
        if not masks.files:
            raise InputError(f"--masks {spec} does not exist, or holds no image files.")
        real = {file.resolve() for file in masks.files}
        if others := [file for file in files if file.resolve() not in real]:
            files = others
        else:
            masks = None  # it names the images' own folder
    among = masks_among(files, root, settled=masks is not None)
    photos = Files(root, [file for file in files if file not in among])
    if not photos.files:
        raise InputError(f"{root} holds masks, such as {min(among, default='')}, and no photos.")
    if masks is None and labelled:
        masks = _folder_beside(root, skip) or Files(root, [file for file, is_label in among.items() if is_label])
    return photos, masks if masks and labelled else Files(root, [])


def _children(folder: Path, names: Sequence[str]) -> list[Path]:
    found = {child.name.lower(): child for child in folder.glob("*") if child.name.lower() in names and child.is_dir()}
    return [found[name] for name in names if name in found]


def _folder_beside(images: Path, skip: bool) -> Files | None:
    if images.absolute().name.lower() not in IMAGES:
        return None
    folders = [label_files(folder, skip, is_image) for folder in _children(images.absolute().parent, FOLDERS)]
    folders = [folder for folder in folders if folder.files]
    if len(folders) > 1:
        first, second = (f"in {folder.root}" for folder in folders[:2])
        raise ambiguous(f"The masks of {images}", first, second, "Say which with --masks.")
    return folders[0] if folders else None


def paired(photos: Files, masks: Files, skip: bool) -> list[Path | None]:
    """Each photo's mask: the file with its stem, or with its stem and the prefix or suffix that all masks share."""
    if not masks.files:
        return [None] * len(photos.files)
    stems = [file.stem.casefold() for file in photos.files]
    by_stem = _by_stem(masks.files, set(stems))
    if not by_stem:
        stems = [_without_photo_word(stem) for stem in stems]
        by_stem = _by_stem(masks.files, set(stems))
    by_place: dict[tuple[object, str], list[Path]] = defaultdict(list)
    for stem, files in by_stem.items():
        for file in files:
            by_place[file.parent.absolute(), stem].append(file)
            by_place[_place(file, masks.root), stem].append(file)
    found: list[Path | None] = []
    owners: dict[Path, Path] = {}
    for photo, stem in zip(photos.files, stems, strict=True):
        place = _place(photo, photos.root)
        elsewhere = by_place.get(((), stem)) if place else by_stem.get(stem)
        matches = by_place.get((photo.parent.absolute(), stem)) or by_place.get((place, stem)) or elsewhere or []
        if len(matches) > 1:
            raise InputError(f"{photo} has several masks: {listing(matches)}. Keep one, or choose with --masks GLOB.")
        if matches and owners.setdefault(matches[0], photo) != photo:
            raise InputError(f"{matches[0]} could be the mask of {owners[matches[0]]} or of {photo}. Rename one.")
        found.append(matches[0] if matches else None)
    bare = [photo.relative_to(photos.root) for photo, mask in zip(photos.files, found, strict=True) if mask is None]
    if bare and (strays := [file for file in masks.files if file not in owners]):
        problem = f"{strays[0]} matches no image, while {listing(bare, 3)} lack a mask"
        skip_or_raise(problem, skip, "Give each mask its image's stem")
    if bare and owners:
        progress.note(f"Note: {len(bare):,} of {len(found):,} images have no mask: {listing(bare, 5)}.")
    return found


def _place(file: Path, root: Path) -> tuple[str, ...]:
    """Return the file's folders below `root`, without generic names such as "images" or "masks"."""
    folders = (folder.casefold() for folder in file.relative_to(root).parts[:-1])
    return tuple(folder for folder in folders if folder not in PHOTO_WORDS and folder not in WORDS)


def _without_photo_word(stem: str) -> str:
    words = "|".join(sorted(PHOTO_WORDS))
    return re.sub(rf"^({words})([\W_]+|(?=\d))|([\W_]+|(?<=\d))({words})$", "", stem)


def _by_stem(masks: list[Path], stems: set[str]) -> dict[str, list[Path]]:
    """Group masks by their photos' stems, after removing the one prefix and suffix that pair the most files."""
    by_affixes: dict[tuple[str, str], list[tuple[str, Path]]] = defaultdict(list)
    if exact := [(file.stem.casefold(), file) for file in masks if file.stem.casefold() in stems]:
        by_affixes["", ""] = exact
    else:
        for file in masks:
            for prefix, stem, suffix in _splits(file.stem.casefold()):
                if stem in stems and re.search(r"[^\W\d_]", prefix + suffix):
                    by_affixes[prefix, suffix].append((stem, file))
    ranked = sorted(by_affixes, key=lambda affixes: (-len(by_affixes[affixes]), len("".join(affixes))))
    by_stem = defaultdict(list)
    for stem, file in by_affixes[ranked[0]] if ranked else ():
        by_stem[stem].append(file)
    taken = {file for files in by_stem.values() for file in files}
    for affixes in ranked[1:]:
        if others := [file for _, file in by_affixes[affixes] if file not in taken]:
            first, second = ("*".join(pair) for pair in (ranked[0], affixes))
            remedy = "Choose with --masks GLOB, or merge them."
            raise ambiguous("The masks", f"the files {first}", f"{second}, such as {others[0]}", remedy)
    return by_stem


def _splits(name: str) -> Iterator[tuple[str, str, str]]:
    """Every way to cut a name into a prefix, a stem and a suffix, without cutting a word or a number."""
    cuts = sorted({0, len(name), *(edge for token in TOKEN.finditer(name) for edge in token.span())})
    for number, start in enumerate(cuts):
        for end in cuts[number + 1 :]:
            yield name[:start], name[start:end], name[end:]
