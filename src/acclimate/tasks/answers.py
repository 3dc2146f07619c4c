"""Prediction results: an `Answer` for one image, and `Predictions` for a data set."""

import contextlib
import csv
import hashlib
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from acclimate.data.images import Images
from acclimate.data.text import write_table
from acclimate.support.errors import InputError, listing
from acclimate.support.files import PathLike, cache_folder, write_text
from acclimate.support.outputs import Output
from acclimate.support.results import Summarised

COLUMNS = ["item", "domain", "label", "confidence"]


def with_ending(item: str, ending: str) -> str:
    """Return `item` with its file extension replaced by `ending`. A DICOM UID's last number is not an extension."""
    return re.sub(r"\.[^\W\d]\w*$", "", item) + ending


def _is_uncorrected(path: Path) -> bool:
    """Whether the CSV is unedited predictions: by its columns, and by its checksum if the cache holds one."""
    with path.open(encoding="utf-8", newline="") as file:
        header = [name for name in next(csv.reader(file)) if not name.startswith("output ")]
    return header == COLUMNS and (not _receipt(path).exists() or _receipt(path).read_text() == _digest(path))


def _receipt(path: Path) -> Path:
    return cache_folder() / "predictions" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


TABLE = Output("is not a table of predictions, or has been corrected since", _is_uncorrected)


@dataclass(frozen=True)
class Answer:
    label: str
    confidence: float | None
    prediction: Tensor
    values: dict[str, float] = field(default_factory=dict)  # by output name, unless the label is one class
    is_class: bool = False  # whether the label is one of the classes
    group: int = 0  # drift detection compares images within a group: for a classifier, the predicted class

    def fields(self, threshold: float | None = None) -> dict[str, Any]:
        """Return the label, the confidence and any `values` as a JSON object."""
        values = {"values": self.values} if self.values else {}
        return {"label": self.label, "confidence": self.confidence, **values}


@dataclass(frozen=True, repr=False)
class Predictions(Summarised):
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
    masks: list[bytes] = field(default_factory=list)
    boxes: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def about(cls, images: Images) -> Self:
        """Return empty predictions for these images."""
        return cls(images.items)

    def _rows(self) -> dict[str, object]:
        commonest = Counter(filter(None, self.labels)).most_common(5)
        return {
            "Images": f"{len(self.items):,}",
            "Domains": listing(dict.fromkeys(self.domains)),
            "Commonest labels": ", ".join(f"{label} ({count:,})" for label, count in commonest),
        }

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
        header = [*COLUMNS, *(f"output {name}" for name in self.values)]
        path = TABLE.check(path)
        write_table(path, header, zip(self.items, self.domains, self.labels, confidences, *values, strict=True))
        if path.is_file():
            with contextlib.suppress(InputError):  # the cache may be read-only
                write_text(_receipt(path), _digest(path))

    @staticmethod
    def check_destination(path: Path) -> None:
        """Refuse a path that `save` could not write, before any time is spent."""
        TABLE.check(path)
