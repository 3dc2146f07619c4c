"""TIFF: its pages are images, and a band is alpha only where the file says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from acclimate.data.raw import Deep
from acclimate.support.errors import InputError
from acclimate.support.readings import settle

SUFFIXES = (".tif", ".tiff")
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)
PREMULTIPLIED, ALPHA = 1, 2


@contextmanager
def pages_of(file: BinaryIO) -> Iterator[list[Any]]:
    """Without thumbnails, a pyramid's smaller levels and masks of transparency."""
    from tifffile import TiffFile

    file.seek(0)
    with TiffFile(file, name="image.tif") as tiff:
        pages = [page.aspage() for page in tiff.pages]
        yield [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]


def values_of(page: Any, where: str) -> Deep | None:
    """None for a page that is an ordinary picture, such as 8-bit RGB, CMYK or a palette."""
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
    """Cameras put their white into MaxSampleValue. Other writers put the brightest pixel there, which is no depth."""
    most = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return (0, most) if most in (2**10 - 1, 2**12 - 1, 2**14 - 1) and page.dtype.kind == "u" else None
