"""The benchmark's folder: a manifest, and a record for each method at each site. The report reads nothing else."""

from pathlib import Path

from filelock import FileLock

from acclimate.studies.config import Config
from acclimate.studies.records import VERSION, append_line, parse_lines, parse_record
from acclimate.support.schema import Schema

NAME = "label-free"


class SiteRecord(Schema):
    version: int = VERSION
    site: str
    half: str
    net: str
    mix: str
    shifted: bool
    images: int  # that the method saw
    method: str
    seed: int
    accuracy: float
    verdict: str | None = None
    chosen: str | None = None
    seconds: float = 0.0  # for "base", of predicting the images that methods see


class SitesManifest(Schema):
    version: int = VERSION
    study: str
    profile: str
    config: Config
    machine: str


class SitesFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.results, self.manifest_file = path, path / "results.jsonl", path / "study.json"

    @property
    def manifest(self) -> SitesManifest | None:
        if not self.manifest_file.exists():
            return None
        return parse_record(SitesManifest, self.manifest_file.read_text("utf-8", "replace"), str(self.manifest_file))

    @property
    def records(self) -> list[SiteRecord]:
        return parse_lines(SiteRecord, self.results)

    def add(self, record: SiteRecord) -> None:
        with FileLock(self.path / ".records.lock"):
            append_line(self.results, record)
