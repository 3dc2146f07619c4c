"""The shared network with all that is known of it: what every adapter of a model is fitted on."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.adapters import Adapter
from acclimate.backbones import hubs
from acclimate.backbones.parts import Parts
from acclimate.backbones.probing import probe
from acclimate.backbones.views import check_viewable, make_view
from acclimate.data.batches import as_inputs, check_finite
from acclimate.data.preprocessing import Preprocessing, to_unit
from acclimate.model.budget import Budget
from acclimate.model.stamp import Meaning
from acclimate.summaries.traits import MIN_SIDE
from acclimate.support.errors import InputError
from acclimate.support.readings import Reading
from acclimate.tasks import Inputs, Task, task_for

REMEMBERED = ("range", "mask values", "class order")  # of the readings of its own data
MIN_PRETRAINED = 200_000  # weights; a smaller network is trained anew in minutes


@dataclass(frozen=True)
class Origin:
    """Where the network's code comes from, so that a saved model can be built again."""

    net: str | None = None  # a built-in or hub name
    config: dict[str, Any] | None = None  # what rebuilds a network from a repository
    factory: str | None = None
    generic: bool = False  # whether the head is a hub's, and says nothing about the user's classes
    headless: bool = False  # whether that head has never been trained


class Base:
    def __init__(
        self,
        net: nn.Module,
        example: Tensor | None,
        classes: Sequence[str] | None,
        preprocessing: Preprocessing | None,
        task: str | Task | None,
        inputs: str | None,
        features: str | None,
        parts: Parts | None,
    ) -> None:
        check_viewable(net)
        if example is None:
            if preprocessing is None:
                raise InputError("Give an example batch or a Preprocessing, to say what the network takes.")
            example = torch.zeros(2, preprocessing.channels, *preprocessing.size)
        if preprocessing is None and example.ndim == 4 and example.shape[1] in (1, 3):
            shape = {"channels": example.shape[1], "size": example.shape[2:]}
            preprocessing = Preprocessing.parse(shape, "The example")
        self.net = net
        self.origin = Origin()
        self.readings: Mapping[str, Reading] = {}  # replaced whole, as snapshots share it
        self.inputs = Inputs.of(tuple(example.shape[1:]), inputs)
        example = to_unit(example[:1]).to(self.device)
        backbone = probe(net, example, features, parts)
        setup = task_for(task, backbone.width).attach(make_view(net, {}), example, backbone, preprocessing)
        self.task, self.backbone, self.preprocessing = setup
        self.classes = self.task.class_names(classes, backbone.width)

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.net.parameters()), torch.device("cpu"))

    @property
    def meaning(self) -> Meaning:
        return Meaning.of(self.classes, self.preprocessing)

    @property
    def budget(self) -> Budget:
        return Budget(self.backbone.cost)

    @property
    def pretrained(self) -> bool:
        """Whether it can hold far more than a site's images teach. Its runs are then short, gentle and augmented."""
        if hubs.is_named(self.origin.net or ""):
            return True
        weights = sum(parameter.numel() for parameter in self.net.parameters())
        return self.inputs.kind in ("photos", "spectrograms") and weights >= MIN_PRETRAINED

    @property
    def has_traits(self) -> bool:
        """Whether its inputs are images, whose pixels say which domain they are from."""
        return self.preprocessing is not None and min(self.preprocessing.size) >= MIN_SIDE

    @torch.inference_mode(False)
    def built(self, adapter: Adapter) -> Adapter:
        """A copy with tensors for this network. One adapter given to two domains therefore cannot tie them."""
        adapter = copy.deepcopy(adapter)
        if not adapter.tensors():
            adapter.build(self.net, self.backbone.last_linear)
        return adapter

    def remember(self, readings: Mapping[str, Reading]) -> None:
        """Keep what was settled about the model's own data and holds for all its sites."""
        self.readings = {**self.readings, **{name: readings[name] for name in REMEMBERED if name in readings}}

    def check_trained(self) -> None:
        if self.origin.headless:
            raise InputError(f"{self.origin.net} has no trained head for this task. Give it one: train --head-only.")

    def batch(self, images: Tensor | np.ndarray) -> Tensor:
        """A user's batch as whole images from 0 to 1."""
        self.check_trained()
        batch = to_unit(as_inputs(images, self.preprocessing, self.task.conform))
        check_finite(batch, "The batch", range(len(batch)))
        return batch
