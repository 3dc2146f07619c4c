"""The stored values of images that Pillow opens, but would cut to 8 bits or stretch."""

import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from acclimate.data.raw import Deep
from acclimate.support.errors import require

PNG_HEADER = 2**16  # bytes in which sBIT is looked for
FULL = 2**16 - 1


def of_planes(values: np.ndarray, where: str, **facts: Any) -> Deep:
    """Build a `Deep` from H×W or H×W×C values. A second or fourth channel is alpha."""
    planes = np.atleast_3d(values).transpose(2, 0, 1)[None]
    if planes.shape[1] not in (2, 4):
        return Deep(planes, where, **facts)
    opaque = facts["declared"][1] if facts.get("declared") else FULL
    return Deep(planes[:, :-1], where, opacity=planes[:, -1:].astype(np.float32) / opaque, **facts)


def from_memory(image: Image.Image, where: str) -> Deep | None:
    """Return a Pillow image's raw values, or None if it has 8 bits."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    return of_planes(np.array(image), where)


def from_file(image: Image.Image, file: BinaryIO, where: str) -> Deep | None:
    """Return a file's raw values, or None if it has 8 bits. `image` is `file`, opened and not yet loaded."""
    reader = READERS.get(image.format or "")
    return reader(image, file, where) if reader else from_memory(image, where)


def _png(image: Image.Image, file: BinaryIO, where: str) -> Deep | None:
    if _bytes(file, 24, 1) != b"\x10":  # IHDR's bit depth
        return None
    grey = image.mode.startswith("I")  # the one kind that Pillow reads whole
    values = np.array(image) if grey else require("imagecodecs", "codecs", where).png_decode(_bytes(file))
    header = _bytes(file, 0, PNG_HEADER).partition(b"IDAT")[0]
    _, found, significant = header.partition(b"sBIT")
    bits = significant[0] if found else 16
    if not 0 < bits < 16:
        return of_planes(values, where)
    white = FULL if _scaled_up(values, bits) else 2**bits - 1
    return of_planes(values, where, declared=(0, white), basis="PNG's sBIT")


def _scaled_up(values: np.ndarray, bits: int) -> bool:
    """Return whether the values were scaled up to 16 bits. PNG requires that, but some writers do not do it.

    Scaled values pass 2^bits, or else their low bits follow from their high ones.
    """
    if values.max() >= 2**bits:
        return True
    high, low = np.divmod(values.astype(np.int32), 2 ** (16 - bits))
    stretched = high * (FULL / (2**bits - 1))
    return not low.any() or bool((np.abs(values - stretched) <= 1).all())


def _netpbm(image: Any, file: BinaryIO, where: str) -> Deep | None:
    codec, _, offset, arguments = image.tile[0]
    if image.mode in ("1", "F") or (codec == "raw" and image.mode != "I"):
        return from_memory(image, where)
    maxval = FULL if codec == "raw" else arguments[-1]
    if maxval < 2**8:
        return None
    shape = image.height, image.width, len(image.getbands())
    body = _bytes(file, offset)
    values = np.fromstring(body, int, sep=" ") if codec == "ppm_plain" else np.frombuffer(body, ">u2", np.prod(shape))
    # 65535 is only what two bytes hold, and programs write it whatever the camera gave.
    declared = (0, maxval) if maxval < FULL else None
    return of_planes(values.reshape(shape).astype(np.uint16), where, declared=declared, basis="Netpbm's maxval")


def _jpeg2000(image: Image.Image, file: BinaryIO, where: str) -> Deep | None:
    encoded = _bytes(file)
    (precision,) = struct.unpack_from("B", encoded, encoded.index(b"\xff\x4f\xff\x51") + 42)  # SIZ's first component
    signed, bits = divmod(precision + 1, 128)
    if bits <= 8:
        return None
    values = require("imagecodecs", "codecs", where).jpeg2k_decode(encoded)
    declared = (0, 2**bits - 1) if bits < 16 and not signed else None
    return of_planes(values, where, declared=declared, basis="JPEG 2000's precision")


def _avif(image: Image.Image, file: BinaryIO, where: str) -> Deep | None:
    encoded = _bytes(file)
    flags = encoded[encoded.index(b"av1C") + 6]
    if not flags & 0x40:  # high_bitdepth
        return None
    values = require("imagecodecs", "codecs", where).avif_decode(encoded, index=0)
    bits = 12 if flags & 0x20 else 10
    return of_planes(values, where, declared=(0, 2**bits - 1), basis="AVIF's bit depth")


def _heif(image: Image.Image, file: BinaryIO, where: str) -> Deep | None:
    if image.info.get("bit_depth", 8) <= 8:
        return None
    from pillow_heif import open_heif

    values = np.array(open_heif(_bytes(file), convert_hdr_to_8bit=False, hdr_to_16bit=False))
    return of_planes(values, where, declared=(0, 2 ** image.info["bit_depth"] - 1), basis="HEIF's bit depth")


def _bytes(file: BinaryIO, start: int = 0, count: int = -1) -> bytes:
    file.seek(start)
    return file.read(count)


READERS = {"PNG": _png, "PPM": _netpbm, "JPEG2000": _jpeg2000, "AVIF": _avif, "HEIF": _heif}
