"""The Open Inference Protocol (KServe v2) over HTTP, with Triton's extension for binary tensors."""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from acclimate.model import Adaptable
from acclimate.serving.batching import Reply
from acclimate.serving.requests import MAX_IMAGES
from acclimate.support.errors import InputError, listing

JSON_LENGTH = "Inference-Header-Content-Length"
DTYPES = {"UINT8": "u1", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}


class Input(BaseModel):
    shape: list[NonNegativeInt] = Field(min_length=1)
    datatype: str
    data: list[Any] | None = None


class Output(BaseModel):
    name: str
    parameters: dict[str, Any] = {}


class Inference(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] = {}
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[Output] = []


def metadata(model: Adaptable, name: str, digest: str) -> dict[str, Any]:
    tensors = model.task.tensors(model.inputs.shape, model.classes)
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


def parse(body: bytes, json_length: str | None) -> tuple[Inference, np.ndarray | list[bytes]]:
    """The request, and its tensor or its image files."""
    try:
        cut = int(json_length or len(body))
        request, binary = Inference.model_validate_json(body[:cut]), body[cut:]
        (given,) = request.inputs
        if given.datatype not in (*DTYPES, "BYTES"):
            raise ValueError(f"the datatype is one of {listing([*DTYPES, 'BYTES'])}")
        if (count := math.prod(given.shape) if given.datatype == "BYTES" else given.shape[0]) > MAX_IMAGES:
            raise HTTPException(413, f"A request takes at most {MAX_IMAGES} images.")
        if not math.prod(given.shape):
            raise ValueError("it is empty")
        if given.datatype == "BYTES":
            files = (
                _strings(binary, count)
                if given.data is None
                else [*map(base64.b64decode, np.ravel(np.array(given.data, object)))]
            )
            if len(files) != count:
                raise ValueError(f"it has {len(files)} files for the shape {given.shape}")
            return request, files
        dtype = DTYPES[given.datatype]
        return request, (np.frombuffer(binary, dtype) if given.data is None else np.array(given.data, dtype)).reshape(
            given.shape
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"Cannot read the request: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"Cannot read the request's input: {error}.") from error


def respond(request: Inference, name: str, replies: Sequence[Reply], model: Adaptable) -> Response:
    answers = [reply.answer for reply in replies]
    if len({answer.prediction.shape for answer in answers}) > 1:
        raise InputError("Masks of several sizes do not fit one tensor. Send those images one at a time.")
    tensors = {
        model.task.tensors(model.inputs.shape, model.classes).output: torch.stack(
            [answer.prediction for answer in answers]
        ).numpy(),
        "label": np.array([answer.label for answer in answers], dtype=object),
        "confidence": np.array([answer.confidence or 0 for answer in answers], dtype="<f4"),
    }
    outputs, binary = [], []
    for wanted in request.outputs or [Output(name=name) for name in tensors]:
        if (tensor := tensors.get(wanted.name)) is None:
            raise InputError(f"Unknown output '{wanted.name}'. The outputs are {listing(tensors)}.")
        datatype = {"O": "BYTES", "u": "UINT8", "f": "FP32"}[tensor.dtype.kind]
        output: dict[str, Any] = {"name": wanted.name, "datatype": datatype, "shape": tensor.shape}
        if wanted.parameters.get("binary_data", request.parameters.get("binary_data_output")):
            texts = (text.encode() for text in tensor) if datatype == "BYTES" else None
            binary.append(b"".join(len(t).to_bytes(4, "little") + t for t in texts) if texts else tensor.tobytes())
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = tensor.ravel().tolist()
        outputs.append(output)

    def joined(values: list[str]) -> str:
        """One value for all images, or under "auto" perhaps one for each."""
        return values[0] if len(set(values)) == 1 else ",".join(values)

    about = {
        "domain": joined([reply.deployed.name for reply in replies]),
        "adapter": joined([reply.deployed.digest for reply in replies]),
    }
    fields = {"model_name": name, "model_version": about["adapter"], "parameters": about, "outputs": outputs}
    head = json.dumps(fields | ({} if request.id is None else {"id": request.id})).encode()
    if not binary:
        return Response(head, media_type="application/json")
    return Response(
        b"".join([head, *binary]), headers={JSON_LENGTH: str(len(head))}, media_type="application/octet-stream"
    )


def _strings(binary: bytes, count: int) -> list[bytes]:
    """Each follows its length, in four bytes."""
    strings, position = list[bytes](), 0
    while position < len(binary) and len(strings) <= count:
        end = position + 4 + int.from_bytes(binary[position : position + 4], "little")
        strings.append(binary[position + 4 : end])
        position = end
    return strings
