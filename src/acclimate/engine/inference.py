"""A domain's outputs for a whole data set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from acclimate.backbones.layers import has_statistics
from acclimate.backbones.outputs import Outputs, check_outputs
from acclimate.backbones.views import with_scratch_buffers
from acclimate.data.images import Images
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.statistics import Moments, trainable
from acclimate.model import Adaptable
from acclimate.support import progress
from acclimate.support.errors import InputError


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
    model = model.on(runtime.device)
    with counted(f"Scoring {domain}", images, batch_size, runtime.device, seed) as batches:
        view = model.view(domain, with_scratch_buffers(model.net, model.domain(domain).tensors()))
        for layer in filter(has_statistics, view.modules() if own_statistics else ()):
            if trainable(layer) and len(images) > 1:
                layer.train()
            else:
                layer.register_forward_pre_hook(Moments(pool=False))
        yield from map(Network(view, model, runtime).summary, batches)


def all_outputs(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int) -> Outputs:
    found = Outputs(*collect(outputs(model, domain, images, runtime, 64, seed, False), len(images)))
    check_outputs(found.logits, [domain])
    return found


def predictions(
    model: Adaptable,
    domain: str,
    images: Images,
    runtime: Runtime,
    batch_size: int = 64,
    seed: int = 0,
    own_statistics: bool = False,
) -> Iterator[Tensor]:
    for batch in outputs(model, domain, images, runtime, batch_size, seed, own_statistics):
        yield model.task.predict(batch.logits)


@torch.no_grad()
def mixed_predictions(
    model: Adaptable, domain: str | Sequence[str], images: Images, runtime: Runtime, batch_size: int, seed: int
) -> Iterator[tuple[list[str], Tensor]]:
    """Each batch's domains and predictions, for "auto" or a name an image."""
    if batch_size < 1:
        raise InputError(f"The batch size must be at least 1, not {batch_size}.")
    if not isinstance(domain, str) and len(domain) != len(images):
        raise InputError(f"Got {len(domain)} domain names for {len(images)} images.")
    model, done = model.on(runtime.device), 0
    with counted("Predicting", images, batch_size, runtime.device, seed) as batches:
        for batch in batches:
            names = model.names_for(batch, domain if isinstance(domain, str) else domain[done : done + len(batch)])
            with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.bf16):
                logits = model.outputs(batch, names)
            yield names, model.task.predict(logits)
            done += len(batch)
