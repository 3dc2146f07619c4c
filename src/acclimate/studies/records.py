"""A study's folder: a manifest, and a record for each finished cell. Reports read nothing else."""

import json
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock
from pydantic import Field

from acclimate.studies.config import Config
from acclimate.support.errors import InputError, brief
from acclimate.support.files import write_text
from acclimate.support.schema import Schema

VERSION = 1
# Cells outside the study's own matrix that a claim needs. They get a file of their own.
REFERENCE = "reference"


class Cell(NamedTuple):
    grid: str
    source: str
    adapted: str
    tested: str
    method: str
    statistics: str
    seed: int
    backbone: str = "frozen"
    kind: str = "norm"
    variant: str = ""


class Record(Schema):
    version: int = VERSION
    grid: str
    source: str
    adapted: str
    tested: str
    method: str
    statistics: str
    seed: int
    backbone: str = "frozen"
    kind: str = "norm"
    variant: str = ""
    accuracy: float
    images: int
    parameters: int  # the numbers that `adapted` must store beside the source's model
    # Degrees between the adapters of `adapted` and `tested`, for each part.
    angles: dict[str, float | None] = Field(default_factory=dict)
    seconds: float = 0.0
    bytes: int = 0
    ranks: dict[str, tuple[int, int]] = Field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    curve: tuple[dict[str, float], ...] = ()
    points: tuple[tuple[float, float, int, int], ...] = ()

    @property
    def cell(self) -> Cell:
        return Cell(*(getattr(self, name) for name in Cell._fields))


class Grid(Schema):
    """One backbone, adapted to and tested on each of `domains`. `net` replaces the study's."""

    name: str
    source: str
    domains: tuple[str, ...]
    net: str | None = None


class DomainFacts(Schema):
    train_images: int
    test_images: int
    digest: str
    samples: str  # a strip of training images, as base64 PNG


class Manifest(Schema):
    version: int = VERSION
    study: str
    profile: str
    config: Config
    grids: tuple[Grid, ...]
    domains: dict[str, DomainFacts]
    machine: str
    seconds: float = 0.0


S = TypeVar("S", bound=Schema)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results, self._reference = path / "results.jsonl", path / "reference.jsonl"
        self._manifest = path / "study.json"
        self._turn = FileLock(path / ".records.lock")  # several processes may add to the files
        self.manifest = (
            parse_record(Manifest, _text(self._manifest), str(self._manifest)) if self._manifest.exists() else None
        )
        self.records = [*parse_lines(Record, self.results), *parse_lines(Record, self._reference)]
        if self.records and self.manifest is None:
            raise InputError(f"{path} has results but no study.json. Choose another folder.")

    def describe(self, manifest: Manifest) -> None:
        self.manifest = manifest
        write_text(self._manifest, manifest.model_dump_json(indent=1))

    def spend(self, seconds: float) -> None:
        with self._turn:
            manifest = parse_record(Manifest, _text(self._manifest), str(self._manifest))
            self.describe(manifest.model_copy(update={"seconds": manifest.seconds + seconds}))

    def add(self, record: Record) -> None:
        with self._turn:
            append_line(self._reference if record.grid == REFERENCE else self.results, record)


def study_in(folder: Path) -> str | None:
    """The name of the study that a folder holds."""
    path = folder / "study.json"
    return str(_fields(_text(path), str(path)).get("study")) if path.exists() else None


def append_line(file: Path, record: Schema) -> None:
    """The file is replaced whole, so a kill can never leave half a line."""
    lines = _text(file).strip().split("\n") if file.exists() else []
    write_text(file, "".join(f"{line}\n" for line in [*lines, record.model_dump_json()] if line))


def parse_lines(schema: type[S], file: Path) -> list[S]:
    lines = enumerate(_text(file).split("\n") if file.exists() else [], start=1)
    return [parse_record(schema, line, f"{file}, line {number}") for number, line in lines if line.strip()]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def parse_record(schema: type[S], text: str, where: str) -> S:
    return schema.parse(_fields(text, where), where)


def _fields(text: str, where: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(f"{where} is damaged: {brief(error)}. Remove it to have it made again.") from None
    if fields.get("version") != VERSION:
        raise InputError(f"{where} has format {fields.get('version')}, which this release cannot read.")
    return fields
