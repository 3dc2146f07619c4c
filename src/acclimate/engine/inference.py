"""A domain's outputs for a whole data set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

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


def collect(batches: Iterable[Sequence[Tensor]], count: int) -> list[Tensor]:
    """Join each part of the batches into `count` rows, which end on the CPU.

    Nothing of a batch is kept. A small result may be a slice of a large tensor, as a ViT's features are, and small
    tensors left between large temporaries fragment the heap. Either costs gigabytes over a long data set.
    """
    joined: list[Tensor] = []
    done = 0
    for parts in batches:
        joined = joined or [part.new_empty(count, *part.shape[1:]) for part in parts]
        for whole, part in zip(joined, parts, strict=True):
            whole[done : done + len(part)] = part
        done += len(parts[0])
    return [whole.cpu() for whole in joined]


@contextmanager
def counted(title: str, images: Images, size: int, device: torch.device, seed: int = 0) -> Iterator[Iterator[Tensor]]:
    """The images' batches, under a progress bar."""

    def batches() -> Iterator[Tensor]:
        for batch in images.batches(size, device, seed):
            yield batch
            advance(len(batch))

    with progress.bar(title, len(images)) as advance:
        yield batches()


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
    with runtime.holding(model), counted(f"Scoring {domain}", images, batch_size, runtime.device, seed) as batches:
        view = model._view(domain, with_scratch_buffers(model.net, model._own(domain)))
        for layer in filter(has_statistics, view.modules() if own_statistics else ()):
            if trainable(layer) and len(images) > 1:
                layer.train()
            else:
                layer.register_forward_pre_hook(Moments(pool=False))
        yield from map(Network(view, model, runtime), batches)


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
    confidences, classes = collect((batch.logits.softmax(1).max(1) for batch in batches), len(images))
    return confidences, classes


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

    def best(batch: Tensor) -> tuple[Tensor, Tensor]:
        given = domain if isinstance(domain, str) else domain[len(names) : len(names) + len(batch)]
        names.extend(model._names(batch, given))
        with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.bf16):
            return model._logits(batch, names[-len(batch) :]).softmax(1).max(1)

    with runtime.holding(model), counted("Classifying", images, batch_size, runtime.device, seed) as batches:
        confidences, classes = collect(map(best, batches), len(images))
    return names, confidences, classes
