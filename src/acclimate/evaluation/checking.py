"""What `check` returns."""

from dataclasses import dataclass

from acclimate.support.readings import Reading


@dataclass(frozen=True)
class Check:
    """`problems` and `untested` hold sentences. `metrics` are the model's on a sample of the `labelled` images."""

    readings: list[Reading]
    problems: list[str]
    untested: list[str]
    images: int
    labelled: int
    metrics: dict[str, float | None]
