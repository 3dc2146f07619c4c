"""The benchmark of methods without labels: other people's networks, real shifts and uneven class mixes."""

from pathlib import Path
from typing import Any

from acclimate.engine.runtime import Runtime
from acclimate.studies.config import Config
from acclimate.studies.label_free.records import NAME, SitesFolder, SitesManifest
from acclimate.studies.label_free.report import describe
from acclimate.studies.label_free.running import chosen_sites, complete
from acclimate.studies.records import study_in
from acclimate.studies.report import Report, write_page
from acclimate.support import parallel
from acclimate.support.errors import InputError
from acclimate.support.files import write_text

PROFILES: dict[str, dict[str, Any]] = {"quick": {}, "cpu": {}, "paper": {}}


def run(out: Path, profile: str, config: Config, seeds: range, settings: dict[str, Any]) -> tuple[Report, int]:
    """Complete the folder and write its page. Returns the report and the number of records."""
    folder, sites = SitesFolder(out), chosen_sites(config, profile)
    old = folder.manifest if study_in(out) == NAME else None
    if study_in(out) and (old is None or (old.profile, old.config) != (profile, config)):
        raise InputError(f"{out} holds a {study_in(out)} study with other settings. Choose another folder.")
    manifest = old or SitesManifest(
        study=NAME, profile=profile, config=config, machine=Runtime.choose(**settings).describe()
    )
    write_text(folder.manifest_file, manifest.model_dump_json(indent=1))
    complete(folder, config, sites, seeds, settings)
    records = folder.records
    report = describe(records)
    if parallel.rank() == 0:
        write_page(out, report, manifest, sorted({r.seed for r in records}), sum(r.seconds for r in records))
    return report, len(records)
