"""Runs the scripts and `adapt` at each site. Every result is a file, so several processes can share the work."""

import hashlib
import json
import sys
import time
from functools import lru_cache
from pathlib import Path

import torch
from classifiers import MobileNet, ResNet, ViT
from dense import Detector, Segmenter
from filelock import FileLock, Timeout
from sites import CLASSIFIERS, every_site

import acclimate
from acclimate.support.files import cache_folder, write_text

FOLDER = cache_folder() / "benchmarks" / "league"
USERS = {"resnet": ResNet, "vit": ViT, "mobilenet": MobileNet, "segmenter": Segmenter, "detector": Detector}
# The ways to call `adapt`: the number of labels, and the options.
WAYS = {
    "default": (0, {}),
    "source": (0, {"source": True}),
    "quick": (0, {"effort": "quick"}),
    "mix": (0, {"mix": "source"}),
    "10": (10, {}),
    "30": (30, {}),
    "100": (100, {}),
}


def code_digest(package=Path(acclimate.__file__).parent):
    """Results of `adapt` are kept under it, so they are measured again after any change."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))).hexdigest()[:8]


def applies(site, way):
    """`--mix source` is given only where it is true, and a site with masks or boxes has no 100 photos to label.

    `--source` adds one candidate, which ignores the mix, so it meets each pair once: under the pair's last mix.
    """
    last = [other for other in every_site() if other[:5] == site[:5]][-1]
    return {"mix": site.mix == "even", "source": site == last, "100": site.network in CLASSIFIERS}.get(way, True)


def result_file(site, name):
    return FOLDER / str(site).replace(">", " to ").replace(":", " ") / f"{name}.json"


@lru_cache(maxsize=1)
def user_at(site):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{site.network}-{site.source}.lock"):
        user = USERS[site.network](site, FOLDER)
        return user, user.model(FOLDER, site)


def timed(job):
    """Its result, and its CPU seconds."""
    torch.manual_seed(0)
    start = time.process_time()
    return job(), time.process_time() - start


def base(site):
    user, model = user_at(site)
    user.score(model, "source")  # the first pass prepares the kernels
    _, seconds = timed(lambda: acclimate.predict(model, user.data(0)))
    return user.score(model, "source") | {"seconds": seconds}


def scripts(site, count):
    user, _ = user_at(site)
    shared = user.shared_seconds()
    runs = {name: timed(script) for name, script in user.scripts(count).items()}
    scores = {name: user.script_score(predictor) for name, (predictor, _) in runs.items()}
    return {"scores": scores, "seconds": shared + sum(seconds for _, seconds in runs.values())}


def adapted(site, way):
    user, model = user_at(site)
    count, options = WAYS[way]
    if "source" in options:
        options = {"source": user.source}
    result, seconds = timed(lambda: acclimate.adapt(model, user.data(count), "site", replace=True, **options))
    return user.score(model, "site") | {"seconds": seconds, "verdict": result.verdict, "chosen": result.chosen}


def keep(site, name, job, *arguments, wait):
    """Unless told to `wait`, a result that another process is working on is left to that process."""
    file = result_file(site, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(file.with_suffix(".lock"), timeout=-1 if wait else 0):
            if not file.exists():
                write_text(file, json.dumps(result := job(site, *arguments)))
                print(site, name, result, file=sys.stderr, flush=True)
    except Timeout:
        pass


def play(sites, ways, theirs=True):
    digest = code_digest()
    for wait in (False, True):
        for site in sites:
            for way in filter(lambda way: applies(site, way), ways):
                if theirs:
                    keep(site, "base", base, wait=wait)
                    keep(site, f"scripts {WAYS[way][0]}", scripts, WAYS[way][0], wait=wait)
                keep(site, f"{digest} {way}", adapted, way, wait=wait)
