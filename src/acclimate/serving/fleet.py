"""A folder of adapters, followed as it changes."""

import logging
import shutil
import tempfile
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from acclimate.data.raw import file_version
from acclimate.model import AUTO, Adaptable, Domain, formats
from acclimate.model.saving import read_adapter
from acclimate.summaries.signature import route
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, printable

WINDOW = 200  # the latest images of a domain, on which its drift is measured
log = logging.getLogger("acclimate.serve")


@dataclass(frozen=True, eq=False)
class Deployed:
    """A request holds one from start to end, so it never sees a file change."""

    name: str
    domain: Domain
    digest: str  # of the adapter; for the source, of the model
    window: deque[tuple[list[float], int]] = field(default_factory=lambda: deque(maxlen=WINDOW))


class Fleet:
    """`deployed` is replaced whole, so any thread may read it. Only one calls `refresh`."""

    def __init__(self, model: Adaptable, folder: Path | None) -> None:
        if folder is not None and not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Make it, and put adapters in it at any time.")
        self.model, self._folder, self.refused = model, folder, 0
        self._own = {name: self._deployed(name, model.domain(name)) for name in model.domains}
        self.deployed: Mapping[str, Deployed] = self._own
        self._versions: Mapping[Path, object] = {}
        self._missing: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        """It polls, which unlike a watcher also works on network drives and a container's mounted volumes."""
        try:
            found = [path for path in self._folder.iterdir() if _is_adapter(path)] if self._folder else []
        except OSError as error:
            log.warning("Cannot read %s, so nothing changes: %s", self._folder, error.strerror)
            return
        deployed, versions = dict(self.deployed), {path: file_version(path) for path in sorted(found)}
        for path, version in versions.items():
            new = None if version == self._versions.get(path) else self._read(path)
            if new and (path.stem not in deployed or deployed[path.stem].digest != new.digest):
                deployed[path.stem] = new
                log.info("Serving '%s' with the adapter %s.", printable(path.stem), new.digest[:12])
        # A file that is deleted and copied anew is away for a moment, so it has to be missed twice.
        missing = deployed.keys() - self._own.keys() - {path.stem for path in found}
        for name in missing & self._missing:
            del deployed[name]
            log.info("No longer serving '%s'.", printable(name))
        self.deployed, self._versions, self._missing = deployed, versions, missing

    def routed(self, images: Tensor) -> list[Deployed]:
        deployed = self.deployed
        signatures = {name: d.domain.signature for name, d in deployed.items() if d.domain.signature}
        return [
            deployed[name] for name in (route(images, signatures, SOURCE) if signatures else [SOURCE] * len(images))
        ]

    def _read(self, path: Path) -> Deployed | None:
        # From a private copy: reading maps the file, and one that is cut short meanwhile would kill the process.
        with tempfile.TemporaryDirectory() as folder:
            try:
                if path.stem == AUTO or path.stem in self._own:
                    raise InputError(f"The name '{path.stem}' is taken or reserved.")
                return self._deployed(path.stem, read_adapter(self.model, shutil.copy(path, folder)))
            except Exception as error:  # whatever a file holds, the others keep serving
                self.refused += 1
                kept = " The old adapter keeps serving." * (path.stem in self.deployed)
                log.warning(
                    "%s", printable(f"Refused {path.name}: {str(error).replace(folder, str(path.parent))}{kept}")
                )
                return None

    def _deployed(self, name: str, domain: Domain) -> Deployed:
        tensors = self.model.net.state_dict() if domain.adapter is None else domain.adapter.saved()
        return Deployed(name, domain, formats.digest(tensors))


def _is_adapter(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors" and not path.name.startswith(".") and path.is_file()
