"""What a gain is measured against, and running it beside the adapters."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acclimate.data.images import Batch, Images
from acclimate.engine.inference import BATCH_SIZE, full_images, predictor, stats_of
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.model import Adaptable, formats
from acclimate.model.opening import load
from acclimate.summaries.memory import Memory, memories_in
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike
from acclimate.support.rows import Joined, Rows, Stats

Against = PathLike | Adaptable | None


class Baseline(NamedTuple):
    model: Adaptable
    domain: str = SOURCE
    name: str = "the base"  # in sentences
    images: Images | None = None  # the site's, if this model reads them in another way

    @classmethod
    def of(cls, model: Adaptable, against: Against, data: Any, seed: int, split: str = "test") -> "Baseline":
        """Resolve a domain's name, an adapter's file, or another model or its file."""
        own = model.on(model.device)  # a snapshot, as `adapt` may replace the domain
        if against is None or against == SOURCE:
            return cls(own)
        if isinstance(against, str) and against in model:
            model.check_base([against])
            return cls(own, against, f"'{against}'")
        if isinstance(against, Adaptable):
            other, name = against, "the other model"
        else:
            path = os.fspath(against)
            name = f"'{os.path.basename(path)}'"  # noqa: PTH119 (it may be a net's name)
            header = formats.read_any(path)[0] if os.path.isfile(path) else None  # noqa: PTH113
            if isinstance(header, formats.AdapterHeader):
                return cls(own, own.load_adapter(path, f"against {path}"), name)
            factory = model.origin.factory  # the user has already named this one, for the base
            other = load(path, factory if getattr(header, "factory", None) == factory else None)
        _check_alike(model, other, name)
        if other.preprocessing == model.preprocessing:
            return cls(other, name=name)
        return cls(other, name=name, images=load_inputs(other, data, labelled=False, seed=seed, split=split))

    def memories_with(self, model: Adaptable, name: str) -> list[Memory]:
        """Return the hashes of the labelled images that shaped either this baseline or the adapter `name`."""
        return memories_in(model.domain(name).training) + memories_in(self.model.domain(self.domain).training)


def _check_alike(model: Adaptable, other: Adaptable, name: str) -> None:
    if other.task.name != model.task.name:
        raise InputError(f"The task of {name} is {other.task.name}, and the base's is {model.task.name}.")
    if other.classes != model.classes:
        raise InputError(
            f"To be compared, {name} needs the base's classes in the same order: {listing(model.classes, 5)}. "
            f"It has {listing(other.classes, 5)}."
        )
    ours, theirs = (getattr(side.readings.get("threshold"), "value", None) for side in (model, other))
    if ours != theirs:
        raise InputError(f"The threshold of {name} is {theirs}, and the base's is {ours}. Give --threshold {theirs}.")


def paired_results(
    baseline: Baseline, model: Adaptable, names: Sequence[str], images: Images, runtime: Runtime, seed: int
) -> Iterator[tuple[Batch, dict[str, Rows]]]:
    """Yield each batch with every domain's results. The baseline's are under the name of the source."""
    model = model.on(runtime.device)
    predictors = {name: predictor(model, name, runtime) for name in names}
    predict = predictor(baseline.model, baseline.domain, runtime)
    own = () if baseline.images is None else baseline.images.full_images(BATCH_SIZE, runtime.device, seed)
    singly = chain.from_iterable(predict(batch.images) for batch in own)
    with full_images("Comparing", images, BATCH_SIZE, runtime.device, seed) as batches:
        for batch in batches:
            before: Any = list(islice(singly, len(batch.images))) or predict(batch.images)
            if isinstance(before, list) and isinstance(before[0], Tensor):
                before = torch.stack(before)
            yield batch, {SOURCE: before} | {name: run(batch.images) for name, run in predictors.items()}


class SideBySide(NamedTuple):
    """The results of the baseline and the adapters, by domain. The baseline's are under `SOURCE`."""

    stats: dict[str, Stats]  # of the labelled images
    bounds: dict[str, Tensor]  # of the adapters: the task's `largest_change` for every image
    answers: dict[str, Tensor]  # every image's class; empty unless the task gives it one
    confidences: dict[str, Tensor]  # of those answers


def side_by_side(
    baseline: Baseline, model: Adaptable, names: Sequence[str], images: Images, runtime: Runtime, seed: int
) -> SideBySide:
    scoring = model.task.scoring
    stats = {name: Joined(int(images.known.sum())) for name in (SOURCE, *names)}
    bounds = Joined(len(images))
    answers = Joined(len(images))
    confidences = Joined(len(images))
    for batch, results in paired_results(baseline, model, names, images, runtime, seed):
        bounds.add({name: scoring.largest_change(results[SOURCE], results[name]) for name in names})
        chosen = {name: own for name in results if (own := scoring.answers(results[name])) is not None}
        answers.add({name: own.indices for name, own in chosen.items()})
        confidences.add({name: own.values for name, own in chosen.items()})
        for name in results if batch.known.any() else ():
            stats[name].add(stats_of(model.task, results[name], batch))
    joined = {name: own.result() for name, own in stats.items()}
    return SideBySide(joined, bounds.result(), answers.result(), confidences.result())
