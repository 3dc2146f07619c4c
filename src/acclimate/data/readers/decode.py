"""One encoded image to pixels."""

import functools
import math
import struct
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from acclimate.data.raw import Unreadable
from acclimate.support import progress
from acclimate.support.errors import InputError, brief, require

MAX_PIXELS = 250_000_000  # phones take 200 million
REDUCED_PIXELS = 80_000_000  # a larger image is first shrunk by a whole factor
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
WHITE_IS_ZERO = 0
# By EXIF's number for an orientation.
TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_limits: list[int | None] = []
_limit_lock = threading.Lock()


class TooLargeError(ValueError):
    pass


def decode(file: Path | BinaryIO, where: str) -> Tensor | Unreadable:
    """The upright first frame as 1×3×H×W uint8."""
    try:
        with open_image(file) as image:
            turn = turn_of(image)
            factor = _reduction(image)
            if factor > 1:
                image.draft(None, (image.width // factor, image.height // factor))
            return from_pil(turned(_as_bytes(image), turn))
    except InputError:
        raise  # a missing decoder is no fault of the file, which must be neither skipped nor cached as unreadable
    except UnidentifiedImageError:
        return Unreadable(f"{where} is not a readable image")
    except Exception as error:  # a damaged file makes each of Pillow's decoders fail in its own way
        return Unreadable(f"Cannot read {where}: {brief(error)}")


@contextmanager
def open_image(file: Path | BinaryIO, most: int | None = None) -> Iterator[Image.Image]:
    """Under our limit in place of Pillow's lower one, which it checks on opening and on loading."""
    with _limit_lock:
        _limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        with _identified(file) as image:
            if image.width * image.height > (most := most or MAX_PIXELS):
                raise TooLargeError(f"{image.width}×{image.height} is over the limit of {most:,} pixels")
            yield image
    finally:
        with _limit_lock:
            Image.MAX_IMAGE_PIXELS = _limits.pop()


def _identified(file: Path | BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if not _is_heif(file):
            raise
    require("pillow_heif", "heic", file if isinstance(file, Path) else "A HEIC image").register_heif_opener()
    return Image.open(file, formats=["HEIF"])


def _is_heif(file: Path | BinaryIO) -> bool:
    """By content, since phones also save HEIC under the name of a JPEG."""
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
        stream.seek(4)
        return stream.read(4) == b"ftyp" and stream.read(4) in HEIF_BRANDS


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes the image upright. Only this one tag is read, so a fault in another cannot spoil the image."""
    if image.format == "TIFF":
        return None  # Pillow turns these as it loads them
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, TypeError, ValueError, struct.error):
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    return None


def turned(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def from_pil(image: Image.Image) -> Tensor:
    image = _as_bytes(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if (factor := _reduction(image)) > 1:
        image = image.reduce(factor)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]


def _reduction(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / REDUCED_PIXELS))


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _as_bytes(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images at 255 in place of scaling them, and never inverts them."""
    if not _is_deep(image):
        return image
    values = np.array(image, dtype=np.float32)
    tags = getattr(image, "tag_v2", {})
    values /= 1 if image.mode == "F" else _white(image, float(values.max()), tags)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError("it has NaN or out-of-range pixels (floats run 0 to 1, integers 0 to 65535)")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = 1 - values
    return Image.fromarray((values * 255).round().astype(np.uint8))


def _white(image: Image.Image, brightest: float, tags: Mapping[int, Any]) -> int:
    """Cameras store 12 bits in 16 without saying so, and NumPy stores bytes in 32."""
    bits = max(tags.get(ExifTags.Base.BitsPerSample, (16,)))
    if bits < 16 or image.format == "PPM":  # the file states its depth
        return 2**bits - 1
    if 0 < brightest < 2**12:
        bits = 8 if image.mode == "I" and brightest < 2**8 else 12
        _note_depth(bits)
        return 2**bits - 1
    return 2**16 - 1


@functools.cache
def _note_depth(bits: int) -> None:
    progress.note(
        f"Note: deep images that stay below {2**bits} are read as {bits}-bit. If yours are dark, rescale them."
    )
