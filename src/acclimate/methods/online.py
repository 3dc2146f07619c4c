"""Adapting while predicting. The losses are in `objectives.streams`."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.adapters import Norm
from acclimate.backbones.layers import STATISTICS
from acclimate.backbones.moments import Recorder
from acclimate.data.preprocessing import to_unit
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.settings import Precision, Settings
from acclimate.engine.statistics import owned_layers
from acclimate.engine.step import Step
from acclimate.engine.trainer import Trainer
from acclimate.evaluation.observation import effective_classes
from acclimate.model import Adaptable, Domain
from acclimate.objectives import Entropy, Objective
from acclimate.objectives.streams import Eata, Roid, Sar
from acclimate.shift.alignment import as_stored, shift_of
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, listing

Method = Literal["tent", "eata", "sar", "roid"]

BLOCK = 64
ENOUGH_CLASSES = 4  # in a block, however many the model has: sorted input brings one or two at a time
NOT_THE_MIX = 0.5  # deviations at the first layer: more than a single class moves it
STREAM = "stream"
OBJECTIVES: dict[str, Callable[[str, list[nn.Parameter]], Objective]] = {
    "tent": lambda domain, parameters: Entropy(domain),
    "eata": Eata,
    "sar": Sar,
    "roid": Roid,
}


class Block:
    """Feeds a step the images that arrived last."""

    images: Tensor

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        return self.images, self.images.new_empty(0)


class Online:
    """Call it with each batch of a stream, from one thread. It adapts a private copy of the domain.

    Images are predicted with running statistics, and each block of 64 then gives one Adam update at the learning
    `rate`, so the size of the batches changes nothing.

    A block gives no update if its predictions cover under four classes, or two fifths of a smaller number, since its
    statistics are not the domain's. If such a block lies further from the first layer's statistics than any class mix
    would put it, that layer alone follows it, which revives a network that a shift has broken. If predictions narrow
    to half of the base's effective number of classes, the copy goes back to its start, and `resets` counts that.

    Unlike the published forms, "eata" takes its Fisher weights from the first block, "sar" trains every layer, and
    "roid" leaves out its correction of the class prior.
    """

    def __init__(
        self,
        model: Adaptable,
        domain: str = SOURCE,
        *,
        method: Method = "tent",
        rate: float = 5e-3,
        device: str = "auto",
        precision: Precision = "auto",
    ) -> None:
        if method not in OBJECTIVES:
            raise InputError(f"Unknown online method '{method}'. Use {listing(OBJECTIVES)}.")
        needs = {"rows", "uncertainty"} if method == "tent" else {"classes"}
        if not needs <= model.task.offers:
            raise InputError(f"Adapting online by {method} makes no sense for the task '{model.task.name}'.")
        self._runtime = Runtime.choose(device, precision)
        self._model = model.on(self._runtime.device)
        self._start = self._model.built(self._model.domain(domain).adapter or Norm())
        if not self._start.scales_and_offsets():
            raise InputError(
                "Adapting online needs an adapter that holds the scales and offsets of normalisation layers."
            )
        settings = {"adapter_rate": rate, "schedule": "constant", "betas": (0.9, 0.999)}
        self._method = method
        self._settings = Settings.parse(settings, "Online")
        self._unadapted = Network(Domain(self._start).view(self._model.net), self._model, self._runtime)
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._block = Block()
        self._reset()
        self.resets = 0

    def __call__(self, images: Tensor | np.ndarray) -> Tensor:
        """Return predictions for uint8 or 0..1 images, each made before the model adapts to that image."""
        return self._model.task.predict(self.outputs(images))

    def outputs(self, images: Tensor | np.ndarray) -> Tensor:
        rest = to_unit(self._model.batch(images).to(self._model.device, copy=True))
        results = []
        while len(rest):
            room = BLOCK - sum(len(part) for part, _ in self._waiting)
            part, rest = rest[:room], rest[room:]
            with torch.no_grad():
                results.append(self._predictor.outputs(part))
            self._waiting.append((part, results[-1]))
            if len(part) == room:
                with torch.inference_mode(False):
                    block, outputs = map(torch.cat, zip(*self._waiting, strict=True))
                    self._waiting.clear()
                    self._learn(block, outputs)
        return torch.cat(results) if results else rest.new_empty(0, self._model.backbone.width)

    def _learn(self, images: Tensor, outputs: Tensor) -> None:
        task = self._model.task
        predictions = task.predict(outputs)
        with torch.no_grad():
            before = effective_classes(task.predict(self._unadapted.outputs(images)))
        now = effective_classes(predictions)
        enough = max(1.5, min(len(self._model.classes) / 2.5, ENOUGH_CLASSES))
        if now < before / 2 or not predictions.isfinite().all():
            self.resets += 1
            self._reset()
        elif max(before, now) >= enough or task.class_logits(outputs) is None:
            self._block.images = images
            self._trainer.update(self._updates)
            self._updates += 1
        else:
            self._follow_first_layer(images)

    @torch.no_grad()
    def _follow_first_layer(self, images: Tensor) -> None:
        """Set the first layer's statistics to the block's, if they differ by more than a narrow class mix explains."""
        view = self._model.view(STREAM)
        owned = owned_layers(self._model, STREAM)
        recorders = {path: Recorder(view, path, self._model.backbone) for path in owned}
        Network(view, self._model, self._runtime)(images)
        path = min(recorders, key=lambda path: recorders[path].first_run, default=None)
        stored = as_stored(view)
        if path is None or path not in stored or (moments := recorders[path].moments) is None:
            return
        mean, variance, shift = shift_of(moments, stored[path])
        if shift > NOT_THE_MIX:
            for name, value in zip(STATISTICS, (mean, variance), strict=True):
                view.get_submodule(path).get_buffer(name).copy_(value)

    @torch.inference_mode(False)
    def _reset(self) -> None:
        adapter = self._model.built(self._start)
        for factor in adapter.factors():
            factor.requires_grad_(False)
        self._model.put(STREAM, Domain(adapter))
        objective = OBJECTIVES[self._method](STREAM, adapter.scales_and_offsets())
        step = Step(self._model, {STREAM: self._block}, [objective], "frozen", self._settings, self._runtime)
        self._trainer = Trainer(step, self._settings, fused=False)
        self._updates = 0
        self._predictor = Network(self._model.view(STREAM), self._model, self._runtime)
