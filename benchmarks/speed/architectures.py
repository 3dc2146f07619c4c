"""An adapter's step and `predict` on torchvision's networks of each task, beside the loop that a user would write.

The weights are random, so nothing is downloaded. Every case starts from bytes in the host's memory.
"""

import contextlib
import copy
import warnings
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import acclimate
from acclimate.engine.runtime import Runtime
from acclimate.objectives import Objective, Supervised
from benchmarks.speed.step import Reached, fit_rate, rate

CLASSES = 10
# Each network's task, the side of its images, and its batch.
NETS = {
    "resnet18": ("classification", 224, 64),
    "resnet50": ("classification", 224, 64),
    "vit_b_16": ("classification", 224, 64),
    "deeplabv3_resnet50": ("segmentation", 512, 8),
    "fasterrcnn_resnet50_fpn": ("detection", 800, 4),
}


def example(name, task, side, count):
    """A network, and images with labels for it."""
    options = {} if task == "classification" else {"weights_backbone": None}
    options |= {"min_size": side} if task == "detection" else {}
    net = torchvision.models.get_model(name, num_classes=CLASSES, **options).eval()
    images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    if task == "detection":
        boxes = side * torch.tensor([[0.1, 0.1, 0.5, 0.4], [0.4, 0.5, 0.9, 0.9]])
        return net, images, [{"boxes": boxes, "labels": torch.tensor([1, 2])}] * count
    return net, images, torch.randint(CLASSES, (count, side, side) if task == "segmentation" else (count,))


class Plain:
    """Trains the norms alone, as peft does. `tuned` adds bf16 and channels-last, which few users' scripts have."""

    def __init__(self, net, task, tuned):
        self.device, self.task, self.tuned = Runtime.choose().device, task, tuned
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.net = copy.deepcopy(net).to(self.device, memory_format=self.layout).requires_grad_(False)
        norms = [layer for layer in self.net.modules() if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm)]
        self.optimiser = torch.optim.Adam([p.requires_grad_() for layer in norms for p in layer.parameters()], 1e-4)

    def run(self, images, *targets):
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.tuned):
            outputs = self.net((images.to(self.device) / 255).contiguous(memory_format=self.layout), *targets)
        return outputs["out"] if self.task == "segmentation" else outputs

    def step(self, images, labels):
        if self.task == "detection":
            targets = [{key: value.to(self.device) for key, value in target.items()} for target in labels]
            loss = sum(self.run(images, targets).values())
        else:
            loss = F.cross_entropy(self.run(images).float(), labels.to(self.device))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

    @torch.inference_mode()
    def predict(self, images):
        outputs = self.run(images)
        return outputs if self.task == "detection" else outputs.float().softmax(1)


class Waits(Objective):
    """Counts how often the host waits for a CUDA device in the third step of `fit`, and ends the run there."""

    def __init__(self, caught):
        super().__init__()
        self.caught, self.marks = caught, []

    def forward(self, _):
        self.marks.append(len(self.caught))
        if len(self.marks) == 4:
            raise Reached
        return {}


def waits_in_a_step(model, data, batch):
    """The line of code behind each wait."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        waits = Waits(caught)
        torch.cuda.set_sync_debug_mode("warn")
        with contextlib.suppress(Reached):
            acclimate.fit(model, {"a": data}, [waits, Supervised("a")], batch_size=batch)
        torch.cuda.set_sync_debug_mode("default")
    return [f"{wait.filename}:{wait.lineno}" for wait in caught[waits.marks[2] : waits.marks[3]]]


def rows(name, task, side, batch):
    net, images, labels = example(name, task, side, 4 * batch)
    plain = [Plain(net, task, tuned) for tuned in (False, True)]
    model = acclimate.Adaptable(net, preprocessing=acclimate.Preprocessing(size=side), task=task)
    model.add("a")

    answers = [rate(partial(loop.predict, images[:batch]), batch) for loop in plain]
    model.to(Runtime.choose().device)
    answers.append(rate(partial(model.predict, images[:batch], "a"), batch))

    for loop in plain:
        loop.net.train()
    steps = [rate(partial(loop.step, images[:batch], labels[:batch]), batch) for loop in plain]
    steps.append(fit_rate(model, {"a": (images, labels)}, [Supervised("a")], "frozen", batch))
    waits = ""
    if torch.cuda.is_available():
        lines = waits_in_a_step(model, (images, labels), batch)
        ours = sum(line.startswith(acclimate.__path__[0]) for line in lines)
        waits = f"{ours}; {len(lines) - ours}"
    title = f"`{name}`, {batch} × {side}²"
    return [[f"{title}: step", *_cells(steps), waits], [f"{title}: `predict`", *_cells(answers), ""]]


def _cells(rates):
    return [f"{value:,.0f}, {value / rates[0]:.2f}" for value in rates]


HEADINGS = ["Network and batch", "Plain loop", "With bf16 and channels-last", "acclimate", "Waits: ours; PyTorch's"]
