"""`evaluate` and `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from acclimate.backbones.outputs import check_outputs
from acclimate.engine.inference import full_images, infer_mixed, measure, predictor
from acclimate.engine.inputs import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision, Statistics
from acclimate.evaluation.misreadings import stop_if_mispaired, stop_if_misread, try_labels
from acclimate.evaluation.pairing import mispairing
from acclimate.evaluation.scores import leading_interval
from acclimate.evaluation.words import figure, in_sentence, metric_rows
from acclimate.methods import online as streams
from acclimate.model import AUTO, Adaptable
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError
from acclimate.support.results import Summarised
from acclimate.support.rows import Rows
from acclimate.tasks import scores
from acclimate.tasks.answers import Predictions


@dataclass(frozen=True, repr=False)
class Evaluation(Summarised):
    """The task's `metrics` over the labelled `images`. `per_class` has the first of them for each class that occurs.

    Shares run from 0 to 1. `accuracy` is None for a task without one, and so is a metric that the labels leave
    undefined, such as AUROC with one class. `interval` holds the first metric at 95 %. It is None unless the `sample`
    of labels is "random": those that `label` chose say nothing about the other images. Labels that `predict` wrote are
    "predicted", and give the agreement with them. Where a person has "confirmed" some, only those are scored.
    """

    accuracy: Any
    images: int
    per_class: dict[str, float]
    metrics: dict[str, float | None] = field(default_factory=dict)
    interval: tuple[float, float] | None = None
    sample: str = "random"

    def _rows(self) -> dict[str, object]:
        first = next(iter(self.metrics), "")
        return {
            "Images": f"{self.images:,}" + ("" if self.sample == "random" else ", which are no random sample"),
            **metric_rows(self.metrics),
            f"95 % interval of {in_sentence(first)}": " to ".join(figure(first, end) for end in self.interval or ()),
        }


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
    """Score one domain on labelled images.

    Args:
        data: The images with their labels.
        domain: The adapter's name, or "source" for the base.
        statistics: "batch" normalises each shuffled batch by its own statistics.

    Example:
        >>> acclimate.evaluate(model, "photos/field-test", "field").metrics
    """
    if statistics not in ("stored", "batch"):
        raise InputError(f"Unknown statistics '{statistics}'. Use stored or batch.")
    model.check_base([domain])
    runtime = Runtime.choose(device, precision)
    images = load_inputs(model, data, labelled=True, seed=seed, split="test")
    stop_if_misread(model, images, runtime)
    sample = images.drawn.kind
    predicted = images.among(images.predicted - images.confirmed)
    if predicted.all():
        sample = "predicted"
    elif predicted.any():
        sample = "confirmed"
        images = images[~predicted]
    by_batch = statistics == "batch"
    if by_batch and images.windowed:
        raise InputError(
            "--statistics batch does not work for segmenters or detectors. Run `adapt --method adabn` instead."
        )
    if by_batch and min(batch_size, len(images)) < 2:
        raise InputError("--statistics batch needs at least 2 images in a batch.")
    if by_batch:
        images = images.shuffled(seed)  # folders come sorted by class, and one class's statistics are not the domain's
    stats = measure(model, domain, images, runtime, seed, batch_size, by_batch)
    if domain == SOURCE:
        stop_if_mispaired(model, images, stats)
    elif mispairing(model.task.scoring.confusion(stats), model.classes):
        try_labels(model, images, runtime, seed)  # the base tells wrong labels from a wrong adapter
    metrics = scores(model.task, stats)
    per_class = {model.classes[k]: value for k, value in model.task.scoring.per_class(stats).items()}
    interval = leading_interval(model.task, stats) if sample == "random" else None
    return Evaluation(metrics.get("accuracy"), len(images), per_class, metrics, interval, sample)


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
    """Predict for a whole data set. For a batch in memory, use `Adaptable.predict`.

    Args:
        data: The images.
        domain: One domain's name, a name for each image, or "auto" to route each image.
        online: A method that adapts to the images as they stream by.

    Example:
        >>> acclimate.predict(model, "photos/field", "field").save("answers.csv")
    """
    runtime = Runtime.choose(device, precision)
    named = [domain] if isinstance(domain, str) else domain
    single = isinstance(domain, str) and domain != AUTO
    model.check_base(model.domains if isinstance(domain, str) and not single else named)
    if online and not single:
        raise InputError("--online adapts one domain. Name it with --domain.")
    stream = streams.Online(model, named[0], method=online, device=device, precision=precision) if online else None
    images = load_inputs(model, data, labelled=False, seed=seed, split="test")
    if not isinstance(domain, str) and len(domain) != len(images):
        raise InputError(f"Got {len(domain)} domain names for {len(images)} images.")
    model = model.on(runtime.device)
    one_domain = predictor(model, named[0], runtime) if single else None

    def infer(batch: Tensor, names: list[str]) -> Rows:
        if stream:
            return check_outputs(stream.outputs(batch).cpu(), names)
        return one_domain(batch) if one_domain else infer_mixed(model, names, batch, runtime)

    predictions = model.task.predictions_type.about(images)
    with full_images("Predicting", images, batch_size, runtime.device, seed) as batches:
        for batch, _, _ in batches:
            done = len(predictions.labels)
            names = model.names_for(batch, domain if isinstance(domain, str) else domain[done : done + len(batch)])
            for name, answer in zip(names, model.task.display.answers(infer(batch, names), model.classes), strict=True):
                predictions.append(name, answer)
    if stream and stream.resets:
        progress.note(f"Predictions collapsed {stream.resets} times, and the model was reset each time.")
    return predictions
