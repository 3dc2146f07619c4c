"""TIFF: its pages are images, and a band is alpha only where the file says so."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, BinaryIO

import numpy as np

from acclimate.data.raw import Deep, Frames
from acclimate.support.errors import InputError, require
from acclimate.support.readings import settle

SUFFIXES = (".tif", ".tiff")
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)
PREMULTIPLIED, ALPHA = 1, 2
BUILT_IN = (1, 8, 32773, 32946)  # the compressions that tifffile undoes by itself: none, Deflate and PackBits
FLOAT_PREDICTOR = 3


def opened(file: BinaryIO) -> Any:
    from tifffile import TiffFile

    file.seek(0)
    return TiffFile(file, name="image.tif")


def pages_of(tiff: Any) -> list[Any]:
    """Return the TIFF's pages, without thumbnails, smaller pyramid levels and transparency masks."""
    pages = [page.aspage() for page in tiff.pages]
    return [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]


def stack_of(tiff: Any, check: Callable[[int, int], None], as_a_whole: bool) -> Frames | None:
    """Return the images of an ImageJ or OME-TIFF series whose pages are channels, or that lists only its first page.

    Return None for any other TIFF. `check` may refuse the size of one image, or of the stack `as_a_whole`.
    """
    if not (tiff.is_imagej or tiff.is_ome or tiff.is_shaped) or len(tiff.series) != 1:
        return None
    series = tiff.series[0]
    if "C" not in series.axes and not series.is_truncated:
        return None
    sizes = dict(zip(series.axes, series.shape, strict=True))
    height, width = sizes["Y"], sizes["X"]
    bands = sizes.get("C", 1) * sizes.get("S", 1)
    count = series.size // (height * width * bands)
    check(width * (count if as_a_whole else 1), height)
    mapped = cache(partial(series.asarray, out="memmap"))  # listing the images reads no pixels

    def image(number: int, where: str) -> Deep:
        if bands not in (1, 3):
            raise InputError(f"{where} has {bands} channels. A model takes 1 or 3: save those that it was trained on.")
        last = [series.axes.index(axis) for axis in "CSYX" if axis in series.axes]
        values = np.moveaxis(mapped(), last, range(-len(last), 0))
        planes = values[np.unravel_index(number, values.shape[: -len(last)])]
        return Deep(np.array(planes).reshape(1, bands, height, width), where)

    return count, image


def values_of(page: Any, where: str) -> Deep | None:
    """Return a page's raw values, or None for an ordinary picture such as 8-bit RGB, CMYK or a palette."""
    if page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
        return None
    kinds = dict(enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)))
    alphas = [band for band, kind in kinds.items() if kind in (PREMULTIPLIED, ALPHA)]
    bands = [band for band in range(page.samplesperpixel) if band not in alphas]
    colours = 3 if page.photometric == RGB else 1
    if len(bands) == colours and page.bitspersample <= 8 and page.dtype.kind in "bu":
        return None
    if page.photometric == RGB and len(bands) > 3:
        bands = bands[:3]
        settle("bands", "red, green and blue", "declared", "TIFF names its first three bands so")
    if len(bands) not in (1, 3) or page.imagedepth > 1:
        raise InputError(
            f"{where} has {len(bands) * page.imagedepth} bands, and does not say that any are red, green and blue. "
            "A model takes 1 or 3: save the bands that it was trained on."
        )
    if page.compression not in BUILT_IN or page.predictor >= FLOAT_PREDICTOR or page.bitspersample % 8:
        require("imagecodecs", "codecs", where)
    # Its axes are separate bands, depth, height, width and interleaved bands.
    planes = page.asarray().reshape(page.shaped).transpose(1, 0, 4, 2, 3).reshape(1, -1, *page.shaped[2:4])
    values = planes[:, bands]
    white = 1 if planes.dtype.kind == "f" else 2**page.bitspersample - 1
    opacity = planes[:, alphas[:1]].astype(np.float32) / white if alphas else None
    if opacity is not None and kinds[alphas[0]] == PREMULTIPLIED:
        values = (values / np.where(opacity > 0, opacity, 1)).astype(values.dtype)
    narrow = planes.dtype.kind == "u" and page.bitspersample < 8 * planes.itemsize
    return Deep(
        values,
        where,
        declared=(0, white) if narrow else _stated_maximum(page),
        basis="TIFF's bits a sample",
        inverted=page.photometric == WHITE_IS_ZERO,
        opacity=opacity,
    )


def _stated_maximum(page: Any) -> tuple[int, int] | None:
    """Return (0, MaxSampleValue) if that is a 10, 12 or 14-bit white. Some writers store the brightest pixel there."""
    most = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return (0, most) if most in (2**10 - 1, 2**12 - 1, 2**14 - 1) and page.dtype.kind == "u" else None
