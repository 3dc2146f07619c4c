"""One encoded image to pixels."""

import functools
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from acclimate.data.raw import Unreadable
from acclimate.support.errors import brief

MAX_PIXELS = 80_000_000
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")


@functools.cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def decode(file: Path | BinaryIO, where: str) -> Tensor | Unreadable:
    """The upright first frame as 1×3×H×W uint8."""
    _register_heif()
    try:
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            return from_pil(image)
    except UnidentifiedImageError:
        return Unreadable(f"{where} is not a readable image")
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        return Unreadable(f"Cannot read {where}: {brief(error)}")


def from_pil(image: Image.Image) -> Tensor:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips deep images at 255 in place of scaling them.
        values = np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535)
        if not ((values >= 0) & (values <= 1)).all():
            raise ValueError("it has NaN or out-of-range pixels (floats run 0 to 1, integers 0 to 65535)")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[None]
