"""DICOM through pydicom: values in the modality's own units, with the range that the header gives them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from acclimate.data.raw import Deep, Frames
from acclimate.support.errors import InputError, require

SUFFIXES = (".dcm", ".dicom", ".ima")
PREAMBLE = 128
HOUNSFIELD = (-1024, 3071)


def has_signature(start: bytes) -> bool:
    return start[PREAMBLE : PREAMBLE + 4] == b"DICM"


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by suffix or signature. Scanners often name files by a bare number or UID."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if path.suffix[1:2].isalpha() or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return has_signature(file.read(PREAMBLE + 4))
    except OSError:
        return False


def header_of(file: BinaryIO, where: str) -> Any:
    file.seek(0)
    header = require("pydicom", "dicom", where).dcmread(file, stop_before_pixels=True)
    if "Rows" not in header:
        raise ValueError("it is a DICOM file without an image")
    return header


def frames_of(file: BinaryIO, where: str, check: Callable[[int, int], None]) -> Frames:
    """Return the frame count and a function that reads a frame. `check` may refuse their size."""
    header = header_of(file, where)
    check(header.Columns, header.Rows)
    file.seek(0)
    dataset = cache(partial(require("pydicom", "dicom", where).dcmread, file))  # listing frames reads no pixels
    return int(header.get("NumberOfFrames") or 1), lambda number, name: _frame(dataset(), number, name)


def _frame(header: Any, number: int, where: str) -> Deep:
    """Return a frame as slope × stored + intercept. Its range is that of the stored bits, rescaled in the same way.

    Sixteen stored bits are only the size of the container. The file's window then says what is black and white.
    """
    from pydicom import pixels

    try:
        values = pixels.pixel_array(header, index=number)
    except RuntimeError as error:
        if "plugins are missing" not in str(error):
            raise
        lines = " ".join(str(error).split())
        raise InputError(f"{where} needs a further decoder. {lines}") from error
    kind = header.PhotometricInterpretation
    bits = header.get("BitsStored", 0)
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
        bits = header.RedPaletteColorLookupTableDescriptor[2]
        bits = 8 * values.itemsize if values.max() >= 2**bits else bits
    planes = np.atleast_3d(values).transpose(2, 0, 1)[None]
    inverted = kind == "MONOCHROME1"
    if values.dtype.kind == "f":
        return Deep(planes, where, inverted=inverted)
    low = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
    ends = [low, low + 2**bits - 1]
    slope, intercept = _rescale(header, number)
    physical = (slope, intercept) != (1, 0) or (header.get("Modality") == "CT" and bits > 8)
    if header.get("ModalityLUTSequence"):
        planes = pixels.apply_modality_lut(planes, header)
        ends = [0, 2 ** header.ModalityLUTSequence[0].LUTDescriptor[2] - 1]
    elif physical:
        planes = planes.astype(np.float32) * slope + intercept
        ends = [end * slope + intercept for end in ends]
    deep = Deep(planes, where, (min(ends), max(ends)), "DICOM's bits stored and rescale", physical, inverted)
    if bits < 16 or not kind.startswith("MONOCHROME") or header.get("ModalityLUTSequence"):
        return deep
    if header.get("Modality") == "CT":
        deep = replace(deep, declared=HOUNSFIELD, basis="the usual range of CT")
    else:
        deep = replace(deep, declared=None)
    has_window = header.get("VOILUTSequence") or header.get("WindowWidth")
    return replace(deep, window=partial(_windowed, header)) if has_window else deep


def _windowed(header: Any, values: np.ndarray) -> np.ndarray:
    """Map the values to 0..1 with the file's first window or VOI lookup table."""
    from pydicom.pixels import apply_voi_lut

    black, white = apply_voi_lut(np.array([-(2**30), 2**30]), header).astype(float)
    shown = apply_voi_lut(values.round().astype(np.int32) if header.get("VOILUTSequence") else values, header)
    return (shown - min(black, white)) / abs(white - black)


def _rescale(header: Any, number: int) -> tuple[float, float]:
    """Return a frame's rescale slope and intercept. Enhanced DICOM stores them per frame, or once for all frames."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])[number : number + 1]
    groups = [*own, *header.get("SharedFunctionalGroupsSequence", [])]
    holder = next((item for group in groups for item in group.get("PixelValueTransformationSequence", [])), header)
    return float(holder.get("RescaleSlope") or 1), float(holder.get("RescaleIntercept") or 0)
