"""Teachers beyond the league's own tables. Needs $ACCLIMATE_DATA, timm, transformers, and Linux for `memory`.

    OMP_NUM_THREADS=1 python benchmarks/league/teachers.py [growth] [times] [memory] [dense] [office]

growth  SigLIP teaches on 100, 400 and 1,000 paintings, and the same 200 others are scored. Also draws docs/teacher.png.
times   Milliseconds for one photo, in batches of 16.
memory  The most anonymous memory of the command, on 200, 2,000 and 20,000 photos. The last repeat 2,817 files.
dense   The league's reported sites of the segmenter and the detector, beside AdaBN.
office  Office-31 under the published protocol: a ResNet-50 adapts to all of a domain's photos, and is scored on them.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
from classifiers import ORIGINAL
from playing import DINO, FOLDER, SIGLIP, code_digest, timed, user_at
from sites import DENSE, ROOT, Site, cell_photos, class_names, decoded, shuffled_files
from standings import table

import acclimate
from acclimate import cli
from acclimate.support.files import write_text

NETWORKS = {"resnet": "ResNet-18", "mobilenet": "MobileNetV3-Small"}
COUNTS, SCORED = (100, 400, 1000), 200
OFFICE = ("amazon", "dslr", "webcam")


def kept(job, *arguments):
    """The job's result under today's code, so that a stopped run continues."""
    file = FOLDER / "teachers" / f"{code_digest()} {job.__name__} {' '.join(map(str, arguments))}.json"
    if not file.exists():
        write_text(file, json.dumps(job(*arguments)))
    return json.loads(file.read_text())


def paintings(network):
    return user_at(Site("reported", network, "sketch", "art", "", "even"))


def taught_on(network, count):
    """The accuracy after learning from that many images. For none, it is the base's."""
    _, model = paintings(network)
    files = shuffled_files("art")
    if count:
        acclimate.adapt(model, decoded(files[:count], "art", ORIGINAL)[0], "site", teacher=SIGLIP, replace=True)
    test = decoded(files[-SCORED:], "art", ORIGINAL)
    return 100 * acclimate.evaluate(model, test, "site" if count else "source").accuracy


def growth():
    from matplotlib.figure import Figure

    scores = {name: [kept(taught_on, network, count) for count in (0, *COUNTS)] for network, name in NETWORKS.items()}
    rows = [[name, *(f"{score:.1f}" for score in own)] for name, own in scores.items()]
    table(["Sketches to paintings", "Base", *(f"{count:,} images" for count in COUNTS)], rows)

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, own in scores.items():
        axes.plot((0, *COUNTS), own, marker="o", label=name)
    axes.set(xlabel="Unlabelled paintings that SigLIP has seen", ylabel="Accuracy (%)", ylim=(0, 100))
    axes.set_xticks((0, *COUNTS), ["Base", *(f"{count:,}" for count in COUNTS)])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title="Trained on sketches")
    figure.savefig(Path(__file__).parents[2] / "docs" / "teacher.png", dpi=150)


def times():
    models = {name: paintings(network)[1] for network, name in NETWORKS.items()}
    images, labels = decoded(shuffled_files("art")[:64], "art", ORIGINAL)
    models["DINOv2-small"] = acclimate.train((images, labels), DINO, head_only=True, steps=1)  # predict needs a head
    models["SigLIP"] = acclimate.load(SIGLIP, classes=class_names("art"))
    rows = []
    for name, model in models.items():
        seconds = min(timed(lambda model=model: acclimate.predict(model, images, batch_size=16))[1] for _ in range(2))
        weights = sum(weight.numel() for weight in model.net.parameters())
        rows.append([name, str(model.inputs.shape[-1]), f"{weights / 1e6:.1f}", f"{1000 * seconds / len(images):.0f}"])
    table(["Network", "Pixels a side", "Million weights", "Milliseconds a photo"], rows)


def peak_gigabytes(count):
    with tempfile.TemporaryDirectory() as folder:
        for number, file in zip(range(count), itertools.cycle(shuffled_files("amazon"))):
            Path(folder, f"{number}.jpg").symlink_to(file)
        model = ["timm:mobilenetv3_small_100.lamb_in1k", "--size", "96"]
        command = [sys.executable, "-m", "acclimate", "adapt", *model, folder, "--teacher", DINO, "--out", "a"]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"ACCLIMATE_CACHE": cache}
            with subprocess.Popen(command, cwd=cache, env=environment, stdout=subprocess.DEVNULL) as child:
                peak = 0
                while child.poll() is None:
                    status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
                    peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("RssAnon"))])
                    time.sleep(0.05)
    assert child.returncode == 0
    return peak * 1024 / 1e9


def memory():
    rows = [[f"{count:,}", f"{kept(peak_gigabytes, count):.2f}"] for count in (200, 2000, 20_000)]
    table(["Photos", "Peak GB"], rows)


def larger_detector():
    """It has larger inputs and longer training than the students, and the photos of both of their laboratories."""
    file = FOLDER / "detector-larger.safetensors"
    if not file.exists():
        (first, first_boxes), (second, second_boxes) = (cell_photos(f"{lab}/train", 150) for lab in ("pbc", "bccd"))
        classes = user_at(Site("reported", "detector", "pbc", "raabin", "", "even"))[1].classes
        model = acclimate.train((first + second, first_boxes + second_boxes), "centernet", size=192, steps=1000)
        model.classes = classes
        model.save(file)
    return acclimate.load(file)


def dense_scores(*fields):
    site = Site("reported", *fields)
    user, model = user_at(site)
    adabn = user.script_score(user.scripts(0)["AdaBN"]())
    teacher = DINO if site.network == "segmenter" else larger_detector()
    result = acclimate.adapt(model, user.data(0), "site", teacher=teacher, source=user.source, replace=True)
    scores = user.score(model, "source")["score"], adabn, user.score(model, "site")["score"]
    return [*(f"{score:.1f}" for score in scores), "no" if result.teacher.objection else "yes"]


def dense():
    sites = [Site("reported", *fields, "even") for fields in DENSE["reported"]]
    rows = [
        [site.network, f"{site.source} to {site.target}", f"`{site.corruption}`", *kept(dense_scores, *site[1:])]
        for site in sites
    ]
    table(["Network", "Data", "Corruption", "Base", "AdaBN", "With a teacher", "The teacher was used"], rows)


def office_scores(source, target):
    file = FOLDER / f"resnet50-{source}.safetensors"
    if not file.exists():
        acclimate.train(ROOT / "office31" / source, "timm:resnet50.a1_in1k", head_only=True).save(file)
    model = acclimate.load(file)
    site = ROOT / "office31" / target
    acclimate.adapt(model, site, "site", teacher=SIGLIP, unlabelled=True)
    return [100 * acclimate.evaluate(model, site, domain).accuracy for domain in ("source", "site")]


def office():
    scores = {" to ".join(pair): kept(office_scores, *pair) for pair in itertools.permutations(OFFICE, 2)}
    scores["Mean"] = [fmean(column) for column in zip(*scores.values(), strict=True)]
    rows = [[name, *(f"{score:.1f}" for score in own)] for name, own in scores.items()]
    table(["Office-31", "Base", "With SigLIP"], rows)


if __name__ == "__main__":
    cli._keep_freed_memory()
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (growth, times, memory, dense, office)}
    for name in sys.argv[1:] or parts:
        parts[name]()
