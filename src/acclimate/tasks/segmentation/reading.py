"""Decoding a mask without changing a value."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from acclimate.data.masks import LOSSY
from acclimate.data.originals import Header, Size
from acclimate.data.readers import tiff
from acclimate.data.readers.decode import open_image, part_numbers, turn_of, turned
from acclimate.support.errors import InputError, brief
from acclimate.tasks.drawing import PALETTE
from acclimate.tasks.segmentation.values import RawMask, packed
from acclimate.tasks.segmentation.windows import VOID
from acclimate.tasks.segmentation.writing import is_predicted

OWN_COLOURS: list[int] = packed(PALETTE[:VOID]).tolist()  # by class
OWN_OR_BLACK = frozenset([*OWN_COLOURS, 0])


def pages_of(files: Sequence[Path]) -> dict[Path, tuple[Path, int | None]]:
    """Return each mask's file and TIFF page by its name. A page is named FILE/NUMBER, as in an image stack."""
    pages = {}
    for file in files:
        for page in part_numbers(file, None) if file.suffix.lower() in tiff.SUFFIXES else [None]:
            pages[file if page is None else file / f"{page:06}"] = file, page
    return pages


def read_mask(path: Path, page: int | None, image: Header, size: Size) -> RawMask:
    """Read a mask, turned upright by its EXIF tag, or else by its image's tag if their stored sizes match."""
    try:
        with open_image(path) as file:
            if page:
                file.seek(page)
            turn = turn_of(file)
            if turn is None and image.stored_size == file.size[::-1]:
                turn = image.turn
            lossy = file.format in LOSSY
            predicted = is_predicted(file)
            mask = turned(file, turn)
            alpha = np.array(mask.getchannel("A")) if mask.mode in ("LA", "RGBA") else None
            pixels = np.array(_without_alpha(mask))
            palette = mask.getpalette()
    except InputError:
        raise
    except Exception as error:  # as in `decode`
        raise InputError(f"Cannot read the mask {path}: {brief(error)}. Repair or remove it.") from error
    values = _as_values(pixels, size, str(path))
    if not palette:
        return RawMask(str(path), values, alpha=alpha, lossy=lossy, predicted=predicted)
    shows = np.zeros(256, np.int32)
    shows[: len(palette) // 3] = packed(np.array(palette, np.uint8).reshape(-1, 3))
    own = bool(shows.any()) and OWN_OR_BLACK.issuperset(shows.tolist())
    if own:
        shows[shows == 0] = -1  # black is void there
    return RawMask(str(path), values, shows, own_palette=own, predicted=predicted)


def _without_alpha(mask: Image.Image) -> Image.Image:
    if mask.mode in ("RGBA", "CMYK"):
        return mask.convert("RGB")
    return mask.getchannel(0) if mask.mode in ("LA", "PA") else mask


def from_array(values: np.ndarray, size: Size, name: str) -> RawMask:
    if values.shape in ((1, *size), (*size, 1)):
        values = values.reshape(size)
    return RawMask(name, _as_values(values, size, name))


def _as_values(values: np.ndarray, size: Size, name: str) -> np.ndarray:
    """Return H×W mask values, or refuse pixels that are no whole numbers or lack the image's `size`."""
    if values.dtype.kind == "f" and not (values % 1 == 0).all():
        raise InputError(f"The mask {name} has fractions in place of class indices. Was it divided by 255?")
    fits_a_byte = values.dtype.kind == "b" or (values.min() >= 0 and values.max() <= VOID)
    values = values.astype(np.uint8 if fits_a_byte else np.int32, copy=False)
    if values.ndim == 3 and values.shape[2] == 3:
        values = packed(values)
    if values.shape != size:
        found = f"{values.shape[1]}×{values.shape[0]}" if values.ndim == 2 else f"of shape {values.shape}"
        raise InputError(f"The mask {name} is {found}, and its image {size[1]}×{size[0]}. Masks are never resized.")
    return values
