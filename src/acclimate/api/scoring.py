"""`evaluate` and `predict`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from acclimate.backbones.outputs import check_outputs
from acclimate.data.images import CPU, Images
from acclimate.data.mask_files import as_png, write_masks
from acclimate.data.text import write_table
from acclimate.engine.inference import collect, counted, mixed_predictions, predictions
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.segmenting import segmented, tally
from acclimate.engine.settings import Precision, Statistics
from acclimate.evaluation.comparison import leading_interval
from acclimate.evaluation.overlap import iou_interval
from acclimate.evaluation.sampling import sample_of
from acclimate.methods import online as streams
from acclimate.model import AUTO, Adaptable
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError
from acclimate.support.files import PathLike
from acclimate.tasks import scores
from acclimate.tasks.segmentation import ious_of, metrics_of


@dataclass(frozen=True)
class Evaluation:
    """The task's `metrics` over the labelled `images`. `per_class` has the first of them for each class that occurs.

    Shares run from 0 to 1. `accuracy` is None for a task without one, and so is a metric that the labels leave
    undefined, such as AUROC with one class. `interval` holds the first metric at 95 %. It is None unless the `sample`
    of labels is "random": those that `label` chose say nothing about the other images.
    """

    accuracy: Any
    images: int
    per_class: dict[str, float]
    metrics: dict[str, float | None] = field(default_factory=dict)
    interval: tuple[float, float] | None = None
    sample: str = "random"


@dataclass(frozen=True)
class Predictions:
    """One entry an image in each list, in input order.

    Where the answer is not one class, `values` has each output's probabilities or numbers. Only tasks with
    probabilities have confidences, and the others NaN. A segmenter gives `masks`, as the bytes of PNG files, and
    each one's commonest class as its label.
    """

    items: list[str]
    domains: list[str]
    labels: list[str]
    confidences: list[float]
    values: dict[str, list[float]] = field(default_factory=dict)
    masks: list[bytes] = field(default_factory=list, repr=False)

    def save(self, path: PathLike) -> None:
        """Write a CSV with the columns item, domain, label and confidence, and one for each of `values`.

        For a segmenter, `path` is a folder, which gets each mask under its image's stem.
        """
        if self.masks:
            write_masks(path, self.items, self.masks)
            return
        confidences = ["" if math.isnan(value) else f"{value:.4f}" for value in self.confidences]
        values = [[f"{value:.6g}" for value in column] for column in self.values.values()]
        header = ["item", "domain", "label", "confidence", *(f"output {name}" for name in self.values)]
        write_table(path, header, zip(self.items, self.domains, self.labels, confidences, *values, strict=True))


def evaluate(
    model: Adaptable,
    data: Any,
    domain: str = SOURCE,
    *,
    statistics: Statistics = "stored",
    batch_size: int = 64,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Evaluation:
    """Score a domain on labelled data. `statistics="batch"` normalises each shuffled batch by its own."""
    if statistics not in ("stored", "batch"):
        raise InputError(f"Unknown statistics '{statistics}'. Use stored or batch.")
    model.check_base([domain])
    runtime = Runtime.choose(device, precision)
    images = load_inputs(model, data, labelled=True, seed=seed, split="test")
    if model.task.spatial:
        return _evaluate_masks(model, images, domain, statistics, runtime, seed)
    if statistics == "batch":
        # Folders come sorted by class, and one class's statistics are not the domain's.
        images = images.shuffled(seed)
    batches = predictions(model, domain, images, runtime, batch_size, seed, statistics == "batch")
    (predicted,) = collect(([batch] for batch in batches), len(images))
    metrics = scores(model.task, check_outputs(predicted, [domain]), images.labels)
    per_class = {model.classes[k]: value for k, value in model.task.per_class(predicted, images.labels).items()}
    sample = sample_of(images).kind
    interval = leading_interval(model.task, predicted, images.labels) if sample == "random" else None
    return Evaluation(metrics.get("accuracy"), len(images), per_class, metrics, interval, sample)


def _evaluate_masks(
    model: Adaptable, images: Images, domain: str, statistics: str, runtime: Runtime, seed: int
) -> Evaluation:
    if statistics == "batch":
        raise InputError("Images are segmented one at a time, so there are no batch statistics. Adapt with adabn.")
    counts = tally(model, domain, images, runtime, seed).overlaps
    if not counts.any():
        raise InputError(f"{images.name}: every pixel of its masks is void.")
    per_class = {model.classes[k]: value for k, value in ious_of(counts.sum(0)).items()}
    return Evaluation(None, len(images), per_class, {**metrics_of(counts.sum(0))}, iou_interval(counts))


def predict(
    model: Adaptable,
    data: Any,
    domain: str | Sequence[str] = SOURCE,
    *,
    online: streams.Method | None = None,
    batch_size: int = 64,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Predictions:
    """Predict for a whole data set, with one domain, one an image, or "auto". `Adaptable.predict` serves batches."""
    runtime = Runtime.choose(device, precision)
    single = isinstance(domain, str) and domain != AUTO
    model.check_base([str(domain)] if single else model.domains if isinstance(domain, str) else domain)
    if online and not single:
        raise InputError("Adapting online follows one domain. Name it.")
    stream = online and streams.Online(model, str(domain), method=online, device=device, precision=precision)
    images = load_inputs(model, data, labelled=False, seed=seed, split="test")
    if model.task.spatial:
        return _predict_masks(model, images, domain, runtime, seed)
    if not single:
        named = mixed_predictions(model, domain, images, runtime, batch_size, seed)
    else:
        batches = (
            _follow(stream, images, seed)
            if stream
            else predictions(model, str(domain), images, runtime, batch_size, seed)
        )
        named = (([str(domain)] * len(batch), batch) for batch in batches)

    task, result = model.task, Predictions(images.items, [], [], [])
    for names, batch in named:
        batch = check_outputs(batch.cpu(), names)
        confidences = task.confidence(batch)
        result.domains.extend(names)
        result.labels.extend(task.answers(batch, model.classes))
        result.confidences.extend([math.nan] * len(batch) if confidences is None else confidences.tolist())
        if not task.categorical and batch.shape[1:] == (len(model.classes),):
            for name, column in zip(model.classes, batch.T.tolist(), strict=True):
                result.values.setdefault(name, []).extend(column)
    return result


def _predict_masks(
    model: Adaptable, images: Images, domain: str | Sequence[str], runtime: Runtime, seed: int
) -> Predictions:
    result = Predictions(images.items, [], [], [])
    for _, found in segmented(model, domain, images, runtime, seed):
        result.domains.append(found.domain)
        result.labels.append(model.classes[int(found.classes.flatten().bincount().argmax())])
        result.confidences.append(found.confidence)
        result.masks.append(as_png(found.classes.numpy()))
    return result


def _follow(stream: streams.Online, images: Images, seed: int) -> Iterator[Tensor]:
    with counted("Adapting online", images, streams.BLOCK, CPU, seed) as batches:
        yield from map(stream, batches)
    if stream.resets:
        progress.note(f"Predictions collapsed {stream.resets} times, and the model was reset each time.")
