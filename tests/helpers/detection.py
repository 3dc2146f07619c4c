"""Drawn photos with known boxes, and detectors that cost next to nothing."""

import json

import torch
from PIL import Image
from torch import nn

import acclimate

CLASSES = ("red", "green")


def scenes(count, height=32, width=32, seed=0):
    """Bytes N×3×H×W, each with a red square on the left and, in two of three, a green one on the right."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(40, (count, 3, height, width), generator=generator, dtype=torch.uint8)
    targets = []
    for row in range(count):
        boxes = []
        for colour in range(1 if row % 3 == 2 else 2):
            left = colour * width // 2 + int(torch.randint(width // 2 - 9, (), generator=generator))
            top = int(torch.randint(height - 9, (), generator=generator))
            images[row, colour, top : top + 10, left : left + 10] = 230
            boxes.append([left, top, left + 10, top + 10])
        targets.append({"boxes": torch.tensor(boxes).float(), "labels": torch.arange(len(boxes))})
    return images, targets


class Threshold(nn.Module):
    """Marks where red and green pass a half. Its norm starts as the identity, so an adapter can move that level."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)

    def forward(self, images):
        return self.norm(images)[:, :2] - 0.5


def decode(maps):
    """One box for each colour, around all its marked pixels."""
    found = []
    for planes in maps:
        marked = [(label, (plane > 0).nonzero()) for label, plane in enumerate(planes) if (plane > 0).any()]
        boxes = [[*at.amin(0).flip(0).tolist(), *(at.amax(0).flip(0) + 1).tolist()] for _, at in marked]
        labels = torch.tensor([label for label, _ in marked], dtype=torch.long)
        found.append({"boxes": torch.tensor(boxes).float().view(-1, 4), "labels": labels, "scores": 0.9 - labels / 10})
    return found


def loss(maps, targets):
    wanted = torch.zeros_like(maps)
    for row, target in enumerate(targets):
        for (left, top, right, bottom), label in zip(target["boxes"].round().long(), target["labels"], strict=True):
            wanted[row, label, top:bottom, left:right] = 1
    return nn.functional.binary_cross_entropy_with_logits(10 * maps, wanted)


def own_detector(size=32, **fields):
    wanted = acclimate.Preprocessing(size=size, **fields)
    task = acclimate.Detection(decode=decode, loss=loss)
    return acclimate.Adaptable(Threshold(), preprocessing=wanted, classes=CLASSES, task=task)


def with_gain(model, name, gain):
    """A domain that makes each colour so many times as bright."""
    model.add(name)
    model.adapter(name).tensors()["norm.weight"].data[:2] = torch.tensor(gain)
    return model


def save_photos(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for row, image in enumerate(images):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{row:03}.png")
    return folder


def save_coco(path, images, targets, names=None):
    names = names or [f"{row:03}.png" for row in range(len(images))]
    photos = [
        {"id": row, "file_name": name, "height": image.shape[1], "width": image.shape[2]}
        for row, (name, image) in enumerate(zip(names, images, strict=True))
    ]
    boxes = [
        {"image_id": row, "category_id": label + 1, "bbox": [x, y, right - x, bottom - y]}
        for row, target in enumerate(targets)
        for (x, y, right, bottom), label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True)
    ]
    boxes = [box | {"id": row, "iscrowd": 0, "area": 100} for row, box in enumerate(boxes, 1)]
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    path.write_text(json.dumps({"images": photos, "annotations": boxes, "categories": categories}))
    return path
