"""Standardising regression labels for training. Adam's small steps could never take a head's outputs to thousands."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acclimate.data.images import Images
from acclimate.model import Adaptable
from acclimate.model.stamp import Stamp
from acclimate.support import SOURCE

SAMPLE = 32  # images, on which the outputs are compared with the labels


@contextmanager
def standard_units(model: Adaptable, data: Mapping[str, Images]) -> Iterator[dict[str, Images]]:
    """Yields the data with labels (y − centre) / spread, and lets the head answer in those units meanwhile.

    Afterwards the head is multiplied out again, so the network itself answers in the labels' own units.
    """
    units = model.task.annotations.label_units(data[SOURCE].labels)
    if units is None or not _standardise(model, data[SOURCE].shuffled("units")[:SAMPLE], *units):
        yield dict(data)
        return
    centre, spread = units
    yield {name: replace(images, labels=(images.labels - centre) / spread) for name, images in data.items()}
    _map_outputs(model, spread, centre)
    for name in model.domains:
        if stamp := model.domain(name).stamp:
            model.update(name, stamp=Stamp.of(model.net, stamp.meaning))


@torch.no_grad()
def _standardise(model: Adaptable, sample: Images, centre: Tensor, spread: Tensor) -> bool:
    """Rescale the heads for standardised labels, and centre their outputs on those labels.

    Returns False, with nothing changed, unless the network's outputs are linear in the heads'.
    """
    heads = _heads(model)
    if not heads or any(
        head.bias is None or not head.weight.is_leaf or len(head.weight) != len(centre) for head in heads
    ):
        return False

    def outputs() -> Tensor:
        return model.outputs(sample.stored(slice(None)), [SOURCE] * len(sample)).cpu()

    before = outputs()
    labels = (sample.labels - centre) / spread
    residuals = labels - before / spread
    knows = (residuals - residuals.nanmedian(0).values).abs().nanmean(0) < labels.abs().nanmean(0)
    # A head that predicts no better than the median is never scaled up, even if the labels' spread is below 1.
    gain = torch.where(knows, 1 / spread, (1 / spread).clamp(max=1))
    offset = (labels - gain * before).nanmedian(0).values.nan_to_num()
    saved = [(tensor, tensor.clone()) for head in heads for tensor in head.parameters()]
    # Far enough both ways that a ReLU or a bound after the head would show.
    for shift in (-100.0, 100.0):
        _map_outputs(model, gain, offset + shift)
        linear = torch.allclose(outputs(), gain * before + offset + shift, atol=0.1)
        for tensor, value in saved:
            tensor.copy_(value)
        if not linear:
            return False
    _map_outputs(model, gain, offset)
    return True


def _heads(model: Adaptable) -> list[Any]:
    return [model.net.get_submodule(path) for path in model.backbone.heads]


@torch.no_grad()
def _map_outputs(model: Adaptable, gain: Tensor, offset: Tensor) -> None:
    """Make each head give gain·y + offset in place of y."""
    for head in _heads(model):
        own_gain = gain.to(head.weight)
        head.weight.mul_(own_gain.view(-1, *[1] * (head.weight.ndim - 1)))
        head.bias.mul_(own_gain).add_(offset.to(head.bias))
