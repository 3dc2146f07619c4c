"""A study's folder: a manifest, and a record for each finished cell. Reports read nothing else."""

import json
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import Field

from acclimate.studies.config import Config
from acclimate.support.errors import InputError, brief
from acclimate.support.files import write_text
from acclimate.support.schema import Schema

VERSION = 1
# Cells outside the study's own matrix that a claim needs. They get a file of their own.
REFERENCE = "reference"
SOURCE_ONLY, SUPERVISED, LAST_LAYER, FINE_TUNE = "source-only", "supervised", "last-layer", "fine-tune"
ELSEWHERE = "Choose another folder, or delete this one."


class Cell(Schema):
    grid: str
    source: str
    adapted: str
    tested: str
    method: str
    statistics: str = "stored"
    seed: int
    backbone: str = "frozen"
    kind: str = "norm"
    variant: str = ""


class Record(Cell):
    version: int = VERSION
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
        return Cell(**self.model_dump(include=set(Cell.model_fields)))


class Grid(Schema):
    """One backbone, adapted to and tested on each of `domains`. `net` replaces the study's."""

    name: str
    source: str
    domains: tuple[str, ...]
    net: str | None = None

    @property
    def targets(self) -> list[str]:
        return [name for name in self.domains if name != self.source]


class DomainSummary(Schema):
    train_images: int
    test_images: int
    digest: str
    samples: str  # a strip of training images, as base64 PNG


class Manifest(Schema):
    """A study's settings and data, as stored in study.json. A `label-free` one has no grids, domains or seconds."""

    version: int = VERSION
    study: str
    profile: str
    config: Config
    grids: tuple[Grid, ...] = ()
    domains: dict[str, DomainSummary] = Field(default_factory=dict)
    machine: str
    seconds: float = 0.0


S = TypeVar("S", bound=Schema)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.jsonl"
        self._reference = path / "reference.jsonl"
        self._manifest = path / "study.json"
        self._lock = FileLock(path / ".records.lock")  # several processes may add to the files

    def manifest(self) -> Manifest:
        return _parse(Manifest, _text(self._manifest), str(self._manifest))

    def resumed(self, asked: Manifest) -> Manifest | None:
        """Return the stored manifest, or None for a new folder. Raise if its settings differ from `asked`."""
        if not self._manifest.exists():
            if _text(self.results).strip() or _text(self._reference).strip():
                raise InputError(f"{self.path} has results but no study.json. Choose another folder.")
            return None
        old = self.manifest()
        if (old.study, old.profile, old.config) != (asked.study, asked.profile, asked.config):
            raise InputError(f"{self.path} holds a {old.study} study with other settings ({old.profile}). {ELSEWHERE}")
        return old

    def save(self, manifest: Manifest) -> None:
        write_text(self._manifest, manifest.model_dump_json(indent=1))

    def add_seconds(self, seconds: float) -> None:
        with self._lock:
            manifest = self.manifest()
            self.save(manifest.model_copy(update={"seconds": manifest.seconds + seconds}))

    def records(self) -> list[Record]:
        return read_records(Record, self.results) + read_records(Record, self._reference)

    def add(self, record: Record) -> None:
        """Append a record. The file is replaced atomically, so a kill can never leave half a line."""
        file = self._reference if record.grid == REFERENCE else self.results
        with self._lock:
            write_text(file, f"{_text(file).strip()}\n{record.model_dump_json()}\n".lstrip())


def read_records(schema: type[S], file: Path) -> list[S]:
    lines = enumerate(_text(file).split("\n"), start=1)
    return [_parse(schema, line, f"{file}, line {number}") for number, line in lines if line.strip()]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _parse(schema: type[S], text: str, where: str) -> S:
    try:
        fields = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(f"{where} is damaged: {brief(error)}. Remove it to have it made again.") from None
    if fields.get("version") != VERSION:
        raise InputError(f"{where} has format {fields.get('version')}, which this release cannot read.")
    return schema.parse(fields, where)
