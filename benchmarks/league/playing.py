"""Runs the scripts and `adapt` at each site. Every result is a file, so several processes can share the work."""

import csv
import hashlib
import json
import os
import sys
import tempfile
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from classifiers import MobileNet, ResNet, ViT
from dense import Detector, Segmenter
from filelock import FileLock, Timeout
from sites import CLASSIFIERS, every_site

import acclimate
from acclimate.support.files import cache_folder, write_text

FOLDER = cache_folder() / "benchmarks" / "league"
USERS = {"resnet": ResNet, "vit": ViT, "mobilenet": MobileNet, "segmenter": Segmenter, "detector": Detector}
SIGLIP, DINO = "hf:google/siglip-base-patch16-224", "hf:facebook/dinov2-small"
UNTRAINED = "untrained"


class Way(NamedTuple):
    """One way to call `adapt`."""

    title: str
    labels: int = 0
    source: bool = False
    teacher: str | None = None
    effort: str = "full"
    mix: str = "unknown"
    profile: bool = True


WAYS = {
    "default": Way("No labels"),
    "bare": Way("No labels or profile", profile=False),
    "source": Way("`--source`", source=True),
    "quick": Way("`--effort quick`", effort="quick"),
    "mix": Way("`--mix source`", mix="source"),
    "10": Way("10 labels", 10),
    "30": Way("30 labels", 30),
    "100": Way("100 labels", 100),
}
TEACHER_WAYS = {
    "siglip": Way("SigLIP", teacher=SIGLIP),
    "dino": Way("DINOv2, `--source`", source=True, teacher=DINO),
    "dino-30": Way("DINOv2, `--source`, 30 labels", 30, source=True, teacher=DINO),
    "untrained": Way("An untrained teacher", teacher=UNTRAINED),
    "all": Way("All labels", 400),
}
SHEETS = 60, 40  # labels, which both train and measure
ALL_WAYS = WAYS | TEACHER_WAYS


def code_digest():
    """Results of `adapt` are kept under it, so they are measured again after any change."""
    files = sorted(Path(acclimate.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def applies(site, way):
    """`--mix source` is given only where it is true, and a site with masks or boxes has no 100 photos to label.

    `--source` adds one candidate, which ignores the mix, so it meets each pair once: under the pair's last mix.
    Teachers meet the small classifiers, and SigLIP is held against all labels where it can know the classes.
    """
    if way in TEACHER_WAYS:
        return site.network in ("resnet", "mobilenet") and (way != "all" or site.is_everyday)
    if way in ("bare", "100"):
        return site.network in CLASSIFIERS
    last = [other for other in every_site() if other[:5] == site[:5]][-1]
    return {"mix": site.mix == "even", "source": site == last}.get(way, True)


def result_file(site, name):
    return FOLDER / str(site).replace(">", " to ").replace(":", " ") / f"{name}.json"


@lru_cache(maxsize=1)
def user_at(site):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{site.network}-{site.source}.lock"):
        if not (FOLDER / f"{site.network}-{site.source}.safetensors").exists():
            # Training rounds differently on another processor, so these results would be of another network.
            for stale in FOLDER.glob(f"{site.network} {site.source} to */*.json"):
                stale.unlink()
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


def adapted(site, name):
    user, model = user_at(site)
    way = ALL_WAYS[name]
    model = model if way.profile else user.wrapped(site)
    options = {"effort": way.effort, "mix": way.mix}
    data, source = user.data(way.labels), user.source
    if way.teacher:
        options["teacher"] = user.untrained_teacher(site) if way.teacher == UNTRAINED else way.teacher
        data, source = user.originals(site, way.labels)
    options |= {"source": source} if way.source else {}
    result, seconds = timed(lambda: acclimate.adapt(model, data, "site", replace=True, **options))
    found = user.score(model, "site") | {"seconds": seconds, "verdict": result.verdict, "chosen": result.chosen}
    return found | ({"objection": result.teacher.objection} if way.teacher else {})


def from_one_sheet(site, count):
    """`label` chooses the images, and `adapt` ends with the gate."""
    user, model = user_at(site)
    # In a cache of its own, no other run on these images counts as an earlier try.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ACCLIMATE_CACHE=folder):
        acclimate.label(model, user.data(0), sheet := Path(folder, "labels.csv"), domains=[], count=count)
        rows = [int(row["item"]) for row in csv.DictReader(sheet.read_text().splitlines())]
        torch.manual_seed(0)
        result = acclimate.adapt(model, user.labelled_at(rows), "site", replace=True, require="helped")
    return user.score(model, "site") | {"verdict": result.verdict, "met": result.met, "interval": result.expected_gain}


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


def play(sites, ways):
    digest = code_digest()
    for wait in (False, True):
        for site in sites:
            for way in filter(lambda way: applies(site, way), ways):
                keep(site, "base", base, wait=wait)
                keep(site, f"scripts {ALL_WAYS[way].labels}", scripts, ALL_WAYS[way].labels, wait=wait)
                keep(site, f"{digest} {way}", adapted, way, wait=wait)


def play_sheets(sites):
    digest = code_digest()
    for wait in (False, True):
        for site in sites:
            keep(site, "base", base, wait=wait)
            for count in SHEETS:
                keep(site, f"{digest} sheet {count}", from_one_sheet, count, wait=wait)
