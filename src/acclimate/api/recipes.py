"""Digests of all that goes into a site's adapter. While they stay the same, it need not be made again."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from acclimate.adapters import Adapter, Norm
from acclimate.api.adapting import adapt, adapter_for
from acclimate.data.loading import Data
from acclimate.data.walking import walk_folders
from acclimate.engine.inputs import load_inputs
from acclimate.engine.settings import Settings
from acclimate.methods import METHODS
from acclimate.methods.teacher.running import digest_of_teacher
from acclimate.model import Adaptable, formats
from acclimate.summaries.duplicates import digests
from acclimate.support import SOURCE

WITHOUT_EFFECT = ("model", "data", "name", "report", "checkpoint", "monitor", "start", "replace", "settings")


def shared_digest(model: Adaptable, data: Data, options: Mapping[str, Any]) -> str:
    """Return a digest of the base model and of `adapt`'s options, leaving out the device and `start`."""
    call = inspect.signature(adapt).bind(model, data, **options)
    call.apply_defaults()
    given = {name: value for name, value in call.arguments.items() if name not in WITHOUT_EFFECT}
    settings = Settings.parse(call.arguments["settings"], "Settings")
    # A method fills in the settings that were not given, so only these two have the same default for all.
    named = (settings.model_fields_set | {"seed", "precision"}) - {"device"}

    kind = given["kind"]
    adapter = kind if isinstance(kind, Adapter) else adapter_for(kind, {}, given["method"], given["backbone"])
    given["kind"] = [adapter.kind, adapter.options(), formats.digest(adapter.tensors())]
    given["kind"] += ["never a filter"] * (kind is not None and isinstance(adapter, Norm))
    mixes = given["method"] == "infer" or given["bank"]
    given["bank"] = [model.digest(name) for name in model.adapted(given["bank"]) if mixes]
    if given["source"] is not None:
        source = load_inputs(model, given["source"], labelled=None, seed=settings.seed)
        given["source"] = [digests(source).tolist(), formats.digest({"labels": source.labels}), str(source.noise)]
    if isinstance(given["against"], Adaptable):
        given["against"] = digest_of_teacher(given["against"])
    if given["teacher"] is not None:
        given["teacher"] = digest_of_teacher(given["teacher"])

    profile = model.domain(SOURCE).profile
    base = [formats.fingerprint(model.net), model.classes, model.preprocessing, profile and profile.digest]
    readings = {name: reading.value for name, reading in model.readings.items()}
    # Defaults are left out, so that a release with a further option does not make every adapter anew.
    given = {name: value for name, value in given.items() if value != call.signature.parameters[name].default}
    reading = {field.name: repr(getattr(data, field.name)) for field in fields(data)[1:]}
    reading = {name: text for name, text in reading.items() if text != repr(getattr(Data(None), name))}
    return digest_of([base, readings, reading, given, settings.model_dump(include=named)])


def folder_digest(folder: Path, skip_unreadable: bool) -> str:
    """Return a digest of the names and bytes of a site's images, labels and masks. File times are ignored."""
    files = {path.relative_to(folder).as_posix(): path for path in walk_folders([folder], skip_unreadable)}
    real = folder.resolve()
    files["../labels"] = real.with_name(f"{real.name}_labels.txt")
    return digest_of({name: _if_readable(path) for name, path in files.items()})


def labels_digest(model: Adaptable, data: Data, options: Mapping[str, Any]) -> str | None:
    """Return a digest of a site's parsed labels, which outside files such as a class table can change, or None."""
    if options.get("unlabelled") or METHODS[options.get("method") or "auto"].labels == "never":
        return None
    labelled = load_inputs(model, data, labelled=None, seed=0).labelled()
    return digest_of([labelled.items, formats.digest({"labels": labelled.labels})]) if len(labelled) else None


def path_digest(path: Path) -> str | None:
    return folder_digest(path, True) if path.is_dir() else file_digest(path)


def file_digest(path: Path) -> str | None:
    """Return the file's SHA-256, or None if the path is not a file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def _if_readable(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None  # if the run needs it, decoding will name the fault
