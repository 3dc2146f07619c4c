"""What users get for an image, and for a data set."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from acclimate.data.text import write_table
from acclimate.support.files import PathLike, check_writable


@dataclass(frozen=True)
class Answer:
    label: str
    confidence: float | None
    prediction: Tensor
    values: dict[str, float] = field(default_factory=dict)  # of each output, where the label does not say it all
    is_class: bool = False  # whether the label is one of the classes
    group: int = 0  # of the images that drift compares it with

    def fields(self) -> dict[str, Any]:
        """As JSON values."""
        values = {"values": self.values} if self.values else {}
        return {"label": self.label, "confidence": self.confidence, **values}


@dataclass(frozen=True)
class Predictions:
    """One entry an image in each list, in input order.

    Where the answer is not one class, `values` has each output's probabilities or numbers. Only tasks with
    probabilities have confidences, and the others NaN. A segmenter gives `masks`, as the bytes of PNG files, and
    each one's commonest class as its label. A detector gives `boxes`: for each image, the arrays "boxes", "labels" and
    "scores".
    """

    items: list[str]
    domains: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    values: dict[str, list[float]] = field(default_factory=dict)
    masks: list[bytes] = field(default_factory=list, repr=False)
    boxes: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def append(self, domain: str, answer: Answer) -> None:
        self.domains.append(domain)
        self.labels.append(answer.label)
        self.confidences.append(math.nan if answer.confidence is None else answer.confidence)
        for name, value in answer.values.items():
            self.values.setdefault(name, []).append(value)

    def save(self, path: PathLike) -> None:
        """Write a CSV with the columns item, domain, label and confidence, and one for each of `values`.

        For a segmenter, `path` is a folder, which gets each mask under its image's stem. For a detector, it is
        a .json file for COCO's form, or a folder for YOLO's.
        """
        confidences = ["" if math.isnan(value) else f"{value:.4f}" for value in self.confidences]
        values = [[f"{value:.6g}" for value in column] for column in self.values.values()]
        header = ["item", "domain", "label", "confidence", *(f"output {name}" for name in self.values)]
        write_table(path, header, zip(self.items, self.domains, self.labels, confidences, *values, strict=True))

    @staticmethod
    def check_destination(path: Path) -> None:
        """Refuse a path that `save` could not write, before any time is spent."""
        check_writable(path)
