"""The base model that every adapter is fitted on: the shared network, with its task, classes and preprocessing."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.adapters import Adapter
from acclimate.backbones import hubs, zero_shot
from acclimate.backbones.detectors.yolo import unwrapped
from acclimate.backbones.layers import all_tensors
from acclimate.backbones.output_choice import Wanted, undecided
from acclimate.backbones.views import check_viewable, copied, make_view
from acclimate.data.batches import as_inputs, check_finite, check_range
from acclimate.data.preprocessing import Preprocessing, to_unit
from acclimate.model import preparing
from acclimate.model.budget import COSTLY, Budget
from acclimate.model.description import Description, Given
from acclimate.model.stamp import Meaning
from acclimate.summaries.traits import MIN_SIDE
from acclimate.support.errors import InputError
from acclimate.support.readings import Reading, ambiguous, readings_of, recording, settle
from acclimate.tasks import Inputs, name_of, task_for, task_of_module

REMEMBERED = ("range", "mask values", "class order")  # the readings of its own data that a model saves
DUMMY = "dummy example"  # the reading that says whether the example gave the shape only, and not the range
NORMALISED = -0.5  # a value below this shows normalisation: images from 0 to 1 never reach it, even under noise
MIN_PRETRAINED = 200_000  # weights; a smaller network is trained anew in minutes


class Base:
    def __init__(
        self,
        net: nn.Module,
        example: Tensor | None,
        preprocessing: Preprocessing | None,
        given: Given,
        description: Description,
    ) -> None:
        net = unwrapped(net)
        check_viewable(net)
        task = task_of_module(net, given.task)
        # Adam's steps vanish in half precision, and autocast leaves doubles alone, so these run as a float32 copy.
        self.dtypes = description.dtypes  # the original dtypes of such a network's tensors
        if any(p.is_floating_point() and p.dtype != torch.float32 for p in net.parameters()):
            self.dtypes = {name: tensor.dtype for name, tensor in all_tensors(net).items()}
            with torch.inference_mode(False):
                net = copied(net).float()
        self.net = net
        self.origin = description.origin
        known = dict(description.readings)
        named = known.pop("classes", None)
        names = named.value if named else ()

        def suits(width: int, maps: bool) -> bool:
            return task_for(task, width).wrapping.suits(width, maps, given.classes)

        with recording() as found:
            if completed := preparing.completed(preprocessing, net, task_for(task)):
                example = None
            example, preprocessing = _input(example, completed or preprocessing)
            example = example.to(self.device)
            self.inputs = Inputs.of(tuple(example.shape[1:]), given.inputs)
            any_size = bool(preprocessing and preprocessing.keep_aspect)
            old_format = description.version in (1, 2)
            wanted = Wanted(given.output, suits, given.classes or names, any_size, description.heads, old_format)
            backbone = task_for(task).wrapping.probe(net, example, given.features, description.parts, wanted)
            chosen = task_for(task, backbone.width).wrapping.with_threshold(description.threshold, known)
            setup = chosen.wrapping.attach(make_view(net, {}), example, backbone, preprocessing)
            self.task, self.backbone, self.preprocessing = setup
            if task is None and backbone.activation == "sigmoid" and backbone.width > 1 and not old_format:
                remedy = "Say which, with --task or task=."
                raise ambiguous("A network that ends in several sigmoids", "multi-label", "classification", remedy)
            self.classes = self.task.class_names(given.classes, backbone.width)
            _given_or_default("task", name_of(self.task), given.task, "the number of outputs")
            if task is not None and given.task is None:
                settle("task", name_of(self.task), "declared", "the network's class")
            settle("number of outputs", backbone.width, "proven", "running the network")
            # A file may also name only the one output of a binary network.
            names_fit = len(names) == len(self.classes) or (description.version and len(names) == backbone.width == 1)
            if given.classes is not None:  # without this reading, "0", "1" and so on only number the outputs
                settle("classes", list(self.classes), "given", "--classes")
            elif named and names_fit:
                self.classes = self.task.class_names(names, backbone.width)
                settle("classes", list(self.classes), named.origin, named.basis)
            elif own := self.task.wrapping.declared_classes():
                self.classes = tuple(settle("classes", list(own), "declared", "the network"))
            _given_or_default("inputs", self.inputs.kind, given.inputs, "the input size")
        kept = {name: old for name, old in known.items() if name not in found or found[name].value == old.value}
        self.readings: Mapping[str, Reading] = found | kept  # replaced whole, as snapshots share it

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.net.parameters()), torch.device("cpu"))

    @property
    def meaning(self) -> Meaning:
        return Meaning.of(self.classes, self.preprocessing)

    @property
    def budget(self) -> Budget:
        """The default work budget. A pretrained network counts as costly, since it needs only short runs."""
        return Budget(max(self.backbone.cost, COSTLY) if self.pretrained else self.backbone.cost)

    @property
    def pretrained(self) -> bool:
        """Whether the network counts as pretrained, by hub name or size. Runs are then short, gentle and augmented."""
        if hubs.is_named(self.origin.net or ""):
            return True
        weights = sum(parameter.numel() for parameter in self.net.parameters())
        return self.inputs.kind in ("photos", "spectrograms") and weights >= MIN_PRETRAINED

    @property
    def has_traits(self) -> bool:
        """Whether the inputs are images large enough for the pixel statistics that identify their domain."""
        return self.preprocessing is not None and min(self.preprocessing.size) >= MIN_SIDE

    @torch.inference_mode(False)
    def built(self, adapter: Adapter) -> Adapter:
        """Return a copy of the adapter, built for this network. Two domains given one adapter thus share no tensors."""
        adapter = copy.deepcopy(adapter)
        if not adapter.tensors():
            adapter.build(self.net, self.backbone.last_linear)
            adapter.build_front(self.net, self.inputs.shape, self.preprocessing)
        return adapter

    def remember(self, readings: Mapping[str, Reading]) -> None:
        """Keep the `REMEMBERED` readings of the model's own data, which also apply to its other domains."""
        for found in (readings[name] for name in REMEMBERED if name in readings):
            # A model is passed on, and must not name the user's folders or images.
            basis = found.basis if found.origin == "given" and found.basis.startswith("--") else "the model's own data"
            self.readings = {**self.readings, **readings_of({found.name: found.value}, found.origin, basis)}

    def name_classes(self, names: Sequence[str], basis: str) -> None:
        """Set the class names and record their source. Training does this on a copy, with the classes of its data."""
        self.classes = tuple(names)
        self.readings = {**self.readings, **readings_of({"classes": list(names)}, "declared", basis)}

    def as_given(self, net: nn.Module) -> nn.Module:
        """Cast a copy of the network back to the precision that it was given in."""
        for name, tensor in all_tensors(net).items():
            tensor.data = tensor.data.to(self.dtypes.get(name, tensor.dtype))
        return net

    def check_range(self, images: Tensor, name: str) -> None:
        example = self.readings.get("input range")
        check_range(images, self.preprocessing, example.value if example else None, name)
        is_real = DUMMY in self.readings and not self.readings[DUMMY].value
        unchanged = self.preprocessing is not None and not self.preprocessing.normalises
        if example and is_real and unchanged and example.value[0] < NORMALISED and images.dtype == torch.uint8:
            raise InputError(
                f"{name} is read from 0 to 1, but the model's example was normalised, and reaches "
                f"{example.value[0]:.2f}. Give that mean and std in a Preprocessing, in place of the example."
            )

    def check_trained(self) -> None:
        if self.backbone.rivals:
            raise undecided(self.backbone.rivals)
        if self.origin.headless:
            remedy = "Give it one: train --head-only."
            if zero_shot.KEY in (self.origin.config or {}):
                remedy += " Or name its classes with --classes or classes=, which needs no images."
            raise InputError(f"{self.origin.net or self.origin.factory} has no trained head for this task. {remedy}")

    def batch(self, images: Tensor | np.ndarray) -> Tensor:
        """Convert and check a user's batch, on its own device. uint8 stays uint8, a quarter of the bytes to move."""
        self.check_trained()
        batch = as_inputs(images, self.preprocessing, self.task.inference.conform)
        check_finite(batch, "The batch", range(len(batch)))
        self.check_range(batch, "The batch")
        return batch


def _input(example: Tensor | None, preprocessing: Preprocessing | None) -> tuple[Tensor, Preprocessing | None]:
    """One float32 input in a batch, and the preprocessing, from whichever of them was given."""
    basis = "the example" if preprocessing is None else "the preprocessing"
    if example is None:
        if preprocessing is None:
            raise InputError("Give an example batch or a Preprocessing, to say what the network takes.")
        example = torch.zeros(1, preprocessing.channels, *preprocessing.size)
    if not example.numel():
        raise InputError("The example is empty. Give a batch of at least one input.")
    low, high = to_unit(torch.stack([example.min(), example.max()])).tolist()
    if 0 < high - low < math.inf:
        settle("input range", [low, high], "given", "the example")
        settle(DUMMY, _is_noise(example), "proven", "how much neighbouring values differ")
    if preprocessing is None and example.ndim == 4 and example.shape[1] in (1, 3):
        preprocessing = Preprocessing.parse({"channels": example.shape[1], "size": example.shape[2:]}, "The example")
    if preprocessing is None:
        settle("input size", list(example.shape[1:]), "given", basis)
    else:
        for name, value in preparing.described(preprocessing).items():
            settle(name, value, "given", basis)
    return to_unit(example[:1].detach()), preprocessing


def _is_noise(example: Tensor) -> bool:
    """Return whether the example is random noise, as in a dummy input that only gives the shape."""
    values = example[0].detach().float()
    return values.ndim > 0 and bool(values.diff().square().mean() > 1.5 * values.var(correction=0))


def _given_or_default(name: str, value: Any, given: object, basis: str) -> None:
    if given is None:
        settle(name, value, "default", basis)
    else:
        settle(name, value, "given", f"--{name}")
