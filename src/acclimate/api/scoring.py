"""`evaluate` and `predict`."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from acclimate import progress
from acclimate.core import SOURCE
from acclimate.data.images import CPU, Images
from acclimate.engine import online as online_methods
from acclimate.engine.inference import classify, classify_mixed, collect, counted
from acclimate.engine.loop import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision, Statistics
from acclimate.errors import InputError
from acclimate.files import PathLike, write_text
from acclimate.model import AUTO, Adaptable


@dataclass(frozen=True)
class Evaluation:
    """Accuracies from 0 to 1 over the labelled `images`. `per_class` has the classes that occur."""

    accuracy: float
    images: int
    per_class: dict[str, float]


@dataclass(frozen=True)
class Predictions:
    """One entry an image in each list, in input order."""

    items: list[str]
    domains: list[str]
    labels: list[str]
    confidences: list[float]

    def save(self, path: PathLike) -> None:
        """Write a CSV with the columns item, domain, label and confidence."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["item", "domain", "label", "confidence"])
        for *names, confidence in zip(self.items, self.domains, self.labels, self.confidences, strict=True):
            writer.writerow([*map(_as_text, names), f"{confidence:.4f}"])
        write_text(path, text.getvalue())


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
    model._own(domain)
    runtime = Runtime.choose(device, precision)
    images = load_inputs(model, data, labelled=True, seed=seed, split="test")
    if statistics == "batch":
        # Folders come sorted by class, and one class's statistics are not the domain's.
        images = images.shuffled(seed)
    _, predicted = classify(model, domain, images, runtime, batch_size, seed, statistics == "batch")
    right = (predicted == images.labels).double()
    per_class = {
        model.classes[label]: right[images.labels == label].mean().item() for label in images.labels.unique().tolist()
    }
    return Evaluation(right.mean().item(), len(images), per_class)


def predict(
    model: Adaptable,
    data: Any,
    domain: str | Sequence[str] = SOURCE,
    *,
    online: online_methods.Method | None = None,
    batch_size: int = 64,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Predictions:
    """Classify a whole data set, with one domain, one an image, or "auto". `Adaptable.predict` serves batches."""
    runtime = Runtime.choose(device, precision)
    single = isinstance(domain, str) and domain != AUTO
    if single:
        model._own(str(domain))
    elif online:
        raise InputError("Adapting online follows one domain. Name it.")
    stream = online and online_methods.Online(model, str(domain), method=online, device=device, precision=precision)
    images = load_inputs(model, data, labelled=False, seed=seed, split="test")
    if stream:
        names = [str(domain)] * len(images)
        confidences, predicted = _follow(stream, images, seed)
    elif single:
        names = [str(domain)] * len(images)
        confidences, predicted = classify(model, str(domain), images, runtime, batch_size, seed)
    else:
        names, confidences, predicted = classify_mixed(model, domain, images, runtime, batch_size, seed)
    labels = [model.classes[label] for label in predicted.tolist()]
    return Predictions(images.items, names, labels, confidences.tolist())


def _follow(stream: online_methods.Online, images: Images, seed: int) -> tuple[Tensor, Tensor]:
    with counted("Adapting online", images, online_methods.BLOCK, CPU, seed) as batches:
        confidences, classes = collect((stream(batch).max(1) for batch in batches), len(images))
    if stream.resets:
        progress.console.print(f"Predictions collapsed {stream.resets} times, and the model was reset each time.")
    return confidences, classes


def _as_text(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a file or class name as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"[+-][\d.]+", cell) else cell
