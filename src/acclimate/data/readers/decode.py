"""Encoded images to pixels."""

import math
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from acclimate.data.ranges import BYTES, Scale, scale_to_unit
from acclimate.data.raw import Deep, Frames, Unreadable
from acclimate.data.readers import deep, dicom, tiff, video
from acclimate.support.errors import InputError, brief, require

MAX_PIXELS = 250_000_000  # phones take 200 million
REDUCED_PIXELS = 80_000_000  # a larger image is first shrunk by a whole factor
STRIP_PIXELS = 2**20
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm"),
    *tiff.SUFFIXES,
    *dicom.SUFFIXES,
    *video.SUFFIXES,
}
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
# Each transpose as array operations: whether it swaps the axes, and then its steps along the rows and the columns.
AXES: dict[Image.Transpose | None, tuple[bool, int, int]] = {
    None: (False, 1, 1),
    Image.Transpose.FLIP_LEFT_RIGHT: (False, 1, -1),
    Image.Transpose.ROTATE_180: (False, -1, -1),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, -1, 1),
    Image.Transpose.TRANSPOSE: (True, 1, 1),
    Image.Transpose.ROTATE_270: (True, 1, -1),
    Image.Transpose.TRANSVERSE: (True, -1, -1),
    Image.Transpose.ROTATE_90: (True, -1, 1),
}
ORIENTATIONS: dict[object, Image.Transpose | None] = dict(enumerate(AXES, start=1))  # `AXES` is in EXIF's order
_limits: list[int | None] = []
_limit_lock = threading.Lock()
_warnings_lock = threading.Lock()  # threads that overlap in `catch_warnings` leave its filter behind


class TooLargeError(ValueError):
    pass


class Oversized(Unreadable):
    pass


class NoRoom(Unreadable):
    """An image that could not be decoded for lack of memory. A later try may succeed."""


def decode(
    file: Path | BinaryIO, where: str, scale: Scale | None = None, most: int | None = None
) -> Tensor | Unreadable:
    """A file's only image, upright, as 1×C×H×W: uint8, or float32 by `scale`. `most` limits its pixels."""
    (image,) = stored(file, where, most=most)
    return (scale or Scale())(image) if isinstance(image, Deep) else image


def part_numbers(path: Path, every: float | None) -> Sequence[int | None]:
    """The pages or frames to take from a file, or just None for a file that is one image."""
    try:
        if video.is_video(path):
            return video.frame_numbers(path, every)
        if path.suffix.lower() in tiff.SUFFIXES or dicom.is_dicom(path):
            with ExitStack() as stack:
                count, _ = _open_frames(path, str(path), None, stack)
            return range(count) if count > 1 else [None]
    except InputError:
        raise
    except Exception:  # decoding will name the fault
        pass
    return [None]


def stored(
    file: Path | BinaryIO, where: str, numbers: Sequence[int | None] = (None,), most: int | None = None
) -> Iterator[Tensor | Deep | Unreadable]:
    """Yield a file's pages or frames with these ascending numbers, unscaled. 8-bit images are 1×3×H×W uint8."""
    with ExitStack() as stack:
        frames = None
        for number in numbers:
            name = where if number is None else f"{where}, image {number}"
            try:
                count, read = frames = frames or _open_frames(file, where, most, stack)
                if number is None and count > 1:
                    raise InputError(f"{where} holds several pages or frames, and only one image can be taken here.")
                image = read(number or 0, name)
                yield _checked_and_reduced(image) if isinstance(image, Deep) else image
            except InputError:
                raise  # a missing decoder is no fault of the file, which must not be skipped
            except UnidentifiedImageError:
                yield Unreadable(f"{name} is not a readable image")
            except TooLargeError as error:
                yield Oversized(f"Cannot read {name}: {error}")
            except MemoryError:
                yield NoRoom(f"Cannot read {name}: there is not enough memory")
            except Exception as error:  # a damaged file makes each decoder fail in its own way
                yield Unreadable(f"Cannot read {name}: {brief(error)}")


def _open_frames(file: Path | BinaryIO, where: str, most: int | None, stack: ExitStack) -> Frames:
    """Open a file's pages or frames. Formats go by content, as suffixes can lie."""
    check = partial(_check_size, most=most)
    if isinstance(file, Path) and video.is_video(file):
        return stack.enter_context(video.frames_of(file, check))
    stream = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
    stream.seek(0)
    start = stream.read(dicom.PREAMBLE + 4)
    if dicom.has_signature(start) or (isinstance(file, Path) and file.suffix.lower() in dicom.SUFFIXES):
        return dicom.frames_of(stream, where, check)
    if start.startswith(tiff.SIGNATURES):
        opened = stack.enter_context(tiff.opened(stream))
        uploaded = bool(most) and not isinstance(file, Path)
        if frames := tiff.stack_of(opened, check, as_a_whole=uploaded):
            return frames
        pages = tiff.pages_of(opened)
        picture = cache(lambda: stack.enter_context(open_image(stream, most)))
        return len(pages), partial(_tiff_page, pages, picture, most)
    return 1, partial(_picture, stream, most)


def _tiff_page(
    pages: list[Any], picture: Callable[[], Image.Image], most: int | None, number: int, where: str
) -> Tensor | Deep:
    page = pages[number]
    _check_size(page.imagewidth, page.imagelength * math.ceil(page.samplesperpixel / 4), most)
    if (values := tiff.values_of(page, where)) is not None:
        return _turned_values(values, ORIENTATIONS.get(page.tags.valueof("Orientation")))
    picture().seek(page.index)
    return _from_eight_bits(picture())


def _picture(stream: BinaryIO, most: int | None, number: int, where: str) -> Tensor | Deep:
    with open_image(stream, most, where) as image:
        if (values := deep.from_file(image, stream, where)) is not None:
            return _turned_values(values, turn_of(image))
        factor = _reduction(*image.size)
        if factor > 1:
            image.draft(None, (image.width // factor, image.height // factor))
        image.load()  # a PNG's tag may follow its pixels, which must not be decoded under the lock of `tagged_turn`
        return _from_eight_bits(image, turn_of(image))


def _checked_and_reduced(image: Deep) -> Tensor | Deep:
    if image.values.dtype.kind == "f" and not np.isfinite(image.values).all():
        raise ValueError("it has NaN or infinite pixels")
    if (factor := _reduction(*image.values.shape[2:])) > 1:
        image = _each_plane(image, partial(_reduced, factor=factor))
    if image.values.dtype != np.uint8 or image.declared not in (None, BYTES):
        return image
    pixels = scale_to_unit(image, BYTES, clip=True)
    if pixels.is_floating_point():
        pixels = (255 * pixels).round().byte()
    return pixels.expand(-1, 3, -1, -1)


def _reduced(planes: np.ndarray, factor: int) -> np.ndarray:
    """Downsample by averaging blocks of `factor`×`factor` pixels. Integers keep their dtype."""
    height, width = (max(1, side // factor) for side in planes.shape[2:])
    blocks = planes[..., : height * factor, : width * factor]
    blocks = blocks.reshape(*planes.shape[:2], height, blocks.shape[2] // height, width, -1)
    means = blocks.mean((3, 5), dtype=np.float32)
    return means if planes.dtype.kind == "f" else means.round().astype(planes.dtype)


def _turned_values(image: Deep, turn: Image.Transpose | None) -> Deep:
    swapped, down, across = AXES[turn]
    return image if turn is None else _each_plane(image, lambda x: (x.mT if swapped else x)[..., ::down, ::across])


def _each_plane(image: Deep, change: Callable[[np.ndarray], np.ndarray]) -> Deep:
    opacity = None if image.opacity is None else change(image.opacity).copy()
    return replace(image, values=change(image.values), opacity=opacity)


def _check_size(width: int, height: int, most: int | None) -> None:
    if width * height > (most := most or MAX_PIXELS):
        raise TooLargeError(f"{width}×{height} is over the limit of {most:,} pixels")


@contextmanager
def open_image(file: Path | BinaryIO, most: int | None = None, where: str = "") -> Iterator[Image.Image]:
    """Open an image under our pixel limit. Pillow's lower one, checked on opening and loading, is off meanwhile."""
    with _limit_lock:
        _limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        with _identified(file, where or str(file)) as image:
            _check_size(*image.size, most)
            yield image
    finally:
        with _limit_lock:
            Image.MAX_IMAGE_PIXELS = _limits.pop()


def _identified(file: Path | BinaryIO, where: str) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if not _is_heif(file):
            raise
    require("pillow_heif", "heic", where).register_heif_opener()
    return Image.open(file, formats=["HEIF"])


def _is_heif(file: Path | BinaryIO) -> bool:
    """Return whether the file's content is HEIF, since phones also save HEIC with a JPEG's suffix."""
    with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
        stream.seek(4)
        return stream.read(4) == b"ftyp" and stream.read(4) in HEIF_BRANDS


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that makes the loaded image upright, or None."""
    return None if image.format == "TIFF" else tagged_turn(image)  # Pillow turns those as it loads them


def tagged_turn(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose for the EXIF orientation, or None. No other tag is read, so a broken one does no harm."""
    broken = suppress(SyntaxError, TypeError, ValueError, struct.error)
    with _warnings_lock, warnings.catch_warnings(action="ignore"), broken:
        return ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation))
    return None


def turned(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def from_pil(image: Image.Image) -> Tensor:
    """Convert a Pillow image to 1×C×H×W. Above 8 bits, the range is inferred from this image alone."""
    values = deep.from_memory(image, "A Pillow image")
    return _from_eight_bits(image) if values is None else Scale()(values)


def _from_eight_bits(image: Image.Image, turn: Image.Transpose | None = None) -> Tensor:
    """Convert an 8-bit image to upright 1×3×H×W uint8. It works in strips, to avoid copies of the whole image."""
    image.load()  # a TIFF turns as it loads
    if (factor := _reduction(*image.size)) > 1:
        image = _on_white(turned(image, turn)).reduce(factor)
        turn = None
    swapped, down, across = AXES[turn]
    upright = np.empty((*(image.size if swapped else image.size[::-1]), 3), np.uint8)
    as_stored = upright[::down, ::across]
    if swapped:
        as_stored = as_stored.swapaxes(0, 1)
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(image.height, top + rows)))
        as_stored[top : top + rows] = np.asarray(_on_white(strip))
    return torch.from_numpy(upright).permute(2, 0, 1)[None]


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _reduction(width: int, height: int) -> int:
    return math.ceil(math.sqrt(width * height / REDUCED_PIXELS))
