"""What a study's jobs share: decoded data, and trained models that are kept between runs."""

import base64
import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from acclimate.api.training import untrained
from acclimate.data import readers
from acclimate.data.finding import find
from acclimate.data.images import CPU, Images
from acclimate.data.loading import Data
from acclimate.data.noise import Noise
from acclimate.engine.inputs import load_inputs
from acclimate.model import Adaptable, formats
from acclimate.model.opening import resolve_net
from acclimate.studies.config import Config, Domain
from acclimate.studies.records import DomainFacts
from acclimate.support.errors import InputError

SAMPLES = 12
SAMPLE_HEIGHT = 96


class Workspace:
    """`run` holds the device and precision."""

    def __init__(self, folder: Path, config: Config, domains: Mapping[str, Domain], run: dict[str, Any]) -> None:
        self.config, self.run = config, run
        self._folder, self._domains = folder, domains
        self.train: dict[str, Images] = {}
        self.test: dict[str, Images] = {}
        self._others: dict[str, Workspace] = {}

    @cached_property
    def net(self) -> str | Adaptable:
        return resolve_net(self.config.net)

    def load(self, first: str) -> dict[str, DomainFacts]:
        """Read every domain, with the classes of `first`. All missing data is named at once."""
        specs = {spec for d in self._domains.values() for spec in (d.train, d.test) if spec}
        if problems := [problem for spec in sorted(specs) if (problem := unavailable(spec))]:
            raise InputError("The study lacks data.\n" + "\n".join(f"  {problem}" for problem in problems))
        self._template, _ = untrained(Data(self._domains[first].train, limit=1), self.net, seed=0)
        if not self._template.task.categorical:
            raise InputError(f"The studies compare accuracies, and this net's task is '{self._template.task.name}'.")
        loaded: dict[tuple[str, int | None], Images] = {}

        def read(spec: str, limit: int | None) -> Images:
            if (spec, limit) not in loaded:
                model = self._template
                data = Data(spec, limit=limit)
                loaded[spec, limit] = load_inputs(model, data, labelled=True, seed=0)
            return loaded[spec, limit]

        for name, domain in self._domains.items():
            train = read(domain.train, self.config.train_images)
            if domain.test:
                test = read(domain.test, self.config.test_images)
            elif len(train) < 5:
                raise InputError(f"{domain.train} has too few images to set some aside for testing.")
            else:
                mixed, count = train.shuffled("test split"), len(train) // 5
                train, test = mixed[count:], mixed[:count][: self.config.test_images]
            noise = Noise.parse(domain.noise) if domain.noise else None
            self.train[name], self.test[name] = replace(train, noise=noise), replace(test, noise=noise)
        return {name: _facts(self.train[name], self.test[name]) for name in self._domains}

    def with_net(self, net: str | None) -> "Workspace":
        """The same domains, as another net takes them."""
        if net is None:
            return self
        if net not in self._others:
            self._others[net] = Workspace(
                self._folder, self.config.model_copy(update={"net": net}), self._domains, self.run
            )
            self._others[net].load(next(iter(self._domains)))
        return self._others[net]

    def scratch_model(self) -> Adaptable:
        return self._template.bare()

    def file(self, seed: int, *names: str) -> Path:
        """A readable path that is safe for any names, and differs whenever they do."""
        slug = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(names)).strip(".-")[:80]
        digest = hashlib.sha256(repr(names).encode()).hexdigest()[:6]
        return self._folder / "runs" / f"seed-{seed}" / f"{slug}-{digest}.safetensors"

    def options(self, table: Mapping[str, Any], seed: int, file: Path) -> dict[str, Any]:
        """The keywords of a run that will be saved as `file`."""
        return {**table, **self.run, "seed": seed, "checkpoint": file.with_suffix(".checkpoint")}


def unavailable(spec: str) -> str | None:
    """Why the data cannot be opened, if it cannot."""
    try:
        readers.read(find(spec), "train")
    except InputError as error:
        return str(error)
    return None


def synthetic() -> str:
    """SYNTH if any of it is present."""
    return "rendered" if unavailable("synth:train") and unavailable("synth:test") else "synth"


def _facts(train: Images, test: Images) -> DomainFacts:
    images = next(train.shuffled("samples")[:SAMPLES].batches(SAMPLES, CPU)).clamp(0, 1).expand(-1, 3, -1, -1)
    pixels = (torch.cat(list(images), dim=2).permute(1, 2, 0) * 255).round().byte()
    strip, png = Image.fromarray(pixels.numpy()), io.BytesIO()
    strip.thumbnail((strip.width, SAMPLE_HEIGHT))
    strip.save(png, "PNG")
    return DomainFacts(
        train_images=len(train),
        test_images=len(test),
        digest=formats.digest({"train": train.labels, "test": test.labels})[:16],
        samples=base64.b64encode(png.getvalue()).decode(),
    )
