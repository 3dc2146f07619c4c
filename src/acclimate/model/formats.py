"""The safetensors files that acclimate saves. docs/files.md describes them."""

import json
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from acclimate.backbones.layers import digest
from acclimate.data.preprocessing import Preprocessing
from acclimate.model.stamp import Meaning
from acclimate.summaries.appearance import Appearance
from acclimate.summaries.profile import StoredProfile
from acclimate.summaries.signature import Signature
from acclimate.support.errors import InputError, brief
from acclimate.support.files import PathLike, atomic
from acclimate.support.outputs import Output
from acclimate.support.readings import Reading
from acclimate.support.schema import Schema

KEY = "acclimate"


class Header(Schema):
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1  # the one that is written; every earlier one is read too

    version: int = Field(default=0, exclude=True)  # of the file that this was read from
    digest: str = ""  # of this file's tensors
    libraries: dict[str, str] = Field(default_factory=dict)


class ModelHeader(Header):
    FORMAT = "model"
    VERSION = 4

    net: str | None  # None for the user's own module
    config: dict[str, Any] | None = None  # what rebuilds a network from a repository
    factory: str | None = None  # only ever shown, never imported
    classes: tuple[str, ...] = Field(min_length=1)
    input_shape: tuple[PositiveInt, ...]
    preprocessing: Preprocessing | None
    training: dict[str, Any]
    signature: Signature | None = None
    # Version 1 lacks the rest. None gives the default for the network's outputs and input size.
    task: str | None = None
    inputs: str | None = None
    features: str | None = None
    profile: StoredProfile | None = None
    appearance: Appearance | None = None
    # Versions 1 and 2 lack these.
    readings: tuple[Reading, ...] = ()
    headless: bool = False  # whether the head has never been trained


class AdapterHeader(Header):
    FORMAT = "adapter"
    VERSION = 4

    kind: str
    options: dict[str, Any]
    base: str  # the fingerprint of the model that it belongs to
    net: str | None
    training: dict[str, Any]
    signature: Signature | None = None
    # Version 1 lacks the rest.
    meaning: Meaning = Meaning()
    appearance: Appearance | None = None


class CheckpointHeader(Header):
    FORMAT = "checkpoint"

    step: int
    settings: dict[str, Any]
    run: dict[str, Any]
    history: list[dict[str, float]]


H = TypeVar("H", bound=Header)
HEADERS: dict[str, type[Header]] = {h.FORMAT: h for h in (ModelHeader, AdapterHeader, CheckpointHeader)}


def fingerprint(net: nn.Module) -> str:
    return digest(net.state_dict())


def _kind_in(path: Path) -> str | None:
    try:
        with safe_open(path, "pt") as file:
            return _kind_of(json.loads((file.metadata() or {})[KEY]))
    except (SafetensorError, KeyError, TypeError):
        return None


def _kind_of(fields: Mapping[str, Any]) -> str:
    return "export" if "folded" in fields.get("training", ()) else fields["format"]


def output(kind: str) -> Output:
    """Return the overwrite guard for a "model", "adapter", "checkpoint" or "export" (a model with a folded adapter)."""
    return Output(f"exists, and is not one of acclimate's {kind}s", lambda path: _kind_in(path) == kind)


def write(path: PathLike, header: Header, tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tied and channels-last tensors.
    plain = {k: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, t in tensors.items()}
    fields = {
        "format": header.FORMAT,
        "version": header.VERSION,
        **header.model_dump(mode="json"),
        "digest": digest(plain),
        "libraries": {name: version(name) for name in ("acclimate", "torch")},
    }
    with atomic(output(_kind_of(fields)).check(path)) as partial:
        partial.write_bytes(safetensors.torch.save(plain, {KEY: json.dumps(fields, separators=(",", ":"))}))


def read_any(path: PathLike) -> tuple[Header, dict[str, Tensor]]:
    if not Path(path).is_file():
        raise InputError(f"{path} is a folder, not a file." if Path(path).is_dir() else f"{path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {}).get(KEY, "null"))
            if not isinstance(fields, dict):
                remedy = "If it holds weights, name their network as MODEL and add --weights."
                raise InputError(f"{path} is a safetensors file, but acclimate did not write it. {remedy}")
            header = _parse(fields, path)
            # Copies, as Windows cannot replace a file while a tensor maps it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        if zipfile.is_zipfile(path) and Path(path).suffix.lower() != ".npz":
            remedy = f"Name its network as MODEL, such as timm:resnet18 or module:factory, and add --weights {path}."
            raise InputError(f"{path} is a PyTorch checkpoint, which holds weights only. {remedy}") from error
        raise InputError(f"{path} is damaged or is not a safetensors file: {brief(error)}.") from error
    if digest(tensors) != header.digest:
        raise InputError(f"{path} is damaged: its tensors do not match their checksum. Copy it again.")
    return header, tensors


def read(path: PathLike, expected: type[H]) -> tuple[H, dict[str, Tensor]]:
    header, tensors = read_any(path)
    if not isinstance(header, expected):
        raise InputError(f"{path} is the wrong type of file: expected {expected.FORMAT}, found {header.FORMAT}.")
    return header, tensors


def _parse(fields: dict[str, Any], path: PathLike) -> Header:
    name, number = fields.pop("format", None), fields.get("version")
    header = HEADERS.get(str(name))
    if header is None or number not in range(1, header.VERSION + 1):
        raise InputError(f"{path} has {name} format {number}, which this release cannot read. Upgrade acclimate.")
    return header.parse(fields, str(path))
