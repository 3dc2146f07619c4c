"""The benchmark's networks. They are built and trained as a user would, without any of acclimate's own recipes."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn

import acclimate
from acclimate.backbones import hubs
from acclimate.data.images import CPU
from acclimate.data.preprocessing import Preprocessing, normalise
from acclimate.model import Adaptable
from acclimate.support.files import cache_folder
from acclimate.support.seeds import seeded
from benchmarks.small import streets
from benchmarks.small.sites import PHOTO_SIDE, SMALL_SIDE, classes_of, source_images

SMALL = ("plain", "shallow", "group", "residual", "layer")
SEGMENTER = "segmenter"
STEPS = 800


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


@lru_cache(maxsize=1)
def network(half: str, source: str, net: str) -> Adaptable:
    """With its profile. It is trained once, into the cache."""
    path = cache_folder() / "benchmarks" / "small" / f"{half} {source} {net}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            pixels, labels = source_images(source, half)
            model = trained(net, classes_of(source), pixels, labels, STEPS, (half, source, net))
            acclimate.profile(model, (pixels, labels))
            model.save(path)
    return acclimate.load(path, untrained(net, classes_of(source)).net)


def untrained(name: str, classes: int, pretrained: bool = False) -> Adaptable:
    if name in SMALL:
        return Adaptable(_small(name, classes), preprocessing=Preprocessing(size=(SMALL_SIDE, SMALL_SIDE)))
    if name == SEGMENTER:
        return Adaptable(_segmenter(classes), preprocessing=Preprocessing(size=streets.SIZE), task="segmentation")
    net: Any = hubs.fetch(f"timm:{name}", pretrained).net
    if hasattr(net, "set_input_size"):
        net.set_input_size((PHOTO_SIDE, PHOTO_SIDE))
    wanted = net.pretrained_cfg
    if classes != net.num_classes:
        net.reset_classifier(classes)
    return Adaptable(
        net.eval(), preprocessing=Preprocessing(size=(PHOTO_SIDE, PHOTO_SIDE), mean=wanted["mean"], std=wanted["std"])
    )


def trained(name: str, classes: int, pixels: Tensor, labels: Tensor, steps: int, seed: object) -> Adaptable:
    """A small network learns from scratch. A pretrained one gets a new last layer, unless it has these classes."""
    with seeded(CPU, "benchmark network", seed):
        model = untrained(name, classes, pretrained=True)
        if name in SMALL:
            _train(model.net, pixels / 255, labels, steps)
        elif name == SEGMENTER:
            _train(model.net, pixels / 255, labels, steps // 2, batch_size=8)
        elif classes != 1000:
            head, features = model.net.get_submodule(model.backbone.head or ""), []
            with torch.no_grad(), head.register_forward_pre_hook(lambda _, args: features.append(args[0])):
                for batch in pixels.split(64):
                    model.net(normalise(batch / 255, model.preprocessing))
            _train(head, torch.cat(features), labels, steps)
    return model


def _small(name: str, classes: int) -> nn.Module:
    block = partial(_block, groups={"group": 4, "layer": 1}.get(name))
    if name == "residual":
        stages = [*block(3, 12), *block(12, 24, stride=2), Residual(*block(24, 24)), *block(24, 48, stride=2)]
        return nn.Sequential(
            *stages, Residual(*block(48, 48)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes)
        )
    layers = [*block(3, 16), nn.MaxPool2d(2), *block(16, 32)]
    if name == "shallow":
        return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2 * SMALL_SIDE**2, classes))
    layers += [*block(32, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 64)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def _segmenter(classes: int) -> nn.Module:
    layers = [
        *_block(3, 16),
        *_block(16, 32, stride=2),
        *_block(32, 32, stride=2),
        Residual(*_block(32, 32), *_block(32, 32)),
    ]
    return nn.Sequential(*layers, nn.Conv2d(32, classes, 1), nn.Upsample(scale_factor=4, mode="bilinear"))


def _block(inputs: int, outputs: int, stride: int = 1, groups: int | None = None) -> list[nn.Module]:
    norm = nn.BatchNorm2d(outputs) if groups is None else nn.GroupNorm(groups, outputs)
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1), norm, nn.ReLU()]


def _train(net: nn.Module, inputs: Tensor, labels: Tensor, steps: int, batch_size: int = 64) -> None:
    optimiser = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for rows in torch.randint(len(inputs), (steps, batch_size)):
        optimiser.zero_grad()
        F.cross_entropy(net(inputs[rows]), labels[rows], ignore_index=streets.VOID).backward()
        optimiser.step()
        schedule.step()
    net.zero_grad()
    net.eval()
