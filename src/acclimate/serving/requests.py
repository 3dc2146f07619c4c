"""What a request may hold, and from its bytes to the model's inputs."""

import io

import numpy as np
import torch
from starlette.exceptions import HTTPException
from starlette.requests import Request
from torch import Tensor

from acclimate.data.batches import as_inputs, check_finite
from acclimate.data.ranges import Scale
from acclimate.data.raw import Unreadable
from acclimate.data.readers.decode import Oversized, decode
from acclimate.model import Adaptable
from acclimate.support.errors import InputError

MAX_BODY = 32 * 2**20
MAX_PIXELS = 50_000_000
MAX_IMAGES = 256  # in one request


async def body_of(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "Send the body without compression.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise too_large
    return bytes(body)


def from_file(model: Adaptable, file: bytes) -> Tensor:
    """1×C×H×W, as `predict` would make it of this file."""
    if model.preprocessing is None:
        raise InputError("This model's inputs are not images. Send a tensor to /v2/models/DOMAIN/infer.")
    if file.startswith(b"--"):
        raise InputError("The body is a form. Send the file itself: curl --data-binary @FILE.")
    pixels = decode(io.BytesIO(file), "The body", Scale(remembered=model.readings), MAX_PIXELS)
    if isinstance(pixels, Oversized):
        raise HTTPException(413, f"{pixels}.")
    if isinstance(pixels, Unreadable):
        raise InputError(f"{pixels}.")
    return model.task.conform(pixels, model.preprocessing, True)


def from_files(model: Adaptable, files: list[bytes]) -> list[Tensor]:
    images, pixels = [], 0
    for file in files:
        images.append(from_file(model, file)[0])
        if (pixels := pixels + images[-1][0].numel()) > MAX_PIXELS:
            raise HTTPException(413, f"The images have over {MAX_PIXELS:,} pixels in all.")
    return images


def from_array(model: Adaptable, array: np.ndarray) -> list[Tensor]:
    batch = as_inputs(array, model.preprocessing, model.task.conform)
    wanted = model.task.tensors(model.inputs.shape, model.classes).input_shape
    if batch.ndim != 1 + len(wanted) or any(
        side not in (own, -1) for side, own in zip(wanted, batch.shape[1:], strict=True)
    ):
        raise InputError(f"The model takes inputs of shape {model.inputs.shape}, not {tuple(batch.shape[1:])}.")
    check_finite(batch, "The input", range(len(batch)))
    return list(torch.unbind(batch))
