"""Small records that describe a task: its metrics, defaults and export, and a network's class predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.hubs import Role

# What a method may require of a task, and how the error message words each requirement.
Need = Literal["classes", "choices", "rows", "uncertainty"]
NEEDS = {
    "classes": "one class per image",
    "choices": "one class per image or pixel",
    "rows": "one row of outputs per image",
    "uncertainty": "an uncertainty to minimise",
}


class Metric(NamedTuple):
    title: str
    share: bool = False  # whether it is written in percent
    lower_is_better: bool = False
    binomial: bool = False  # whether it is the share of images that are right
    each: str = "Class"  # the heading of its breakdown, by class or by output

    @property
    def sign(self) -> int:
        """The factor that turns a rise in the metric into a gain."""
        return -1 if self.lower_is_better else 1


class GainScale(NamedTuple):
    """What an adapter's gain over the base is measured in."""

    unit: str  # "points" (hundredths of a score), or else the name of the error that is reduced
    limit: float = 0.0  # the largest possible gain, or 0 if there is no bound
    # Whether it is the change in the leading metric, which pools all images, and not the mean fall in their errors.
    pooled: bool = False
    of_metric: bool = True  # whether it is the change in the leading metric at all
    labels: str = "labelled disagreements"  # what the user is asked for when more labels are needed
    remedy: str = "Draw new ones with `label` and this adapter, and give them as --labels."


class Length(NamedTuple):
    """A training run's length: `epochs`, but at least `least` steps and at most a `share` of the method's usual."""

    epochs: float
    least: float
    share: float
    batch_size: int | None  # None keeps the method's own batch size


@dataclass(frozen=True)
class Defaults:
    """A task's default settings for training and adaptation."""

    net: str = "digit-32"
    role: Role = "classifier"  # what a hub is asked for
    length: Length | None = None  # None follows the network's cost
    from_scratch: Mapping[str, Any] = field(default_factory=dict)  # settings, where layers are new
    few_labels: Mapping[str, Any] = field(default_factory=dict)  # settings of auto's tuning
    augment: bool = False  # whether `supervised` warps its images
    augment_source: bool = False  # whether `train` does so for a small network too
    # For `auto`: how many images it samples, and how many get warped copies, each as (cheap, costly) network.
    sample: tuple[int, int] | None = None
    warped: tuple[int, int] | None = None
    rehearse: bool = True  # whether a rehearsal is a candidate
    doubt_teacher: bool = False  # whether a teacher-trained candidate must also compete on the label-free score
    at_once: int | None = None  # the most whole images in a pass
    drawn: int = 14  # images in a gallery


@dataclass(frozen=True)
class Decisions:
    """A network's M predictions among K classes: one per image, or one per sampled pixel."""

    logits: Tensor  # M×K
    features: Tensor  # M×D
    per_image: int  # rows per image, which are consecutive

    @cached_property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(1)

    @cached_property
    def classes(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def mix(self) -> Tensor:
        """The share of each class."""
        return torch.bincount(self.classes, minlength=self.logits.shape[1]) / len(self.classes)


def entropy(logits: Tensor) -> Tensor:
    """H(p) = −Σ_k p_k ln p_k over the last axis."""
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


class Drawing(NamedTuple):
    """One image with its predictions and its ground truth: as pictures, as text, or both."""

    pictures: dict[str, Tensor]  # C×H×W by caption
    answers: Sequence[str] = ()
    truth: str | None = None
    legend: Mapping[str, str] = MappingProxyType({})  # the colour of each class that it shows


class Tensors(NamedTuple):
    """The tensors of a request to the server, without their batch axis. −1 is any size."""

    input_shape: tuple[int, ...]
    output: str
    datatype: str
    output_shape: tuple[int, ...]


class Graph(NamedTuple):
    """What an exported graph is like."""

    output: str = "logits"
    batches: bool = True  # whether it takes several images at once
    needs_tracing: bool = False  # whether the network branches on its values, which only the older tracer takes
    may_fix_size: bool = True  # whether a graph that takes only one image size is acceptable
