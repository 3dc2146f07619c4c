"""Running a domain over a whole data set. Every task's predictions and scores come through here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from acclimate.backbones.layers import has_statistics
from acclimate.backbones.outputs import Outputs, check_outputs, pooled
from acclimate.backbones.views import with_scratch_buffers
from acclimate.data.images import Batch, Images
from acclimate.engine.runtime import Network, Runtime
from acclimate.engine.statistics import Estimator, trainable
from acclimate.model import Adaptable
from acclimate.support import progress
from acclimate.support.errors import InputError
from acclimate.support.rows import Rows, Stats, collect, join, take
from acclimate.tasks import Task
from acclimate.tasks.parts import Net

BATCH_SIZE = 64
Predictor = Callable[[Tensor], Rows]  # from whole images to the task's results


def predictor(model: Adaptable, domain: str, runtime: Runtime, own_statistics: bool = False) -> Predictor:
    """Return a function from whole images to the domain's results. `own_statistics` uses each batch's statistics."""
    model = model.on(runtime.device)
    view = model.view(domain, with_scratch_buffers(model.net, model.domain(domain).tensors()))
    for layer in filter(has_statistics, view.modules() if own_statistics else ()):
        if trainable(layer):
            layer.train()
        else:
            layer.register_forward_pre_hook(Estimator(pool=False))
    return partial(_infer, model.task, Network(view, model, runtime).outputs, [domain])


def infer_mixed(
    model: Adaptable,
    names: Sequence[str],
    images: Tensor,
    runtime: Runtime,
    after_pass: Callable[[Tensor], None] = lambda _: None,
) -> Rows:
    """The results of whole images, each under its own domain. `model` is on the runtime's device.

    `after_pass` gets the outputs of each forward pass, and may raise to stop the remaining ones.
    """

    def net(batch: Tensor) -> Tensor:
        with runtime.autocast(model.backbone):
            outputs = model.run(names, batch)
        after_pass(outputs)
        return outputs

    return _infer(model.task, net, names, images)


@torch.no_grad()
def _infer(task: Task, net: Net, names: Sequence[str], images: Tensor) -> Rows:
    def checked(batch: Tensor) -> Tensor:
        outputs = net(batch)
        # The sum is the quickest test. A logit of −∞ rules a class out and does no harm, so predictions decide.
        if not outputs.sum().isfinite():
            check_outputs(task.predict(outputs), names)
        return outputs

    return task.inference.infer(checked, images)


@contextmanager
def full_images(
    title: str, images: Images, size: int, device: torch.device, seed: int, exact: bool = False
) -> Iterator[Iterator[Batch]]:
    """Batches of up to `size` whole images, under a progress bar. Batch statistics need that `exact` size."""

    def batches() -> Iterator[Batch]:
        for batch in images.full_images(size if exact else images.batch_size(size, device), device, seed):
            yield batch
            advance(len(batch.images))

    if size < 1:
        raise InputError(f"The batch size must be at least 1, not {size}.")
    with progress.bar(title, len(images)) as advance:
        yield batches()


def stats_of(task: Task, results: Rows, batch: Batch) -> Stats:
    """Return the task's scoring statistics for the batch's labelled images."""
    known = batch.known.nonzero()[:, 0]
    return task.scoring.stats(take(results, known), take(batch.labels, known))


def measure(
    model: Adaptable,
    domain: str,
    images: Images,
    runtime: Runtime,
    seed: int,
    batch_size: int = BATCH_SIZE,
    own_statistics: bool = False,
) -> Stats:
    """Run the domain on labelled images, and return the task's scoring statistics."""
    predict = predictor(model, domain, runtime, own_statistics)
    with full_images(f"Scoring {domain}", images, batch_size, runtime.device, seed, own_statistics) as batches:
        return join((stats_of(model.task, predict(batch.images), batch) for batch in batches), len(images))


@torch.no_grad()
def summarise(
    title: str, network: Network, images: Images, device: torch.device, seed: int = 0, batch_size: int = 32
) -> Outputs:
    """Return `Network.summary` (compact logits and features) for every image, cropped as in training."""

    def summaries() -> Iterator[Outputs]:
        for batch in images.batches(batch_size, device, seed):
            yield network.summary(batch)
            advance(len(batch))

    with progress.bar(title, len(images)) as advance:
        return Outputs(*collect(summaries(), len(images)))


def all_outputs(
    model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int, batch_size: int = BATCH_SIZE
) -> Outputs:
    """`summarise` for a domain."""
    model = model.on(runtime.device)
    network = Network(model.view(domain), model, runtime)
    found = summarise(f"Running {domain}", network, images, runtime.device, seed, batch_size)
    check_outputs(found.logits, [domain])
    return found


@torch.no_grad()
def features_and_counts(model: Adaptable, domain: str, images: Images, runtime: Runtime, seed: int) -> list[Tensor]:
    """Return N×D features, and N×K object counts if the task has any. The far larger outputs are not kept."""
    model = model.on(runtime.device)
    network = Network(model.view(domain), model, runtime)

    def features() -> Iterator[list[Tensor]]:
        for batch in images.batches(images.batch_size(BATCH_SIZE, runtime.device), runtime.device, seed):
            seen = network.summary(batch)
            check_outputs(seen.logits, [domain])
            counts = model.task.label_free.counts(seen.logits)
            yield [pooled(seen.features), *([] if counts is None else [counts])]
            advance(len(batch))

    with progress.bar(f"Running {domain}", len(images)) as advance:
        return collect(features(), len(images))
