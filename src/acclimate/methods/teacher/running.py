"""Running a teacher. It sees each image once, through its own preprocessing."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from acclimate.backbones.layers import norm_layers
from acclimate.backbones.outputs import Outputs, check_outputs
from acclimate.data.images import Images
from acclimate.data.preprocessing import conform, to_unit
from acclimate.engine.inference import full_images, predictor
from acclimate.engine.runtime import Network, Runtime
from acclimate.methods.teacher.cache import Answer, Compute, cached
from acclimate.model import Adaptable, formats
from acclimate.support import SOURCE, parallel
from acclimate.support.errors import InputError
from acclimate.support.rows import collect

BATCH = 16
LEAST_PATCHES = 16


@dataclass(frozen=True)
class Teacher:
    name: str
    model: Adaptable
    classes: Tensor | None  # its own number for each of the student's classes; None if only its features are of use
    site: Images | None  # at the teacher's size; None where the student's images are whole photos
    source: Images | None
    runtime: Runtime
    seed: int

    def at_site(self, images: Images) -> Images:
        """Return these site images at the teacher's input size."""
        return _same(images, self.site)

    def at_source(self, images: Images) -> Images:
        return _same(images, self.source)

    def outputs(self, images: Images) -> Outputs:
        """Return the teacher's logits and features. The logits are in the student's classes if it has them."""
        network = Network(self.model.view(SOURCE), self.model, self.runtime)

        def compute(batch: Tensor) -> Iterator[Answer]:
            return (Outputs(*pair)._asdict() for pair in zip(*network.summary(batch), strict=True))

        answers = self._answers("outputs", images, compute)
        logits, features = collect(([own["logits"][None], own["features"][None]] for own in answers), len(images))
        check_outputs(logits, [self.name])
        parallel.follow_leader([logits, features])
        choices = self.model.task.class_logits(logits)
        logits = logits if choices is None else choices
        return Outputs(logits if self.classes is None else logits[:, self.classes], features)

    def labels(self, images: Images) -> Iterator[Tensor]:
        """Yield the teacher's pseudo-label for each whole image, such as a mask, in the student's classes."""
        task = self.model.task
        predict = predictor(self.model, SOURCE, self.runtime)
        wanted = self.model.preprocessing

        def compute(batch: Tensor) -> Iterator[Answer]:
            results = predict(task.inference.conform(batch, wanted, False) if wanted else batch)
            return ({"label": task.annotations.pseudo_label(result)} for result in results)

        assert self.classes is not None
        return (
            task.annotations.renumbered(own["label"], self.classes) for own in self._answers("labels", images, compute)
        )

    def patches(self, images: Images) -> Iterator[Tensor]:
        """D×h×w features of each whole image, from the last normalisation layer that still has positions."""
        view = self.model.view(SOURCE)
        latest: list[Tensor] = []

        def keep(_: object, __: object, output: Tensor) -> None:
            if (maps := _as_maps(output)) is not None:
                latest[:] = [maps.to(torch.float16, copy=True)]

        for _, layer in norm_layers(view):
            layer.register_forward_hook(keep)
        network = Network(view, self.model, self.runtime)

        def compute(batch: Tensor) -> Iterator[Answer]:
            assert self.model.preprocessing is not None
            network.outputs(conform(to_unit(batch), self.model.preprocessing, crop=False))
            if not latest:
                raise InputError(f"{self.name} has no features for the parts of an image, so it cannot teach masks.")
            return ({"patches": maps} for maps in latest[0])

        return (own["patches"].float() for own in self._answers("patches", images, compute))

    def _answers(self, kind: str, images: Images, compute: Compute) -> Iterator[Answer]:
        with full_images(f"Asking {self.name}", images, BATCH, torch.device("cpu"), self.seed) as batches:
            yield from cached(f"{self._digest}-{kind}", (batch.images for batch in batches), torch.no_grad()(compute))

    @cached_property
    def _digest(self) -> str:
        return f"{digest_of_teacher(self.model)}{'-bf16' if self.runtime.bf16 else ''}"


def digest_of_teacher(model: Adaptable) -> str:
    """Return a cache key: a digest of the teacher's weights, preprocessing, classes and readings."""
    readings = {name: reading.value for name, reading in sorted(model.readings.items())}
    about = formats.fingerprint(model.net), model.preprocessing, model.classes, readings
    return hashlib.sha256(repr(about).encode()).hexdigest()[:32]


def _same(images: Images, view: Images | None) -> Images:
    return images if view is None else replace(view, rows=images.rows, labels=images.labels, blank=images.blank)


def _as_maps(output: Tensor) -> Tensor | None:
    """Return N×D×h×w maps, or None. A transformer's patches are taken to be its last tokens, and to fill a square."""
    if output.ndim == 3 and output.shape[1] >= LEAST_PATCHES:
        side = math.isqrt(output.shape[1])
        return output[:, -(side**2) :].mT.unflatten(2, (side, side))
    if output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:  # channels last, as in Swin
        return output.movedim(3, 1)
    return output if output.ndim == 4 and math.prod(output.shape[2:]) >= LEAST_PATCHES else None
