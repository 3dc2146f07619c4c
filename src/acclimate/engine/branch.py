"""One domain's part in a training run."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor, nn

from acclimate.backbones.layers import STATISTICS, has_statistics, key
from acclimate.backbones.moments import Moments, Recorder, measurable_layers
from acclimate.backbones.outputs import Outputs
from acclimate.backbones.views import with_scratch_buffers
from acclimate.data.images import Images
from acclimate.data.stream import Stream
from acclimate.engine.average import Average
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.settings import Settings
from acclimate.engine.statistics import owned_layers
from acclimate.model import Adaptable
from acclimate.objectives.matching import at_output
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.support.seeds import seeded


class Feed(Protocol):
    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Images from 0 to 1, and their labels."""


class BatchRecorder(Recorder):
    """A `Recorder` that keeps only the last batch's moments, with their gradients."""

    def _begin(self, view: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.clear()
        super()._begin(view, args)


class DomainBranch:
    """Draws the domain's batches and runs them through its views.

    `shared` names the backbone's parameters that this domain may train; with none, it cannot change any
    tensor of the backbone. `role` seeds its randomness, so that its name does not matter.
    """

    images: Tensor
    labels: Tensor

    def __init__(
        self,
        model: Adaptable,
        domain: str,
        images: Images | Feed,
        role: int,
        shared: Collection[str],
        average: Average | None,
        settings: Settings,
        runtime: Runtime,
    ) -> None:
        self._model, self._domain, self._runtime = model, domain, runtime
        self._seed = (settings.seed, role)
        if isinstance(images, Images):
            balanced = settings.balance and images.by_class
            images = Stream(images, settings.batch_size, runtime.device, self._seed, balanced)
        self._feed = images

        learns = domain != SOURCE or bool(shared)
        self._dropout = learns and settings.dropout
        reach = owned_layers(model, domain) + (owned_layers(model, SOURCE) if shared else [])
        self._live = set(reach) if learns and settings.statistics == "batch" else set()

        own = model.domain(domain).tensors()
        scratch = with_scratch_buffers(model.net, own)
        if domain == SOURCE and shared:
            self._main = self._network(own, shared)
        else:
            # Statistics that the adapter leaves shared stay the backbone's, and follow it as it trains.
            statistics = {key(path, name) for path in owned_layers(model, SOURCE) for name in STATISTICS}
            self._main = self._network({k: t for k, t in scratch.items() if k not in statistics} | own, shared)
        scratch |= {k: t for k, t in own.items() if k.rpartition(".")[0] not in self._live}
        self._scratch = self._network(scratch, shared)
        self._scratch_view = partial(self._view, scratch, shared)
        frozen = {name: tensor.detach() for name, tensor in scratch.items()}
        self._frozen = self._network(frozen, ())
        trained = dict(model.net.named_parameters()) | own
        self._teacher = None if average is None else self._network(frozen | average.teacher(trained), ())
        self._step = 0
        self._outputs: Outputs | None = None

    def begin(self, step: int) -> None:
        self._step, self._outputs = step, None
        self.images, self.labels = self._feed.batch(step)

    def own_loss(self, images: Tensor | None, frozen: bool, labels: Tensor) -> Tensor:
        """Return the network's built-in loss on the step's batch, or on other `images` without updating statistics."""
        network = self._main if images is None else self._scratch
        return (self._frozen if frozen else network).own_loss(self.images if images is None else images, labels)

    def outputs(self) -> Outputs:
        if self._outputs is None:
            # An objective may ask first from inside no_grad; the others still need the graph.
            with torch.enable_grad(), seeded(self._runtime.device, "dropout", *self._seed, self._step, own=True):
                self._outputs = self._main(self.images)
        return self._outputs

    def rerun(self, images: Tensor, frozen: bool) -> Outputs:
        return (self._frozen if frozen else self._scratch)(images)

    def recorded(self) -> tuple[Outputs, dict[str, Moments]]:
        view, network, recorders = self._recording
        summary = network.summary(self.images)
        return summary, {
            path: Moments(*at_output(view.get_submodule(path), moments.means, moments.variances), moments.sizes)
            for path, recorder in recorders.items()
            if (moments := recorder.moments) is not None
        }

    @cached_property
    def _recording(self) -> tuple[nn.Module, Network, dict[str, Recorder]]:
        view = self._scratch_view()
        recorders: dict[str, Recorder] = {
            path: BatchRecorder(view, path, self._model.backbone) for path in measurable_layers(view)
        }
        return view, Network(view, self._model, self._runtime), recorders

    @torch.no_grad()
    def teacher(self, images: Tensor) -> Outputs:
        if self._teacher is None:
            raise InputError("An objective needs a teacher. Set average, such as average=0.99.")
        return self._teacher(images)

    def _network(self, own: Mapping[str, Tensor], shared: Collection[str]) -> Network:
        return Network(self._view(own, shared), self._model, self._runtime)

    def _view(self, own: Mapping[str, Tensor], shared: Collection[str]) -> nn.Module:
        view = self._model.view(self._domain, own, shared)
        view.train(self._dropout)
        for path, layer in view.named_modules():
            if has_statistics(layer):
                layer.train(path in self._live)
        return view
