"""Everything that shapes a run. docs/methods.md explains each field."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from acclimate.support.schema import Schema

BackboneMode = Literal["frozen", "source", "joint"]
Precision = Literal["auto", "fp32", "bf16"]
Statistics = Literal["stored", "batch"]
Fraction = Annotated[float, Field(ge=0, lt=1)]

WARM_UP = 0.1
# Reading a loss makes the host wait for a GPU, so losses are summed on the device between readings.
LOG_EVERY = 10


class Settings(Schema):
    steps: NonNegativeInt = 1000
    batch_size: int = Field(default=64, ge=2, le=65536)
    backbone_rate: PositiveFloat = 1e-3
    adapter_rate: PositiveFloat | None = None
    factor_rate: PositiveFloat | None = None
    objective_rate: PositiveFloat = 3e-3
    schedule: Literal["triangle", "constant"] = "triangle"
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    amsgrad: bool = False
    weight_decay: NonNegativeFloat = 0.0
    layers: tuple[str, ...] = ("*",)
    dropout: bool = False
    statistics: Statistics = "batch"
    calibration: NonNegativeInt = 2048
    prior: NonNegativeInt = 0
    balance: bool = False
    average: Fraction = 0.0
    teacher_every: int = Field(default=1, ge=1)
    seed: NonNegativeInt = 0
    device: str = "auto"
    precision: Precision = "auto"

    def schedule_at(self, step: int) -> float:
        """The share of the peak learning rates: it rises over the first tenth of the run, then falls to zero."""
        if self.schedule == "constant":
            return 1.0
        return min((step + 1) / (WARM_UP * self.steps), (1 - step / self.steps) / (1 - WARM_UP), 1.0)

    def adapter_rate_for(self, parameters: int) -> float:
        """An adapter's peak learning rate. Adam moves every parameter alike, so more of them need smaller steps."""
        return self.adapter_rate or min(0.1, 0.1 * 1000 / max(parameters, 1))
