"""What a study's jobs share: decoded data, and trained models that are kept between runs."""

import base64
import hashlib
import io
import math
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from acclimate.api.scoring import evaluate
from acclimate.api.training import STEPS, train
from acclimate.api.untrained import untrained
from acclimate.data import readers
from acclimate.data.finding import find
from acclimate.data.images import CPU, Images
from acclimate.data.loading import Data
from acclimate.data.noise import Noise
from acclimate.engine.inputs import load_inputs
from acclimate.engine.loop import fit
from acclimate.engine.settings import Settings
from acclimate.model import Adaptable, formats
from acclimate.model.opening import load, resolve_net
from acclimate.objectives import Supervised
from acclimate.reports.pages import to_pil
from acclimate.studies.config import Config, Domain
from acclimate.studies.jobs import Job
from acclimate.studies.records import Cell, DomainSummary, Record
from acclimate.support import SOURCE
from acclimate.support.errors import InputError

SAMPLES = 12
SAMPLE_HEIGHT = 96
BATCH_SIZE = 64
BATCH_STATISTICS_SIZE = 128  # the paper's code normalised test batches of this size by their own statistics
# Work is counted in forward passes of one image. Gradients cost one for the inputs, and one for the weights.
FORWARD, ADAPTER, FULL = 1, 2, 3


class Workspace:
    """A study's data, loaded for one net, and the paths of its trained models.

    Every domain is read with the classes of the domain `first`. `run` holds the device and precision.
    """

    def __init__(
        self, folder: Path, config: Config, domains: Mapping[str, Domain], first: str, run: dict[str, Any]
    ) -> None:
        specs = {spec for domain in domains.values() for spec in (domain.train, domain.test) if spec}
        if problems := [problem for spec in sorted(specs) if (problem := unavailable(spec))]:
            raise InputError("The study lacks data.\n" + "\n".join(f"  {problem}" for problem in problems))
        self.config = config
        self.run = run
        self.net = resolve_net(config.net)
        self.train: dict[str, Images] = {}
        self.test: dict[str, Images] = {}
        self._folder = folder
        self._template, _ = untrained(Data(domains[first].train, limit=1), self.net, seed=0)
        if "accuracy" not in self._template.task.units:
            raise InputError(f"The studies compare accuracies, and this net's task is '{self._template.task.name}'.")

        @cache
        def read(spec: str, limit: int | None) -> Images:
            return load_inputs(self._template, Data(spec, limit=limit), labelled=True, seed=0)

        for name, domain in domains.items():
            train = read(domain.train, config.train_images)
            if domain.test:
                test = read(domain.test, config.test_images)
            elif len(train) < 5:
                raise InputError(f"{domain.train} has too few images to set some aside for testing.")
            else:
                mixed = train.shuffled("test split")
                train = mixed[len(mixed) // 5 :]
                test = mixed[: len(mixed) // 5][: config.test_images]
            noise = Noise.parse(domain.noise) if domain.noise else None
            self.train[name] = replace(train, noise=noise)
            self.test[name] = replace(test, noise=noise)

    def summary(self, name: str) -> DomainSummary:
        """Return the domain's sizes, a digest of its labels, and a strip of its images."""
        train, test = self.train[name], self.test[name]
        images = next(train.shuffled("samples")[:SAMPLES].batches(SAMPLES, CPU)).clamp(0, 1)
        strip = to_pil(torch.cat(list(images), dim=2))
        png = io.BytesIO()
        strip.thumbnail((strip.width, SAMPLE_HEIGHT))
        strip.save(png, "PNG")
        return DomainSummary(
            train_images=len(train),
            test_images=len(test),
            digest=formats.digest({"train": train.labels, "test": test.labels})[:16],
            samples=base64.b64encode(png.getvalue()).decode(),
        )

    def file(self, seed: int, *names: str) -> Path:
        """A readable path that is safe for any names, and differs whenever they do."""
        slug = re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(names)).strip(".-")[:80]
        digest = hashlib.sha256(repr(names).encode()).hexdigest()[:6]
        return self._folder / "runs" / f"seed-{seed}" / f"{slug}-{digest}.safetensors"

    def options(self, table: Mapping[str, Any], seed: int, file: Path, batch_size: int = BATCH_SIZE) -> dict[str, Any]:
        """The keywords of a run that will be saved as `file`.

        The papers' nets, which go by name, keep `batch_size` whatever they cost. Users' models get their defaults.
        """
        fixed = {"batch_size": batch_size} if isinstance(self.net, str) else {}
        return {**fixed, **table, **self.run, "seed": seed, "checkpoint": file.with_suffix(".checkpoint")}

    def source_job(self, domain: str, table: Mapping[str, Any], seed: int, file: Path) -> Job:
        """Return the job that trains the net on a domain with the settings in `table`, and saves it as `file`."""

        def run() -> None:
            train(self.train[domain], self.net, **self.options(table, seed, file)).save(file)

        seconds = images_seen(table) * FULL * self.pass_seconds
        return Job(f"train {self.config.net} on {domain}", run, seconds, file=file)

    def score(self, cell: Cell, model: Adaptable, domain: str, **fields: Any) -> Record:
        """Test one of the model's domains, and return the cell's record with these further `fields`."""
        options: dict[str, Any] = {"statistics": cell.statistics, **self.run}
        if cell.statistics == "batch":
            options["batch_size"] = BATCH_STATISTICS_SIZE
        # The default seed fixes the test noise once for all runs.
        score = evaluate(model, self.test[cell.tested], domain, **options)
        return Record(**dict(cell), accuracy=score.accuracy, images=score.images, **fields)

    def open(self, file: Path) -> Adaptable:
        return load(file, self._template.bare().net)

    @cached_property
    def pass_seconds(self) -> float:
        """The time of one unit of work, from a few training steps with the study's own network and data."""
        brief = self.config.adapt.get("steps", math.inf) <= 16  # then the estimate must not take longer than the runs
        timed, batch = (2, 16) if brief else (8, BATCH_SIZE)
        data = {SOURCE: next(iter(self.train.values()))[: timed * batch]}
        settings = {**self.run, "backbone": "source", "batch_size": batch, "calibration": 0}
        for steps in (1, timed):  # the first call also pays for imports and kernel selection
            start = time.perf_counter()
            fit(self._template.bare(), data, [Supervised(SOURCE)], steps=steps, **settings)
        return (time.perf_counter() - start) / (timed * batch * FULL)


def images_seen(table: Mapping[str, Any]) -> int:
    """Return the number of images that a run with these settings trains on."""
    settings = Settings.parse({"steps": STEPS, **table}, "Settings")
    return settings.steps * settings.batch_size


def unavailable(spec: str) -> str | None:
    """Return the reason why the data cannot be opened, or None if it can."""
    try:
        readers.read(find(spec), "train")
    except InputError as error:
        return str(error)
    return None


def synthetic() -> str:
    """Return "synth" if either split of SYNTH is present, or else "rendered"."""
    return "rendered" if unavailable("synth:train") and unavailable("synth:test") else "synth"
