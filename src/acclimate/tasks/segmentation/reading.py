"""Mask files: finding each image's, and decoding it without changing a value."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from acclimate.data.raw import pass_over
from acclimate.data.readers.decode import open_image, turn_of, turned
from acclimate.data.walking import find_images
from acclimate.support import progress
from acclimate.support.errors import InputError, brief, listing
from acclimate.tasks.segmentation.legend import Table, packed

IMAGES, MASKS = ("images", "imgs", "jpegimages"), ("masks", "labels", "annotations", "segmentationclass")


def folders_of(path: Path) -> tuple[Path, Path | None]:
    """The folder of the images, and that of the masks beside it. `path` is the first, or holds both."""
    images = _child(path, IMAGES) or path
    if images == path and (masks := _child(path, MASKS[:1])):
        raise InputError(
            f"{path} holds {masks.name}, but no folder called images. Name the images' folder, and --masks."
        )
    return images, _child(images.absolute().parent, MASKS) if images.absolute().name.lower() in IMAGES else None


def _child(folder: Path, names: Sequence[str]) -> Path | None:
    found = {child.name.lower(): child for child in folder.glob("*") if child.is_dir()}
    return next((found[name] for name in names if name in found), None)


def paired(items: Sequence[str], folder: Path, skip: bool) -> list[Path | None]:
    """Each image's mask: the file at the same place below `folder`, or else the only one with its stem."""
    if not folder.is_dir():
        raise InputError(f"The masks' folder {folder} does not exist.")
    files, by_path, by_stem = find_images([folder], skip), defaultdict(list), defaultdict(list)
    for file in files:
        by_path[file.relative_to(folder).with_suffix("").as_posix().casefold()].append(file)
        by_stem[file.stem.casefold()].append(file)
    masks: list[Path | None] = []
    owners: dict[Path, str] = {}
    for item in items:
        name = PurePosixPath(item.casefold())
        matches = by_path.get(str(name.with_suffix(""))) or [
            file for file in by_stem.get(name.stem, []) if folder == file.parent or "/" not in item
        ]
        if len(matches) > 1:
            raise InputError(f"{item} has several masks: {listing(matches)}. Keep one.")
        if matches and owners.setdefault(matches[0], item) != item:
            raise InputError(f"{matches[0]} could be the mask of {owners[matches[0]]} or of {item}. Rename one.")
        masks.append(matches[0] if matches else None)
    bare = [item for item, mask in zip(items, masks, strict=True) if mask is None]
    if bare and (strays := [file for file in files if file not in owners]):
        problem = f"{strays[0]} matches no image, while {listing(bare, 3)} lack a mask"
        pass_over(problem, skip, "Give each mask its image's stem")
    if bare and owners:
        progress.note(f"Note: {len(bare):,} of {len(items):,} images have no mask: {listing(bare, 5)}.")
    return masks


def read_mask(path: Path, image: Path | None, size: tuple[int, int], table: Table | None) -> np.ndarray:
    """H×W indices or packed colours, upright. A mask that is stored as its image is turns with it."""
    try:
        with open_image(path) as file:
            turn = turn_of(file)
            if turn is None and image is not None:
                with open_image(image) as other:
                    turn = turn_of(other) if other.size == file.size else None
            mask = turned(file, turn)
            values = np.array(_without_alpha(mask))
            palette = np.array(mask.getpalette() or [], dtype=np.uint8).reshape(-1, 3)
    except Exception as error:  # as in `decode`
        raise InputError(f"Cannot read the mask {path}: {brief(error)}. Repair or remove it.") from error
    colours = set(table.colours if table else ())
    if len(palette) > values.max() and colours >= set(packed(palette[np.unique(values)]).tolist()):
        values = packed(palette)[values]  # a program that shrinks PNGs numbers their colours anew
    return as_values(values, size, f"The mask {path}", colours)


def _without_alpha(mask: Image.Image) -> Image.Image:
    if mask.mode in ("RGBA", "CMYK"):
        return mask.convert("RGB")
    return mask.getchannel(0) if mask.mode == "LA" else mask


def as_values(values: np.ndarray, size: tuple[int, int], where: str, colours: set[int]) -> np.ndarray:
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]) and values.shape[:2] != (1, 1):
        values = values[0] if values.shape[1:] == size else values[..., 0]
    if values.ndim == 3 and values.shape[2] == 3:
        grey = (values == values[..., :1]).all() and not colours >= set(np.unique(packed(values)).tolist())
        values = values[..., 0] if grey else packed(values)
    if values.shape != size:
        found = f"{values.shape[1]}×{values.shape[0]}" if values.ndim == 2 else f"of shape {values.shape}"
        raise InputError(f"{where} is {found}, and its image {size[1]}×{size[0]}. Masks are never resized.")
    if values.dtype.kind == "f" and not (values % 1 == 0).all():
        raise InputError(f"{where} has fractions in place of class indices. Was it divided by 255?")
    return values.astype(np.uint8 if values.dtype.kind == "b" or values.dtype == np.uint8 else np.int32, copy=False)
