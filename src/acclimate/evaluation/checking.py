"""What `check` returns."""

from dataclasses import dataclass

from acclimate.evaluation.words import metric_rows
from acclimate.support.readings import Reading
from acclimate.support.results import Summarised


@dataclass(frozen=True, repr=False)
class Check(Summarised):
    """`problems` and `untested` hold sentences. `metrics` are the model's on a sample of the `labelled` images."""

    readings: list[Reading]
    problems: list[str]
    untested: list[str]
    images: int
    labelled: int
    metrics: dict[str, float | None]

    def _rows(self) -> dict[str, object]:
        return {
            "Images": f"{self.images:,}, of which {self.labelled:,} have labels",
            **metric_rows(self.metrics),
            "Problems": " ".join(self.problems) or "none found",
            "Not tested": " ".join(self.untested),
        }
