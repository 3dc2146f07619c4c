"""`adapt_sites`: an adapter for each folder of a folder."""

import contextlib
import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from acclimate.api.adapting import adapt
from acclimate.data.loading import Data
from acclimate.data.text import write_table
from acclimate.data.walking import JUNK
from acclimate.model import Adaptable
from acclimate.model.saving import read_adapter
from acclimate.support import parallel, progress
from acclimate.support.errors import InputError, TrainingError, with_place
from acclimate.support.files import PathLike, check_writable, discarding_last, write_text

TABLE = "verdicts.csv"
COLUMNS = ("site", "status", "verdict", "method", "images", "before", "after", "seconds", "note")


def adapt_sites(model: Adaptable, sites: PathLike | Data, out: PathLike, **options: Any) -> list[dict[str, Any]]:
    """Adapt to each folder in `sites`, and save SITE.safetensors and one table, verdicts.csv, in the folder `out`.

    `options` are `adapt`'s. `start` may be a folder of earlier adapters, and `report` a folder for the pages. A site
    that already has an adapter of this model is "kept", and one that cannot be adapted has "failed". Several processes
    share the sites out. `model` stays as it is. Returns the table's rows.
    """
    data, out = sites if isinstance(sites, Data) else Data(sites), Path(out)
    root = Path(data.source)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder of site folders.")
    if data.labels or data.masks or options.get("backbone", "frozen") != "frozen":
        raise InputError("Sites share one frozen backbone, and each keeps its labels or masks in its own folder.")
    folders = [path for path in sorted(root.iterdir()) if not path.name.startswith(JUNK) and not path.is_file()]
    if not (folders := [path for path in folders if path.resolve() != out.resolve()]):
        raise InputError(f"{root} holds no folders. Give each site its own.")
    if (start := options.get("start")) and not Path(start).exists():
        raise InputError(f"{start} does not exist.")
    check_writable(out / TABLE)

    began = time.time()
    parallel.wait()
    with parallel.alone():
        for folder in folders:
            record = _record_of(out, folder)
            with contextlib.suppress(Timeout), FileLock(record.with_suffix(".lock"), timeout=0):
                if (
                    not record.is_file() or json.loads(record.read_bytes())["at"] < began
                ):  # or another process was first
                    row = _row(model, replace(data, source=folder), out, options)
                    write_text(record, json.dumps(row | {"at": time.time()}))
    parallel.wait()
    rows = []
    for folder in folders:
        with FileLock(_record_of(out, folder).with_suffix(".lock")):  # another command may still be on it
            row = json.loads(_record_of(out, folder).read_bytes())
        rows.append({column: row[column] for column in COLUMNS})
    if parallel.rank() == 0:
        write_table(out / TABLE, COLUMNS, ([_cell(row[column]) for column in COLUMNS] for row in rows))
    return rows


def _row(model: Adaptable, data: Data, out: Path, options: dict[str, Any]) -> dict[str, Any]:
    name = data.source.name
    file, row = out / f"{name}.safetensors", dict.fromkeys(COLUMNS) | {"site": name}
    try:
        if file.exists():
            return _kept(model, file, _record_of(out, data.source), row)
        progress.note(f"Adapting to {name}.")
        own, options = model.on(model.device), dict(options)
        if (start := options.get("start")) and Path(start).is_dir():
            options["start"] = old if (old := Path(start, file.name)).exists() else None
        if options.get("report"):
            options["report"] = Path(options["report"], f"{name}.html")
        with discarding_last():
            result = adapt(
                own, data, name, checkpoint=_record_of(out, data.source).with_suffix(".checkpoint"), **options
            )
            own.save_adapter(name, file)
    except Exception as error:  # one bad site must not stop the others
        note = str(error) if isinstance(error, InputError | TrainingError) else with_place(error)
        return row | {"status": "failed", "note": note}
    before, after = (next(iter(side.metrics.values()), None) for side in (result.before, result.after))
    facts = {column: value for column, value in asdict(result).items() if column in COLUMNS}
    return row | facts | {"status": "adapted", "before": before, "after": after, "note": " ".join(result.warnings)}


def _kept(model: Adaptable, file: Path, record: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Any other file is refused and left alone: it may be what a server of an earlier base is using."""
    training = read_adapter(model, file).training
    old = json.loads(record.read_bytes()) if record.is_file() else {}
    if old.get("status") in ("adapted", "kept"):
        return old | {"status": "kept"}
    return row | {key: training.get(key) for key in ("verdict", "method", "images")} | {"status": "kept"}


def _record_of(out: Path, folder: Path) -> Path:
    return out / ".sites" / f"{folder.name}.json"


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
