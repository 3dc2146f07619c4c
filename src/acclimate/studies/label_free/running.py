"""Running each method at each site that a folder does not hold yet."""

import hashlib
import time
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock

import acclimate
from acclimate.api.adapting import adapt
from acclimate.api.profiling import profile
from acclimate.api.scoring import evaluate
from acclimate.engine.runtime import Runtime
from acclimate.engine.statistics import owned_layers
from acclimate.model import Adaptable
from acclimate.model.opening import load
from acclimate.studies.base import Study
from acclimate.studies.config import Config
from acclimate.studies.jobs import Job
from acclimate.studies.label_free import networks
from acclimate.studies.label_free.parts import every_site
from acclimate.studies.label_free.sites import Labelled, SitePlan, classes_of, plans, source_images
from acclimate.studies.records import Folder, Manifest, SiteCell, SiteRecord
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, TrainingError, listing
from acclimate.support.files import cache_folder, write_text

BASELINES = ("base", "adabn", "tent", "infomax")
AUTOS: dict[str, dict[str, Any]] = {"auto": {}, "auto, quick": {"effort": "quick"}, "auto, no profile": {}}
WITH_SOURCE = "auto, source"
AUTOS[WITH_SOURCE] = {}
TRAINING_STEPS = 800
PHOTO_STEPS = 16  # of tent and infomax: two passes over the site, where their default of six would double the study


class SitesStudy(Study[SiteCell, SiteRecord]):
    def cells(self, manifest: Manifest, seed: int) -> list[SiteCell]:
        known = [*BASELINES, *AUTOS]
        wanted = manifest.config.methods or known
        if unknown := set(wanted) - set(known):
            raise InputError(f"The study has no '{min(unknown)}'. Choose among: {listing(known)}.")
        methods = [name for name in known if name == "base" or name in wanted]
        # The sites that are neither fitted nor reported on are spared the costliest method.
        pairs = [(plan, method) for plan in _sites(manifest) for method in methods]
        return [SiteCell(plan.name, name, seed) for plan, name in pairs if (plan.part, name) != ("report", WITH_SOURCE)]

    def name_of(self, cell: SiteCell) -> str:
        return f"{cell.grid}/{cell.method}"

    def prepare(
        self, folder: Folder[SiteRecord], manifest: Manifest, todo: list[SiteCell], run: dict[str, Any]
    ) -> Iterator[Job[SiteRecord]]:
        folder.save(manifest)
        sites = {plan.name: plan for plan in _sites(manifest)}
        for (seed, name), cells in groupby(todo, lambda cell: (cell.seed, cell.grid)):
            methods = [cell.method for cell in cells]
            yield Job(name, partial(_run, sites[name], methods, seed, manifest.config, run))


def _sites(manifest: Manifest) -> list[SitePlan]:
    """The daily profile stays in the tuning half, so that the other half is seen rarely."""
    tasks = manifest.config.tasks
    sites = every_site()
    if tasks:
        sites = [plan for plan in sites if any(text in plan.name for text in tasks)]
    elif manifest.profile == "quick":
        sites = [plan for plan in sites if plan.half == "tune" and plan.net in networks.SMALL][::5]
    if not sites:
        raise InputError(f"No site's name contains {listing(tasks)}. One is '{next(plans('tune')).name}'.")
    return sites


def _run(plan: SitePlan, methods: list[str], seed: int, config: Config, run: dict[str, Any]) -> Iterator[SiteRecord]:
    """The baselines are kept in the cache, so that after a change to auto a new folder has only auto to run."""
    images: Labelled | None = None
    for method in methods:
        key = _key(plan, method, seed, config.train, config.adapt, Runtime.choose(**run).describe(), _code())
        kept = cache_folder() / "label-free" / f"{key}.json"
        if method in BASELINES and kept.is_file():
            yield SiteRecord.model_validate_json(kept.read_text("utf-8"))
            continue
        model = network(plan.half, plan.source, plan.net, config.train.get("steps", TRAINING_STEPS))
        images = images or plan.images()
        record = _measure(model, plan, images, method, seed, {**config.adapt, **run})
        if method in BASELINES:
            write_text(kept, record.model_dump_json())
        yield record


def _measure(
    original: Adaptable, plan: SitePlan, images: Labelled, method: str, seed: int, settings: dict[str, Any]
) -> SiteRecord:
    model = original.on(original.device)
    seen = images[0][: plan.seen]
    facts: dict[str, Any] = {}
    domain = SOURCE
    start = time.perf_counter()
    if method == "auto, no profile":
        model.update(SOURCE, profile=None)
    if method != "base" and (method != "adabn" or owned_layers(model, SOURCE)):
        usual: dict[str, Any] = {"steps": PHOTO_STEPS} if model.pretrained and method in ("tent", "infomax") else {}
        usual |= AUTOS.get(method, {})
        if method == WITH_SOURCE:
            usual["source"] = source_images(plan.source, plan.half)
        try:
            result = adapt(model, seen, method=method.partition(",")[0], seed=seed, **usual | settings)
            domain = result.domain
            facts = {"verdict": result.verdict, "chosen": result.chosen, "seconds": result.seconds}
        except TrainingError:
            facts = {"verdict": "diverged"}
    accuracy = _score(model, images, domain, device=settings["device"], precision=settings["precision"])
    if method == "base":
        facts = {"seconds": (time.perf_counter() - start) * len(seen) / len(images[0])}
    about: dict[str, Any] = {"half": plan.part, "net": plan.net, "mix": plan.mix, "shifted": plan.shifted}
    return SiteRecord(site=plan.name, images=len(seen), method=method, seed=seed, accuracy=accuracy, **about, **facts)


def _score(model: Adaptable, images: Labelled, domain: str, **run: Any) -> float:
    """Accuracy, or a segmenter's mean IoU."""
    return next(iter(evaluate(model, images, domain, **run).metrics.values())) or 0.0


@lru_cache(maxsize=1)
def network(half: str, source: str, net: str, steps: int = TRAINING_STEPS) -> Adaptable:
    """With its profile. It is trained once, into the cache."""
    path = cache_folder() / "label-free" / f"{_key(half, source, net, steps)}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            pixels, labels = source_images(source, half)
            model = networks.trained(net, classes_of(source), pixels, labels, steps, (half, source, net))
            profile(model, (pixels, labels))
            model.save(path)
    return load(path, networks.untrained(net, classes_of(source)).net)


@cache
def _code() -> str:
    """Changes with any code that a baseline's result may depend on."""
    root = Path(acclimate.__file__).parent
    unrelated = {"auto", "cli", "reports"}
    files = [path for path in sorted(root.rglob("*.py")) if unrelated.isdisjoint(path.relative_to(root).parts)]
    return _key(*(path.read_bytes() for path in files))


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
