"""Estimating a domain's means and variances (AdaBN, Li et al. 2016)."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from acclimate.backbones.layers import STATISTICS, has_statistics
from acclimate.backbones.moments import Moments
from acclimate.data.images import Images
from acclimate.engine.runtime import Network, Runtime
from acclimate.model import Adaptable
from acclimate.support import SOURCE, parallel, progress


class Estimator:
    """A forward pre-hook that sets a layer's statistics to those of every input that it has seen, or of the last.

    Setting the buffers by hand also serves frozen batch norms, which never do so. The statistics that the layer
    starts with count as `prior` images (Schneider et al. 2020).
    """

    def __init__(self, pool: bool = True, prior: int = 0) -> None:
        self._pool = pool
        self._prior = prior
        self._images = 0
        self._seen: list[Moments] = []
        self._start: dict[str, Tensor] = {}

    def __call__(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        exact = torch.float32 if args[0].is_mps else torch.float64  # Apple's GPUs have no doubles
        batch = Moments.of(args[0].movedim(1, -1).flatten(0, -2)[None])
        total = Moments.joined([*self._seen, Moments(*(part.to(exact) for part in batch))]).merged()
        self._seen = [total] if self._pool else []
        self._images += len(args[0])
        self._start = self._start or {name: layer.get_buffer(name).to(exact, copy=True) for name in STATISTICS}
        share = self._prior / (self._prior + self._images)
        for name, value in zip(STATISTICS, (total.means[0], total.variances[0]), strict=True):
            layer.get_buffer(name).copy_(value.lerp(self._start[name], share))


def owned_layers(model: Adaptable, domain: str) -> list[str]:
    """Paths of the layers whose statistics belong to the domain."""
    if domain == SOURCE:
        return [path for path, layer in model.net.named_modules() if has_statistics(layer)]
    return [
        path
        for path, _, name in (key.rpartition(".") for key in model.domain(domain).tensors())
        if name == "running_mean"
    ]


def pool(module: nn.Module) -> None:
    """Merge the running means and variances of all processes, so that each has the same."""
    for layer in filter(has_statistics, module.modules() if parallel.size() > 1 else ()):
        mean, variance = map(layer.get_buffer, STATISTICS)
        pooled = parallel.mean(mean)
        variance.copy_(parallel.mean(variance + (mean - pooled).square()))
        mean.copy_(pooled)


def trainable(layer: nn.Module) -> bool:
    """Whether training mode makes the layer use, and track, each batch's statistics."""
    return isinstance(layer, _NormBase)


@torch.no_grad()
def calibrate(
    model: Adaptable, domain: str, images: Images, runtime: Runtime, batch_size: int, *, prior: int, frozen_too: bool
) -> None:
    """Replace the domain's statistics by those of `images`, which should be shuffled, with dropout off."""
    view = model.view(domain)
    layers = [view.get_submodule(path) for path in owned_layers(model, domain)]
    layers = [layer for layer in layers if frozen_too or trainable(layer)]
    if not layers:
        return
    for layer in layers:
        layer.register_forward_pre_hook(Estimator(prior=prior))
    network = Network(view, model, runtime)
    with progress.bar(f"Statistics of {domain}", len(images)) as advance:
        for batch in images.batches(batch_size, runtime.device):
            network.outputs(batch)
            advance(len(batch))
