"""The Open Inference Protocol (KServe v2) over HTTP, with Triton's extension for binary tensors."""

import base64
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from acclimate.model import Adaptable
from acclimate.serving.batching import Reply
from acclimate.serving.requests import MAX_IMAGES, Given
from acclimate.support.errors import InputError, listing

JSON_LENGTH = "Inference-Header-Content-Length"
SLICE = 2**14  # values
DTYPES = {"UINT8": "u1", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}

Chunks = list[bytes | memoryview]


class Input(BaseModel):
    shape: list[NonNegativeInt] = Field(min_length=1)
    datatype: str
    data: list[Any] | None = None


class Output(BaseModel):
    name: str
    parameters: dict[str, Any] = {}


class InferRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] = {}
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[Output] = []


def metadata(model: Adaptable, name: str, digest: str) -> dict[str, Any]:
    tensors = model.task.export.tensors(model.inputs.shape, model.classes)
    return {
        "name": name,
        "versions": [digest],
        "platform": "acclimate",
        "inputs": [{"name": "image", "datatype": "FP32", "shape": [-1, *tensors.input_shape]}],
        "outputs": [
            {"name": tensors.output, "datatype": tensors.datatype, "shape": [-1, *tensors.output_shape]},
            {"name": "label", "datatype": "BYTES", "shape": [-1]},
            {"name": "confidence", "datatype": "FP32", "shape": [-1]},
        ],
    }


def json_length(body: bytes, header: str | None) -> int:
    """Return the length of the JSON at the start of the body. The rest is binary."""
    if header is None:
        return len(body)
    if not (header.isascii() and header.isdecimal() and len(header) < 12 and int(header) <= len(body)):
        raise InputError(f"{JSON_LENGTH} must be a number of bytes within the body.")
    return int(header)


def parse(body: bytes, cut: int, shape: Sequence[int]) -> tuple[InferRequest, Given]:
    """Return the request without its data, and its tensor or files. A body without JSON is one FP32 input."""
    try:
        raw = Input(shape=[1, *shape], datatype="FP32")
        request = InferRequest(inputs=[raw], parameters={"binary_data_output": True})
        if cut or not body:
            request = InferRequest.model_validate_json(body[:cut])
        (given,) = request.inputs
        if given.datatype not in (*DTYPES, "BYTES"):
            raise ValueError(f"the datatype is one of {listing([*DTYPES, 'BYTES'])}")
        count = math.prod(given.shape) if given.datatype == "BYTES" else given.shape[0]
        if count > MAX_IMAGES:
            raise HTTPException(413, f"A request takes at most {MAX_IMAGES} images.")
        if not math.prod(given.shape):
            raise ValueError("it is empty")
        binary = memoryview(body)[cut:]
        found = _files(given, binary, count) if given.datatype == "BYTES" else _tensor(given, binary)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"Cannot read the request: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"Cannot read the request's input: {error!s:.200}.") from error
    given.data = None  # as Python's objects, it is many times the size of the body
    return request, found


def _tensor(given: Input, binary: memoryview) -> np.ndarray:
    if given.data is None:
        return np.frombuffer(binary, DTYPES[given.datatype]).reshape(given.shape)
    values = np.array(given.data, np.float64).reshape(given.shape)
    if given.datatype != "UINT8":
        with np.errstate(over="ignore"):  # what overflows is refused as infinite
            return values.astype(np.float32)
    if not (values == values.round().clip(0, 255)).all():
        raise ValueError("UINT8 takes whole numbers from 0 to 255. Send fractions as FP32")
    return values.astype(np.uint8)


def _files(given: Input, binary: memoryview, count: int) -> list[BinaryIO]:
    if given.data is None:
        files = _strings(binary, count)
    else:
        files = [base64.b64decode(text) for text in np.ravel(np.array(given.data, object))[: count + 1]]
    if len(files) != count:
        raise ValueError(f"it has {'more' if len(files) > count else len(files)} files for the shape {given.shape}")
    return list(map(io.BytesIO, files))


def respond(request: InferRequest, name: str, model: Adaptable, replies: Sequence[Reply]) -> Response:
    tensors = _outputs(model, replies)
    outputs: list[Chunks] = []
    binary: Chunks = []
    requested = request.outputs or [Output(name=output) for output in tensors]
    # Each output is sent once, or a short request could ask for gigabytes.
    for wanted in {output.name: output for output in requested}.values():
        if (tensor := tensors.get(wanted.name)) is None:
            raise InputError(f"Unknown output {wanted.name!r:.80}. The outputs are {listing(tensors)}.")
        datatype = {"O": "BYTES", "u": "UINT8", "f": "FP32"}[tensor.dtype.kind]
        output = {"name": wanted.name, "datatype": datatype, "shape": tensor.shape}
        if wanted.parameters.get("binary_data", request.parameters.get("binary_data_output")):
            binary.append(_binary(tensor))
            outputs.append([json.dumps(output | {"parameters": {"binary_data_size": len(binary[-1])}}).encode()])
        else:
            outputs.append(_with_list(output, "data", _slices(tensor.ravel())))

    def joined(values: list[str]) -> str:
        """Return the value if all images share it, or else, as under "auto", each image's, joined by commas."""
        return values[0] if len(set(values)) == 1 else ",".join(values)

    about = {
        "domain": joined([reply.deployed.name for reply in replies]),
        "adapter": joined([reply.deployed.digest for reply in replies]),
    }
    fields = {"model_name": name, "model_version": about["adapter"], "parameters": about}
    head = _with_list(fields | ({} if request.id is None else {"id": request.id}), "outputs", outputs)
    if not binary:
        return Response(b"".join(head), media_type="application/json")
    headers = {JSON_LENGTH: str(sum(map(len, head)))}
    return Response(b"".join(head + binary), headers=headers, media_type="application/octet-stream")


def _outputs(model: Adaptable, replies: Sequence[Reply]) -> dict[str, np.ndarray]:
    answers = [reply.answer for reply in replies]
    if len({answer.prediction.shape for answer in answers}) > 1:
        raise InputError("Answers of several sizes do not fit one tensor. Send those images one at a time.")
    predictions = torch.stack([answer.prediction for answer in answers])
    return {
        model.task.export.tensors(model.inputs.shape, model.classes).output: predictions.numpy(),
        "label": np.array([answer.label for answer in answers], dtype=object),
        "confidence": np.array([answer.confidence or 0 for answer in answers], dtype="<f4"),
    }


def _binary(tensor: np.ndarray) -> bytes | memoryview:
    if tensor.dtype.kind != "O":
        return tensor.ravel().view(np.uint8).data
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, tensor))


def _slices(values: np.ndarray) -> Iterator[Chunks]:
    """Yield the values as JSON, in slices. A whole mask as a list takes 8 times the memory and blocks other threads."""
    for start in range(0, len(values), SLICE):
        yield [json.dumps(values[start : start + SLICE].tolist(), separators=(",", ":"))[1:-1].encode()]


def _with_list(fields: Mapping[str, Any], key: str, items: Iterable[Chunks]) -> Chunks:
    """Return the byte chunks of a JSON object with `fields`, and last the list of `items` under `key`."""
    chunks: Chunks = [json.dumps({**fields, key: []}).encode().removesuffix(b"]}")]
    for number, item in enumerate(items):
        chunks += [b",", *item] if number else item
    return [*chunks, b"]}"]


def _strings(binary: memoryview, count: int) -> list[bytes]:
    """Split binary BYTES data into strings, each of which follows its length in four little-endian bytes."""
    strings, position = list[bytes](), 0
    while position < len(binary) and len(strings) <= count:
        end = position + 4 + int.from_bytes(binary[position : position + 4], "little")
        strings.append(bytes(binary[position + 4 : end]))
        position = end
    return strings
