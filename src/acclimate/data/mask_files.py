"""Predicted masks as PNG files: the values are class indices, and a palette makes them visible."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from acclimate.data.readers.decode import open_image
from acclimate.data.scenes import VOID
from acclimate.data.walking import find_images
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike, atomic

MARK = ("Software", "acclimate")
# Hues a golden angle apart, so that any first few are far from each other. Void is black.
SHADES = ((0.85, 1.0), (0.5, 0.95), (1.0, 0.6))  # saturation and value
COLOURS = [colorsys.hsv_to_rgb((0.56 + 0.382 * k) % 1, *SHADES[k % 3]) for k in range(VOID)]
PALETTE = (255 * np.array([*COLOURS, (0, 0, 0)])).round().astype(np.uint8)


def as_png(classes: np.ndarray) -> bytes:
    picture, about = Image.fromarray(classes), PngInfo()
    picture.putpalette(PALETTE.tobytes())
    about.add_text(*MARK)
    picture.save(buffer := io.BytesIO(), "png", pnginfo=about)
    return buffer.getvalue()


def check_folder(folder: PathLike) -> None:
    """A mask has its image's stem, so in the wrong folder it would replace an image or somebody's own mask."""
    folder = Path(folder)
    if folder.suffix.lower() in (".csv", ".png") or (folder.exists() and not folder.is_dir()):
        raise InputError(f"A segmenter writes a PNG for each image, so {folder} must be a folder.")
    for file in find_images([folder], skip_unreadable=True) if folder.is_dir() else ():
        if not _is_predicted(file):
            raise InputError(f"{folder} holds {file.name}, which is not a predicted mask. Write to another folder.")


def write_masks(folder: PathLike, items: Sequence[str], masks: Sequence[bytes]) -> None:
    check_folder(folder)
    owners: dict[str, str] = {}
    for item in items:
        if (other := owners.setdefault(str(PurePosixPath(item).with_suffix(".png")), item)) != item:
            raise InputError(f"{other} and {item} have one stem, so their masks would share a file. Rename one.")
    for name, mask in zip(owners, masks, strict=True):
        with atomic(Path(folder, name)) as partial:
            partial.write_bytes(mask)


def _is_predicted(file: Path) -> bool:
    try:
        with open_image(file) as image:
            return image.info.get(MARK[0]) == MARK[1]
    except (OSError, ValueError):
        return False
