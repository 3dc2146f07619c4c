"""`evaluate` and `predict`."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

from acclimate.core import SOURCE
from acclimate.engine.inference import classify
from acclimate.engine.loop import load_inputs
from acclimate.engine.runtime import Runtime
from acclimate.engine.settings import Precision, Statistics
from acclimate.errors import InputError
from acclimate.files import PathLike, write_text
from acclimate.model import Adaptable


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
    images = load_inputs(model, data, labelled=True, seed=seed)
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
    domain: str = SOURCE,
    *,
    batch_size: int = 64,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> Predictions:
    """Classify a whole data set. `Adaptable.predict` serves single batches."""
    model._own(domain)
    runtime = Runtime.choose(device, precision)
    images = load_inputs(model, data, labelled=False, seed=seed)
    confidences, predicted = classify(model, domain, images, runtime, batch_size, seed)
    labels = [model.classes[label] for label in predicted.tolist()]
    return Predictions(images.items, [domain] * len(images), labels, confidences.tolist())


def _as_text(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a file or class name as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"[+-][\d.]+", cell) else cell
