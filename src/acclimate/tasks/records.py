"""What a task says of itself, and of a network's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from acclimate.backbones.hubs import Role

# What a method may need, in the words of its refusal.
Need = Literal["classes", "choices", "rows", "uncertainty"]
NEEDS = {
    "classes": "one class an image",
    "choices": "one class an image or a pixel",
    "rows": "one row of outputs an image",
    "uncertainty": "an uncertainty to minimise",
}


class Metric(NamedTuple):
    title: str
    share: bool = False  # whether it is written in percent
    lower_is_better: bool = False
    binomial: bool = False  # whether it is the share of images that are right
    each: str = "Class"  # what it is broken down by


class GainScale(NamedTuple):
    """What an adapter's gain over the base is measured in."""

    unit: str  # "points", which are hundredths of a score, or else the error that falls
    limit: float = 0.0  # the most that it can be, if it is a share
    # Whether it is the change in the leading metric, which pools all images, and not the mean fall in their errors.
    pooled: bool = False
    of_metric: bool = True  # whether it is the change in the leading metric at all
    labels: str = "labelled disagreements"  # what it takes more of
    remedy: str = "Draw new ones with `label` and this adapter, and give them as --labels."


class Length(NamedTuple):
    """Of a run: so many `epochs`, but from `least` steps to a `share` of the method's usual count."""

    epochs: float
    least: float
    share: float
    batch_size: int | None  # None leaves the method's


@dataclass(frozen=True)
class Defaults:
    """Where a task's runs differ from the usual ones."""

    net: str = "digit-32"
    role: Role = "classifier"  # what a hub is asked for
    length: Length | None = None  # None follows the network's cost
    from_scratch: Mapping[str, Any] = field(default_factory=dict)  # settings, where layers are new
    few_labels: Mapping[str, Any] = field(default_factory=dict)  # settings of auto's tuning
    augment: bool = False  # whether `supervised` warps its images
    augment_source: bool = False  # whether `train` does so for a small network too
    # For `auto`: its images, and those with warped copies, each for a cheap and for a costly network.
    sample: tuple[int, int] | None = None
    warped: tuple[int, int] | None = None
    doubt_teacher: bool = False  # whether a taught candidate must be as steady as the others
    at_once: int | None = None  # the most whole images in a pass
    drawn: int = 14  # images in a gallery


@dataclass(frozen=True)
class Decisions:
    """The M choices among K classes that a network made on some images."""

    logits: Tensor  # M×K
    features: Tensor  # M×D
    per_image: int  # each image's lie together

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
    """One image with some answers and the true one: in pictures, in words, or both."""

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
    may_fix_size: bool = True  # whether it is still of use if it takes images of one size only
