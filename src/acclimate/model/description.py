"""What is known of a network before it is wrapped: the user's options, and what its hub, factory or file declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from acclimate.backbones.outputs import Key
from acclimate.backbones.parts import Parts
from acclimate.support.files import PathLike
from acclimate.support.readings import Reading
from acclimate.tasks import Task

Size = int | tuple[int, int]


@dataclass(frozen=True)
class Given:
    """What the user says about a network. The fields are the keywords of `load`."""

    weights: PathLike | None = None
    weights_key: str | None = None
    classes: Sequence[str] | None = None
    preprocessing: Mapping[str, Any] | None = None  # only the fields that were given
    size: Size | None = None
    task: str | Task | None = None
    inputs: str | None = None
    features: str | None = None
    output: Key = None
    prompt: str | None = None
    threshold: float | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The given options that are passed unchanged to `Adaptable`."""
        keywords = {"task": self.task, "inputs": self.inputs, "features": self.features, "output": self.output}
        return {name: value for name, value in keywords.items() if value is not None}

    @property
    def fields(self) -> dict[str, Any]:
        """The given preprocessing fields, including the size."""
        size = {} if self.size is None else {"size": self.size}
        return {**(self.preprocessing or {}), **size}


@dataclass(frozen=True)
class Origin:
    """Where the network's code comes from, so that a saved model can be built again."""

    net: str | None = None  # a built-in or hub name
    config: dict[str, Any] | None = None  # what rebuilds a network from a repository
    factory: str | None = None
    generic: bool = False  # whether the head is a hub's, and says nothing about the user's classes
    headless: bool = False  # whether that head has never been trained


@dataclass(frozen=True)
class Description:
    """All that `Adaptable` is told besides its public arguments.

    The model keeps each of the `readings`, unless wrapping the network finds another value for it. The reading
    "classes" names the outputs if its names fit them.
    """

    origin: Origin = Origin()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    parts: Parts | None = None
    threshold: float | None = None
    version: int = 0  # of the model file's format; 0 without a file
    heads: Sequence[str] = ()  # as that file has them
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # the original dtypes, if already cast to float32
