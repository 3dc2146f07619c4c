"""Studies: resumable sets of runs that end in a report."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision
from acclimate.studies import digits, label_free, noise, transfer, unsupervised
from acclimate.studies.base import Study
from acclimate.studies.config import resolve
from acclimate.studies.records import Folder, Manifest, Record, read_records
from acclimate.support import parallel
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike, check_writable

STUDIES: dict[str, Study] = {
    "digits": digits.STUDY,
    "noise": noise.STUDY,
    "unsupervised": unsupervised.STUDY,
    "transfer": transfer.STUDY,
}


def study(
    name: str,
    out: PathLike,
    *,
    profile: str = "cpu",
    seeds: int = 1,
    seed: int = 0,
    config: PathLike | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    cells: Sequence[str] = (),
) -> dict[str, Any]:
    """Run the cells of a study that its folder does not hold yet, then write its report.

    Args:
        name: "digits", "noise", "unsupervised" or "transfer".
        out: The study's folder.
        profile: The study's size: "quick", "cpu" or "paper".
        seeds: The number of seeds, counted from `seed`.
        config: A TOML file with your own domains, network or settings.
        cells: Names or patterns, such as "gaussian from low/*", of the only cells to run.

    Returns:
        The paths of the "report" and the "results", the number of "records", and the "claims" with their verdicts.

    Example:
        >>> acclimate.study("digits", "runs/digits", profile="quick")
    """
    if name == label_free.NAME:
        return label_free.report_stored(Path(out))
    if name not in STUDIES:
        raise InputError(f"Unknown study '{name}'. The studies are: {listing(STUDIES)}.")
    if seeds < 1 or seed < 0:
        raise InputError("A study needs at least one seed, and seeds start at 0.")
    chosen = STUDIES[name]
    patterns = [cells] if isinstance(cells, str) else cells
    resolved = resolve(chosen.profiles, profile, config)
    machine = Runtime.choose(device, precision).describe()
    asked = Manifest(study=name, profile=profile, config=resolved, machine=machine)
    out = check_writable(Path(out, "report.html")).parent
    out.mkdir(parents=True, exist_ok=True)
    folder = Folder(out)
    run = {"device": device, "precision": precision}
    try:
        with FileLock(out / ".lock", timeout=0) if parallel.rank() == 0 else nullcontext():
            report = chosen.complete(folder, asked, range(seed, seed + seeds), patterns, run)
    except Timeout:
        raise InputError(f"Another study is running in {out}. Wait for it, or choose another folder.") from None
    return {
        "report": str(out / "report.html"),
        "results": str(folder.results),
        "records": len(read_records(Record, folder.results)),
        "claims": [claim._asdict() for claim in report.claims],
    }
