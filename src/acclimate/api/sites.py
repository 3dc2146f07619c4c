"""`adapt_sites`: an adapter for each folder of a folder. Like a build tool, it makes those that are out of date."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel

from acclimate.api.adapting import adapt
from acclimate.api.recipes import digest_of, file_digest, folder_digest, labels_digest, path_digest, shared_digest
from acclimate.data.loading import Data
from acclimate.data.text import write_table
from acclimate.data.walking import JUNK
from acclimate.methods.teacher.opening import open_teacher
from acclimate.model import Adaptable, formats
from acclimate.model.saving import read_adapter
from acclimate.support import parallel, progress
from acclimate.support.errors import InputError, TrainingError, with_place
from acclimate.support.files import PathLike, atomic, check_writable, discarding_last, write_text

TABLE = "verdicts.csv"
COLUMNS = ("site", "status", "verdict", "method", "images", "before", "after", "seconds", "note", "met")
RECORDS = ".sites"

Row = dict[str, Any]


class AdapterRecord(BaseModel):
    """What is known of an adapter that this command has written."""

    recipe: str | None  # None if an earlier release made it
    row: Row
    labels: str | None = None  # their digest, if the site had any


class Record(BaseModel):
    """A site's last table row, and its adapters by file digest. Each is recorded before its file is in place."""

    last: Row = {}
    made: dict[str, AdapterRecord] = {}
    seconds: float | None = None  # earlier releases stored the row alone, which has this if they made the adapter


def adapt_sites(model: Adaptable, sites: PathLike | Data, out: PathLike, **options: Any) -> list[Row]:
    """Adapt to each of many sites, and save their adapters. The model stays as it is.

    A site is "kept" if its adapter was made from the same files, model and options, and has "failed" if it cannot be
    adapted. Several processes share the sites.

    Args:
        sites: A folder with a subfolder for each site. As `Data`, its `labels` are a folder with each SITE.csv.
        out: The folder for each SITE.safetensors, and for the table verdicts.csv, whose rows are returned.
        **options: Those of `adapt`. `start` and `against` may be folders of earlier adapters, and `report` is a
            folder for the pages.

    Example:
        >>> rows = acclimate.adapt_sites(model, "sites", "adapters")
    """
    data = sites if isinstance(sites, Data) else Data(sites)
    out = Path(out)
    root = Path(data.source)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder of site folders.")
    if data.masks or options.get("backbone", "frozen") != "frozen":
        raise InputError("Sites share one frozen backbone, and each keeps its masks in its own folder.")
    if data.labels and not Path(data.labels).is_dir():
        raise InputError("With --sites, --labels is a folder that holds a sheet for each site, named SITE.csv.")
    others = out, data.labels, *(options.get(name) for name in ("report", "start", "against"))
    outputs = [Path(path).resolve() for path in others if isinstance(path, str | os.PathLike)]
    folders = [path for path in sorted(root.iterdir()) if not path.name.startswith(JUNK) and not path.is_file()]
    if not (folders := [path for path in folders if path.resolve() not in outputs]):
        raise InputError(f"{root} holds no folders. Give each site its own.")
    if (start := options.get("start")) and not Path(start).exists():
        raise InputError(f"{start} does not exist.")
    check_writable(out / TABLE)
    if options.get("teacher") is not None:
        options["teacher"] = open_teacher(options["teacher"], model, options.pop("prompt", None))
    shared = shared_digest(model, replace(data, labels=None), options)

    with _locked(out):
        _check_one_base(model, out)
        for folder in parallel.share(folders):
            site = replace(data, source=folder, labels=_labels_of(folder, data.labels))
            with parallel.alone():
                _update(model, site, out, options, shared)
        rows = [_read(_record_of(out, folder)).last for folder in folders]
        if parallel.rank() == 0:
            write_table(out / TABLE, COLUMNS, ([_cell(row.get(column)) for column in COLUMNS] for row in rows))
        parallel.wait()
    return rows


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Lock the output folder, or raise if another run has it. Rank 0 holds the lock for all processes."""
    with contextlib.ExitStack() as stack:
        taken = torch.zeros(1)
        if parallel.rank() == 0:
            try:
                stack.enter_context(FileLock(out / RECORDS / "run.lock", timeout=0))
            except Timeout:
                taken += 1
        if parallel.mean(taken):
            raise InputError(f"Another run is writing {out}. Wait for it, or choose another folder.")
        yield


def _check_one_base(model: Adaptable, out: Path) -> None:
    """Raise if `out` holds another base model's adapters, since no server could use all of a mixed folder."""
    examples = {}
    for file in out.glob("[!.]*.safetensors"):
        with contextlib.suppress(InputError):  # an unreadable file is reported by its own site
            header, _ = formats.read(file, formats.AdapterHeader)
            examples[header.base, header.meaning] = file
    for file in examples.values():
        try:
            read_adapter(model, file)
        except InputError as error:
            remedy = f"Write to another folder, with {out} as --start to save time."
            raise InputError(f"{out} holds adapters of another base model, such as {file.name}. {remedy}") from error


def _update(model: Adaptable, data: Data, out: Path, options: dict[str, Any], shared: str) -> None:
    path = _record_of(out, data.source)
    record = _read(path)
    file = out / f"{data.source.name}.safetensors"
    try:
        record.last = _current_row(model, data, file, record, options, shared)
    except Exception as error:  # one bad site must not stop the others
        note = str(error) if isinstance(error, InputError | TrainingError) else with_place(error)
        if file.exists():
            note += f" {file.name} stays as it was."
        record.last = dict.fromkeys(COLUMNS) | {"site": data.source.name, "status": "failed", "note": note}
    _write(path, record)


def _current_row(model: Adaptable, data: Data, file: Path, record: Record, options: dict[str, Any], shared: str) -> Row:
    name = data.source.name
    present = file_digest(file)
    if present and record.seconds is not None:
        read_adapter(model, file)
        record.made[present] = AdapterRecord(recipe=None, row={})
    record.seconds = None

    start = _file_for(file, options.get("start"))
    continues = start is not None and start.resolve() == file.resolve()
    # A site's own adapter changes with every run, so its digest would make each rerun adapt again.
    origin = "itself" if continues else start and file_digest(start)
    against = _file_for(file, options.get("against"))
    others = [path_digest(Path(path)) for path in (data.labels, against) if path]
    recipe = digest_of([shared, folder_digest(data.source, data.skip_unreadable), origin, *others])
    made = record.made.get(present or "")
    if made and made.recipe == recipe and (made.labels is None or made.labels == labels_digest(model, data, options)):
        return made.row | {"status": "kept"}
    if present and not made and not continues:
        raise InputError(
            f"This command did not make {file}, so it may not fit the site's images. "
            f"Remove it, or go on from it with --start {file.parent}."
        )

    progress.note(f"Adapting to {name}.")
    labels = labels_digest(model, data, options)
    work = _work_folder(file.parent / RECORDS / f"{name}.work", digest_of([recipe, present, labels]))
    options = options | {"start": start if start and start.exists() else None}
    if against:
        options["against"] = against if against.exists() else None  # a new site is compared with the base
    if options.get("report"):
        options["report"] = Path(options["report"], f"{name}.html")
    own = model.on(model.device)
    with discarding_last():
        result = adapt(own, data, name, checkpoint=work / "checkpoint", **options)
        own.save_adapter(name, work / "adapter")
        row = dict.fromkeys(COLUMNS) | {column: value for column, value in asdict(result).items() if column in COLUMNS}
        sides: tuple[Any, ...] = result.before, result.after
        notes = result.warnings
        if measured := result.comparison:
            sides = measured.best.base, measured.best.scores
            notes = [measured.recommendation, *measured.best.warnings, *notes]
        before, after = (side and next(iter(side.metrics.values()), None) for side in sides)
        row |= {"site": name, "status": "adapted", "before": before, "after": after, "note": " ".join(notes)}
        record.made = {present: made} if present and made else {}
        record.made[file_digest(work / "adapter") or ""] = AdapterRecord(recipe=recipe, row=row, labels=labels)
        _write(_record_of(file.parent, data.source), record)
        with atomic(file) as partial:
            shutil.copyfile(work / "adapter", partial)
    shutil.rmtree(work.parent, ignore_errors=True)
    return row


def _file_for(file: Path, given: object) -> Path | None:
    """Return the `given` file, or in a given folder the one with the site's name."""
    if not isinstance(given, str | os.PathLike) or not Path(given).exists():
        return None
    return Path(given, file.name) if Path(given).is_dir() else Path(given)


def _labels_of(site: Path, folder: PathLike | None) -> Path | None:
    """Return the site's sheet or export among the labels, or None if it has none."""
    named = (path for path in sorted(Path(folder).iterdir()) if site.name in (path.name, path.stem)) if folder else ()
    return next((path for path in named if path.suffix.lower() not in (".html", ".zip")), None)


def _work_folder(parent: Path, run: str) -> Path:
    """Create and return this run's checkpoint folder, and delete those of runs with other files or options."""
    folder = parent / run[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for other in set(parent.iterdir()) - {folder}:
        shutil.rmtree(other)
    return folder


def _record_of(out: Path, folder: Path) -> Path:
    return out / RECORDS / f"{folder.name}.json"


def _read(path: Path) -> Record:
    try:
        return Record(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return Record()


def _write(path: Path, record: Record) -> None:
    write_text(path, json.dumps(record.model_dump()))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else str(value)
