"""The report of a stored `label-free` folder, whose study can no longer be run."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import ConfigDict

from acclimate.studies.records import Folder, read_records
from acclimate.studies.report import Report, Section, Table, write_report
from acclimate.support.errors import InputError
from acclimate.support.schema import Schema

NAME = "label-free"


class SiteRecord(Schema):
    """The reported fields of a stored record."""

    model_config = ConfigDict(extra="ignore")

    site: str
    half: str
    method: str
    seed: int
    accuracy: float
    verdict: str | None = None
    chosen: str | None = None
    seconds: float = 0.0


def report_stored(out: Path) -> dict[str, Any]:
    """Write the folder's report again, and return what `study` returns."""
    folder = Folder(out)
    if not folder.results.is_file() or folder.manifest().study != NAME:
        raise InputError(f"{out} holds no {NAME} study. That study only opens stored folders, and runs no new cells.")
    records = read_records(SiteRecord, folder.results)
    parts = sorted({record.half for record in records})
    sections = [_section(part, [record for record in records if record.half == part]) for part in parts]
    write_report(out, folder.manifest(), records, Report("Adapting without labels", [], sections))
    return {"report": str(out / "report.html"), "results": str(folder.results), "records": len(records), "claims": []}


def _section(part: str, records: list[SiteRecord]) -> Section:
    bases = {(record.site, record.seed): record.accuracy for record in records if record.method == "base"}
    gains = defaultdict(list)
    for record in records:
        if record.method != "base" and (record.site, record.seed) in bases:
            gains[record.method].append(100 * (record.accuracy - bases[record.site, record.seed]))
    means = [[method, str(len(own)), f"{fmean(own):+.1f}", f"{min(own):+.1f}"] for method, own in gains.items()]
    rows = [
        [r.site, r.method, str(r.seed), f"{100 * r.accuracy:.1f}", r.verdict or "", r.chosen or ""] for r in records
    ]
    tables = [
        Table("Gains over the base, in points.", ["Method", "Runs", "Mean gain", "Worst gain"], means),
        Table("Each record.", ["Site", "Method", "Seed", "Accuracy", "Verdict", "Chosen"], rows),
    ]
    return Section(f"The part '{part}'", "Each site is scored on the images that it was adapted to.", tables=tables)
