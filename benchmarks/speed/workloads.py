"""What benchmarks/speed/commands.py runs on: a model, an adapter, and any number of labelled files of one kind."""

import csv
import json
import os
import shutil
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pydicom
import torch
from PIL import Image, ImageEnhance

import acclimate

ROOT = Path(os.environ["ACCLIMATE_DATA"]).resolve()
FOLDER = Path("runs/commands").resolve()
RESNET = "timm:resnet18.a1_in1k"
VGA, PHONE = (640, 480), (4000, 3000)
LABELS = 8  # behind each adapter
CELLS, STREETS = ROOT / "detection/cells", ROOT / "camvid"


def varied(files, count, size=None):
    """Yield each file with its picture. A repeat gets other colours, since an exact copy would be set aside."""
    generator = np.random.default_rng(0)
    for file in islice(cycle(sorted(files)), count):
        picture = Image.open(file).convert("RGB")
        for change in (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast):
            picture = change(picture).enhance(generator.uniform(0.7, 1.3))
        yield file, picture.resize(size or picture.size, Image.BICUBIC)


def everyday(count, size=None):
    return (picture for _, picture in varied((ROOT / "imagenet-sample/images").iterdir(), count, size))


def thumbnails(folder, count):
    for number, (_, picture) in enumerate(varied(ROOT.glob("blood/*/train/*/*"), count, (32, 32))):
        picture.save(folder / f"{number}.png")


def photos(folder, count):
    for number, picture in enumerate(everyday(count, VGA)):
        picture.save(folder / f"{number}.jpg", quality=90)


def phone_photos(folder, count):
    grain = Image.effect_noise(PHONE, 64).convert("RGB")  # an enlarged photo without it would decode too fast
    for number, picture in enumerate(everyday(count, PHONE)):
        Image.blend(picture, grain, 0.05).save(folder / f"{number}.jpg", quality=90)


def video(folder, count):
    with av.open(folder / "clip.avi", "w") as file:
        stream = file.add_stream("mpeg4", 10)
        stream.width, stream.height = 640, 480
        for picture in everyday(count, (stream.width, stream.height)):
            file.mux(stream.encode(av.VideoFrame.from_image(picture)))
        file.mux(stream.encode())


def dicom(folder, count):
    for number, picture in enumerate(everyday(count, (512, 512))):
        file = pydicom.Dataset()
        file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        file.set_pixel_data(16 * np.asarray(picture.convert("L"), np.uint16), "MONOCHROME2", 12)
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def annotated(source, kind, suffix, size=None):
    """Return a writer of the images in `source`, with their label files from its folder `kind`. `size` needs masks."""

    def write(folder, count):
        (folder / "images").mkdir()
        (folder / kind).mkdir()
        for number, (file, picture) in enumerate(varied((source / "images").iterdir(), count, size)):
            picture.save(folder / "images" / f"{number}.jpg", quality=90)
            label = shutil.copy(source / kind / f"{file.stem}{suffix}", folder / kind / f"{number}{suffix}")
            if size:
                Image.open(label).resize(size, Image.NEAREST).save(label)

    return write


def outlined(names, each):
    """Return a writer of photos with a COCO file. Like COCO's own, it has a polygon for each of its random boxes."""

    def write(folder, count):
        generator = np.random.default_rng(0)
        photos(folder, count)
        images = [{"id": row, "file_name": f"{row}.jpg", "width": 640, "height": 480} for row in range(count)]
        boxes = [
            {
                "image_id": row // each,
                "category_id": row % len(names),
                "bbox": generator.uniform(20, 240, 4).round(2).tolist(),
                "segmentation": generator.uniform(20, 240, (1, 72)).round(2).tolist(),
            }
            for row in range(each * count)
        ]
        categories = [{"id": number, "name": name} for number, name in enumerate(names)]
        (folder / "labels.json").write_text(
            json.dumps({"images": images, "annotations": boxes, "categories": categories})
        )

    return write


def with_head(task, labels):
    return acclimate.train((torch.rand(len(labels), 3, 224, 224), labels), RESNET, task=task, head_only=True, steps=2)


def pictures_in(folder):
    """Decode the folder as a user's script would."""
    for file in sorted(folder.rglob("*")):
        if file.suffix == ".avi":
            with av.open(file) as clip:
                yield from (frame.to_image() for frame in clip.decode(video=0))
        elif file.suffix == ".dcm":
            yield Image.fromarray((pydicom.dcmread(file).pixel_array >> 4).astype(np.uint8)).convert("RGB")
        elif file.suffix in (".jpg", ".png") and file.parent.name != "masks":
            yield Image.open(file).convert("RGB")


MODELS = {
    "`digit-32`": lambda: acclimate.train(ROOT / "blood/pbc/train", "digit-32", steps=200),
    "ResNet-18": lambda: acclimate.load(RESNET),
    "`centernet`": lambda: acclimate.train(CELLS / "pbc/train", "centernet", size=128, steps=500),
    "`unet`": lambda: acclimate.train(STREETS / "day/train", "unet", task="segmentation"),
    "Binary ResNet-18": lambda: with_head("binary", torch.arange(8) % 2),
    "Multi-label ResNet-18": lambda: with_head("multi-label", torch.eye(8)),
    "Regression ResNet-18": lambda: with_head("regression", torch.rand(8)),
    "ResNet-18 segmenter": lambda: acclimate.train(STREETS / "day/train", RESNET, task="segmentation", steps=20),
    "DETR": lambda: acclimate.load("hf:facebook/detr-resnet-50", size=256),
}
# A random label for each task that takes a list of them.
RANDOM_LABELS = {
    "binary": lambda generator: generator.integers(2),
    "multi-label": lambda generator: ";".join(map(str, generator.choice(8, 2, replace=False))),
    "regression": lambda generator: generator.normal(),
}


class Workload(NamedTuple):
    network: str
    inputs: str
    write: Callable[[Path, int], None]
    usual: int  # images

    def __str__(self):
        return f"{self.network}, {self.inputs}"

    @property
    def base(self):
        return FOLDER / f"{self.network.strip('`')}.safetensors"

    @property
    def home(self):
        return self.base.with_suffix("") / self.inputs

    @property
    def adapter(self):
        return self.home / "site.safetensors"

    def folder(self, count):
        return self.home / str(count)

    def sheet(self, count):
        """Return the list of labels, or None if the folder has its own."""
        return sheet if (sheet := self.folder(count).with_suffix(".csv")).exists() else None

    def prepare(self, counts):
        """Write whatever is missing."""
        FOLDER.mkdir(parents=True, exist_ok=True)
        if not self.base.exists():
            MODELS[self.network]().save(self.base)
        model = acclimate.load(self.base)
        for count in counts:
            if (done := self.folder(count).with_suffix(".done")).exists():
                continue
            shutil.rmtree(self.folder(count), ignore_errors=True)
            self.folder(count).mkdir(parents=True)
            self.write(self.folder(count), count)
            if model.task.name in ("classification", *RANDOM_LABELS):
                _label(model, self.folder(count))
            done.touch()
        if not self.adapter.exists():
            # It has learnt from labels, so `label` and `compare` must also look for the images that it has seen.
            few = acclimate.Data(self.folder(self.usual), labels=self.sheet(self.usual), limit=LABELS)
            acclimate.adapt(model, few, "site", method="supervised", steps=5, batch_size=4)
            model.save_adapter("site", self.adapter)


def _label(model, folder):
    """A classifier's images are labelled by the base itself."""
    found = acclimate.predict(model, folder)
    generator = np.random.default_rng(0)
    draw = RANDOM_LABELS.get(model.task.name)
    labels = [draw(generator) for _ in found.items] if draw else found.labels
    with folder.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label"), *zip(found.items, labels, strict=True)])


WORKLOADS = [
    Workload("`digit-32`", "thumbnails", thumbnails, 1000),
    Workload("ResNet-18", "photos", photos, 200),
    Workload("ResNet-18", "12-megapixel photos", phone_photos, 30),
    Workload("ResNet-18", "video", video, 120),
    Workload("ResNet-18", "DICOM", dicom, 100),
    Workload("Binary ResNet-18", "photos", photos, 200),
    Workload("Multi-label ResNet-18", "photos", photos, 200),
    Workload("Regression ResNet-18", "photos", photos, 200),
    Workload("`centernet`", "photos with boxes", annotated(CELLS / "raabin/train", "labels", ".txt"), 600),
    Workload("`unet`", "photos with masks", annotated(STREETS / "dusk/train", "masks", ".png"), 300),
    Workload("`centernet`", "photos with 20 outlined boxes", outlined(["WBC", "RBC"], 20), 600),
    Workload("DETR", "photos with 7 outlined boxes", outlined(["person", "car", "dog"], 7), 40),
    Workload("ResNet-18 segmenter", "photos with masks", annotated(STREETS / "dusk/train", "masks", ".png", VGA), 50),
]
