"""A domain's outputs for a whole data set."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from acclimate import progress
from acclimate.core.outputs import Outputs
from acclimate.core.sites import has_statistics
from acclimate.core.views import with_scratch_buffers
from acclimate.data.images import Images
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.statistics import Moments, trainable
from acclimate.errors import InputError
from acclimate.model import Adaptable


@torch.no_grad()
def outputs(
    model: Adaptable,
    domain: str,
    images: Images,
    runtime: Runtime,
    batch_size: int,
    seed: int,
    own_statistics: bool,
) -> Iterator[Outputs]:
    """Batch after batch, in order. With `own_statistics`, each batch is normalised by its own."""
    if batch_size < 1 + own_statistics:
        raise InputError(f"The batch size must be at least {1 + own_statistics}, not {batch_size}.")
    with runtime.holding(model), progress.bar(f"Scoring {domain}", len(images)) as advance:
        view = model._view(domain, with_scratch_buffers(model.net, model._own(domain)))
        for layer in filter(has_statistics, view.modules() if own_statistics else ()):
            if trainable(layer) and len(images) > 1:
                layer.train()
            else:
                layer.register_forward_pre_hook(Moments(pool=False))
        network = Network(view, model, runtime)
        for batch in images.batches(batch_size, runtime.device, seed):
            yield network(batch)
            advance(len(batch))


def classify(
    model: Adaptable,
    domain: str,
    images: Images,
    runtime: Runtime,
    batch_size: int = 64,
    seed: int = 0,
    own_statistics: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each image's confidence and class."""
    batches = outputs(model, domain, images, runtime, batch_size, seed, own_statistics)
    best = [batch.logits.softmax(1).max(1) for batch in batches]
    return torch.cat([b.values for b in best]).cpu(), torch.cat([b.indices for b in best]).cpu()


@torch.no_grad()
def classify_mixed(
    model: Adaptable, domain: str | Sequence[str], images: Images, runtime: Runtime, batch_size: int, seed: int
) -> tuple[list[str], Tensor, Tensor]:
    """Each image's domain, confidence and class, for "auto" or a name an image."""
    if batch_size < 1:
        raise InputError(f"The batch size must be at least 1, not {batch_size}.")
    if not isinstance(domain, str) and len(domain) != len(images):
        raise InputError(f"Got {len(domain)} domain names for {len(images)} images.")
    names: list[str] = []
    best = []
    with runtime.holding(model), progress.bar("Classifying", len(images)) as advance:
        for batch in images.batches(batch_size, runtime.device, seed):
            given = domain if isinstance(domain, str) else domain[len(names) : len(names) + len(batch)]
            names += model._names(batch, given)
            with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.bf16):
                best.append(model._logits(batch, names[-len(batch) :]).softmax(1).max(1))
            advance(len(batch))
    return names, torch.cat([b.values for b in best]).cpu(), torch.cat([b.indices for b in best]).cpu()
