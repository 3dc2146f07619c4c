"""A folder of adapters, followed as it changes."""

import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from acclimate.data.raw import file_version
from acclimate.model import AUTO, Adaptable, Domain, formats
from acclimate.model.saving import read_adapter
from acclimate.serving.records import Counters, Window
from acclimate.summaries.signature import Router
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, lacks_memory, one_line

POLL_SECONDS = 1.0
MAX_POLLS = 60  # between two tries of a file whose contents were refused
log = logging.getLogger("acclimate.serve")


def _on_one_line(record: logging.LogRecord) -> bool:
    """Keep a log message on one line, so that a name from a file or a client cannot forge further entries."""
    record.msg = one_line(record.getMessage())
    record.args = ()
    return True


log.addFilter(_on_one_line)


@dataclass(frozen=True, eq=False)
class Deployed:
    """One served domain and its metrics. A request holds it throughout, so it never sees the file change."""

    name: str
    domain: Domain
    digest: str  # of the adapter's tensors; for the source, of the model's
    window: Window = field(default_factory=Window)
    counters: Counters = field(default_factory=Counters)


class Snapshot(NamedTuple):
    """The state of the fleet at one moment."""

    deployed: Mapping[str, Deployed]
    router: Router
    unreadable: frozenset[str]  # names not served because of an OS error or a lack of memory, which may pass


Target = Deployed | Snapshot  # what a request names: one domain, or for "auto" all of them


@dataclass(frozen=True)
class _Attempt:
    """The last attempt at a file."""

    version: object
    problem: str | None = None
    transient: bool = False  # whether the fault was an OS error or a lack of memory
    pause: int = 0  # the polls between this attempt and the next
    due: float = float("inf")  # the poll at which to try again


class Fleet:
    """The served domains. `now` is replaced atomically, so any thread may read it. Only one calls `refresh`."""

    def __init__(self, model: Adaptable, folder: Path | None) -> None:
        if folder is not None and not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Make it, and put adapters in it at any time.")
        self.model = model
        self.refused = 0
        # Once true it stays true: a file that no replica can read must not take all of them out of service.
        self.ready = False
        self._folder = folder
        self._own = {
            name: Deployed(name, model.domain(name), self._digest(model.domain(name))) for name in model.domains
        }
        self.now = _snapshot(self._own, frozenset())
        self._attempts: dict[str, _Attempt] = {}
        self._missing: set[str] = set()
        self._polls = 0
        self.stopping = threading.Event()
        self.refresh()

    def follow(self) -> None:
        """Poll the folder until `stopping` is set. Unlike a watcher, this works on network drives and volumes."""
        while not self.stopping.wait(POLL_SECONDS):
            try:
                self.refresh()
            except Exception as error:  # such as a lack of memory; the next round tries again
                log.warning("Cannot follow the adapters' folder: %r", error)

    def refresh(self) -> None:
        try:
            found = self._files()
        except OSError as error:
            log.warning("Cannot read %s, so nothing changes: %s", self._folder, error.strerror)
            return
        self._polls += 1
        deployed = dict(self.now.deployed)
        attempts = {name: last for name, last in self._attempts.items() if name in found}
        for name, path in found.items():
            if self.stopping.is_set():
                return
            version = file_version(path)
            last = attempts.get(name)
            if last is None or last.version != version or last.due <= self._polls:
                attempts[name] = self._deploy(path, version, last, deployed)
        # A file that is deleted and copied anew is away for a moment, so it has to be missed twice.
        missing = deployed.keys() - self._own.keys() - found.keys()
        for name in missing & self._missing:
            del deployed[name]
            log.info("No longer serving '%s'.", name)
        unreadable = frozenset(name for name, last in attempts.items() if last.transient and name not in deployed)
        if (deployed, unreadable) != (self.now.deployed, self.now.unreadable):
            self.now = _snapshot(deployed, unreadable)
        self._attempts = attempts
        self._missing = missing
        self.ready = self.ready or not unreadable

    @property
    def failing(self) -> int:
        """The number of files in the folder whose current version was refused."""
        return sum(last.problem is not None for last in self._attempts.values())

    def _files(self) -> dict[str, Path]:
        """Return the adapter files by stem. They are not stat-ed, as a failed stat does not mean that one is gone."""
        if self._folder is None:
            return {}
        paths = (self._folder / name for name in sorted(os.listdir(self._folder)))  # noqa: PTH208
        return {path.stem: path for path in paths if path.suffix.lower() == ".safetensors" and path.name[0] != "."}

    def _deploy(self, path: Path, version: object, last: _Attempt | None, deployed: dict[str, Deployed]) -> _Attempt:
        """Try to deploy a file into `deployed`. A refused file is retried, as a failing disk may return wrong bytes."""
        name = path.stem
        try:
            domain = self._read(path)
        except Exception as error:  # whatever a file holds, the others keep serving
            problem = error.strerror if isinstance(error, OSError) and error.strerror else str(error) or repr(error)
            again = last is not None and (last.version, last.problem) == (version, problem)
            if not again:
                self.refused += 1
                kept = " The old adapter keeps serving." * (name in deployed)
                log.warning("Refused %s: %s.%s", path.name, problem.rstrip("."), kept)
            transient = isinstance(error, OSError) or lacks_memory(error)
            pause = min(2 * last.pause, MAX_POLLS) if last and again and not transient else 1
            return _Attempt(version, problem, transient, pause, self._polls + pause)
        digest = self._digest(domain)
        old = deployed.get(name)
        counters = old.counters if old else Counters()
        window = old.window if old and old.digest == digest else Window()  # it lasts as long as the weights do
        deployed[name] = Deployed(name, domain, digest, window, counters)
        log.info("Serving '%s' with the adapter %s.", name, digest[:12])
        return _Attempt(version)

    def _read(self, path: Path) -> Domain:
        if path.stem == AUTO or path.stem in self._own:
            raise InputError(f"The name '{path.stem}' is taken or reserved.")
        if path.stem.encode(errors="replace").decode() != path.stem:
            raise InputError("Its name is not UTF-8, so no request could name it.")
        if path.exists() and not path.is_file():
            raise InputError("It is not a file.")
        # From a private copy: reading maps the file, and one that is cut short meanwhile would kill the process.
        with tempfile.TemporaryDirectory() as folder:
            try:
                return read_adapter(self.model, shutil.copyfile(path, Path(folder, path.name)))
            except InputError as error:
                raise InputError(str(error).replace(folder, str(path.parent))) from error

    def _digest(self, domain: Domain) -> str:
        return formats.digest(self.model.net.state_dict() if domain.adapter is None else domain.adapter.saved())


def _snapshot(deployed: Mapping[str, Deployed], unreadable: frozenset[str]) -> Snapshot:
    signatures = {name: one.domain.signature for name, one in deployed.items() if one.domain.signature}
    return Snapshot(deployed, Router(signatures, SOURCE), unreadable)
