"""Limits on requests, and their decoding into the model's inputs."""

import math
from typing import BinaryIO

import numpy as np
import torch
from starlette.exceptions import HTTPException
from torch import Tensor

from acclimate.data.batches import MOST_RATIO, as_inputs, beyond_unit_range, check_finite
from acclimate.data.ranges import Scale
from acclimate.data.raw import Unreadable
from acclimate.data.readers import dicom, tiff
from acclimate.data.readers.decode import NoRoom, Oversized, decode, open_image
from acclimate.model import Adaptable
from acclimate.support.errors import InputError

MAX_BODY = 32 * 2**20
MAX_PIXELS = 50_000_000  # in one request
MAX_IMAGES = 256
STRAY = 3  # how far noise may take a single pixel beyond 0 to 1

Given = np.ndarray | list[BinaryIO]  # a tensor, or image files


def sizes_of(model: Adaptable, given: Given) -> list[int]:
    """Return each image's pixel count without decoding it, and refuse a request over the limit."""
    if isinstance(given, np.ndarray):
        _check_shape(model, given.shape)
        pixels = given[0].size // min(given.shape[1:]) if model.preprocessing else given[0].size
        sizes = [pixels] * len(given)
    elif model.preprocessing is None:
        raise InputError("This model's inputs are not images. Send a tensor to /v2/models/DOMAIN/infer.")
    else:
        sizes = list(map(_stated_pixels, given))
    if sum(sizes) > MAX_PIXELS:
        raise HTTPException(413, f"The request has {sum(sizes):,} pixels, over the limit of {MAX_PIXELS:,}.")
    return sizes


def _stated_pixels(stream: BinaryIO) -> int:
    """Return the pixel count in a file's header, or 0 if it is unreadable, which decoding will then report."""
    start = _start_of(stream)
    try:
        if dicom.has_signature(start):
            header = dicom.header_of(stream, "The body")
            return int(header.Rows * header.Columns)
        if start.startswith(tiff.SIGNATURES):
            with tiff.opened(stream) as opened:
                page, *_ = tiff.pages_of(opened)
                return int(page.imagewidth * page.imagelength * math.ceil(page.samplesperpixel / 4))
        with open_image(stream, where="The body") as image:
            return image.width * image.height
    except MemoryError:
        raise
    except Exception:
        return 0


def _start_of(file: BinaryIO) -> bytes:
    file.seek(0)
    start = file.read(dicom.PREAMBLE + 4)
    file.seek(0)
    return start


def images_of(model: Adaptable, given: Given, sizes: list[int]) -> list[Tensor]:
    """Return each image as a C×H×W tensor, prepared as `predict` would."""
    if isinstance(given, np.ndarray):
        return _from_array(model, given)
    return [_from_file(model, file, size)[0] for file, size in zip(given, sizes, strict=True)]


def _from_file(model: Adaptable, file: BinaryIO, admitted: int) -> Tensor:
    assert model.preprocessing is not None
    if _start_of(file).startswith(b"--"):
        raise InputError("The body is a form. Send the file itself: curl --data-binary @FILE.")
    pixels = decode(file, "The body", Scale(remembered=model.readings), max(1, admitted))
    if isinstance(pixels, NoRoom):
        raise MemoryError
    if isinstance(pixels, Oversized):
        raise HTTPException(413, f"The image is over the limit of {MAX_PIXELS:,} pixels.")
    if isinstance(pixels, Unreadable):
        raise InputError(f"{pixels}.")
    return model.task.inference.conform(pixels, model.preprocessing, True)


def _from_array(model: Adaptable, array: np.ndarray) -> list[Tensor]:
    if model.preprocessing and array.dtype != np.uint8:
        _check_values(model, as_inputs(array, model.preprocessing, lambda images, *_: images))
    batch = as_inputs(array, model.preprocessing, model.task.inference.conform)
    check_finite(batch, "The input", range(len(batch)))
    model.check_range(batch, "The input")
    return list(torch.unbind(batch))


def _check_shape(model: Adaptable, shape: tuple[int, ...]) -> None:
    """Raise unless `shape` is a batch of inputs. The batch axis is required, as 3×H×W could be three grey images."""
    wanted = model.task.export.tensors(model.inputs.shape, model.classes).input_shape
    fits = len(shape) == 1 + len(wanted)
    if fits and model.preprocessing is None:
        fits = all(side in (own, -1) for side, own in zip(wanted, shape[1:], strict=True))
    if not fits:
        raise InputError(f"The input has the shape {list(shape)}. The model takes a batch: {[-1, *wanted]}.")


def _check_values(model: Adaptable, images: Tensor) -> None:
    """Raise if values are out of range. Each image is checked alone and before resizing, so that none is hidden."""
    assert model.preprocessing is not None
    check_finite(images, "The input", range(len(images)))
    low, high = map(float, images.aminmax())
    example = model.readings.get("input range")
    ends = example.value if example and not model.preprocessing.normalises else (0, 1)
    if not 0 <= ends[0] <= ends[1] <= 1:  # the network was wrapped with inputs on a scale of the user's own
        scale = f"like the model's example, which runs from {ends[0]:.3g} to {ends[1]:.3g}"
        fits = max(-low, high) <= MOST_RATIO * max(map(abs, ends))
    else:
        scale = "from 0 to 1"
        is_noise = low >= -STRAY and high <= 1 + STRAY
        fits = 0 <= low <= high <= 1 or (is_noise and not any(map(beyond_unit_range, images.split(1))))
    if not fits:
        raise InputError(f"The input has values from {low:.3g} to {high:.3g}. Send UINT8, or floats {scale}.")
